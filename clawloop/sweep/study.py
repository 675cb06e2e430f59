"""A study's queue of trials, and Optuna's sampling and pruning of them.

Every method of `Study` is one transaction, and may raise `DatabaseUnavailable`.

Optuna's heartbeat is not used: it stops at its first failed write, and after an outage it fails every
running trial. Here a lease expires only when another worker has seen no heartbeat while the database
was up, so neither an outage nor a wrong clock loses a trial.
"""

import json
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from clawloop.config.budget import BudgetConfig
from clawloop.config.sweep import Dimension, Range, label_of
from clawloop.core.digest import seed_from
from clawloop.core.errors import ConfigError, RunFailed, RunStopped, did_you_mean
from clawloop.sweep.database import Database, DatabaseUnavailable
from clawloop.sweep.definition import Definition, keep_shares, refuse_changes, refuse_edits
from clawloop.sweep.records import FORMAT, Accounts, Amounts, Params, State, StudyState, Trial, winner_of

STATES: dict[State, TrialState] = {
    "running": TrialState.RUNNING,
    "queued": TrialState.FAIL,  # this attempt is over, and the next is a trial of its own
    "completed": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}
TRIALS_BEFORE_PRUNING = 4
MAX_DRAWS = 100


def next_point(definition: Definition, trials: Sequence[Trial]) -> Params:
    """Return an untried point. Seeded by trial number, so every worker would sample the same one."""
    settings = definition.settings
    if settings.sampler == "grid":
        return definition.grid_point(len(trials))
    taken = {label_of(trial.params) for trial in trials}
    seed = seed_from(definition.seed, len(trials)) % 2**32
    study = _replay(definition, trials if settings.sampler == "tpe" else [])
    study.sampler = random_sampler = optuna.samplers.RandomSampler(seed)
    if settings.sampler == "tpe":
        study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    for _ in range(MAX_DRAWS):
        drawn = study.ask(_distributions(definition)).params
        params = {key: _from_optuna(drawn[key], dimension) for key, dimension in settings.space.items()}
        if label_of(params) not in taken or settings.size == math.inf:
            return params
        study.sampler = random_sampler
    return next(p for p in map(definition.grid_point, range(len(trials) + 1)) if label_of(p) not in taken)


def should_prune(definition: Definition, trial: Trial, trials: Sequence[Trial]) -> bool:
    study, now = _replay(definition, trials), as_optuna(definition, trial)
    step = len(trial.runs) - 1
    # The pruner uses a trial's best step; only the latest is comparable, so drop the others.
    now.intermediate_values = {step: now.intermediate_values[step]}
    return optuna.pruners.MedianPruner(n_startup_trials=TRIALS_BEFORE_PRUNING).prune(study, now)


def as_optuna(definition: Definition, trial: Trial) -> FrozenTrial:
    space, finals = definition.settings.space, [run.final for run in trial.runs]
    return optuna.trial.create_trial(
        state=STATES[trial.state],
        value=trial.score.mean if trial.state == "completed" else None,
        params={k: v if isinstance(space[k], Range) else label_of(v) for k, v in trial.params.items()},
        distributions=_distributions(definition),
        intermediate_values={step: fmean(finals[: step + 1]) for step in range(len(finals))},
    )


