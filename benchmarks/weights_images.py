"""A GRPO step on screenshots beside TRL, on a CPU.

pip install trl; python -m benchmarks.weights_images [--steps 2] [--screens 2] [--precisions bfloat16]

The prompts are those of examples/desktop, and each screen is new. The reward is a coin toss and no group is
skipped, so both sides do the same work. Every step counts, the first included.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.weights_sides import PRECISIONS, UNSKIPPED, Job, measure_sides, native_precisions, print_steps

MAX_TOKENS = 10

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--screens", type=int, default=2, help="in a step, each played 8 times")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=native_precisions())
    options = parser.parse_args()
    tasks = [(str(alarm), None) for alarm in range(options.steps * options.screens)]
    job = Job(options.model, "cpu", None, tasks, options.steps, MAX_TOKENS, screens=True)
    with TemporaryDirectory() as scratch:
        print_steps(measure_sides(job, Path(scratch), [UNSKIPPED], options.precisions))
