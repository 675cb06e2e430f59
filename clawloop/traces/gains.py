"""What users' feedback says of one arm beside another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from clawloop.core.sequential import Tally, pooled, running_interval
from clawloop.core.stats import grouped
from clawloop.traces.store import Database, reading
from clawloop.traces.turns import Arm

T = TypeVar("T")
Periods = Sequence[tuple[Tally, Tally]]


class LiveGain(NamedTuple):
    n: int
    control_n: int
    """Rated conversations in the arm that is measured, and in the one that it is measured against."""
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    """None until both arms have feedback."""


class HoldoutGains(NamedTuple):
    overall: LiveGain
    by_version: dict[int, LiveGain]


def over_holdout(db: Database) -> HoldoutGains | None:
    """The versions that were in force, less the bare agent. None if nothing was ever held out."""
    if not (periods := _periods(db, "current", "holdout", "holdout_share > 0")):
        return None
    by_version = {version: _gain(each) for version, each in grouped(periods).items()}
    return HoldoutGains(_gain([tallies for _, tallies in periods]), by_version)


def of_canary(db: Database, number: int) -> LiveGain:
    """That version, less the one in force while it was on trial."""
    return _gain([tallies for _, tallies in _periods(db, "canary", "current", "canary = ?", number)])


def of_canaries(db: Database) -> dict[int, LiveGain]:
    """Of each version that has had a trial."""
    rows = db.execute("SELECT DISTINCT canary FROM arms WHERE arm = 'canary'").fetchall()
    return {number: of_canary(db, number) for (number,) in rows}


def stored(database: Path, read: Callable[[Database], T]) -> T | None:
    """One of the above, whether or not a server is running."""
    if not database.is_file():
        return None
    with reading(database) as db:
        has_arms = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'arms'").fetchone()
        return read(db) if has_arms else None


def _periods(
    db: Database, arm: Arm, control: Arm, condition: str, *values: object
) -> list[tuple[int, tuple[Tally, Tally]]]:
    """With the version that was in force in each."""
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
