"""Laying out charts and confusion matrices. Positions are percentages, so a chart fits any width."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from clawloop.runs.result import LabelScores

Point = tuple[float, float]

MAX_POINTS = 120
_TICKS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, values: Iterable[float], *, whole: bool = False, zero: bool = True) -> "Axis":
        """Return an axis with round ticks that covers the values, and by default zero."""
        numbers = [*values, *[0.0] * zero]
        low, high = min(numbers), max(numbers)
        if high - low < 1e-9:
            high = low + 1
        rough = (high - low) / _TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= rough * (1 - 1e-9))
        step = max(step, 1) if whole else step
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls(first * step, last * step, [round(n * step, 12) for n in range(first, last + 1)])

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


class Series(NamedTuple):
    name: str
    style: str
    """A class of the style sheet."""
    points: Sequence[Point]
    joined: bool = True


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    averaged: int
    """The largest number of points averaged into one mark."""

    @classmethod
    def of(cls, series: Iterable[Series], *, whole: bool = False, by_step: bool = True) -> "Chart":
        """Lay out a chart. Unless it goes by step, only its x axis has to reach zero."""
        drawn = [each for each in series if each.points]
        sizes = [math.ceil(len(each.points) / MAX_POINTS) for each in drawn]
        drawn = [each._replace(points=_means(each.points, n)) for each, n in zip(drawn, sizes, strict=True)]
        points = [point for each in drawn for point in each.points]
        x = Axis.over((x for x, _ in points), whole=by_step)
        y = Axis.over((y for _, y in points), whole=whole, zero=by_step)
        return cls(x, y, drawn, max(sizes, default=1))

    def place(self, point: Point) -> Point:
        return self.x.at(point[0]), round(100 - self.y.at(point[1]), 2)


def _means(points: Sequence[Point], size: int) -> list[Point]:
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]


MAX_LABELS = 20
SHADES = 4


class Cell(NamedTuple):
    episodes: int
    shade: int
    """The shade, from 0 for none of the row's episodes to `SHADES` for all."""


class Row(NamedTuple):
    label: str
    cells: list[Cell]
    """A cell for each label shown, one for all other labels, and one for replies that chose none."""


def most_confused(scores: Sequence[LabelScores]) -> list[str]:
    """Return the labels to draw, with each confused pair side by side. If all fit, in alphabetical order."""
    labels = sorted({label for each in scores for label in each.by_label})
    if len(labels) <= MAX_LABELS:
        return labels
    pairs: Counter[tuple[str, str | None]] = Counter()
    for each in scores:
        pairs.update({(mistake.expected, mistake.chosen): mistake.count for mistake in each.confusions})
    confused = [label for pair, _ in pairs.most_common() for label in pair if label is not None]
    return list(dict.fromkeys([*confused, *labels]))[:MAX_LABELS]


def matrix(scores: LabelScores, labels: Sequence[str]) -> list[Row]:
    column: dict[str | None, int] = {label: n for n, label in enumerate(labels)}
    column[None] = len(labels) + 1
    counts = {label: [0] * (len(labels) + 2) for label in labels}
    for mistake in scores.confusions:
        if mistake.expected in counts:
            counts[mistake.expected][column.get(mistake.chosen, len(labels))] += mistake.count
    rows = []
    for label, row in counts.items():
        total = scores.by_label[label].n if label in scores.by_label else 0
        row[column[label]] = total - sum(row)
        rows.append(Row(label, [Cell(count, math.ceil(SHADES * count / (total or 1))) for count in row]))
    return rows
