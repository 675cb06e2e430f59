"""The line of runs that `playbook.start_from` leads back through."""

from pathlib import Path

from clawloop.runs.directory import RunDir, RunSummary
from clawloop.runs.journal import read_records
from clawloop.runs.layout import TASKS, is_run


def line_to(start: str | Path | None, seen: tuple[Path, ...] = ()) -> list[RunSummary]:
    """Return the run that holds `start`, after those that it started from. Empty if no run holds it."""
    if not start:
        return []
    folder = Path(start).resolve()
    folder = folder.parent if folder.suffix.lower() == ".json" and folder.is_file() else folder
    if folder in seen or not is_run(folder):
        return []
    run = RunDir(folder)
    return [*line_before(run, seen), summary_of(run)]


def line_before(run: RunDir, seen: tuple[Path, ...] = ()) -> list[RunSummary]:
    """Return the runs that this one started from, oldest first. The first releases stored none."""
    return run.manifest.earlier_runs or line_to(run.settings().start_from, (*seen, run.path.resolve()))


def summary_of(run: RunDir) -> RunSummary:
    summary = RunSummary(name=run.path.resolve().name, tasks=sum(1 for _ in read_records(run.path / TASKS)))
    if (result := run.result()) and result.baseline and result.final:
        summary.baseline, summary.final = result.baseline.reward, result.final.reward
        summary.tested, summary.gain = result.final.n, result.gain
    return summary
