"""Statistics of paired differences. Each value is one task's (or group's) mean, never one episode's."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

_EXACT_T = {1: 12.706, 2: 4.303, 3: 3.182}


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def sign_flip_z(differences: Iterable[float]) -> float:
    """Return the sum of the differences, in standard deviations of that sum under random signs.

    For wins and losses this is McNemar's statistic: 9 wins and 0 losses give 3.
    """
    values = list(differences)
    spread = math.hypot(*values)
    return math.fsum(values) / spread if spread > 1e-12 else 0.0


def t_975(degrees: int) -> float:
    """Return Student's 97.5% quantile, by the Cornish-Fisher series (within 0.3% from 4 degrees on)."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return _EXACT_T.get(degrees) or z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def paired_interval(
    clusters: Sequence[Sequence[float]], widening: float = 1.0, scale: float = 0.0
) -> Interval:
    """Return the mean difference, with a 95% interval in which a cluster counts as one observation.

    A plain t interval has no width when all differences agree, and covers too seldom near there. So one
    win and one loss are added (Bonett and Price's adjustment). `widening` multiplies the margin. They are
    the size of the largest difference, or `scale` if that is more.
    """
    values = [value for cluster in clusters for value in cluster]
    mean, scale = fmean(values), max(scale, *map(abs, values)) or 1.0
    size = len(values) / len(clusters)
    n = len(clusters) + 2
    centre = mean * len(clusters) / n
    squares = sum(((sum(cluster) - centre * len(cluster)) / size) ** 2 for cluster in clusters)
    squares += 2 * (scale**2 + centre**2)
    margin = widening * t_975(n - 2) * math.sqrt(squares) / n
    bound = max(1.0, scale)
    return Interval(mean, max(-bound, min(mean, centre - margin)), min(bound, max(mean, centre + margin)))


def mean_interval(clusters: Sequence[Sequence[float]], lowest: float, highest: float) -> Interval:
    """Return the mean of values from `lowest` to `highest`, with a 95% interval as in `paired_interval`."""
    middle, half = (lowest + highest) / 2, (highest - lowest) / 2
    scaled = [[(value - middle) / (half or 1) for value in cluster] for cluster in clusters]
    _, low, high = paired_interval(scaled, scale=1.0)
    mean = fmean(value for cluster in clusters for value in cluster)
    return Interval(mean, min(mean, middle + half * low), max(mean, middle + half * high))
