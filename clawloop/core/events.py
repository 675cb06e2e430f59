"""What a run tells its listener. `str(event)` is the line that a person is shown; some have none."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from clawloop.core.episode import Episode, Usage


@dataclass(frozen=True)
class Notice:
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class PhaseStarted:
    name: str
    episodes: int | None = None
    """How many it will play, where that is known."""

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class EpisodeFinished:
    episode: Episode
    spent: Usage
    """By the whole run so far."""

    def __str__(self) -> str:
        return ""


@dataclass(frozen=True)
class EditJudged:
    change: str
    kept: bool
    evidence: str

    def __str__(self) -> str:
        return f"  {'kept' if self.kept else 'dropped'}: {self.change} ({self.evidence})"


Event = Notice | PhaseStarted | EpisodeFinished | EditJudged
Listener = Callable[[Event], object]


def printable(text: str) -> str:
    """Text from a model or a server, unable to steer the terminal that shows it."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def print_event(event: Event) -> None:
    if line := str(event):
        print(printable(line), file=sys.stderr, flush=True)
