"""What an importer finds in a record, whatever system wrote it.

A call's messages are read only when it is chosen for replay, so a `Call` says where it stands in its trace
and holds its content unread.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json

from clawloop.core.messages import Json, Message, Tool, json_or
from clawloop.core.sensitive import credential_spans
from clawloop.data import rows
from clawloop.data.rows import fold_name

Fields = dict[str, Any]
"""A record's filled fields, under names without case or separators: traceId and trace_id are `traceid`."""

NO_CONTENT = "a model call with no message content"
NO_REPLY = "a model call that failed or has no reply"

ODD = (AttributeError, IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
"""The errors that an importer raises when a field has another type than its format specifies."""


class Unusable(Exception):
    """Raised to skip a call. The message says why, and quotes nothing of it but the name of a field."""


class Lacking(Unusable):
    """Raised for a request that could be replayed only without one of its parts."""

    def __init__(self, problem: str, part: str) -> None:
        super().__init__(f"{problem}; env_config.replay_without: [{quotable(part)}] replays it anyway")
        self.part = part


class Exchange(NamedTuple):
    """One request and its reply, in the shape of OpenAI's chat completions."""

    messages: list[Message]
    reply: Message
    tools: list[Tool] | None
    options: Json
    """The request's other fields, like `response_format` and `temperature`."""


class Logged(NamedTuple):
    """A request and its reply, as they were logged."""

    request: Any
    """A whole body, its messages, or a prompt."""
    response: Any
    beside: Sequence[Any] = ()
    """Mappings of further fields of the request, which the logger keeps apart from it."""
    is_whole: bool = False
    """Whether the application wrote the request itself. Many instrumentations leave out its schema."""


class Rating(NamedTuple):
    name: str = ""
    value: Any = None
    """The rating as logged: a thumb, a boolean or a number. See `rating_value`."""
    comment: str = ""
    correction: Message | None = None
    by_model: bool = False


class Score(NamedTuple):
    """A rating that is logged apart from what it rates."""

    rating: Rating
    target: str
    """The id of a call, a span above one, a trace or a session."""
    time: float = 0.0


class Span(NamedTuple):
    """A record's place in its trace. Any of these may be unknown."""

    id: str = ""
    parent: str = ""
    trace: str = ""
    session: str = ""
    time: float = 0.0
    end: float = 0.0


class Signal(NamedTuple):
    """An OpenTelemetry span or log record. One call may be spread over several."""

    attributes: dict[str, Any]
    events: Sequence[Json] = ()
    """A span's events, or the log record itself."""
    is_cut: bool = False
    is_bare: bool = False
    """Whether this is the span of a call, with none of its messages."""


class Call(NamedTuple):
    format: str
    span: Span
    content: Callable[[], Logged] | Signal
    response_id: str = ""
    ratings: Sequence[Rating] = ()
    """The ratings written on the call itself."""
    is_whole_trace: bool = False
    """Whether this is the application's input and output, used only if no model call was logged."""
    gist: str = ""
    """A hash of its last messages, if it has no id. It orders the sample."""


class Skip(NamedTuple):
    reason: str
    ids: Sequence[str] = ()
    """The traces and sessions that the record may belong to."""


Entry = Call | Score | Span | Skip


def fields_of(record: Any) -> Fields:
    """Return the filled fields of a mapping, or of JSON text of one. Anything else has none."""
    if type(record) is not dict and not (record and isinstance(record := parsed(record), dict)):
        return {}
    return {fold_name(name): value for name, value in record.items() if value is not None and value != ""}


def parsed(value: Any) -> Any:
    """Return a value with any JSON text decoded.

    Exports hold JSON as text, some encode it twice, and pandas writes it in Python's spelling.
    """
    if not (isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"')):
        return value
    try:
        return parsed(from_json(value))
    except (ValueError, TypeError):
        inner = rows.parsed(value) if "'" in value[:4] else json_or(value, value, strict=False)
        return inner if inner is value else parsed(inner)


def rating_value(logged: Any) -> Any:
    """Return a rating in a form that can be hashed. A list or a mapping is none, and stays none as text."""
    return str(logged) if isinstance(logged, list | dict) else logged


def is_filled(value: Any) -> bool:
    """Whether a field says anything. SDKs log each one that was left unset, as null, false or empty."""
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    return not (value is None or value is False or value in ("", []))


def quotable(name: object) -> str:
    """Return the name of a field or a type for a message, unless it might be content or a secret."""
    is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w.-]{0,39}", name, re.ASCII)
    return str(name) if is_name and not any(credential_spans(str(name))) else "…"


def first(fields: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def id_of(value: Any) -> str:
    return value if isinstance(value, str) else str(value) if isinstance(value, int) else ""


def id_in(fields: Mapping[str, Any], *names: str) -> str:
    for name in names:
        if name in fields and (id := id_of(fields[name])):
            return id
    return ""


def time_of(value: Any) -> float:
    """Return a number that orders the records of one log."""
    try:
        if isinstance(value, str) and "-" in value:
            return datetime.fromisoformat(value).timestamp()
        return float(value) if value else 0.0
    except (TypeError, ValueError, OverflowError):
        return 0.0


def once_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return `function`, cached by its argument's identity: the turns of a row share their messages."""
    results: dict[int, tuple[Any, Any]] = {}

    def cached(value: Any) -> Any:
        if (key := id(value)) not in results:
            results[key] = function(value), value  # the value is kept, so that its id is not used again
        return results[key][0]

    return cached
