"""What `optimize` adds to an episode, beside calling the same function on the model's own address.

python -m benchmarks.function

The model is a loopback server that answers at once. Episodes run one at a time. The start and the end of a
run are not timed.
"""

import json
import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import Request, urlopen

import clawloop
from clawloop.core.events import EpisodeFinished
from tests.model_server import ModelServer

EPISODES, REPEATS = 200, 5
ROWS = [{"question": f"Which team takes ticket {n}?", "team": "billing"} for n in range(EPISODES + 2)]


def program(row: dict, llm: clawloop.LLM) -> str:
    body = {"model": llm.model, "messages": [{"role": "user", "content": row["question"]}]}
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    with urlopen(Request(f"{llm.base_url}/chat/completions", json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def metric(row: dict, output: str) -> bool:
    return output == row["team"]


def directly(url: str, mark: Callable[[], None]) -> None:
    for row in ROWS[:EPISODES]:
        metric(row, program(row, clawloop.LLM(url, "key", "m")))
        mark()


def in_a_run(url: str, mark: Callable[[], None]) -> None:
    with TemporaryDirectory() as folder:
        clawloop.optimize(
            program,
            ROWS,
            metric,
            llm_clients={"task": {"model": "m", "api_base": url}},
            splits={"test": EPISODES, "val": 1},
            n_iterations=0,
            max_concurrency=1,
            output_dir=folder,
            on_event=lambda event: isinstance(event, EpisodeFinished) and mark(),
        )


def milliseconds(run: Callable[[str, Callable[[], None]], None], url: str) -> tuple[float, float]:
    """Return the wall and CPU time of an episode."""
    marks: list[tuple[float, float]] = []
    run(url, lambda: marks.append((time.perf_counter(), time.process_time())))
    wall, cpu = (
        1000 * (last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True)
    )
    return wall, cpu


if __name__ == "__main__":
    server = ModelServer(lambda body: "billing")
    pairs = [(milliseconds(directly, server.url), milliseconds(in_a_run, server.url)) for _ in range(REPEATS)]
    server.stop()
    for n, clock in enumerate(("wall", "CPU")):
        alone, within = (median(pair[side][n] for pair in pairs) for side in (0, 1))
        print(f"{clock}: {alone:.2f} ms alone, {within:.2f} ms in a run: {within - alone:.2f} ms added")
