"""Progress events of a run. `str(event)` is the line to print, which may be empty."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from clawloop.core.episode import Episode, Usage
from clawloop.core.task import Split


@dataclass(frozen=True)
class Notice:
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Planned(Notice):
    """The run's plan, which comes before any model call."""

    tasks: dict[Split, int]
    expected_calls: int


@dataclass(frozen=True)
class Scored(Notice):
    """An agent was measured. There is no final score if nothing was kept."""

    agent: Literal["baseline", "final"]
    step: int
    """How many learning steps this agent has had."""
    split: Split
    reward: float | None
    n: int
    """The number of tasks that have a reward."""
    errors: int


@dataclass(frozen=True)
class StepFinished(Notice):
    """A learner's step is on disk. An iteration has one step, or two in mode full."""

    iteration: int
    step: int
    metrics: dict[str, Any]
    """The learner's part of the step's line in metrics.jsonl: `train_reward`, `errors`, and its own."""
    spent: Usage
    """The whole run's usage so far."""


@dataclass(frozen=True)
class PhaseStarted:
    name: str
    episodes: int | None = None
    """How many episodes the phase will run, where that is known."""

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class EpisodeFinished:
    episode: Episode
    spent: Usage
    """The whole run's usage so far."""

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class EditJudged:
    """A change was dropped, or is part of what is returned."""

    change: str
    kept: bool
    evidence: str
    step: int
    wins: int
    losses: int
    """The tasks that it fixed, and those that it broke."""
    episodes: int
    gain: float | None
    """Its estimated effect on the mean reward."""

    def __str__(self) -> str:
        return f"  {'kept' if self.kept else 'dropped'}: {self.change} ({self.evidence})"


Event = Notice | PhaseStarted | EpisodeFinished | EditJudged
Listener = Callable[[Event], object]


def printable(text: str) -> str:
    """Replace control characters, so that untrusted text cannot send terminal escape codes."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def print_event(event: Event) -> None:
    if line := str(event):
        print(printable(line), file=sys.stderr, flush=True)
