"""The lookup with no model on Banking77: how often it is right, and the time that it takes to choose.

pip install ".[embed]"
python -m benchmarks.nearest FOLDER

FOLDER holds Banking77's train.csv and test.csv.
"""

import argparse
import csv
import random
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, quantiles

import clawloop
from clawloop.agent.embedder import Embedder
from clawloop.agent.nearest import Layout, NearestExamples
from clawloop.agent.policy import Policy
from clawloop.learn.examples.gathering import best_likeness, embedded, nearest_examples
from clawloop.llm.vectors import LOCAL_MODEL, encoder_of

K, TRAIN, TIMED = 4, 1500, 300


def shuffled(file: Path) -> list[dict]:
    with file.open(encoding="utf-8", newline="") as lines:
        rows = list(csv.DictReader(lines))
    return random.Random(0).sample(rows, len(rows))


def asked(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def examples_of(rows: list[dict]) -> NearestExamples:
    tasks = [[clawloop.Task(str(n), row["text"], row["category"])] for n, row in enumerate(rows)]
    return nearest_examples(tasks, K)


def accuracy(train: list[dict], test: list[dict], embedder: Embedder) -> None:
    nearest = examples_of(train)
    chosen = best_likeness(nearest, embedder)
    for model, by_answer in ((None, False), (None, True), (embedder, False), (embedder, True)):
        eight = replace(embedded(nearest, model), by_answer=by_answer).with_layout(Layout(8))
        found = [
            ([each.answer for each in eight.choose(asked(row["text"]))], row["category"]) for row in test
        ]
        first, among = fmean(a[-1] == label for a, label in found), fmean(label in a for a, label in found)
        name = f"{'embedder' if model else 'n-grams'}{', by answer' * by_answer}"
        mark = " (a run's choice)" * ((model, by_answer, None) == chosen[:3])
        print(f"{len(train):,} rows, {name}: nearest {first:.3f}, among 8 {among:.3f}{mark}", flush=True)


def timing(train: list[dict], test: list[dict], size: int, embedder: Embedder | None) -> None:
    """Repeat the rows up to `size`. Times are the process's own, and include embedding the request."""
    few = embedded(examples_of(train), embedder)
    rows = (few.examples[n % len(train)] for n in range(size))
    examples = tuple(replace(each, task_id=str(n), cluster=n) for n, each in enumerate(rows))
    unwarmed = embedder and Embedder(model=embedder.model)
    policy, times = Policy(nearest=replace(few, examples=examples, embedder=unwarmed, by_answer=True)), []
    for row in test[: TIMED + 1]:
        started = time.process_time()
        policy.apply(asked(row["text"]))
        times.append(time.process_time() - started)
    cuts = [cut * 1e3 for cut in quantiles(times[1:], n=100)]
    figures = f"first request {times[0]:.1f} s, median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms"
    print(f"{size:,} rows, {'embedder' if embedder else 'n-grams'}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[50, 300, TRAIN, 10_003])
    parser.add_argument("--pools", type=int, nargs="*", default=[10_000, 100_000])
    options = parser.parse_args()
    train, test = (shuffled(options.folder / f"{name}.csv") for name in ("train", "test"))
    train, embedder = train[: max(options.sizes, default=TRAIN)], Embedder(model=LOCAL_MODEL)
    texts = [row["text"].strip() for row in train + test * bool(options.sizes)]
    started = time.process_time()
    embedder.remember(dict(zip(texts, encoder_of(LOCAL_MODEL).encode(texts), strict=True)), keep=True)
    print(f"Embedding {len(texts):,} texts: {time.process_time() - started:.0f} s", flush=True)
    for size in options.sizes:
        accuracy(train[:size], test, embedder)
    for size in options.pools:
        for model in (embedder, None):
            timing(train, test, size, model)
