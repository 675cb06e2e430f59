"""Reads chat rows: a request, its reply and their ratings, as an application or a data set lays them out."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from clawloop.data.rows import fold_name
from clawloop.traces.history import text_digest
from clawloop.traces.importers.entries import (
    Call,
    Entry,
    Fields,
    Logged,
    Rating,
    Span,
    fields_of,
    id_in,
    parsed,
    time_of,
)
from clawloop.traces.importers.messages import is_chat, role_of
from clawloop.traces.importers.requests import is_request_field, messages_among
from clawloop.traces.importers.scores import CALL_FIELDS, SESSION_FIELDS, correction_of, ratings_on

CHAT = "chat rows"

_REQUESTS = (
    "messages",
    "conversations",
    "request",
    "contents",
    "prompt",
    "input",
    "question",
    "conversation",
)
_SURE_REQUESTS = frozenset(_REQUESTS[:-1])
_ATTACHED = ("image", "images", "imageurl", "audio", "attachments", "files")
_CONTEXT = ("instruction", "history", "chathistory", "context", "contexts", "documents")
"""The columns that show a bare prompt to be only a part of its request."""
_REPLIES = ("nonpreferredoutput", "response", "reply", "completion", "output", "answer")


class _Columns(NamedTuple):
    """The names in a row that serve each purpose, the likeliest first."""

    requests: list[str]
    replies: list[str]
    ids: list[str]
    sessions: list[str]
    times: list[str]


@lru_cache(maxsize=1024)
def _columns(names: tuple[str, ...]) -> _Columns:
    folded = set(map(fold_name, names))
    purposes = (_REQUESTS, _REPLIES, CALL_FIELDS, SESSION_FIELDS, ("timestamp", "createdat", "created"))
    return _Columns(*([name for name in purpose if name in folded] for purpose in purposes))


def is_row(fields: Fields) -> bool:
    return not _SURE_REQUESTS.isdisjoint(fields) or (
        "conversation" in fields and is_chat(parsed(fields["conversation"]))
    )


def read_row(fields: Fields, record: Any, reward_key: str | None) -> list[Entry]:
    """Return the turns in a chat row.

    The row's rating is of its last reply. An earlier reply is a turn too if it has a rating or an id.
    """
    columns = _columns(tuple(record))
    span = _span(fields, columns)
    for key in columns.requests:
        if (request := fields.get(key)) is not None:
            break
    response = (
        next((fields[name] for name in columns.replies if name in fields), None) if columns.replies else None
    )
    ratings = ratings_on(fields, reward_key)
    if "preferredoutput" in fields:
        ratings = [Rating(correction=correction_of(fields["preferredoutput"]))]
    items = found if is_chat(found := parsed(request)) else []
    # A blank in the reply's column is a call that failed, and does not make an earlier reply the last.
    end = _last_reply(items, may_be_earlier=not (columns.replies or "error" in fields))
    if end < len(items):
        response = items[end] if end == len(items) - 1 else [*_replies_at(items, end)]
    gist = "" if span.id else text_digest(str([items[-2:] or request, response]))

    calls: list[Entry] = []
    for n in range(1, end):
        item = items[n]
        if (
            isinstance(item, dict)
            and len(item) > 2
            and role_of(item) == "assistant"
            and "call_id" not in item
        ):
            own = fields_of(item)
            is_turn = (rated := ratings_on(own, reward_key)) or "id" in own
            if is_turn and "user" in map(role_of, islice(items, n)):
                content = partial(_logged, fields, key, items, n, item)
                calls.append(Call(CHAT, span._replace(id=id_in(own, "id")), content, "", rated, False, gist))
    reply, response_id = items[end] if end < len(items) else response, ""
    if isinstance(reply, dict) and (len(reply) > 2 or "role" not in reply):
        own = fields_of(reply)
        ratings, response_id = ratings + ratings_on(own, reward_key), id_in(own, "id")
    content = partial(_logged, fields, key, items, end, response)
    calls.append(Call(CHAT, span, content, response_id, ratings, False, gist))
    return calls


def _span(fields: Fields, columns: _Columns) -> Span:
    if "metadata" in fields:
        fields = fields_of(fields["metadata"]) | fields
        columns = _columns(tuple(fields))
    id = id_in(fields, *columns.ids)
    trace = id_in(fields, "traceid") if "traceid" in fields else id
    session = id_in(fields, *columns.sessions) if columns.sessions else ""
    return Span(id, "", trace, session, time_of(fields.get(columns.times[0])) if columns.times else 0.0)


def _last_reply(items: list[Any], *, may_be_earlier: bool) -> int:
    """Return the index at which the last reply starts, or the length if none of the items is the reply.

    The user may have spoken after it. A tool's result after it shows that the last call was not logged.
    """
    end = len(items) - 1
    while end >= 0 and (role := role_of(items[end])) != "assistant":
        if role == "tool" or not may_be_earlier:
            return len(items)
        end -= 1
    while end > 0 and "call_id" in items[end] and role_of(items[end - 1]) == "assistant":
        end -= 1
    return end if end >= 0 else len(items)


def _replies_at(items: list[Any], start: int) -> Iterator[Any]:
    return (item for item in items[start:] if role_of(item) == "assistant")


def _logged(fields: Fields, key: str, items: list[Any], end: int, response: Any) -> Logged:
    request = items[:end] if items else fields[key]
    is_prompt = not (items or is_chat(messages_among(request)[0]))
    unread = (*_ATTACHED, *_CONTEXT, *_REQUESTS[:-1]) if is_prompt else _ATTACHED
    settings = {
        name: value
        for name, value in fields.items()
        if is_request_field(name, value) or (name in unread and value != fields[key])
    }
    if is_prompt and isinstance(request, str) and key != "request":
        request = {"prompt": request}  # a prompt that is JSON stays as it was written
    if items:
        return Logged({"messages": request} | settings, response, is_whole=True)
    return Logged(request, response, [settings], is_whole=True)
