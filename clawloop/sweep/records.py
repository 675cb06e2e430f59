"""What a study stores of a trial, and what a sweep hands back."""

from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from pydantic import Field, JsonValue

from clawloop.core.episode import Usage
from clawloop.core.stats import means_by
from clawloop.runs.result import Gain, Stored

FORMAT = 1
"""Version of a study's attributes and of sweep.json."""

Params = dict[str, JsonValue]
State = Literal["running", "queued", "completed", "pruned", "failed"]


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The standard deviation over seeds, where there are several."""

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        sample = list(values)
        return cls(fmean(sample), stdev(sample) if len(sample) > 1 else None)


class RunScore(Stored):
    """One environment with one seed."""

    environment: str
    seed: int
    baseline: float
    final: float
    gain: Gain | None
    n: int
    errors: int
    usage: Usage
    run_dir: str | None
    """On the machine that ran it."""


class Trial(Stored):
    """One attempt at one point. Each attempt is an Optuna trial, and a point's last one stands for it."""

    number: int
    params: Params
    split: Literal["val", "test"] = "val"
    """test is for the winner alone."""
    state: State = "running"
    attempt: int = 0
    lapses: int = 0
    worker: str | None = None
    folders: list[str] = Field(default_factory=list)
    """Of each attempt so far, and last this one's."""
    runs: list[RunScore] = Field(default_factory=list)
    error: str | None = None
    traceback: str | None = None

    @property
    def name(self) -> str:
        return f"Trial {self.number}" if self.split == "val" else f"Test of trial {self.number}"

    @property
    def score(self) -> Spread:
        """Every environment weighs the same."""
        return Spread.of(means_by((run.seed, run.final) for run in self.runs).values())


class Standing(NamedTuple):
    trials: list[Trial]
    test: Trial | None
    """Of the winner, once every trial is over."""
    done: bool


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The completed ones from the best down, and then the rest. Of two equals, the earlier leads."""
    return sorted(
        trials, key=lambda t: (0, -t.score.mean, t.number) if t.state == "completed" else (1, 0.0, t.number)
    )


def winner_of(trials: Iterable[Trial]) -> Trial | None:
    return next((trial for trial in ranked(trials) if trial.state == "completed"), None)


class SweepResult(Stored):
    format: int = FORMAT
    status: Literal["completed", "stopped", "interrupted", "failed"] = "completed"
    message: str | None = None
    dry_run: bool = False
    trials: list[Trial] = Field(default_factory=list)
    """Ranked on val."""
    winner: Trial | None = None
    """The best trial again, with its scores on test."""
    best_configs: list[str] = Field(default_factory=list)
    """One file for each environment."""
