"""Reading 100,000 simulated traces in each format, and a whole dry run, beside merely parsing the file.

python -m benchmarks.traces [FORMAT... | long]     # long: 20 conversations, each turn rated
"""

import gc
import json
import os
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.loop import timed
from benchmarks.simulated_traces import SYSTEM, conversations
from clawloop.traces.logs import Logs, read_logs
from tests.commands import CLAWLOOP

TRACES = 100_000
LONG_SYSTEM = SYSTEM + " Be brief and polite, and name the next step." * 22


def chat(row: dict) -> Iterator[dict]:
    yield row


def genai(row: dict) -> Iterator[dict]:
    def attributes(values: dict) -> list[dict]:
        return [{"key": f"gen_ai.{key}", "value": {"stringValue": value}} for key, value in values.items()]

    *asked, reply = (
        {"role": m["role"], "parts": [{"type": "text", "content": m["content"]}]} for m in row["messages"]
    )
    said = {
        "operation.name": "chat",
        "input.messages": json.dumps(asked),
        "output.messages": json.dumps([reply]),
    }
    score = {"evaluation.name": "thumb", "evaluation.score.label": row["rating"]}
    span = {"traceId": f"t{row['id']}", "spanId": row["id"], "attributes": attributes(said)}
    yield {
        "resourceSpans": [
            {"scopeSpans": [{"spans": [span | {"events": [{"attributes": attributes(score)}]}]}]}
        ]
    }


def openinference(row: dict) -> Iterator[dict]:
    attributes = {"openinference.span.kind": "LLM"}
    for side, messages in (("input", row["messages"][:-1]), ("output", row["messages"][-1:])):
        for n, message in enumerate(messages):
            attributes |= {f"llm.{side}_messages.{n}.message.{key}": text for key, text in message.items()}
    yield {"context": {"trace_id": f"t{row['id']}", "span_id": row["id"]}, "attributes": attributes}
    yield {"span_id": row["id"], "annotation_name": "thumb", "result.label": row["rating"]}


def langfuse(row: dict) -> Iterator[dict]:
    trace, (*asked, reply) = {"trace_id": f"t{row['id']}"}, row["messages"]
    yield trace | {
        "id": row["id"],
        "type": "GENERATION",
        "input": json.dumps(asked),
        "output": json.dumps(reply),
    }
    yield trace | {"name": "thumb", "data_type": "BOOLEAN", "value": int(row["rating"] == "up")}


def langsmith(row: dict) -> Iterator[dict]:
    *asked, reply = row["messages"]
    yield {"id": row["id"], "run_type": "llm", "inputs": {"messages": asked}, "outputs": {"message": reply}}
    yield {"run_id": row["id"], "key": "thumb", "score": int(row["rating"] == "up")}


FORMATS = {write.__name__: write for write in (chat, genai, openinference, langfuse, langsmith)}


def long_conversations(turns: int) -> Iterator[dict]:
    rows = conversations(20 * turns)
    for _ in range(20):
        messages = [{"role": "system", "content": SYSTEM}]
        for row in islice(rows, turns):
            _, asked, reply = row["messages"]
            reply |= {"content": reply["content"] + " Is there anything else?" * 8, "rating": row["rating"]}
            messages += [asked, reply]
        yield {"messages": messages}


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the least of three runs. Uses another process, whose memory no later dry run inherits."""
    with ProcessPoolExecutor(1) as pool:
        return min(pool.submit(timeit.repeat, work, gc.enable, time.process_time, 3, 1).result())


def parse(log: Path) -> None:
    with log.open("rb") as lines:
        for line in lines:
            json.loads(line)


def report(name: str, records: Iterable[dict]) -> None:
    with TemporaryDirectory() as folder:
        log, config = Path(folder, "log.jsonl"), Path(folder, "config.json")
        with log.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        settings = {"env_type": "traces", "env_config": {"path": str(log)}, "n_iterations": 1}
        clients = {role: {"model": "mock"} for role in ("task", "judge")}
        config.write_text(json.dumps(settings | {"llm_clients": clients}))
        before = os.times()
        _, memory = timed([*CLAWLOOP, "run", str(config), "--dry-run"])
        whole = sum(os.times()[2:4]) - sum(before[2:4])
        parsing, reading = cpu_seconds(partial(parse, log)), cpu_seconds(partial(read_logs, Logs(log), 2000))
        print(
            f"{name}, {log.stat().st_size / 1e6:.0f} MB, in CPU time: parsing {parsing:.2f} s, "
            f"reading {reading:.2f} s ({reading / parsing:.1f} times), "
            f"a whole dry run {whole:.1f} s ({whole / parsing:.1f} times) in {memory:.0f} MiB",
            flush=True,
        )


def main() -> None:
    for name in sys.argv[1:] or [*FORMATS, "long"]:
        if name == "long":
            for turns in (250, 1000, 4000):
                report(f"20 conversations of {turns:,} turns", long_conversations(turns))
        else:
            rows = conversations(TRACES, system=LONG_SYSTEM)
            report(name, (record for row in rows for record in FORMATS[name](row)))


if __name__ == "__main__":
    main()
