"""clawloop beside GEPA in a simulated world: true score against calls, then speed and memory.

pip install gepa==0.1.4
python -m benchmarks.gepa_simulated tune    # each side's settings, on seeds of their own
python -m benchmarks.gepa_simulated score
python -m benchmarks.gepa_simulated speed
"""

import asyncio
import json
import multiprocessing
import random
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

import clawloop
from clawloop.core.digest import seed_from
from tests.world import World, scripted, true_reward, world_config

ACCURACY = 0.7
TEST_CALLS = 132
"""clawloop's two tests, margin included. Neither side's tests count against the budget for learning."""
BUDGETS = (250, 500, 1000, 2000)
GRIDS = {
    "gepa": {
        "reflection_minibatch_size": [3, 6, 12, 24],
        "candidate_selection_strategy": ["pareto", "current_best"],
        "proposals": [1, 4],
        "cache_evaluation": [False, True],
    },
    "clawloop": {"episodes_per_iter": [8, 12, 16, 24, 32]},
}
BEST = {
    "gepa": {"reflection_minibatch_size": 3, "candidate_selection_strategy": "pareto"},
    "clawloop": {"episodes_per_iter": 16},
}
"""The highest mean score over the budgets in `tune`."""
FASTEST = {"gepa": {"reflection_minibatch_size": 64}, "clawloop": {"episodes_per_iter": 64}}
"""Batches that fill every slot: more episodes a second, and less learned from each."""


class SharedReflector(World):
    """For each kind of failure that it is shown, it offers the right rule or else a useless or harmful one.

    It answers each learner in that learner's format, and tells both exactly as much.
    """

    def respond(self, body: dict) -> str:
        if body["model"] == "task":
            return super().respond(body)
        report = body["messages"][-1]["content"]
        self.asked["reflections"] += 1
        luck = random.Random(seed_from(self.seed, self.asked["reflections"]))
        is_gepa = len(body["messages"]) == 1
        prompt = (
            report.split("```")[1] if is_gepa else "\n".join(re.findall(r"^\[r\d+\].*", report, re.MULTILINE))
        )
        ideas = [
            f"Follow rule {kind}."
            if luck.random() < ACCURACY
            else f"{luck.choice(['Useless', 'Harmful'])} advice {luck.random()}."
            for kind in dict.fromkeys(re.findall(r"It needed rule (\d)", report))
            if f"Follow rule {kind}" not in prompt
        ]
        if is_gepa:
            return "\n".join(["```", prompt.strip(), *ideas, "```"])
        return json.dumps({"edits": [{"op": "add", "text": idea} for idea in ideas]})


def run(side: str, seed: int, calls: int, settings: dict, delay: float = 0.0) -> dict:
    world = SharedReflector(seed)
    with scripted(world.respond, delay), TemporaryDirectory() as folder:
        base = world_config(seed=seed, system_prompt="Answer.", max_concurrency=64, output_dir=folder)
        if side == "gepa":
            from benchmarks.gepa_side import run_gepa

            started = time.perf_counter()
            figures = asyncio.run(run_gepa(clawloop.TrainConfig(**base), calls, **settings))
        else:
            limits = {"n_iterations": calls, "budget": {"max_calls": calls + TEST_CALLS}}
            config = clawloop.TrainConfig(**base, **settings, **limits, playbook={"max_examples": 0})
            started = time.perf_counter()
            result = clawloop.train(config, on_event=lambda event: None)
            figures = {"prompt": clawloop.load(folder).playbook.text, "episodes": result.episodes.total}
        seconds = time.perf_counter() - started
    return {
        "score": true_reward(figures["prompt"], world.failure_rate),
        "seconds": seconds,
        "episodes/s": figures["episodes"] / seconds,
        "MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def scores(side: str, seeds: range, calls: int, settings: dict) -> list[float]:
    return [run(side, seed, calls, settings)["score"] for seed in seeds]


def speed(side: str, calls: int, settings: dict) -> dict:
    """At 200 ms a call, each seed in a process of its own."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(run, side, seed, calls, settings, 0.2) for seed in range(4)]
        return {key: round(fmean(each.result()[key] for each in runs), 2) for key in runs[0].result()}


def main(part: str) -> None:
    for side, grid in GRIDS.items():
        if part == "tune":
            for values in product(*grid.values()):
                settings = dict(zip(grid, values, strict=True))
                means = [fmean(scores(side, range(100, 120), calls, settings)) for calls in BUDGETS]
                print(f"{fmean(means):.3f}", side, settings, *(f"{mean:.3f}" for mean in means))
        elif part == "score":
            for calls in BUDGETS:
                found = scores(side, range(50), calls, BEST[side])
                print(f"{side}, {calls} calls: {fmean(found):.3f} ± {stdev(found) / len(found) ** 0.5:.3f}")
        else:
            for calls, settings in product((1000, 2000), (BEST[side], FASTEST[side])):
                print(f"{side}, {calls} calls, {settings}: {speed(side, calls, settings)}")


if __name__ == "__main__":
    main(sys.argv[1])
