"""One run of a trial: trained and scored on val, and for the winner, scored on test."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from clawloop.config.budget import BudgetConfig
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.core.events import Event, Listener, Notice, Planned
from clawloop.core.files import make_private_folder, writing
from clawloop.envs.registry import spec_of
from clawloop.launch.splitting import new_splits
from clawloop.launch.training import train_into
from clawloop.llm.default_budget import default_budget
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.local import open_local_engine
from clawloop.runs.directory import RunDir
from clawloop.runs.layout import EMBEDDINGS, TASKS, is_run
from clawloop.runs.result import Result
from clawloop.runs.starting import starting_policy
from clawloop.runs.writer import InUse, lock
from clawloop.sweep.definition import Definition, Run
from clawloop.sweep.records import (
    Accounts,
    Amounts,
    RunScore,
    Trial,
    as_budget,
    caps_of,
    refuse_runaway,
    reserve,
    reserve_rest,
    settle,
    spent_in,
    take_over,
)

Bank = Callable[[Callable[[BudgetConfig, Accounts], Amounts]], Awaitable[Amounts]]
"""Applies a change to the study's accounts, in one transaction."""

MAX_ERROR_SHARE = 0.2
"""The largest share of errored val episodes in a ranked run. Errors are left out of its score."""

_FINISHED = ("completed", "budget_exhausted")


async def check_machine(definition: Definition) -> None:
    """Raise `ConfigError` if a key or input file is missing here, since every trial would then fail."""
    checked = set()
    for params in definition.probes():
        for run in definition.first_runs:
            setup = definition.setup(params, run)
            config, models = setup.config, setup.clients()
            starting_policy(config)
            connections = [(each.provider, each.api_base, each.model) for each in models.values()]
            if (
                needs := digest(config.env_type, config.env_config, str(config.splits), connections)
            ) in checked:
                continue
            checked.add(needs)
            async with open_clients(models, Ledger(config.budget)) as clients:
                if spec_of(setup.builder).dry_run_safe:  # any other may be slow or costly to build
                    async with open_local_engine(setup.builder, config, clients, Path()) as engine:
                        new_splits(setup, engine.tasks, config.playbook.start_from)


async def score_run(
    definition: Definition, trial: Trial, run: Run, emit: Listener, bank: Bank | None
) -> RunScore:
    """Train and score one run within its share of the budget. With no `bank`, it is a dry run."""
    config = definition.setup(trial.params, run).config

    def relay(event: Event) -> None:
        if isinstance(event, Planned) and (trial.number or trial.split == "test"):
            return  # only the first trial's plans are shown
        if isinstance(event, Notice):
            emit(Notice("\n".join(f"  [{trial.number}: {run}] {line}" for line in event.text.splitlines())))
        elif not str(event):  # what moves the progress bar
            emit(event)

    async def train(
        config: TrainConfig, split: Literal["val", "test"], lender: RunDir | None = None
    ) -> Result:
        result = Result(split=split)
        try:
            await train_into(
                result, config, dry_run=not bank, resume=bool(bank), emit=relay, vectors_from=lender
            )
        except ConfigError as error:
            raise ConfigError(*(_of_the_sweep(problem, definition) for problem in error.problems)) from error
        if result.status == "failed":
            raise RunFailed(f"{run}: {result.message}")
        return result

    if bank is None:
        return _score(run, await train(config, trial.split))
    *earlier, folder = (Path(each, str(run)) for each in trial.folders)
    config.output_dir = str(folder)
    account, default = _account_of(folder), default_budget(config)
    source = next(filter(is_run, reversed(earlier)), None)
    is_abandoned = source is not None and not _is_held(source)  # else its worker may wake, and spend more
    result = await in_thread(_prepare_folder, folder, source)
    lender = await in_thread(_with_most_vectors, folder.parent.parent)
    if source and is_abandoned:
        await bank(lambda _, accounts: take_over(accounts, account, _account_of(source)))

    def for_training(total: BudgetConfig, accounts: Accounts) -> Amounts:
        if default and trial.split == "val":
            refuse_runaway(default, accounts)
        tests = len(definition.runs) * (trial.split == "val")
        kept = {name: tests * cap for name, cap in caps_of(definition.share).items()}
        return reserve(total, accounts, account, caps_of(config.budget), kept)

    def for_test(total: BudgetConfig, accounts: Accounts) -> Amounts:
        doubled = {name: 2 * cap for name, cap in caps_of(config.budget).items()}  # if it is the run's own
        return doubled | reserve_rest(total, accounts, account, len(definition.runs) - len(trial.runs))

    async def paid(config: TrainConfig, split: Literal["val", "test"]) -> Result:
        caps = await bank(for_training if split == "val" else for_test)
        try:
            return await train(config.model_copy(update={"budget": as_budget(caps)}), split, lender)
        finally:
            if not is_cancelled():  # the next attempt takes over the reservation
                spent = await in_thread(spent_in, folder)
                await bank(lambda _, accounts: settle(accounts, account, spent))

    if trial.split == "val":
        return _score(run, await paid(config, "val"))
    if result is None or (result.split == "val" and result.status not in _FINISHED):
        result = await paid(config, "val")
    # The ranked agent is tested with no more learning.
    return _score(run, await paid(config.model_copy(update={"n_iterations": result.iterations}), "test"))


def is_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


def _of_the_sweep(problem: str, definition: Definition) -> str:
    """Return a run's budget problem, with what it means for the whole sweep's budget."""
    if not (problem.startswith("budget.") and caps_of(definition.share)):
        return problem
    return f"{problem}. That is for one run, so the sweep needs {definition.shares:,} times as much"


def _account_of(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def _with_most_vectors(home: Path) -> RunDir | None:
    """Return the run on this machine that has embedded the most, since every trial has the same rows."""
    begun = (file.with_name(EMBEDDINGS) for file in home.glob(f"*/[!.]*/{TASKS}"))
    sizes = {file.parent: file.stat().st_size for file in begun if file.is_file()}
    return RunDir(max(sizes, key=sizes.__getitem__)) if any(sizes.values()) else None


def _is_held(folder: Path) -> bool:
    try:
        with lock(folder, "output_dir"):
            return False
    except InUse:
        return True


def _prepare_folder(folder: Path, source: Path | None) -> Result | None:
    """Copy any earlier attempt on this machine to resume from, in case its worker is only paused."""
    with writing(folder.parent):
        make_private_folder(folder.parent.parent)
        make_private_folder(folder.parent)
    if source is None:
        return None
    temporary = folder.with_name(f".{folder.name}.tmp")
    shutil.copytree(source, temporary, ignore=shutil.ignore_patterns(".*"))
    return RunDir(temporary.rename(folder)).result()


def _score(run: Run, result: Result) -> RunScore:
    baseline, final = result.baseline, result.final
    if result.partial or not (baseline and final) or baseline.reward is None or final.reward is None:
        raise RunFailed(f"{run}: {result.message}")
    if result.split == "val" and final.errors > MAX_ERROR_SHARE * (final.n + final.errors):
        raise RunFailed(
            f"{run}: {final.errors} val episodes errored, too many to rank it; see {result.run_dir}"
        )
    if result.split == "val" and result.broken_limits:
        raise RunFailed(f"{run}: it is not ranked, since it breaks the limit {result.broken_limits[0]}")
    return RunScore(
        **run._asdict(),
        baseline=baseline.reward,
        final=final.reward,
        gain=result.gain,
        n=final.n,
        errors=final.errors,
        usage=result.usage,
        run_dir=result.run_dir,
    )
