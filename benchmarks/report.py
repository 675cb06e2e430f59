"""What a report costs as a run grows, beside merely parsing the same journals.

python -m benchmarks.report
"""

import shutil
import sys
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.loop import timed
from tests.commands import CLAWLOOP

STEPS = 10
FILLER = "word " * 400
PARSE = "import json, sys\nfor name in sys.argv[1:]:\n    for line in open(name, 'rb'): json.loads(line)"


def simulate(run: Path, episodes: int) -> None:
    """A run in the simulated world, with 2 kB added to every transcript."""
    from tests.world import World, train_in

    settings = {"n_iterations": STEPS, "episodes_per_iter": episodes // STEPS, "output_dir": str(run)}
    train_in(World().respond, events=deque(maxlen=0), **settings)
    journal = run / "episodes.jsonl"
    with journal.open() as short, (run / "long").open("w") as long:
        long.writelines(line.replace('"content": "Task', f'"content": "{FILLER}Task') for line in short)
    (run / "long").replace(journal)


def seconds_to_open(file: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        started = time.perf_counter()
        page.goto(file.as_uri())
        return time.perf_counter() - started


def main() -> None:
    for episodes in (5_000, 50_000):
        # A child's peak memory starts at its parent's, so this process does no heavy work itself.
        with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:
            run = Path(folder)
            apart.submit(simulate, run, episodes).result()
            journals = [str(run / name) for name in ("episodes.jsonl", "calls.jsonl")]
            reports = [timed([*CLAWLOOP, "report", folder]) for _ in range(3)]
            parse = median(timed([sys.executable, "-c", PARSE, *journals])[0] for _ in range(3))
            seconds, page = median(seconds for seconds, _ in reports), run / "report.html"
            opening = apart.submit(seconds_to_open, page).result()
            print(
                f"{episodes:,} train episodes, {Path(journals[0]).stat().st_size / 1e6:.0f} MB: "
                f"{seconds:.2f} s ({seconds / parse:.1f} times parsing), {reports[0][1]:.0f} MiB, "
                f"a page of {page.stat().st_size / 1e3:.0f} kB that opens in {opening:.2f} s"
            )


if __name__ == "__main__":
    main()
