"""Array types and helpers for the evidence model.

A suffix gives an array's axes: E edits, N tasks, H explanations, P patterns, S scenarios, L levels,
R reaches, D damages, C choices of edits to play.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def softmax(logits: Array, axis: int | tuple[int, ...] = 0) -> Array:
    weights: Array = np.exp(logits - logits.max(axis, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis, keepdims=True)
    return weights


def standardised(scores: Array) -> Array:
    """Each row in standard deviations from its mean, with outliers clipped."""
    centred = scores - scores.mean(-1, keepdims=True)
    return np.asarray(centred / (scores.std(-1, keepdims=True) + 1e-6), np.float32).clip(-3, 4)


def positions(mask: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())
