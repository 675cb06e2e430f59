"""Telling from a file's ratings which of its answers are known to be bad."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from clawloop.core.messages import Message, text_of
from clawloop.core.stats import grouped
from clawloop.data.rows import Column, Row, fold_name

GOOD_SHARE = 0.7
"""The share of the top rating that a right answer has: four stars of five."""
MOST_STARS = 5

_REPLY_COLUMNS = ("response", "completion", "output", "reply")
_MAY_RATE = re.compile(
    "rating|score|reward|stars|vote|thumb|liked|helpful|feedback|kto|label|correct|metadata"
)
_MAY_RATE_THE_QUESTION = ("score", "reward", "label")


class Rated(NamedTuple):
    """A row's answer, and what the row says of it."""

    answer: Any
    ratings: dict[str, Any]


def rated(answer: Any, row: Row, column: str | None, reply: Message | None, key: str | None) -> Rated:
    """Return an answer with its ratings, or its correction. It is from `column`, or else is a chat's `reply`.

    Unless `key` names the rating, only a column that holds somebody's reply is taken to be rated.
    """
    name = fold_name(column or "")
    is_reply = column is None or name in _REPLY_COLUMNS
    if not key and not ((is_reply or name == "answer") and _may_rate((*row.values, *(reply or ())))):
        return Rated(answer, {})
    # Slow to import, and most files do without.
    from clawloop.traces.importers.entries import fields_of
    from clawloop.traces.importers.scores import ratings_on

    found = [each for record in (row.values, reply) for each in ratings_on(fields_of(record), key)]
    if is_reply and (correction := next((each.correction for each in found if each.correction), None)):
        return Rated(text_of(correction), {})
    skipped = ("",) if is_reply or key else ("", *_MAY_RATE_THE_QUESTION)
    return Rated(answer, {each.name: each.value for each in found if each.name not in skipped})


def bad_ratings(answers: Sequence[Rated], *, is_named: bool) -> list[str | None]:
    """Return, for each answer, the name of a rating that marks it as bad, or None.

    Beside labels, a number is not a rating unless it `is_named`: a review's one star is why it is negative.
    """
    if not any(each.ratings for each in answers):
        return [None] * len(answers)
    from clawloop.traces.scales import number_of, thumb_of

    numbers = grouped((name, number_of(v) or 0) for each in answers for name, v in each.ratings.items())
    tops = {name: max(MOST_STARS if "stars" in name else 1, *values) for name, values in numbers.items()}
    are_labels = not is_named and Column("", [each.answer for each in answers]).is_labels

    def is_bad(name: str, value: Any) -> bool:
        if (number := number_of(value)) is None:
            return thumb_of(value) == 0
        return number < GOOD_SHARE * tops[name] and not (are_labels and tops[name] > 1)

    return [
        next((name for name, value in each.ratings.items() if is_bad(name, value)), None) for each in answers
    ]


@lru_cache(maxsize=64)
def _may_rate(names: tuple[str, ...]) -> bool:
    return any(_MAY_RATE.search(fold_name(name)) for name in names)
