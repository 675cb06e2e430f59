"""Converts ratings, as people log them, to rewards from 0 to 1."""

import math
import unicodedata
from collections.abc import Collection
from typing import Any, Literal

from clawloop.core.errors import ConfigError
from clawloop.data.rows import fold_name

Scale = tuple[float, float]
"""The worst rating and the best."""
Opinion = Literal["liked", "middling", "disliked"]

LIKED_FROM, DISLIKED_BELOW = 0.7, 0.5

_UP = "true yes up thumbsup thumbup upvote like liked good positive helpful correct pass 👍"
_DOWN = (
    "false no down thumbsdown thumbdown downvote dislike disliked bad negative unhelpful nothelpful "
    "incorrect fail 👎"
)
_THUMBS = dict.fromkeys(_UP.split(), 1.0) | dict.fromkeys(_DOWN.split(), 0.0)
_LONGEST_THUMB = 20
_ENDINGS = ".!\ufe0f\U0001f3fb\U0001f3fc\U0001f3fd\U0001f3fe\U0001f3ff"  # an emoji's style and skin tones


def thumb_of(value: Any) -> float | None:
    if not isinstance(value, bool | str) or len(word := str(value)) > _LONGEST_THUMB:
        return None
    return _THUMBS.get(fold_name(unicodedata.normalize("NFKC", word)).rstrip(_ENDINGS))


def number_of(value: Any) -> float | None:
    try:
        number = float(
            unicodedata.normalize("NFKC", value).replace(",", ".") if isinstance(value, str) else value
        )
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def is_rating(value: Any) -> bool:
    return thumb_of(value) is not None or number_of(value) is not None


def scale_of(values: Collection[Any]) -> Scale:
    """Return the ratings' scale, if it is 0 to 1 or thumbs written as -1 and 1.

    Any other must be configured.
    """
    numbers = {number for value in values if (number := number_of(value)) is not None}
    if all(0 <= number <= 1 for number in numbers):
        return 0, 1
    if numbers <= {-1, 1}:
        return -1, 1
    raise ConfigError(
        f"env_config.scale: the ratings run from {min(numbers):g} to {max(numbers):g}; "
        "state the worst and the best that a user can give, like [1, 5]"
    )


def reward_of(value: Any, scale: Scale) -> float | None:
    """Return a rating's reward, or None if it is neither a thumb nor a number on the scale."""
    if (number := number_of(value)) is None:
        return thumb_of(value)
    worst, best = scale
    return abs(reward) if 0 <= (reward := (number - worst) / (best - worst)) <= 1 else None


def opinion_of(reward: float) -> Opinion:
    return "liked" if reward >= LIKED_FROM else "disliked" if reward < DISLIKED_BELOW else "middling"
