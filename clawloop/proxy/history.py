"""What was really said in a history, without what agents add to it or respell from call to call."""

import json
import re
from collections.abc import Iterable
from itertools import accumulate

from clawloop.core.digest import digest
from clawloop.core.messages import SYSTEM_ROLES, Message, split_thinking, text_of

# OpenClaw's additions: a context message that trails each request, and a stamp around the user's text.
_CONTEXT = "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>"
_TIMESTAMP = re.compile(r"^\[[A-Z][a-z]{2} \d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]{0,40}\] ", re.MULTILINE)
_RUNTIME = re.compile(r"\n\nRuntime: (?=[^\n]{0,2000}?\bsessionId=)[^\n]*")


def as_said(messages: Iterable[Message]) -> list[Message]:
    return [
        _unstamped(message) if message["role"] == "user" else message
        for message in messages
        if message["role"] != "user" or not text_of(message).lstrip().startswith(_CONTEXT)
    ]


def _unstamped(message: Message) -> Message:
    def strip(text: str) -> str:
        return _RUNTIME.sub("", _TIMESTAMP.sub("", text, count=1))

    match message.get("content"):
        case str(text):
            return message | {"content": strip(text)}
        case list(parts):
            return message | {
                "content": [p | {"text": strip(p["text"])} if p.get("text") else p for p in parts]
            }
    return message


def dialogue(messages: Iterable[Message]) -> list[Message]:
    return [message for message in as_said(messages) if message["role"] not in SYSTEM_ROLES]


def fingerprints(messages: Iterable[Message], start: str = "") -> list[str]:
    """One for each prefix of a dialogue, the empty one first. They survive the way back through an agent."""
    return list(accumulate(messages, lambda before, message: digest(before, _gist(message)), initial=start))


def _gist(message: Message) -> list[object]:
    """A message without its ids, reasoning, and spacing of arguments."""
    text, content = text_of(message), message.get("content")
    if message["role"] == "assistant":
        _, text = split_thinking(text)
    attachments = [p for p in content if p.get("type") != "text"] if isinstance(content, list) else []
    functions = [call.get("function", {}) for call in message.get("tool_calls") or []]
    calls = [(function.get("name"), _parsed(function.get("arguments"))) for function in functions]
    return [message["role"], text.strip(), *attachments, *calls]


def _parsed(arguments: object) -> object:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, RecursionError):
        return arguments
