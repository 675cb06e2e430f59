"""Nearest examples, a warm start, and both, for a small local model on real rows.

pip install ".[local,embed]"
python -m benchmarks.examples_and_weights DATA FOLDER [--task banking77] [--sides both]

The rows and the config are those of `dspy_real`. No rule is learned, and no GRPO follows the warm start.
"""

import argparse
from pathlib import Path

import clawloop
from benchmarks.dspy_real import HELD_OUT, MAX_TOKENS, initialised, rows_of
from benchmarks.weights_sides import MODEL, now

EXAMPLES, WEIGHTS = {"playbook": {"nearest_examples": "auto"}}, {"weights": {"warm_start": True}}
SIDES = {
    "examples": EXAMPLES,
    "weights": WEIGHTS | {"mode": "weight"},
    "both": EXAMPLES | WEIGHTS | {"mode": "full"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--task", choices=MAX_TOKENS, default="banking77")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--size", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rows = rows_of(options.data / options.task, options.size, HELD_OUT, options.seed)
    config = initialised(options.folder, *rows) | {"n_iterations": 0, "seed": options.seed}
    local = {"provider": "local", "model": options.model, "max_tokens": MAX_TOKENS[options.task]}
    config["llm_clients"] |= {"task": local | {"temperature": 0}, "reflector": local}
    for side in options.sides:
        own, started = SIDES[side] | {"output_dir": options.folder / side}, now()
        result = clawloop.train(clawloop.TrainConfig(**config | own))
        print(
            f"{side}: {result.baseline.reward:.3f} to {result.final.reward:.3f} in {now() - started:.0f} s; "
            f"no model {result.no_model.reward:.3f}",
            flush=True,
        )
