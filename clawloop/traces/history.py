"""Normalises a chat history: drops what agents add to it or reformat from call to call."""

import hashlib
import json
import re
from collections.abc import Iterable
from itertools import accumulate

from clawloop.core.messages import SYSTEM_ROLES, Message, json_or, split_thinking, text_of

# OpenClaw's additions: a context message that trails each request, and a stamp around the user's text.
_CONTEXT = "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>"
_TIMESTAMP = re.compile(r"\[(?<![^\n]\[)[A-Z][a-z]{2} \d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]{0,40}\] ")
_RUNTIME = re.compile(r"\n\nRuntime: (?=[^\n]{0,2000}?\bsessionId=)[^\n]*")


def as_said(messages: Iterable[Message]) -> list[Message]:
    return [
        _unstamped(message) if message["role"] == "user" else message
        for message in messages
        if message["role"] != "user" or not text_of(message).startswith(_CONTEXT)
    ]


def dialogue(messages: Iterable[Message]) -> list[Message]:
    return [message for message in as_said(messages) if message["role"] not in SYSTEM_ROLES]


def fingerprints(messages: Iterable[Message], start: str = "") -> list[str]:
    """Return a fingerprint of each prefix of a dialogue, the empty one first.

    Reformatting does not change them.
    """
    return list(
        accumulate(messages, lambda before, message: text_digest(before + _gist(message)), initial=start)
    )


def text_digest(text: str) -> str:
    """Return a hash of a text.

    It skips `digest`'s pass through JSON, which costs a long history milliseconds.
    """
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def _unstamped(message: Message) -> Message:
    def strip(text: str) -> str:
        text = _TIMESTAMP.sub("", text, count=1) if "] " in text else text
        return _RUNTIME.sub("", text) if "sessionId=" in text else text

    content = message.get("content")
    if isinstance(content, list):
        return message | {
            "content": [p | {"text": strip(p["text"])} if p.get("text") else p for p in content]
        }
    return message | {"content": strip(content)} if content else message


def _gist(message: Message) -> str:
    """Return a message without its ids, reasoning, and spacing of arguments."""
    text, content = text_of(message), message.get("content")
    if message["role"] == "assistant":
        _, text = split_thinking(text)
    rest: list[object] = [p for p in content if p.get("type") != "text"] if isinstance(content, list) else []
    for call in message.get("tool_calls") or ():
        function = call.get("function", {})
        rest.append([function.get("name"), _parsed(function.get("arguments"))])
    return f"{message['role']}\0{text.strip()}\0{json.dumps(rest, sort_keys=True) if rest else ''}"


def _parsed(arguments: object) -> object:
    return json_or(arguments or "{}", arguments) if isinstance(arguments, str | None) else arguments
