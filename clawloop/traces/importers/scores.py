"""Reads chat rows, and ratings: those beside a reply, and records of their own that name what they rate."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from clawloop.core.messages import Message
from clawloop.data.rows import Row, as_text, fold_name
from clawloop.traces.importers.entries import (
    Call,
    Entry,
    Fields,
    Rating,
    Span,
    Unusable,
    fields_of,
    first,
    id_in,
    parsed,
    time_of,
)
from clawloop.traces.importers.messages import exchange_of, is_chat, reply_of, role_of
from clawloop.traces.scales import is_rating

RATING_FIELDS = (
    *("rating", "score", "reward", "stars", "vote", "thumb", "thumbs", "thumbsup", "liked", "helpful"),
    *("feedback", "userfeedback", "userrating"),
)
SESSION_FIELDS = ("sessionid", "conversationid", "threadid", "chatid", "session", "conversation")
CALL_FIELDS = ("completionid", "responseid", "messageid", "requestid", "id")

_RATING_FIELDS = frozenset(RATING_FIELDS)
_COMMENTS = ("comment", "explanation", "feedbacktext", "reason", "feedback", "userfeedback")
_CORRECTIONS = ("correction", "correctedreply", "correctedresponse", "correctedoutput")
_SPANS = ("observationid", "runid", "spanid", "context.spanid")
_NAMES = ("annotationname", "key", "name")
_MODELS = ("eval", "llm", "model", "auto_eval")
_REQUESTS = ("messages", "conversations", "request", "prompt", "input", "question")
_REPLIES = ("response", "reply", "completion", "output", "answer")


def ratings_on(fields: Fields, reward_key: str | None) -> Iterator[Rating]:
    """Yield the ratings among the fields of a row or a message. Each is named after its field."""
    if "metadata" in fields:
        fields = fields_of(fields["metadata"]) | fields
    found = {name: value for name, value in fields.items() if name in _RATING_FIELDS}
    if str(fields.get("label")).lower() in ("true", "false"):  # a label that is a number may be a class
        found["label"] = fields["label"]
    if reward_key and (value := _lookup(fields, reward_key)) is not None:
        found = {reward_key: value}
    for name, value in found.items():
        said = fields
        if inner := fields_of(value):
            value, said = first(inner, "value", *RATING_FIELDS), fields | inner
        elif "." in name:
            said = fields | fields_of(_lookup(fields, name.rpartition(".")[0]))
        # `feedback` is a comment, unless it reads as a rating and the row has no other.
        if name not in _COMMENTS or (is_rating(value) and (inner or len(found) == 1)):
            yield Rating(
                name, value, _comment(said, fold_name(name)), _correction(first(said, *_CORRECTIONS))
            )
    if correction := _correction(first(fields, *_CORRECTIONS)):
        yield Rating(comment="" if is_rating(text := _comment(fields)) else text, correction=correction)


def ratings_in(fields: Fields, reward_key: str | None) -> list[Rating]:
    """Return the ratings in a score of Langfuse, LangSmith or Phoenix, or in a row with an id."""
    is_named = any(name in fields for name in _NAMES)
    # A named score's `id` is its own.
    own = (*CALL_FIELDS[:-1], "traceid", *SESSION_FIELDS, "id") if is_named else (*CALL_FIELDS, "traceid")
    if not (target := id_in(fields, *_SPANS, *own, *SESSION_FIELDS)):
        return []
    ratings = [*named_rating(fields)] if is_named else []
    time = time_of(first(fields, "updatedat", "modifiedat", "timestamp", "createdat"))
    return [each._replace(target=target, time=time) for each in ratings or ratings_on(fields, reward_key)]


def named_rating(fields: Fields) -> Iterator[Rating]:
    """Yield the rating in a score that has a name and a value."""
    fields = {
        name.removeprefix("result."): v for name, v in (fields | fields_of(fields.get("result"))).items()
    }
    value, kind = first(fields, "score", "value", "label"), str(fields.get("datatype")).upper()
    text = first(fields, "stringvalue", "longstringvalue", "value")
    if kind == "CORRECTION":
        yield Rating(correction=_correction(text))
    elif kind == "TEXT":  # its value is always 0
        yield Rating(comment=as_text(text))
    elif (correction := _correction(fields.get("correction"))) or value is not None:
        source = fields_of(fields.get("feedbacksource")).get("type") or first(
            fields, "annotatorkind", "source"
        )
        value = text if kind == "CATEGORICAL" else value  # whose own value is the category's index
        by_model = str(source).lower() in _MODELS
        yield Rating(id_in(fields, *_NAMES), value, _comment(fields), correction, by_model=by_model)


def _lookup(fields: Fields, key: str) -> Any:
    return Row(fields, "reward_key").get(key) if "." in key else fields.get(fold_name(key))


def _comment(fields: Fields, rated_in: str = "") -> str:
    texts = (fields.get(name) for name in _COMMENTS if name != rated_in)
    return next((text for text in texts if isinstance(text, str) and not fields_of(text)), "")


def _correction(value: Any) -> Message | None:
    with suppress(Unusable):
        return None if value is None else reply_of(value)
    return None


def is_row(fields: Fields) -> bool:
    return any(name in fields for name in _REQUESTS) or is_chat(fields.get("conversation"))


def read_row(fields: Fields, reward_key: str | None) -> Iterator[Entry]:
    """Yield the turns in a chat row.

    The row's rating is of its last reply. An earlier reply is a turn too if it has a rating or an id.
    """
    ids = fields_of(fields.get("metadata")) | fields
    id, time = id_in(ids, *CALL_FIELDS), time_of(first(fields, "timestamp", "createdat", "created"))
    span = Span(id, trace=id_in(ids, "traceid") or id, session=id_in(ids, *SESSION_FIELDS), time=time)
    request, response = first(fields, *_REQUESTS, "conversation"), first(fields, *_REPLIES)
    ratings = [*ratings_on(fields, reward_key)]
    if "preferredoutput" in fields:
        response = fields.get("nonpreferredoutput")
        ratings = [Rating(correction=reply_of(fields["preferredoutput"]))]
    tools, system = fields.get("tools"), first(fields, "system", "systemprompt")

    items = found if is_chat(found := parsed(request)) else []
    replies = [n for n, item in enumerate(items) if role_of(item) == "assistant"]
    if replies and (response is None or replies[-1] == len(items) - 1):
        last = replies.pop()
        request, response = items[:last], items[last]
    for n in replies:
        own = fields_of(items[n])
        earlier = tuple(ratings_on(own, reward_key))
        if (earlier or "id" in own) and "user" in map(role_of, items[:n]):
            exchange = exchange_of(items[:n], items[n], tools, system)
            yield Call(span._replace(id=id_in(own, "id")), exchange, ratings=earlier)
    if "responseformat" in fields and isinstance(request, list):
        request = {"messages": request, "response_format": fields["responseformat"]}
    own = fields_of(response) if isinstance(response, dict) else {}
    ratings += ratings_on(own, reward_key)
    yield Call(span, exchange_of(request, response, tools, system), id_in(own, "id"), tuple(ratings))
