"""The faults that an episode names. One fewer is progress, though the reward is the same."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from clawloop.core.episode import Episode

_BREAK = re.compile(r"\n|(?<=[.;!?])\s+|(?<=[。；！？])")


def faults_of(episode: Episode, fine_if_false: Collection[str] = ()) -> list[str]:
    """Return the feedback's points and the failed checks. Their number survives rewording."""
    checks = failed_checks(episode.metrics)
    return [*points_of(episode), *(f"{name}: {checks[name]}" for name in checks if name not in fine_if_false)]


def points_of(episode: Episode) -> list[str]:
    """Return the feedback's lines and sentences."""
    return [line.strip() for line in _BREAK.split(episode.feedback) if line.strip()]


def failed_checks(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the metrics that are false or 0.0. A whole number is taken for a count, where 0 may be good."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            found |= failed_checks(value, f"{prefix}{name}.")
        elif isinstance(value, bool | float) and not value:
            found[prefix + name] = value
    return found
