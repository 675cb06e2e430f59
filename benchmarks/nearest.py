"""The time to choose nearest examples on Banking77.

python -m benchmarks.nearest FOLDER

FOLDER holds Banking77's train.csv and test.csv.
"""

import argparse
import csv
import random
import time
from pathlib import Path
from statistics import quantiles

import clawloop
from clawloop.agent.policy import Policy
from clawloop.learn.examples.learner import nearest_examples

K, TRAIN, TEST, POOL = 4, 1500, 200, 10_000


def shuffled(file: Path) -> list[dict]:
    with file.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.DictReader(lines))
    return random.Random(0).sample(rows, len(rows))


def asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def timing(train: list[dict], test: list[dict], joined: int) -> dict:
    """Each text is `joined` rows in a row. Times are the process's own, so a busy machine adds little."""

    def texts(rows: list[dict], count: int) -> list[str]:
        return [" ".join(rows[(n + m) % len(rows)]["text"] for m in range(joined)) for n in range(count)]

    tasks = [[clawloop.Task(str(n), text, "label")] for n, text in enumerate(texts(train, POOL))]
    policy, times = Policy(nearest=nearest_examples(tasks, K)), []
    for text in texts(test, 1001):
        started = time.process_time()
        policy.apply(asked(text))
        times.append(time.process_time() - started)
    cuts = quantiles(times[1:], n=100)
    return {"first request, s": times[0], "median, ms": cuts[49] * 1e3, "99th percentile, ms": cuts[98] * 1e3}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    train, test = (shuffled(options.folder / f"{name}.csv") for name in ("train", "test"))
    for joined in (1, 20):
        print(f"{POOL:,} texts of {joined} rows:", timing(train, test, joined), flush=True)
