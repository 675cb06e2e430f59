"""A whole sweep: its study made or resumed, worked on to the end, and the winner written out."""

import asyncio
import shlex
from contextlib import closing, suppress
from pathlib import Path

from clawloop.config.stored import to_yaml
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, require_extra
from clawloop.core.events import Listener, Notice
from clawloop.core.files import check_replaceable, make_private_folder, write_atomically, writing
from clawloop.core.imports import module_folders
from clawloop.core.messages import counted
from clawloop.launch.settling import uses_mocks
from clawloop.sweep.definition import Definition, input_digests
from clawloop.sweep.records import StudyState, SweepResult, Trial, caps_of, ranked, winner_of
from clawloop.sweep.training import check_machine, score_run

STUDY = "study.db"
RESULT = "sweep.json"

_SIGNS = (b"\n    dry_run_role: ", b"\noutput_dir: null\n", b"\nsweep: null\n")
"""Marks of a winning config that clawloop wrote: defaults that no person would spell out."""


def require_optuna() -> None:
    require_extra("sweep", "a sweep", "optuna", "psycopg")


async def sweep_into(
    result: SweepResult,
    definition: Definition,
    emit: Listener,
    *,
    storage: str | None,
    workers: int,
    resume: bool,
    retry_failed: bool,
) -> None:
    """Run a sweep, and fill in `result` with the trials so far, even if it is cancelled."""
    require_optuna()
    from clawloop.sweep.database import Database, DatabaseUnavailable
    from clawloop.sweep.study import Study
    from clawloop.sweep.worker import Worker

    _check_outputs(definition)
    result.dry_run = uses_mocks(definition.setup(definition.probes()[0], definition.runs[0]))
    with closing(Database(storage or Path(definition.home, STUDY), create=True)) as database:
        if workers:
            await check_machine(definition)
        definition.inputs = await in_thread(input_digests, definition)
        with writing(home := Path(definition.home)):
            make_private_folder(home)
        study = Study(database, definition.name)
        await in_thread(study.create, definition, resume, retry_failed)
        join = shlex.join(["clawloop", "worker", "--storage", str(database), "--study", definition.name])
        emit(Notice(f"{_plan(definition)}\nTo add a worker: {join}"))
        for key in definition.literal_keys:
            emit(Notice(f"{key}: a literal key is not stored; for other workers, write ${{oc.env:NAME}}."))
        try:
            if await Worker(study, emit).run_own_study(workers) == "stopped":
                result.status, result.message = "stopped", "a file named stop is in the working directory"
            state = await in_thread(study.state)
        except asyncio.CancelledError:
            result.status = "interrupted"
            with suppress(DatabaseUnavailable):
                _fill_result(result, await in_thread(study.state))
                _write(result, definition)
            raise
        _fill_result(result, state)
        _write(result, definition)


async def dry_run_into(result: SweepResult, definition: Definition, emit: Listener) -> None:
    """Run two points of the space and the better one's test, on mocks. Stores nothing."""
    result.dry_run = True
    emit(Notice(f"{_plan(definition)}\nA dry run tries two points with one seed, and stores nothing."))

    async def run(trial: Trial, listener: Listener = lambda event: None) -> Trial:
        emit(Notice(trial.describe_start()))
        for each in definition.first_runs:
            trial.runs.append(await score_run(definition, trial, each, listener, None))
        return trial

    first, *others = definition.probes()
    trials = [await run(Trial(number=0, params=first, state="completed"), emit)]
    trials += [await run(Trial(number=1, params=last, state="completed")) for last in others[-1:]]
    test = await run(ranked(trials)[0].model_copy(update={"split": "test", "runs": []}))
    _fill_result(result, StudyState(trials, test, done=True))


def _plan(definition: Definition) -> str:
    settings, runs = definition.settings, len(definition.runs)
    is_cut = settings.sampler == "grid" and settings.trials < settings.size
    how = f"the first of a grid of {settings.size:,}" if is_cut else settings.sampler
    caps = ", ".join(f"{name} {cap:,.10g}" for name, cap in caps_of(definition.share).items())
    budget = f" The budget is for the whole sweep, and each run gets {caps}." * bool(caps)
    return (
        f"Sweep: {settings.trials:,} trials ({how}) of {counted(runs, 'run')} each, ranked on val; "
        f"then the winner's test.{budget}"
    )


def _fill_result(result: SweepResult, state: StudyState) -> None:
    trials, test, _ = state
    result.trials = ranked(trials)
    result.winner = test if test and test.state == "completed" else None
    if result.status == "completed" and not result.winner:
        result.status = "failed"
        last_error = next((trial.error for trial in reversed(trials) if trial.error), None)
        result.message = (
            f"the winner's test failed: {test.error}"
            if test
            else f"every trial failed; the last error: {last_error}"
        )


def _check_outputs(definition: Definition) -> None:
    home = Path(definition.home)
    check_replaceable(home / RESULT, b'"best_configs":')
    for name in _best_names(definition):
        check_replaceable(home / name, *_SIGNS)


def _best_names(definition: Definition) -> list[str]:
    return ["best.yaml", *(f"best-{run.environment}.yaml" for run in definition.first_runs[1:])]


def _write(result: SweepResult, definition: Definition) -> None:
    home = Path(definition.home)
    if best := winner_of(result.trials):
        for name, run in zip(_best_names(definition), definition.first_runs, strict=True):
            config = definition.setup(best.params, run).config
            file = home / name
            write_atomically(file, [text := to_yaml(config, pinned=False).encode()])
            if definition.folder in module_folders([config.env_type, *(config.env_config or {}).values()]):
                # Only a config beside the user's modules finds them from any working directory.
                beside = Path(definition.folder, f"{definition.name}.{file.name}")
                with suppress(ConfigError):  # a file of the user's stays, and the one above is named
                    check_replaceable(beside, *_SIGNS)
                    write_atomically(file := beside, [text])
            result.best_configs.append(str(file))
    write_atomically(home / RESULT, [result.model_dump_json(indent=2).encode(), b"\n"])
