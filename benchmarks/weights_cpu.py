"""A GRPO step on a CPU beside TRL: its time and peak memory.

pip install trl; python -m benchmarks.weights_cpu [--model NAME] [--reply-tokens 200] [--steps 4]

Replies of 20 tokens answer sums, and are timed with and without skipping the groups that teach nothing.
Longer ones are stories with a coin for a reward, so that they fill their room and no group is skipped.
clawloop takes its default type. What --folder already holds is not run again.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.weights_sides import (
    MODEL,
    OURS,
    PRECISIONS,
    UNSKIPPED,
    Job,
    measure_sides,
    native_precisions,
    print_steps,
)
from clawloop.envs.math.tasks import generate

SHORT = 20

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--reply-tokens", type=int, default=SHORT)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--groups", type=int, default=4, help="in a step, each of 8 episodes")
    parser.add_argument("--precisions", nargs="*", choices=PRECISIONS, default=native_precisions())
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    count = options.groups * options.steps
    tasks, ours = [(task.input, task.answer) for task in generate(["sums"], count, 0)], [OURS, UNSKIPPED]
    if options.reply_tokens > SHORT:
        tasks, ours = [(f"Write a long story about {n + 2} sailors.", None) for n in range(count)], ours[1:]
    job = Job(options.model, "cpu", None, tasks, options.steps, options.reply_tokens)
    with TemporaryDirectory() as scratch:
        print_steps(
            measure_sides(job, (options.folder or Path(scratch)).absolute(), ours, options.precisions)
        )
