"""The gain of one arm of live traffic over another, with an interval that may be read at any time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from clawloop.core.stats import grouped
from clawloop.measure.intervals import Interval
from clawloop.traces.store import Database, reading
from clawloop.traces.turns import Arm

ALPHA = 0.05
MIXTURE = 0.1
"""The mixture's variance. This one makes the interval tightest near 100 rewards in the smaller arm."""


class Tally(NamedTuple):
    """The sums of an arm's rewards, each from 0 to 1. A simulation may put an array in each field."""

    n: float = 0
    total: float = 0.0
    squares: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.n

    @property
    def variance(self) -> float:
        """The variance with a 0 and a 1 added, so that a few equal rewards are not taken for certainty."""
        return (self.squares + 1 - (self.total + 1) ** 2 / (self.n + 2)) / (self.n + 1)


def pooled(tallies: Sequence[Tally]) -> Tally:
    return Tally(*map(sum, zip(*tallies, strict=True)))


def running_interval(periods: Sequence[tuple[Tally, Tally]]) -> Interval:
    """Return the first arm less the second. With 95% confidence, no reading misses the true difference.

    This is Robbins's normal mixture bound with estimated variances, an asymptotic confidence sequence.
    Arms are compared only within a period, so a change of shares cannot pass a trend off as a gain.
    No tally may be empty.
    """
    arms = [pooled(tallies) for tallies in zip(*periods, strict=True)]
    # A small arm that has not met a rare failure yet would understate its own spread.
    first, second = (np.maximum(arm.variance, pooled(arms).variance) for arm in arms)
    weighted = [(a.n * b.n / (a.n + b.n), a, b) for a, b in periods]
    size = sum(weight for weight, _, _ in weighted)
    mean = sum(weight * (a.mean - b.mean) for weight, a, b in weighted) / size
    variance = sum(weight**2 * (first / a.n + second / b.n) for weight, a, b in weighted) / size**2
    margin = np.sqrt(variance * (1 + 1 / (MIXTURE * size)) * np.log((1 + MIXTURE * size) / ALPHA**2))
    return Interval(mean, np.maximum(-1, mean - margin), np.minimum(1, mean + margin))


T = TypeVar("T")
Periods = Sequence[tuple[Tally, Tally]]


class LiveGain(NamedTuple):
    n: int
    control_n: int
    """Rated conversations in the arm that is measured, and in the one that it is measured against."""
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    """The gain and its interval. None until both arms have feedback."""


class HoldoutGains(NamedTuple):
    overall: LiveGain
    by_version: dict[int, LiveGain]


def over_holdout(db: Database) -> HoldoutGains | None:
    """Return the gain of the active versions over the bare agent, or None if nothing was held out."""
    if not (periods := _periods(db, "current", "holdout", "holdout_share > 0")):
        return None
    by_version = {version: _gain(each) for version, each in grouped(periods).items()}
    return HoldoutGains(_gain([tallies for _, tallies in periods]), by_version)


def of_canary(db: Database, number: int) -> LiveGain:
    """Return that version's gain over the one that was active during its trial."""
    return _gain([tallies for _, tallies in _periods(db, "canary", "current", "canary = ?", number)])


def of_canaries(db: Database) -> dict[int, LiveGain]:
    """Return the gain of each version that has had a trial."""
    rows = db.execute("SELECT DISTINCT canary FROM arms WHERE arm = 'canary'").fetchall()
    return {number: of_canary(db, number) for (number,) in rows}


def stored(database: Path, read: Callable[[Database], T]) -> T | None:
    """Return what `read` finds in the stored traffic, whether or not a server is running."""
    if not database.is_file():
        return None
    with reading(database) as db:
        has_arms = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'arms'").fetchone()
        return read(db) if has_arms else None


def _periods(
    db: Database, arm: Arm, control: Arm, condition: str, *values: object
) -> list[tuple[int, tuple[Tally, Tally]]]:
    """Return both arms' tallies in each period, with the version that was active in it."""
    rows = db.execute(f"SELECT * FROM arms WHERE {condition} ORDER BY version", values)
    periods = grouped(
        (
            (row["version"], row["holdout_share"], row["canary"], row["canary_share"]),
            (row["arm"], Tally(row["n"], row["total"], row["squares"])),
        )
        for row in rows
    )
    return [
        (version, (dict(arms).get(arm, Tally()), dict(arms).get(control, Tally())))
        for (version, *_), arms in periods.items()
    ]


def _gain(periods: Periods) -> LiveGain:
    n, control_n = (int(pooled([tallies[side] for tallies in periods]).n) for side in (0, 1))
    comparable = [(a, b) for a, b in periods if a.n and b.n]
    return LiveGain(n, control_n, *(map(float, running_interval(comparable)) if comparable else ()))
