"""GRPO on a CPU beside TRL: step rate, peak memory, and the time to a held-out reward of 0.6.

pip install trl; python -m benchmarks.weights_cpu [--seeds 0 1 2] [--steps 8] [--folder DIR]

clawloop takes its default type, and TRL runs in each of --precisions. Ratios are to the first of those.
The first seed is also timed with no group skipped. What --folder already holds is not run again, so
the work can be done in pieces.
"""

import argparse
import asyncio
import json
import math
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from benchmarks.weights_sides import OURS, PRECISIONS, TRL, UNSKIPPED, Job, Timing, measure, reward_of
from clawloop import LLMClientConfig
from clawloop.envs.math.tasks import generate
from clawloop.llm.local.backend import LocalBackend
from clawloop.llm.protocol import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 20
TASKS_PER_STEP = 4
HELD_OUT = 64
GOAL = 0.6


def tasks_of(seed: int, steps: int) -> tuple[list, list]:
    tasks = [
        (task.input, task.answer) for task in generate(["sums"], HELD_OUT + TASKS_PER_STEP * steps, seed)
    ]
    return tasks[HELD_OUT:], tasks[:HELD_OUT]


def time_sides(
    seed: int, steps: int, folder: Path, precisions: list[str], unskipped: bool
) -> dict[str, Timing]:
    job = Job(MODEL, "cpu", None, tasks_of(seed, steps)[0], steps, MAX_TOKENS, seed)
    timings = {side: measure(side, job, folder / side) for side in [OURS, UNSKIPPED][: 1 + unskipped]}
    for name in precisions:
        peer = replace(job, tasks=timings[OURS].tasks, dtype=PRECISIONS[name])
        timings[f"{TRL}, {name}"] = measure(TRL, peer, folder / f"{TRL}, {name}")
    return timings


async def held_out_curve(seed: int, steps: int, folder: Path) -> list[float]:
    """The greedy reward after each step, from step 0 until it reaches the goal. One scorer serves all."""
    if (stored := folder / "curve.json").exists():
        return json.loads(stored.read_text())
    backend = LocalBackend(
        LLMClientConfig(provider="local", model=MODEL, temperature=0, max_tokens=MAX_TOKENS)
    )

    async def reward(question: str, answer: str, adapter: Path | None) -> float:
        reply = await backend.complete(Request([{"role": "user", "content": question}], adapter=adapter))
        return reward_of(question, answer, reply.content, [], reply.finish_reason == "length")

    curve, adapter = [], None
    while len(curve) <= steps and max(curve, default=0) < GOAL:
        if (made := folder / f"adapter-{len(curve)}").exists():
            adapter = made
        curve.append(fmean(await asyncio.gather(*(reward(*task, adapter) for task in tasks_of(seed, 0)[1]))))
    await backend.close()
    stored.write_text(json.dumps(curve))
    return curve


def report(steps: int, folder: Path, timings: dict[int, dict[str, Timing]]) -> None:
    rows = {}
    for side in next(iter(timings.values())):
        runs = {seed: sides[side] for seed, sides in timings.items() if side in sides}
        to_goal = []
        for seed, run in runs.items():
            line = f"seed {seed}, {side}: " + " ".join(f"{seconds:.1f}" for seconds in run.seconds)
            line += f" s, {run.peak_bytes / 1e9:.2f} GB, beside {run.foreign_load:.2f} busy cores"
            if side != UNSKIPPED:
                curve = asyncio.run(held_out_curve(seed, steps, folder / str(seed) / side))
                to_goal.append(sum(run.seconds[: len(curve) - 1]) if curve[-1] >= GOAL else math.inf)
                line += "; held out " + " ".join(f"{reward:.2f}" for reward in curve)
            print(line, flush=True)
        step = median(fmean(run.seconds) for run in runs.values())
        rows[side] = (
            step,
            median(run.peak_bytes for run in runs.values()) / 1e9,
            median(to_goal or [math.nan]),
        )
    print(f"\nMedians over the seeds, {steps} steps each:")
    peer = next(row for side, row in rows.items() if side.startswith(TRL))
    for side, (step, peak, seconds) in rows.items():
        line = f"{side:27} {step:5.1f} s a step ({peer[0] / step:.1f}x)  {peak:.2f} GB ({peak / peer[1]:.2f})"
        print(line if math.isnan(seconds) else f"{line}  {seconds:.0f} s to {GOAL} ({seconds / peer[2]:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--time-only", action="store_true", help="leave the scoring for a later call")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        timings = {
            seed: time_sides(
                seed,
                options.steps,
                folder / str(seed),
                options.precisions,
                unskipped=seed == options.seeds[0],
            )
            for seed in options.seeds
        }
        if not options.time_only:
            report(options.steps, folder, timings)


if __name__ == "__main__":
    main()
