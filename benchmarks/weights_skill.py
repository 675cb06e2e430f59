"""GRPO's gain in skill, apart from form, and the time to a fixed score beside TRL, on a CPU.

pip install trl; python -m benchmarks.weights_skill [--seeds 0 1 2] [--steps 16] [--goal 0.7] [--folder DIR]

The task is to name the largest of three numbers. Worked examples in the prompt give the baseline its form: a
reply is well formed if it ends in time and is one of the three numbers. Held-out replies are greedy, so a
sharper distribution gains nothing. The gain is the last step's, on the tasks where the replies before and
after are both well formed. The goal is scored where the first reply was. Scoring is not timed.
What --folder already holds is not run again.
"""

import argparse
import asyncio
import json
import math
import random
import re
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from benchmarks.weights_sides import (
    MODEL,
    OURS,
    PRECISIONS,
    Job,
    Timing,
    measure_sides,
    messages_of,
    native_precisions,
    print_steps,
)
from clawloop import LLMClientConfig
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.protocol import Request
from clawloop.measure.intervals import paired_interval

QUESTION = "Which is largest: {}, {} or {}?"
PREAMBLE = [
    {"role": "system", "content": "Reply with a number."},
    {"role": "user", "content": QUESTION.format(41, 73, 18)},
    {"role": "assistant", "content": "73"},
]
MAX_TOKENS = 8
TASKS_PER_STEP = 4
Marks = list[bool | None]
"""For each held-out task, whether the reply is right, or None if it is not well formed."""


def make_tasks(count: int, seed: int) -> list[tuple[str, str]]:
    dice, tasks = random.Random(seed), {}
    while len(tasks) < count:
        numbers = dice.sample(range(10, 100), 3)
        tasks[frozenset(numbers)] = QUESTION.format(*numbers), str(max(numbers))
    return list(tasks.values())


def score(marks: Marks) -> float:
    return fmean(map(bool, marks))


async def mark(backend: LocalBackend, job: Job, held_out: list, side: Path, step: int) -> Marks:
    """Return the marks of a side's weights after a step. One sampler marks both sides."""
    made = (path for n in range(step, 0, -1) if (path := side / f"adapter-{n}").exists())
    adapter = next(made, None)  # a step with no signal makes none

    async def one(question: str, answer: str) -> bool | None:
        reply = await backend.complete(Request(messages_of(job, question, str), adapter=adapter))
        is_formed = reply.finish_reason == "stop" and reply.content.strip() in re.findall(r"\d+", question)
        return reply.content.strip() == answer if is_formed else None

    stored = adapter / "marks.json" if adapter else side.parent / OURS / "marks.json"
    if not stored.exists():
        stored.write_text(json.dumps(await asyncio.gather(*(one(*task) for task in held_out))))
    return json.loads(stored.read_text())


async def report(job: Job, held_out: list, side: Path, timing: Timing, goal: float, every: int) -> float:
    """Print a side's gain, and return its seconds to the goal."""
    backend = LocalBackend(
        LLMClientConfig(provider="local", model=job.model, temperature=0, max_tokens=MAX_TOKENS)
    )
    before, after = [await mark(backend, job, held_out, side, step) for step in (0, job.steps)]
    seconds, curve = math.inf, []
    for step in [*range(0, job.steps, every), job.steps]:
        marks = zip(before, await mark(backend, job, held_out, side, step), strict=True)
        curve.append(score([new for old, new in marks if old is not None]))
        if curve[-1] >= goal:
            seconds = sum(timing.seconds[:step])
            break
    await backend.close()
    pairs = [[new - old] for old, new in zip(before, after, strict=True) if None not in (old, new)]
    gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(*paired_interval(pairs, scale=1.0)) if pairs else "none"
    print(
        f"seed {job.seed}, {side.name}: {score(before):.2f} to {score(after):.2f}; "
        f"ill formed {before.count(None)} to {after.count(None)}; gain {gain} on {len(pairs)} well formed; "
        f"{seconds:.0f} s to {goal}, by {' '.join(f'{value:.2f}' for value in curve)}",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--every", type=int, default=2, help="steps between scores")
    parser.add_argument("--goal", type=float, default=0.7)
    parser.add_argument("--held-out", type=int, default=100)
    parser.add_argument("--precisions", nargs="*", choices=PRECISIONS, default=native_precisions())
    parser.add_argument("--folder", type=Path)
    options, to_goal = parser.parse_args(), {}
    with TemporaryDirectory() as scratch:
        for seed in options.seeds:
            tasks = make_tasks(options.held_out + TASKS_PER_STEP * options.steps, seed)
            held_out, train = tasks[: options.held_out], tasks[options.held_out :]
            job = Job(options.model, "cpu", None, train, options.steps, MAX_TOKENS, seed, preamble=PREAMBLE)
            folder = (options.folder or Path(scratch)).absolute() / str(seed)
            print_steps(timings := measure_sides(job, folder, [OURS], options.precisions, ["fast"]))
            for side, timing in timings.items():
                work = report(job, held_out, folder / side, timing, options.goal, options.every)
                to_goal.setdefault(side, []).append(asyncio.run(work))
    for side, seconds in to_goal.items():
        print(f"{side:15} a median of {median(seconds):.0f} s to {options.goal}")


if __name__ == "__main__":
    main()
