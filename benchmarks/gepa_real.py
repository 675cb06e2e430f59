"""clawloop beside GEPA on a real local model, with the same engine, splits and budget of calls.

pip install gepa==0.1.4
python -m benchmarks.gepa_real sums|cities gepa|clawloop SEED
"""

import asyncio
import json
import random
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import clawloop
from clawloop.presets import DEMO

CALLS = 130
"""For learning. Neither side's tests count."""
VAL, TEST = 24, 48
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Madrid", "Boston", "Vienna", "Nairobi", "Seoul", "Lisbon"]
ORDERS = [
    "Please send the {item} from our {origin} depot to {city}.",
    "I have moved from {origin} to {city}, so deliver the {item} to my new home.",
    "The {item} should go to {city}, not {origin}.",
    "Our office in {city} is waiting for the {item} that left {origin} on Monday.",
]


def cities_task(folder: Path) -> list[str]:
    """Name the destination in a message that holds two cities; graded by exact match."""
    rng, rows = random.Random(0), {}
    while len(rows) < 120:
        origin, city = rng.sample(CITIES, 2)
        rows[
            rng.choice(ORDERS).format(item=rng.choice(["lamp", "desk", "printer"]), origin=origin, city=city)
        ] = city
    file = folder / "orders.jsonl"
    file.write_text(
        "".join(json.dumps({"question": text, "answer": city}) + "\n" for text, city in rows.items())
    )
    prompt = "Which city is the order going to? Reply with the name of the city only."
    return ["env_type=dataset", "env_config=null", f"env_config.path={file}", f"system_prompt={prompt}"]


def run(task: str, side: str, seed: int) -> dict:
    with TemporaryDirectory() as folder:
        overrides = [f"seed={seed}", f"splits={{val: {VAL}, test: {TEST}}}", f"output_dir={folder}/run"]
        config = clawloop.load_config(
            DEMO, overrides + (cities_task(Path(folder)) if task == "cities" else [])
        )
        started = time.perf_counter()
        if side == "gepa":
            from benchmarks.gepa_side import run_gepa

            figures = asyncio.run(run_gepa(config, CALLS, reflection_minibatch_size=6))
        else:
            config.budget.max_calls, config.n_iterations = CALLS + round(2.2 * TEST), 100
            result = clawloop.train(config)
            tests = TEST * (1 + bool(result.edits.kept))
            figures = {
                "baseline": result.baseline.reward,
                "test": result.final.reward,
                "calls": result.usage.calls - tests,
            }
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return figures | {"seconds": round(time.perf_counter() - started), "MiB": round(memory)}


if __name__ == "__main__":
    task, side, seed = sys.argv[1:]
    print(task, side, seed, json.dumps(run(task, side, int(seed))))
