"""What reserving each call's worst cost does to throughput, at 64 in flight.

python -m benchmarks.budget
"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import clawloop
from benchmarks.slow_model import slow_model

DELAY = 0.2
CONCURRENCY = 64
EPISODES = 1920
REPEATS = 3
PRICES = {"input_price": 1, "output_price": 10}
SIDES = {
    "no price, no budget": ({}, {}),
    "the default limit": (PRICES, {}),
    "max_usd 1000": (PRICES, {"max_usd": 1000}),
    "max_usd 20": (PRICES, {"max_usd": 20}),
    "max_usd 1": (PRICES, {"max_usd": 1}),
}


def rate(url: str, rows: Path, prices: dict, budget: dict) -> float:
    """Return the episodes a second of one evaluation, which costs $0.12."""
    config = clawloop.TrainConfig(
        env_type="dataset",
        env_config={"path": str(rows)},
        llm_clients={"task": {"model": "m", "api_base": url, **prices}},
        max_concurrency=CONCURRENCY,
        budget=budget,
    )
    started = time.perf_counter()
    assert clawloop.evaluate(config, split="all", on_event=lambda event: None).n == EPISODES
    return EPISODES / (time.perf_counter() - started)


def main() -> None:
    with slow_model(DELAY) as url, TemporaryDirectory() as folder:
        rows = Path(folder, "rows.csv")
        rows.write_text("question,answer\n" + "".join(f"question {n},yes\n" for n in range(EPISODES)))
        rate(url, rows, {}, {})  # pays for the imports
        rounds = [[rate(url, rows, *side) for side in SIDES.values()] for _ in range(REPEATS)]
    print(f"Episodes a second, of {CONCURRENCY / DELAY:.0f} possible; medians of {REPEATS}")
    for name, rates in zip(SIDES, zip(*rounds, strict=True), strict=True):
        print(f"  {name:<22}{median(rates):6.1f}")


if __name__ == "__main__":
    main()
