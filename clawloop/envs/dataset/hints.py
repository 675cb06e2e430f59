"""Telling whether a column says something of the answer, without giving it away."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import quantiles
from typing import Any

from clawloop.agent.traits import traits_of
from clawloop.core.messages import json_or
from clawloop.data.rows import as_text

FEWEST_USES, COMMON_SHARE, MAX_CODES = 5, 0.05, 12
LEAST_SHARE, LEAK_SHARE = 0.02, 0.7
"""The share of the answer's entropy that a hint explains. One that explains more may be derived from it."""
SURE_Z = 5


def is_hint(cells: Sequence[Any], answers: Sequence[Any]) -> bool:
    """Whether the cells and their rows' answers are related beyond chance, and neither fixes the other."""
    values, kinds = _pooled(_binned(cells)), _pooled(_kinds(answers))
    if not (freedom := (len(set(values)) - 1) * (len(set(kinds)) - 1)):
        return False
    of_values, of_kinds = _entropy(values), _entropy(kinds)
    shared = of_values + of_kinds - _entropy([*zip(values, kinds, strict=True)])
    excess = 2 * len(values) * shared - freedom  # the G statistic, less what chance gives
    least = max(SURE_Z * math.sqrt(2 * freedom), 2 * len(values) * LEAST_SHARE * of_kinds)
    return excess >= least and shared <= LEAK_SHARE * min(of_values, of_kinds)


def _binned(cells: Sequence[Any]) -> Sequence[Hashable]:
    """Return the cells as text, or as their quartiles if they are numbers of many values."""
    numbers = [n for cell in cells if type(n := json_or(as_text(cell), None)) in (int, float)]
    if len(numbers) < len(cells) or len(set(numbers)) <= MAX_CODES:
        return [*map(as_text, cells)]
    cuts = quantiles(numbers)
    return [bisect(cuts, number) for number in numbers]


def _kinds(answers: Sequence[Any]) -> Sequence[Hashable]:
    """Return each answer as text, or its common traits if it has several."""
    traits = [traits_of(as_text(answer)) for answer in answers]
    uses = Counter(trait for each in traits for trait in each)
    common = {trait for trait, count in uses.items() if count >= COMMON_SHARE * len(answers)}
    return [frozenset(each & common if len(each) > 1 else each) for each in traits]


def _pooled(values: Sequence[Hashable]) -> list[Hashable]:
    uses = Counter(values)
    return [value if uses[value] >= FEWEST_USES else None for value in values]


def _entropy(values: Sequence[Hashable]) -> float:
    return -sum(count * math.log(count / len(values)) for count in Counter(values).values()) / len(values)
