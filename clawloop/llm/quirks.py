"""Where servers differ: the fields that some refuse, and what to send them instead."""

import logging
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from clawloop.core.messages import Json, Message

log = logging.getLogger(__name__)


class Quirk(NamedTuple):
    field: str
    refusal: str
    """A pattern that matches the error of a server that refuses the field."""
    replace: Callable[[Any], Json] | None = None
    """A function that returns equivalent fields to send instead. Without it the field is left out."""
    warning: str = ""
    """The warning to log after the model's name, if the change may affect its replies."""


def without_developer_role(messages: list[Message]) -> list[Message]:
    """Return the messages with `developer` renamed to `system`, which every server knows."""
    return [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]


def _without_reasoning(messages: list[Message]) -> Json:
    return {"messages": [{k: v for k, v in m.items() if not k.startswith("reasoning")} for m in messages]}


def _with_reasoning(messages: list[Message]) -> Json:
    """Add blank reasoning to assistant messages that have none, such as worked examples."""
    blank = {"reasoning_content": ""}
    return {"messages": [blank | m if m.get("role") == "assistant" else m for m in messages]}


SAMPLING_FIELDS = frozenset({"temperature", "top_p"})
"""The sampling fields, which reasoning models refuse."""
_WANTS_REASONING = r"reasoning_content.{0,60}(must be passed back|is missing)|missing .?reasoning_content"
_REFUSES = r"(unsupported|not support|not allowed|deprecated|unrecognized|only|\"param\")"
QUIRKS = (
    Quirk("messages", r"developer|\brole", lambda messages: {"messages": without_developer_role(messages)}),
    Quirk(
        "max_tokens",
        r"(?s)^(?=.*max_completion_tokens).*(support|instead|deprec)",
        lambda limit: {"max_completion_tokens": limit},
    ),
    *(
        Quirk(
            field,
            f"{_REFUSES}.{{0,40}}{field}|{field}.{{0,40}}{_REFUSES}",
            warning=f"refuses a {field}, so it uses its own",
        )
        for field in sorted(SAMPLING_FIELDS)
    ),
    Quirk("stop", rf"{_REFUSES}.{{0,40}}\bstop\b|\bstop\b.{{0,40}}{_REFUSES}", lambda stop: {}),
    Quirk(
        "tools",
        "tools with reasoning_effort",
        lambda tools: {"tools": tools, "reasoning_effort": "none"},
        "takes tools only with reasoning_effort none, so it gets that; with api: responses it can reason",
    ),
    Quirk("messages", _WANTS_REASONING, _with_reasoning),
    Quirk(
        "messages",
        rf"(?s)^(?!.*({_WANTS_REASONING})).*"
        r"(reasoning(_content|_details)?\W{1,4}(is unsupported|extra inputs)|remove the reasoning_content)",
        _without_reasoning,
    ),
    Quirk("stream_options", "stream_options"),
)


def adapt(body: Json, quirks: Collection[Quirk], required: Collection[str]) -> Json:
    """Return the request for a server with these quirks. A field in `required` is never left out."""
    for field, _, replace, _ in quirks:
        if field in body and (replace or field not in required):
            others = {key: value for key, value in body.items() if key != field}
            body = replace(body[field]) | others if replace else others
    return body


def as_accepted(settings: Json, refused: Collection[str]) -> Json:
    """Return a client's settings as they were sent to a server that refused those fields."""
    quirks = [quirk for quirk in QUIRKS if quirk.field in refused]
    sent = adapt(settings | {"tools": []}, quirks, required=())
    return {name: value for name, value in sent.items() if name != "tools"}


def quirks_shown(status: int, error: bytes, sent: Json, required: Collection[str]) -> set[Quirk]:
    """Return the quirks that explain why `sent` was refused, and that `adapt` can work around."""
    text = error[:10_000].decode(errors="replace") if status in (400, 422, 500) else ""
    named = [quirk for quirk in QUIRKS if re.search(quirk.refusal, text, re.IGNORECASE)]
    return {quirk for quirk in named if adapt(sent, [quirk], required) != sent}


def end_at_stop(message: Message, stop: object) -> None:
    """Cut a reply where its server would have, had it taken `stop`."""
    for text in stop if isinstance(stop, list) else [stop]:
        if text and isinstance(text, str) and isinstance(content := message.get("content"), str):
            message["content"] = content.partition(text)[0]


def warn_of(quirks: Collection[Quirk], model: str) -> None:
    for warning in sorted(quirk.warning for quirk in quirks if quirk.warning):
        log.warning("%s %s.", model, warning)
