"""A dry run on 100,000 simulated traces in each format, beside merely parsing the same file.

python -m benchmarks.traces [FORMAT...]
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.loop import timed
from benchmarks.report import PARSE
from benchmarks.simulated_traces import SYSTEM, conversations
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


def measured(command: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB."""
    before = os.times()
    seconds, memory = timed(command)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, cpu, memory


def main() -> None:
    for name in sys.argv[1:] or FORMATS:
        with TemporaryDirectory() as folder:
            log, config = Path(folder, "log.jsonl"), Path(folder, "config.json")
            with log.open("w") as file:
                for row in conversations(TRACES, system=LONG_SYSTEM):
                    file.writelines(json.dumps(record) + "\n" for record in FORMATS[name](row))
            settings = {"env_type": "traces", "env_config": {"path": str(log)}, "n_iterations": 1}
            config.write_text(
                json.dumps(
                    settings | {"llm_clients": {role: {"model": "mock"} for role in ("task", "judge")}}
                )
            )
            seconds, cpu, memory = measured([*CLAWLOOP, "run", str(config), "--dry-run"])
            _, parsing, _ = measured([sys.executable, "-c", PARSE, str(log)])
            print(
                f"{name}, {log.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, {cpu:.1f} s of CPU "
                f"({cpu / parsing:.0f} times parsing), {memory:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
