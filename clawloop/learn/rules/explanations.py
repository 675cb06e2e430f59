"""The ways in which one task's episodes can be explained.

A task has a level, its mean reward with no edit. An explanation names up to two edits that matter to it: one
that mends it, and one that either breaks it or also mends it. A pattern gives the mean reward with neither,
the first, the second and both. Explanations and patterns are few, so all are weighed.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clawloop.learn.rules.arrays import Array

NO_EDIT = -1

TaskHistory = tuple[tuple[tuple[int, ...], float], ...]
"""One task's episodes: the edits in force, and the reward scaled to run from 0 to 1."""


class Scenario(NamedTuple):
    """How rewards behave in a run. The one that fits its episodes best is used."""

    levels: tuple[float, ...]
    prior: float = 1.0
    either: float = 0.3
    """Prior odds that a second edit mends a task just as the first does."""
    halves: float = 0.0
    """That each of two edits gives half of the gain."""
    both: float = 0.03
    """That a task needs both."""
    broken: float = 0.25
    """The share of its reward that a broken task keeps."""


PASS_OR_FAIL = (
    Scenario((0.02, 0.98), 0.3),
    Scenario((0.1, 0.9), 0.3),
    Scenario((0.1, 0.97), 0.1),
    Scenario((0.03, 0.85), 0.1),
    Scenario((0.28, 0.88), 0.1),
    Scenario((0.48, 0.9), 0.1),
    Scenario((0.03, 0.93), 0.2, both=12.0),
)
GRADED = (Scenario((0.08, 0.29, 0.5, 0.71, 0.92), either=0.12, halves=0.18, broken=0.6),)


class Patterns(NamedTuple):
    level_P: Array
    two_mend_P: Array
    """Whether the second edit mends. If not, it breaks."""
    prior_SP: Array
    reward_SP4: Array


class Explanations(NamedTuple):
    first_H: Array
    second_H: Array
    won_4H: Array
    """The reward summed over the episodes with neither edit, the first, the second and both."""
    lost_4H: Array

    def log_likelihood(self, reward_P4: Array) -> Array:
        """Bernoulli, which also serves for graded rewards once it is weighted by their noise."""
        by_pattern_PH: Array = np.log(reward_P4) @ self.won_4H
        by_pattern_PH += np.log1p(-reward_P4) @ self.lost_4H
        return by_pattern_PH


@lru_cache(maxsize=4096)
def explain(history: TaskHistory, also: tuple[int, ...] = ()) -> Explanations:
    """By the edits that the task was played with, and `also` those that it may be played with next."""
    edits = np.array([*sorted({edit for on, _ in history for edit in on}.union(also)), NO_EDIT])
    is_on = np.zeros((len(history), len(edits)), np.int8)
    for row, (on, _) in enumerate(history):
        is_on[row, np.searchsorted(edits[:-1], on)] = 1
    is_allowed = ~np.eye(len(edits), dtype=bool)
    is_allowed[-1, -1] = True
    first, second = np.nonzero(is_allowed)
    cases = np.eye(4, dtype=np.float32)[is_on[:, first] + 2 * is_on[:, second]].T
    rewards = np.array([reward for _, reward in history], np.float32)
    return Explanations(edits[first], edits[second], cases @ rewards, cases @ (1 - rewards))


def joined(parts: Iterable[Explanations]) -> Explanations:
    return Explanations(*(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True)))


@lru_cache
def patterns_of(scenarios: Sequence[Scenario]) -> Patterns:
    table = np.array([[*_patterns(scenario)] for scenario in scenarios], np.float32)
    table = table[:, table[..., 2].any(0)]
    return Patterns(table[0, :, 0].astype(int), table[0, :, 1] > 0, table[..., 2], table[..., 3:])


def _patterns(scenario: Scenario) -> Iterator[tuple[float, ...]]:
    for level, low in enumerate(scenario.levels):
        higher = scenario.levels[level + 1 :] or (low,)
        for rise, high in enumerate(higher):
            prior = 0.5**rise / (2 - 2 * 0.5 ** len(higher))  # each further level is half as likely
            yield level, False, prior, low, high, low * scenario.broken, high * scenario.broken
            pairs = (high, scenario.either), ((low + high) / 2, scenario.halves), (low, scenario.both)
            for alone, odds in pairs:  # halved, since each pair is listed in both orders
                yield level, True, prior * odds / 2, low, alone, alone, high
