"""clawloop beside GEPA in a simulated world: true score against calls, then speed and memory.

pip install gepa==0.1.4
python -m benchmarks.gepa_simulated score [SIDE...]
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
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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
GEPA_GRID = {
    "reflection_minibatch_size": [3, 6, 12],
    "candidate_selection_strategy": ["pareto", "current_best"],
    "proposals": [1, 4],
}
GRIDS = {
    "gepa": GEPA_GRID,
    "gepa on part of val": GEPA_GRID | {"val": [10, 20]},
    "clawloop": {"episodes_per_iter": [12, 16, 24, 32]},
}
SPEED_RUNS = [
    ("gepa", {}),
    (
        "gepa",
        {"reflection_minibatch_size": 3, "candidate_selection_strategy": "current_best", "proposals": 4},
    ),
    ("gepa", {"reflection_minibatch_size": 64}),
    ("clawloop", {}),
    ("clawloop", {"episodes_per_iter": 64}),
]
"""Defaults; the best score; batches that fill every slot, and teach less for each call."""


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
    with scripted(SharedReflector(seed).respond, delay), TemporaryDirectory() as folder:
        base = world_config(seed=seed, system_prompt="Answer.", max_concurrency=64, output_dir=folder)
        if side == "clawloop":
            limits = {"n_iterations": calls, "budget": {"max_calls": calls + TEST_CALLS}}
            config = clawloop.TrainConfig(**base, **settings, **limits, playbook={"max_examples": 0})
            started = time.perf_counter()
            result = clawloop.train(config, on_event=lambda event: None)
            figures = {"prompt": clawloop.load(folder).playbook.text, "episodes": result.episodes.total}
        else:
            from benchmarks.gepa_side import run_gepa

            started = time.perf_counter()
            figures = asyncio.run(
                run_gepa(clawloop.TrainConfig(**base), calls, cache_evaluation=True, **settings)
            )
        seconds = time.perf_counter() - started
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return figures | {"seconds": seconds, "episodes/s": figures["episodes"] / seconds, "MiB": memory}


def prompts_of(side: str, seed: int, budgets: Sequence[int], settings: dict) -> list[str]:
    """What is handed back at each budget. GEPA does not plan for its budget, so one run gives them all."""
    if side == "clawloop":
        return [run(side, seed, calls, settings)["prompt"] for calls in budgets]
    history = run(side, seed, max(budgets), settings)["history"]
    return [history[max(spent for spent in history if spent <= calls)] for calls in budgets]


def truth(prompt: str) -> float:
    return true_reward(prompt, World.failure_rate)


def tune(side: str) -> dict[int, dict]:
    """The best settings for each budget, on seeds of their own."""
    tried = []
    for values in product(*GRIDS[side].values()):
        settings = dict(zip(GRIDS[side], values, strict=True))
        runs = [prompts_of(side, seed, BUDGETS, settings) for seed in range(100, 115)]
        tried.append(([fmean(map(truth, prompts)) for prompts in zip(*runs, strict=True)], settings))
    return {
        calls: max(tried, key=lambda each: (round(each[0][n], 3), fmean(each[0])))[1]
        for n, calls in enumerate(BUDGETS)
    }


def score(side: str) -> None:
    for calls, settings in tune(side).items():
        prompts = [prompts_of(side, seed, [calls], settings)[0] for seed in range(50)]
        scores = [*map(truth, prompts)]
        print(
            f"{side}, {calls} calls: {fmean(scores):.3f} ± {stdev(scores) / len(scores) ** 0.5:.3f}; "
            f"{fmean('advice' in prompt for prompt in prompts):.0%} hold a useless or harmful line, "
            f"{fmean('Harmful' in prompt for prompt in prompts):.0%} a harmful one; {settings}"
        )


def speed(side: str, calls: int, settings: dict) -> dict:
    """At 200 ms a call, each seed in a process of its own."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [*pool.map(partial(run, side, calls=calls, settings=settings, delay=0.2), range(4))]
    return {key: round(fmean(each[key] for each in runs), 1) for key in ("seconds", "episodes/s", "MiB")}


if __name__ == "__main__":
    if sys.argv[1] == "score":
        for side in sys.argv[2:] or GRIDS:
            score(side)
    else:
        for side, settings in SPEED_RUNS:
            print(side, settings, speed(side, BUDGETS[-1], settings))
