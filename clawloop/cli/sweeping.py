"""Commands that search over configs."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

import typer

from clawloop.cli.arguments import AsJson, ConfigPath, DryRun, Overrides
from clawloop.cli.output import format_gain, progress, reporting, title_of
from clawloop.core.concurrency import run_blocking
from clawloop.core.messages import one_line, shorten
from clawloop.llm.local.torchrun import refuse_torchrun
from clawloop.sweep.records import MeanStd, SweepResult, Trial, describe_params

MAX_ROWS = 30


def summarise_sweep(result: SweepResult) -> str:
    lines = ["", title_of(result), *_leaderboard(result.trials)]
    if result.winner:
        lines += ["", *_test(result.winner)]
    lines.append("")
    for file in result.best_configs:
        lines.append(f"Best config{'' if result.winner else ' so far'}: clawloop run {shlex.quote(file)}")
    if any(trial.state == "failed" for trial in result.trials):
        lines.append("Tracebacks are in sweep.json. To run failed trials again: --resume --retry-failed")
    if result.status != "completed" and result.trials:
        lines.append("To go on: run it again with --resume")
    return "\n".join(lines).rstrip()


def _leaderboard(trials: list[Trial]) -> Iterator[str]:
    if not trials:
        return
    rows = [("rank", "trial", "val", "errors", "calls", "settings")]
    for rank, trial in enumerate(trials[:MAX_ROWS], 1):
        completed = trial.state == "completed"
        problem = f"  ({one_line(trial.error, 100)})" if trial.error else ""
        rows.append(
            (
                str(rank) if completed else "",
                str(trial.number),
                str(trial.score) if completed else trial.state,
                f"{sum(run.errors for run in trial.runs):,}",
                f"{sum(run.usage.calls for run in trial.runs):,}",
                shorten(describe_params(trial.params), 200) + problem,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, settings in rows:
        yield "  " + "  ".join([*map(str.rjust, cells, widths), settings])
    if len(trials) > MAX_ROWS:
        yield f"  and {len(trials) - MAX_ROWS:,} more in sweep.json"


def _test(winner: Trial) -> Iterator[str]:
    yield f"Trial {winner.number} on test, which decided nothing (+/- is the standard deviation over seeds):"
    for environment in dict.fromkeys(run.environment for run in winner.runs):
        runs = [run for run in winner.runs if run.environment == environment]
        before, after = MeanStd.of(run.baseline for run in runs), MeanStd.of(run.final for run in runs)
        yield f"  {environment}: {after}, from a baseline of {before}"
        for run in runs:
            gain = f", gain {format_gain(run.gain)}" if run.gain else ""
            where = f", in {run.run_dir}" if run.run_dir else ""
            yield f"    seed {run.seed}: {run.final:.3f} on {run.n:,} tasks{gain}{where}"


commands = typer.Typer()

_STORAGE = "postgresql://user@host/database, or sqlite:///file on one machine."
_ONE_WORKER_A_DEVICE = "start it by itself, and add a `clawloop worker` for each further device"


@commands.command()
def sweep(
    config: ConfigPath,
    overrides: Overrides = None,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help=f"{_STORAGE} Unset, SQLite in output_dir.")
    ] = None,
    study: Annotated[
        str | None, typer.Option(metavar="NAME", help="The study's name. Unset, the config file's name.")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=0, max=256, help="Trials at a time in this process. 0 leaves all to others.")
    ] = 1,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the existing study.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="With --resume, run its failed trials again.")
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Search for the best settings. The config's `sweep` section lists them; only the winner is tested.

    Example: clawloop sweep config.yaml sweep.max_trials=20 --workers 4
    """
    from clawloop.sweep.definition import read_definition
    from clawloop.sweep.records import SweepResult
    from clawloop.sweep.search import dry_run_into, sweep_into

    refuse_torchrun("sweep", _ONE_WORKER_A_DEVICE)
    with redirect_stdout(sys.stderr):  # loading imports the user's modules
        definition = read_definition(config, overrides or [], study)
    result = SweepResult()
    search = partial(sweep_into, storage=storage, workers=workers, resume=resume, retry_failed=retry_failed)
    with reporting(result, summarise_sweep, as_json) as emit:
        run_blocking((dry_run_into if dry_run else search)(result, definition, emit))


@commands.command()
def worker(
    storage: Annotated[str, typer.Option(metavar="URL", help=_STORAGE)],
    study: Annotated[
        str, typer.Option(metavar="NAME", help="The study's name, as `clawloop sweep` printed it.")
    ],
) -> None:
    """Run trials of a sweep. It ends with the sweep, or once a file named stop appears here.

    Example: clawloop worker --storage postgresql://me@db/sweeps --study tickets
    """
    from clawloop.sweep.search import require_optuna

    refuse_torchrun("worker", _ONE_WORKER_A_DEVICE)
    require_optuna()
    from clawloop.sweep.worker import work_on

    with progress() as emit:
        ending = run_blocking(work_on(storage, study, emit))
    print(f"The study {study} is done." if ending == "done" else "Stopped: a file named stop is here.")
