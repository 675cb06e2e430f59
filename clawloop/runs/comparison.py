"""What a comparison of two agents hands back. A figure that was not measured is None."""

from typing import Literal

from pydantic import Field

from clawloop.core.episode import Usage
from clawloop.runs.result import FORMAT, Gain, Score, Status, Stored


class Latency(Stored):
    """Seconds for a whole episode, with its retries, tools and grading."""

    median: float
    p95: float


class Side(Score):
    """The score is on the tasks that both sides have a reward for. The rest is of all its episodes."""

    name: str
    usage: Usage = Usage()
    latency: Latency | None = None


class Flip(Stored):
    """A task on which the rewards differ."""

    task_id: str
    input: str
    """Shortened."""
    a: float
    b: float


class DropCheck(Stored):
    """The outcome of `max_drop`."""

    max_drop: float
    passed: bool
    gain: Gain
    """The gain that was checked: in it, an error of B has the lowest reward, and one of A the highest."""
    conclusive: bool
    """The whole interval is on one side of the limit."""
    tasks_needed: int | None = None
    """About how many tasks like these would make it conclusive. None if it is, or if no number would."""


class Comparison(Stored):
    format: int = FORMAT
    status: Status = "completed"
    message: str | None = None
    dry_run: bool = False
    a: Side | None = None
    b: Side | None = None
    gain: Gain | None = None
    """B less A."""
    verdict: Literal["better", "worse", "unclear"] | None = None
    """Of B. Neither side is called the better one if its lead could come from its errors."""
    check: DropCheck | None = None
    flipped: list[Flip] = Field(default_factory=list)
    """B's largest losses first."""
    notes: list[str] = Field(default_factory=list)
    """What was left out, and what else to know before trusting the gain."""
    usage: Usage = Usage()
    """What this comparison paid for."""
    page: str | None = None
