"""The faults that an episode names. One fewer is progress, though the reward is the same."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from clawloop.core.episode import Episode

_BREAK = re.compile(r"\n|(?<=[.;!?])\s+|(?<=[。；！？])")


def faults_of(episode: Episode) -> list[str]:
    """Return the feedback's lines and sentences, and the failed checks. Their number survives rewording."""
    lines = [line.strip() for line in _BREAK.split(episode.feedback)]
    return [*filter(None, lines), *_failed_checks(episode.metrics)]


def _failed_checks(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the metrics that are false or 0.0. A whole number is taken for a count, where 0 may be good."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _failed_checks(value, f"{prefix}{name}.")
        elif isinstance(value, bool | float) and not value:
            yield f"{prefix}{name}: {value}"
