"""Grouping and averaging values by key."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from statistics import fmean
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def means_by(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    return {key: fmean(values) for key, values in grouped(pairs).items()}