def _replay(definition: Definition, trials: Sequence[Trial]) -> optuna.Study:
    """Return an in-memory study with one trial per point, so retries and redraws do not bias the sampler."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.add_trials(as_optuna(definition, trial) for trial in trials)
    return study


def _distributions(definition: Definition) -> dict[str, BaseDistribution]:
    return {key: _distribution(dimension) for key, dimension in definition.settings.space.items()}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution(list(map(label_of, dimension)))
    low, high = dimension.ends
    if dimension.is_whole:
        return IntDistribution(int(low), int(high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(low, high, dimension.log, dimension.step)


def _from_optuna(value: Any, dimension: Dimension) -> Any:
    if not isinstance(dimension, Range):
        return json.loads(value)
    return dimension[round((value - dimension.low) / dimension.step)] if dimension.step else value


MISSED_BEATS = 4

_RECORD = "clawloop"
_ACCOUNTS = "clawloop_accounts"
_BEAT = "clawloop_heartbeat"


class LeaseLost(RunStopped):
    """The lease expired, and the trial now belongs to another worker."""


@dataclass(frozen=True)
class Lease:
    id: int
    trial: Trial


class Study:
    definition: Definition
    """The sweep's definition, set by `create` or `join`."""

    def __init__(self, database: Database, name: str) -> None:
        self.database = database
        self._names = {"val": name, "test": f"{name}/test"}
        self._readers: dict[str, optuna.Study] = {}
        self._watched: dict[object, tuple[object, float]] = {}
        self._lock = threading.Lock()

    def create(self, definition: Definition, resume: bool, retry_failed: bool) -> None:
        """Create the study, or with `resume`, continue the existing one."""
        with self._transaction() as storage:
            if self._exists(storage):
                if not resume:
                    raise ConfigError(
                        f"{self.database} already holds the study {definition.name}; add --resume to go "
                        "on, or name another with --study"
                    )
                earlier, trials = self._read_definition(storage), self._latest(storage, "val")
                # While every trial has failed, allow the budget and the input files to be fixed.
                has_runs = any(trial.runs or trial.state != "failed" for trial in trials)
                if has_runs or earlier.budget is None:
                    keep_shares(earlier, definition)
                definition.revision = earlier.revision
                refuse_changes(earlier, definition, has_runs=has_runs)
                definition.id = earlier.id
                if has_runs:
                    refuse_edits(earlier.inputs, definition.inputs)
                    definition.inputs |= earlier.inputs
            elif any(Path(definition.home).glob("trial-*")):
                raise ConfigError(f"output_dir: {definition.home} has another study's trials; name another")
            else:
                for name in self._names.values():
                    storage.create_new_study([StudyDirection.MAXIMIZE], name)
            self.definition = definition
            storage.set_study_user_attr(self._id(storage, "val"), _RECORD, definition.stored())
            for split in ("val", "test") if retry_failed else ("test",):
                for trial in self._latest(storage, split):
                    if trial.state == "failed":
                        self._add(storage, trial.model_copy(update={"state": "queued", "lapses": 0}))

    def join(self) -> None:
        with self._transaction() as storage:
            if not self._exists(storage):
                names = [each.study_name for each in storage.get_all_studies() if _RECORD in each.user_attrs]
                remedy = did_you_mean(self._names["val"], names) if names else "run `clawloop sweep` first"
                raise ConfigError(f"--study: {self.database} has no study {self._names['val']!r}; {remedy}")
            self.definition = self._read_definition(storage)

    def state(self) -> StudyState:
        with self._transaction() as storage:
            return self._state(storage)

    def claim(self, home: Path) -> Lease | Literal["wait", "done"]:
        with self._transaction() as storage:
            trials, test, done = self._state(storage)
            if done:
                return "done"
            if (trial := test or self._next_trial(trials)) is None or trial.state != "queued":
                return "wait"
            # The worker that has the winner's runs has priority: any other would have to train them again.
            has_runs = any(Path(folder).is_dir() for folder in trial.folders)
            if test and not has_runs and not self._has_expired("winner", (test.number, test.attempt)):
                return "wait"
            attempt = trial.attempt + 1
            name = f"{'winner' if test else 'trial'}-{trial.number}" + (f".{attempt}" if attempt > 1 else "")
            claimed = {"state": "running", "attempt": attempt, "folders": [*trial.folders, str(home / name)]}
            worker = {"worker": f"{socket.gethostname()}:{os.getpid()}", "error": None, "traceback": None}
            trial = trial.model_copy(update=claimed | worker, deep=True)
            return Lease(self._add(storage, trial), trial)

    def beat(self, lease: Lease) -> None:
        with self._resetting_watch(), self.database.transaction(exclusive=False) as storage, _leased():
            storage.set_trial_user_attr(lease.id, _BEAT, secrets.token_hex(4))

    def save(self, lease: Lease) -> None:
        """Store the trial as it now is. Saving it twice, as after a lost reply, counts once."""
        with self._transaction() as storage, _leased():
            if storage.get_trial(lease.id).user_attrs[_RECORD] != lease.trial.model_dump(mode="json"):
                self._write(storage, lease.id, lease.trial)

    def should_prune(self, trial: Trial) -> bool:
        with self._transaction() as storage:
            return should_prune(self.definition, trial, self._latest(storage, "val"))

    def update_accounts(self, change: Callable[[BudgetConfig, Accounts], Amounts]) -> Amounts:
        """Call `change` with the sweep's budget and its runs' accounts, and store what it does to those."""
        with self._transaction() as storage:
            study = self._id(storage, "test")  # whose attributes no other transaction reads
            accounts = {**storage.get_study_user_attrs(study).get(_ACCOUNTS, {})}
            amounts = change(self._read_definition(storage).budget or BudgetConfig(), accounts)
            storage.set_study_user_attr(study, _ACCOUNTS, accounts)
            return amounts

    def _state(self, storage: RDBStorage) -> StudyState:
        settings, stored = self.definition.settings, self._read_definition(storage)
        for name in ("max_trials", "prune", "max_retries"):  # a resumed sweep may have changed them
            setattr(settings, name, getattr(stored.settings, name))
        if stored.share != self.definition.share:
            self.definition.documents, self.definition.budget = stored.documents, stored.budget
            self.definition.share = stored.share
        self._expire_leases(storage)
        trials = self._latest(storage, "val")
        if len(trials) < settings.trials or any(map(_is_open, trials)):
            return StudyState(trials, None, done=False)
        if (best := winner_of(trials)) is None:
            return StudyState(trials, None, done=True)
        untested = Trial(
            number=best.number, params=best.params, split="test", state="queued", folders=best.folders
        )
        test = next((each for each in self._latest(storage, "test") if each.number == best.number), untested)
        return StudyState(trials, test, done=not _is_open(test))

    def _next_trial(self, trials: list[Trial]) -> Trial | None:
        queued = next((trial for trial in trials if trial.state == "queued"), None)
        if queued or len(trials) >= self.definition.settings.trials:
            return queued
        return Trial(number=len(trials), params=next_point(self.definition, trials), state="queued")

    def _expire_leases(self, storage: RDBStorage) -> None:
        for split in self._names:
            for stored in self._attempts(storage, split):
                beat = stored.user_attrs.get(_BEAT)
                if stored.state.is_finished() or not self._has_expired((split, stored.number), beat):
                    continue
                trial = Trial.model_validate(stored.user_attrs[_RECORD])
                trial.lapses += 1
                trial.state = "failed" if trial.lapses > self.definition.settings.max_retries else "queued"
                trial.error = f"the heartbeat of its worker {trial.worker} lapsed, in attempt {trial.attempt}"
                row = storage.get_trial_id_from_study_id_trial_number(self._id(storage, split), stored.number)
                self._write(storage, row, trial)

    def _has_expired(self, key: object, value: object) -> bool:
        """Whether this worker has seen `key` hold `value` for as long as a lease lasts."""
        now = time.monotonic()
        seen, since = self._watched.setdefault(key, (value, now))
        if seen != value:
            self._watched[key] = (value, since := now)
        return now - since > MISSED_BEATS * self.definition.settings.heartbeat_seconds

    def _add(self, storage: RDBStorage, trial: Trial) -> int:
        template = as_optuna(self.definition, trial)
        template.user_attrs = {_RECORD: trial.model_dump(mode="json")}
        return storage.create_new_trial(self._id(storage, trial.split), template)

    def _write(self, storage: RDBStorage, row: int, trial: Trial) -> None:
        mirror = as_optuna(self.definition, trial)
        storage.set_trial_user_attr(row, _RECORD, trial.model_dump(mode="json"))
        if (step := mirror.last_step) is not None:
            storage.set_trial_intermediate_value(row, step, mirror.intermediate_values[step])
        if trial.state != "running":
            storage.set_trial_state_values(row, STATES[trial.state], mirror.values)

    def _latest(self, storage: RDBStorage, split: str) -> list[Trial]:
        records = (stored.user_attrs[_RECORD] for stored in self._attempts(storage, split))
        return list(map(Trial.model_validate, {record["number"]: record for record in records}.values()))

    def _attempts(self, storage: RDBStorage, split: str) -> list[FrozenTrial]:
        if split not in self._readers:  # each keeps the finished trials, and reads only the rest
            name, sampler = self._names[split], optuna.samplers.RandomSampler(0)
            self._readers[split] = optuna.load_study(study_name=name, storage=storage, sampler=sampler)
        return [
            each for each in self._readers[split].get_trials(deepcopy=False) if _RECORD in each.user_attrs
        ]

    def _read_definition(self, storage: RDBStorage) -> Definition:
        stored = storage.get_study_user_attrs(self._id(storage, "val")).get(_RECORD)
        if not isinstance(stored, dict):
            raise ConfigError(f"--study: {self._names['val']} was not made by clawloop; name another")
        if stored["format"] > FORMAT:
            raise ConfigError(
                f"--study: written in format {stored['format']} by a newer clawloop; upgrade it"
            )
        return Definition.model_validate(stored)

    def _exists(self, storage: RDBStorage) -> bool:
        return any(each.study_name == self._names["val"] for each in storage.get_all_studies())

    def _id(self, storage: RDBStorage, split: str) -> int:
        try:
            return storage.get_study_id_from_name(self._names[split])
        except KeyError:
            raise RunFailed(f"the study {self._names[split]} was deleted from {self.database}") from None

    @contextmanager
    def _transaction(self) -> Iterator[RDBStorage]:
        with self._lock:
            try:
                asked = time.monotonic()
                with self._resetting_watch(), self.database.transaction() as storage:
                    waited = time.monotonic() - asked
                    if self._watched and waited > 2 * self.definition.settings.heartbeat_seconds:
                        self._watched.clear()  # the database stalled, which also blocked heartbeats
                    yield storage
            except BaseException:
                self._readers.clear()  # they may hold what was rolled back
                raise

    @contextmanager
    def _resetting_watch(self) -> Iterator[None]:
        try:
            yield
        except DatabaseUnavailable:
            self._watched.clear()
            raise


def _is_open(trial: Trial) -> bool:
    return trial.state in ("running", "queued")


@contextmanager
def _leased() -> Iterator[None]:
    try:
        yield
    except UpdateFinishedTrialError:
        raise LeaseLost("its heartbeat lapsed, so it is no longer this worker's") from None
