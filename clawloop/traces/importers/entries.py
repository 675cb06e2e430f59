"""What an importer finds in a record, whatever system wrote it."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from clawloop.core.messages import Message, Tool, json_or
from clawloop.data.rows import fold_name

Fields = dict[str, Any]
"""A record's filled fields, under names without case or separators: traceId and trace_id are `traceid`."""

NO_CONTENT = "a model call with no message content"
NO_REPLY = "a model call that failed or has no reply"


class Unusable(Exception):
    """Raised to skip a record. The message says why, and quotes nothing of it."""


class Exchange(NamedTuple):
    """One request and its reply, in the shape of OpenAI's chat completions."""

    messages: list[Message]
    reply: Message
    tools: list[Tool] | None = None
    response_format: dict[str, Any] | None = None


class Rating(NamedTuple):
    name: str = ""
    value: Any = None
    """The rating as logged: a thumb, a boolean or a number."""
    comment: str = ""
    correction: Message | None = None
    target: str = ""
    """The id of a call, a span above one, a trace or a session."""
    by_model: bool = False
    time: float = 0.0


class Span(NamedTuple):
    """A record's place in its trace. Any of these may be unknown."""

    id: str = ""
    parent: str = ""
    trace: str = ""
    session: str = ""
    time: float = 0.0


class Call(NamedTuple):
    span: Span
    exchange: Exchange
    response_id: str = ""
    ratings: tuple[Rating, ...] = ()
    """The ratings written on the call itself."""
    is_whole_trace: bool = False
    """Whether this is the application's input and output, used only if no model call was logged."""


Entry = Call | Rating | Span


def fields_of(record: Any) -> Fields:
    """Return the filled fields of a mapping, or of JSON text of one. Anything else has none."""
    if not isinstance(record := parsed(record), Mapping):
        return {}
    return {fold_name(name): value for name, value in record.items() if value is not None and value != ""}


def parsed(value: Any) -> Any:
    """Return a value with any JSON text decoded. Exports hold JSON as text, and some encode it twice."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"'):
        inner = json_or(value, value, strict=False)
        return inner if inner is value else parsed(inner)
    return value


def first(fields: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def id_in(fields: Mapping[str, Any], *names: str) -> str:
    for name in names:
        if isinstance(value := fields.get(name), str | int) and value != "":
            return str(value)
    return ""


def time_of(value: Any) -> float:
    """Return a number that orders the records of one log."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    with suppress(TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(value).timestamp()
    return 0.0
