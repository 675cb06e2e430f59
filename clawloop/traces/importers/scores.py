"""Reads ratings: those beside a reply, and records of their own that name what they rate."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from clawloop.core.messages import Message
from clawloop.data.rows import Row, as_text, fold_name
from clawloop.traces.importers.entries import (
    Fields,
    Rating,
    Score,
    Unusable,
    fields_of,
    first,
    id_in,
    rating_value,
    time_of,
)
from clawloop.traces.importers.messages import reply_of
from clawloop.traces.scales import is_rating

RATING_FIELDS = (
    *("rating", "score", "reward", "stars", "vote", "thumb", "thumbs", "thumbsup", "liked", "helpful"),
    *("feedback", "userfeedback", "userrating", "ktotag"),
)
SESSION_FIELDS = ("sessionid", "conversationid", "threadid", "chatid", "session", "conversation")
CALL_FIELDS = ("completionid", "responseid", "messageid", "requestid", "id")

_COMMENTS = ("comment", "explanation", "feedbacktext", "reason", "feedback", "userfeedback")
_CORRECTIONS = ("correction", "correctedreply", "correctedresponse", "correctedoutput")
_SPANS = ("observationid", "runid", "spanid", "context.spanid")
_NAMES = ("annotationname", "key", "name")
_MODELS = ("eval", "llm", "model", "auto_eval")


class _Columns(NamedTuple):
    """The names in a record that serve each purpose, the likeliest first."""

    ratings: list[str]
    comments: list[str]
    corrections: list[str]
    names: list[str]
    values: list[str]
    sources: list[str]
    targets: list[str]
    times: list[str]


@lru_cache(maxsize=1024)
def _columns(names: tuple[str, ...]) -> _Columns:
    """Return a record's columns. A log's records have few layouts, so each is worked out once."""

    def among(*wanted: str) -> list[str]:
        return [name for each in wanted for name in (f"result.{each}", each) if name in names]

    # A named score's `id` is its own.
    ids = (
        (*CALL_FIELDS[:-1], "traceid", *SESSION_FIELDS, "id") if among(*_NAMES) else (*CALL_FIELDS, "traceid")
    )
    return _Columns(
        ratings=[name for name in names if name in RATING_FIELDS],
        comments=among(*_COMMENTS),
        corrections=among(*_CORRECTIONS),
        names=among(*_NAMES),
        values=among("score", "value", "label"),
        sources=among("annotatorkind", "source", "feedbacksource"),
        targets=among(*_SPANS, *ids, *SESSION_FIELDS),
        times=among("updatedat", "modifiedat", "timestamp", "createdat"),
    )


def ratings_on(fields: Fields, reward_key: str | None) -> list[Rating]:
    """Return the ratings among the fields of a row or a message. Each is named after its field."""
    if "metadata" in fields:
        fields = fields_of(fields["metadata"]) | fields
    columns = _columns(tuple(fields))
    found = [(name, fields[name]) for name in columns.ratings]
    if "label" in fields and str(fields["label"]).lower() in ("true", "false"):  # a number may be a class
        found.append(("label", fields["label"]))
    if reward_key and (value := _lookup(fields, reward_key)) is not None:
        found = [(reward_key, value)]
    correction = correction_of(fields[columns.corrections[0]]) if columns.corrections else None
    ratings = []
    for name, value in found:
        said, own, inner = fields, columns, isinstance(value, dict | str) and fields_of(value)
        if inner or "." in name:
            value = first(inner, "value", *RATING_FIELDS) if inner else value
            said = fields | (inner or fields_of(_lookup(fields, name.rpartition(".")[0])))
            own = _columns(tuple(said))
        # `feedback` is a comment, unless it reads as a rating and the row has no other.
        if name not in _COMMENTS or (is_rating(value) and (inner or len(found) == 1)):
            right = correction if said is fields else correction_of(first(said, *own.corrections))
            ratings.append(
                Rating(name, rating_value(value), _comment(said, own, name) if own.comments else "", right)
            )
    if correction:
        text = _comment(fields, columns)
        ratings.append(Rating(comment="" if is_rating(text) else text, correction=correction))
    return ratings


def scores_in(fields: Fields, reward_key: str | None) -> list[Score]:
    """Return the ratings in a score of Langfuse, LangSmith or Phoenix, or in a row with an id."""
    columns = _columns(tuple(fields))
    if not (target := id_in(fields, *columns.targets)):
        return []
    time = time_of(fields[columns.times[0]]) if columns.times else 0.0
    if columns.names and (rating := named_rating(fields, columns)):
        return [Score(rating, target, time)]
    return [Score(rating, target, time) for rating in ratings_on(fields, reward_key)]


def named_rating(fields: Fields, columns: _Columns | None = None) -> Rating | None:
    """Return the rating in a score that has a name and a value."""
    if "result" in fields or not columns:
        fields = fields | fields_of(fields.get("result"))
        columns = _columns(tuple(fields))
    value = fields[columns.values[0]] if columns.values else None
    if (kind := str(fields.get("datatype", "")).upper()) in ("CORRECTION", "TEXT", "CATEGORICAL"):
        # Its own value is 0, or the category's index.
        value = first(fields, "stringvalue", "longstringvalue", "value")
        if kind != "CATEGORICAL":
            return (
                Rating(comment=as_text(value)) if kind == "TEXT" else Rating(correction=correction_of(value))
            )
    correction = correction_of(fields[columns.corrections[0]]) if columns.corrections else None
    if value is None and not correction:
        return None
    source = fields[columns.sources[0]] if columns.sources else None
    by_model = bool(source) and str(fields_of(source).get("type", source)).lower() in _MODELS
    comment = _comment(fields, columns) if columns.comments else ""
    return Rating(id_in(fields, *columns.names), rating_value(value), comment, correction, by_model)


def correction_of(value: Any) -> Message | None:
    with suppress(Unusable):
        return None if value is None else reply_of(value)
    return None


def _lookup(fields: Fields, key: str) -> Any:
    return Row(fields, "reward_key").get(key) if "." in key else fields.get(fold_name(key))


def _comment(fields: Fields, columns: _Columns, rated_in: str = "") -> str:
    for name in columns.comments:
        if isinstance(text := fields[name], str) and name != fold_name(rated_in) and not fields_of(text):
            return text
    return ""
