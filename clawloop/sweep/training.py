"""One run of a trial: trained and scored on val, and for the winner, scored on test."""

import shutil
from pathlib import Path
from typing import Literal

from clawloop.config.budget import BudgetConfig
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import digest
from clawloop.core.errors import RunFailed
from clawloop.core.events import Event, Listener, Notice, Planned
from clawloop.envs.registry import spec_of
from clawloop.launch.splitting import new_splits
from clawloop.launch.training import train_into
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.local import open_local_engine
from clawloop.runs.directory import RunDir, is_run
from clawloop.runs.result import Result
from clawloop.runs.starting import starting_playbook
from clawloop.sweep.definition import Definition, Run
from clawloop.sweep.records import RunScore, Trial

MAX_ERROR_SHARE = 0.2
"""Errors are left out of a score, so with more of them a config could win by failing on the hard tasks."""

_FINISHED = ("completed", "budget_exhausted")


async def check_machine(definition: Definition) -> None:
    """Raise `ConfigError` if a key or input file is missing here, since every trial would then fail."""
    checked = set()
    for params in definition.probes():
        for run in definition.first_runs:
            setup = definition.setup(params, run)
            config, models = setup.config, setup.clients()
            starting_playbook(config.playbook)
            connections = [(each.provider, each.api_base, each.model) for each in models.values()]
            if (
                needs := digest(config.env_type, config.env_config, str(config.splits), connections)
            ) in checked:
                continue
            checked.add(needs)
            async with open_clients(models, Ledger(config.budget)) as clients:
                if spec_of(setup.builder).dry_run_safe:  # any other may be slow or costly to build
                    async with open_local_engine(setup.builder, config, clients, Path()) as engine:
                        new_splits(setup, engine.tasks)


async def score_run(
    definition: Definition, trial: Trial, run: Run, emit: Listener, *, dry_run: bool = False
) -> RunScore:
    config = definition.setup(trial.params, run).config

    def relay(event: Event) -> None:
        if isinstance(event, Planned) and (trial.number or trial.split == "test"):
            return  # only the first trial's plans are shown
        if isinstance(event, Notice):
            emit(Notice("\n".join(f"  [{trial.number}: {run}] {line}" for line in event.text.splitlines())))
        elif not str(event):  # what moves the progress bar
            emit(event)

    async def train(config: TrainConfig, split: Literal["val", "test"]) -> Result:
        result = Result(split=split)
        await train_into(result, config, dry_run=dry_run, resume=not dry_run, emit=relay)
        if result.status == "failed":
            raise RunFailed(f"{run}: {result.message}")
        return result

    if dry_run:
        return _score(run, await train(config, trial.split))
    *earlier, folder = (Path(each, str(run)) for each in trial.folders)
    config.output_dir = str(folder)
    result = await in_thread(_copy_earlier_attempt, earlier, folder)
    if trial.split == "val":
        return _score(run, await train(config, "val"))
    if result is None or (result.split == "val" and result.status not in _FINISHED):
        result = await train(config, "val")
    # Test the ranked agent with no more learning. Double the budget, which training may have spent.
    caps = {name: cap and 2 * cap for name, cap in config.budget}
    update = {"n_iterations": result.iterations, "budget": BudgetConfig(**caps)}
    return _score(run, await train(config.model_copy(update=update), "test"))


def _copy_earlier_attempt(earlier: list[Path], folder: Path) -> Result | None:
    """Resume from an earlier attempt on this machine; from a copy, in case its worker is only paused."""
    if (source := next(filter(is_run, reversed(earlier)), None)) is None:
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
