"""What a study stores of a trial, what a sweep returns, and how its budget is divided among runs."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from pydantic import Field, JsonValue

from clawloop.config.budget import BudgetConfig
from clawloop.config.sweep import label_of
from clawloop.core.episode import Usage
from clawloop.core.errors import RunFailed
from clawloop.core.stats import means_by
from clawloop.llm.ledger import Ledger
from clawloop.runs.journal import read_records
from clawloop.runs.layout import CALLS
from clawloop.runs.result import Gain, Stored

FORMAT = 1
"""Version of a study's attributes and of sweep.json."""

Params = dict[str, JsonValue]
State = Literal["running", "queued", "completed", "pruned", "failed"]


class MeanStd(NamedTuple):
    mean: float
    deviation: float | None
    """The standard deviation over seeds, where there are several."""

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.deviation is None else f" +/- {self.deviation:.3f}")

    @classmethod
    def of(cls, values: Iterable[float]) -> "MeanStd":
        sample = list(values)
        return cls(fmean(sample), stdev(sample) if len(sample) > 1 else None)


class RunScore(Stored):
    """The score of one environment with one seed."""

    environment: str
    seed: int
    baseline: float
    final: float
    gain: Gain | None
    n: int
    errors: int
    usage: Usage
    run_dir: str | None
    """The run directory, on the machine that ran it."""


class Trial(Stored):
    """One attempt at one point. Each attempt is an Optuna trial, and only the last one counts."""

    number: int
    params: Params
    split: Literal["val", "test"] = "val"
    """The split that it is scored on. Only the winner is scored on test."""
    state: State = "running"
    attempt: int = 0
    lapses: int = 0
    worker: str | None = None
    folders: list[str] = Field(default_factory=list)
    """The folder of each attempt so far, ending with this one's."""
    runs: list[RunScore] = Field(default_factory=list)
    error: str | None = None
    traceback: str | None = None

    @property
    def name(self) -> str:
        return f"Trial {self.number}" if self.split == "val" else f"Test of trial {self.number}"

    @property
    def score(self) -> MeanStd:
        """The mean over seeds, with every environment weighted equally."""
        return MeanStd.of(means_by((run.seed, run.final) for run in self.runs).values())

    @property
    def least_score(self) -> float:
        """The score with each error as a failure, so that no trial wins by breaking on the hard tasks."""
        least = ((run.seed, min(run.final, run.final * run.n / (run.n + run.errors))) for run in self.runs)
        return fmean(means_by(least).values())

    def describe_start(self) -> str:
        again = f", attempt {self.attempt}" if self.attempt > 1 else ""
        return f"{self.name}{again}: {describe_params(self.params)}"

    def describe_end(self) -> str:
        if self.state == "queued":
            return f"{self.name} is back in the queue" + (f": {self.error}." if self.error else ".")
        if self.state == "failed":
            return f"{self.name} failed: {self.error}"
        return f"{self.name} {self.state}: {self.split} {self.score.mean:.3f}"


class StudyState(NamedTuple):
    trials: list[Trial]
    test: Trial | None
    """The winner's test run, once every trial has ended."""
    done: bool


def describe_params(params: Params) -> str:
    shown = {key: f"{v:.4g}" if isinstance(v, float) else label_of(v) for key, v in params.items()}
    return " ".join(f"{key}={text}" for key, text in shown.items())


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Return completed trials from best to worst, then the rest. Ties go to the earlier trial."""
    return sorted(
        trials, key=lambda t: (0, -t.least_score, t.number) if t.state == "completed" else (1, 0.0, t.number)
    )


def winner_of(trials: Iterable[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.state == "completed"), None)


class SweepResult(Stored):
    format: int = FORMAT
    status: Literal["completed", "stopped", "interrupted", "failed"] = "completed"
    message: str | None = None
    dry_run: bool = False
    trials: list[Trial] = Field(default_factory=list)
    """The trials, ranked on val."""
    winner: Trial | None = None
    """The best trial again, with its scores on test."""
    best_configs: list[str] = Field(default_factory=list)
    """The best config's files, one for each environment."""


Amounts = dict[str, float]
"""Amounts by the name of a budget cap."""
Accounts = dict[str, Amounts]
"""What each run has spent or reserved, by its folder."""

_WHOLE = ("max_calls", "max_tokens")
_ROUNDING = 1 + 1e-9


def caps_of(budget: BudgetConfig) -> Amounts:
    return {name: cap for name, cap in budget if cap is not None}


def as_budget(amounts: Amounts) -> BudgetConfig:
    caps = {name: max(1, math.floor(cap)) if name in _WHOLE else cap for name, cap in amounts.items()}
    return BudgetConfig.model_validate(caps)


def share_of(total: BudgetConfig, shares: int) -> BudgetConfig:
    return as_budget({name: cap / shares for name, cap in caps_of(total).items()})


def left_of(total: BudgetConfig, accounts: Accounts) -> Amounts:
    return {
        name: cap - sum(account.get(name, 0) for account in accounts.values())
        for name, cap in caps_of(total).items()
    }


def reserve(total: BudgetConfig, accounts: Accounts, name: str, caps: Amounts, kept: Amounts) -> Amounts:
    """Open or raise an account to `caps`, or raise `RunFailed` if that would leave less than `kept`."""
    others = {each: account for each, account in accounts.items() if each != name}
    for key, left in left_of(total, others).items():
        if caps.get(key, 0) + kept.get(key, 0) > left * _ROUNDING:
            raise _spent(total, key)
    accounts[name] = caps
    return caps


def reserve_rest(total: BudgetConfig, accounts: Accounts, name: str, runs: int) -> Amounts:
    """Add to an account one of `runs` equal parts of all that is left."""
    caps = {}
    for key, left in left_of(total, accounts).items():
        caps[key] = accounts.get(name, {}).get(key, 0) + max(0, left) / runs
        if caps[key] < (1 if key in _WHOLE else 1e-9):
            raise _spent(total, key)
    accounts[name] = caps
    return caps


def take_over(accounts: Accounts, name: str, earlier: str) -> Amounts:
    """Move an account to the run that resumes from a copy of its directory, and so counts its calls."""
    return accounts.setdefault(name, accounts.pop(earlier, {}))


def settle(accounts: Accounts, name: str, spent: Amounts) -> Amounts:
    accounts[name] = spent
    return spent


def refuse_runaway(default: BudgetConfig, accounts: Accounts) -> None:
    """With no budget, raise `RunFailed` once the finished runs have cost a command's default limit."""
    for key, left in left_of(default, accounts).items():
        if left <= 0 and key != "max_calls":  # whose default is fitted to one run
            raise RunFailed(
                f"the sweep has spent the default budget.{key} ({getattr(default, key):,.15g}); "
                "set a larger one, and add --resume --retry-failed"
            )


def spent_in(run_dir: Path) -> Amounts:
    """Return what a run directory has cost, over all its invocations."""
    ledger = Ledger(BudgetConfig())
    ledger.attach((record for _, record in read_records(run_dir / CALLS)), lambda record: None)
    return {f"max_{name}": amount for name, amount in ledger.spent._asdict().items()}


def _spent(total: BudgetConfig, key: str) -> RunFailed:
    return RunFailed(
        f"budget.{key} ({getattr(total, key):,.15g}), for the whole sweep, has no share left for this run; "
        "raise it, and add --resume --retry-failed"
    )
