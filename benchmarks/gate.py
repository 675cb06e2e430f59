"""How often the gate is wrong, in a simulated world whose true scores are known.

python -m benchmarks.gate [--seeds 50] [--tasks 240] [--repeatable]
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import clawloop
from tests.commands import read_lines
from tests.world import HARM, World, train_in, true_reward


def one_run(world: World, tasks: int) -> Counter:
    with TemporaryDirectory() as folder:
        result = train_in(
            world.respond,
            output_dir=folder,
            seed=world.seed,
            env_config={"tasks": tasks},
            n_iterations=30,
            budget={"max_calls": 2000},
        )
        edits = [edit for edit in read_lines(Path(folder, "edits.jsonl")) if edit["verdict"] != "skipped"]
        truth = true_reward(clawloop.load(folder).playbook.text, world.failure_rate)
    counts = Counter(runs=1, calls=result.usage.calls)
    counts["share"] = truth / (1 - world.failure_rate)
    counts["reached"] = counts["share"] >= 0.9
    counts["covered"] = result.gain.low <= truth <= result.gain.high
    prompt = ""
    for edit in edits:
        text = edit.get("text", "")
        effect = true_reward(prompt + text, world.failure_rate) - true_reward(prompt, world.failure_rate)
        kind = "good" if effect > 0 else "harmful" if effect <= -HARM + 1e-9 else "useless"
        counts[kind] += 1
        counts[f"{kind} episodes"] += edit["evidence"]["episodes"]
        if edit["verdict"] == "kept":
            counts[f"{kind} kept"] += 1
            prompt += text
    return counts


def measure(seeds: range, tasks: int = 240, **settings: object) -> dict:
    runs = [one_run(World(seed, **settings), tasks) for seed in seeds]
    total = sum(runs, Counter())
    figures = {
        "mean share of the possible gain": fmean(run["share"] for run in runs),
        "runs that reach 90% of it": total["reached"] / len(runs),
        "intervals that cover the truth": total["covered"] / len(runs),
        "calls per run": total["calls"] / len(runs),
    }
    for kind in ("good", "useless", "harmful"):
        figures[f"{kind} edits tried"] = total[kind]
        figures[f"{kind} edits kept"] = total[f"{kind} kept"] / total[kind]
        figures[f"{kind} edits, episodes each"] = total[f"{kind} episodes"] / total[kind]
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--tasks", type=int, default=240, help="a quarter of them are val")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--repeatable", action="store_true", help="noise that repeats, as at temperature 0")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    figures = measure(seeds, options.tasks, repeatable=options.repeatable)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))
