"""A task's known answer, or a success on it, as a worked example."""

import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from clawloop.core.episode import Episode
from clawloop.core.messages import SYSTEM_ROLES, Message
from clawloop.core.sensitive import Detail, credential_spans, details_in, iban_sum, luhn_sum, spliced
from clawloop.core.task import Task

_LETTERS_AND_DIGITS = frozenset(string.ascii_letters + string.digits)
_SEPARATOR = re.compile("[^0-9A-Za-z]+")
_NOT_TEXT = ("role", "type", "id", "tool_call_id")


def with_stand_ins(chat: Sequence[Message]) -> list[Message] | None:
    """Return the turns after the system prompt, with each detail replaced alike wherever it stands.

    None if they hold a key or password, or a detail that only the assistant gives: a stand-in for that
    would teach the agent to give out a wrong one. The operator's own details stay.
    """
    turns = [dict(message) for message in chat if message.get("role") not in SYSTEM_ROLES]
    text = "\n".join(texts_in(turns))
    if any(credential_spans(text)):
        return None
    if not (details := _details_of(turns)):
        return turns
    given = _details_of([message for message in turns if message.get("role") != "assistant"]).keys()
    operators = _details_of([message for message in chat if message.get("role") in SYSTEM_ROLES])
    private = {
        key: each
        for key, each in details.items()
        if key not in operators and (key in given or not each.is_role_address)
    }
    if not given >= private.keys():
        return None
    for number, detail in enumerate(private.values(), 1):
        turns = _changed(turns, _replacer(detail, number, text))
    return turns


def texts_in(value: Any) -> Iterator[str]:
    """Yield every text of some messages, or of any JSON data."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _NOT_TEXT:
                yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)


def _details_of(messages: list[Message]) -> dict[str, Detail]:
    return {detail.key: detail for text in texts_in(messages) for detail in details_in(text)}


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: item if key in _NOT_TEXT else _changed(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _replacer(detail: Detail, number: int, whole: str) -> Callable[[str], str]:
    """Return a function that swaps the detail for its stand-in, however it is spaced or cased."""
    if detail.kind != "email":
        return lambda text: _swap_number(text, detail, _stand_in(detail, number))
    domain = detail.key.rpartition("@")[2]
    is_domain_used = whole.lower().count(domain) > whole.lower().count(f"@{domain}")
    address = f"person{number}@{domain if is_domain_used else 'example.com'}"

    def swap(found: Detail) -> str:
        return address if found.key == detail.key else found.text

    return lambda text: spliced(text, [(each.start, each.end, swap(each)) for each in details_in(text)])


def _stand_in(detail: Detail, number: int) -> str:
    """Return a key of the same length and kind that is nobody's."""
    key, serial = detail.key, f"{number % 100:02}"
    if detail.kind == "phone":
        return f"55501{serial}"
    if detail.kind == "card":
        body = key[:2] + serial.rjust(len(key) - 3, "0")
        return f"{body}{-luhn_sum(f'{body}0') % 10}"
    if detail.kind == "iban":
        body = re.sub(r"\d", "0", key[4:-2]) + serial
        return f"{key[:2]}{98 - iban_sum(f'{key[:2]}00{body}'):02}{body}"
    return f"1{serial.rjust(len(key) - 1, '0')}"


def _swap_number(text: str, detail: Detail, new: str) -> str:
    """Swap a number, keeping its separators. Its last four digits also change where they stand alone."""
    old, characters = detail.key, [*text]
    kept = _SEPARATOR.sub("", text).upper()
    if (start := kept.find(old)) >= 0:
        places = [place for place, character in enumerate(text) if character in _LETTERS_AND_DIGITS]
        while start >= 0:
            for place, character in zip(places[start : start + len(old)], new, strict=True):
                characters[place] = character
            start = kept.find(old, start + len(old))
    if detail.kind == "phone":
        return "".join(characters)
    return re.sub(r"\d+", lambda found: new[-4:] if found[0] == old[-4:] else found[0], "".join(characters))


def answered_chat(task: Task) -> list[Message] | None:
    """Return the messages that ask the task and then its right reply, or None if that is unknown.

    An environment that wraps a text input, or solves it with tools, declares `Needs(examples=False)`.
    """
    reply = task.answer if task.reply is None else task.reply
    if not (isinstance(reply, str) and reply.strip() and (chat := asking(task))):
        return None
    return [*chat, {"role": "assistant", "content": reply}]


def asking(task: Task) -> list[Message]:
    """Return the messages that ask the task, or none unless its input is a text or a chat."""
    chat = [{"role": "user", "content": task.input}] if isinstance(task.input, str) else task.input
    is_chat = isinstance(chat, list) and all(isinstance(each, dict) and "role" in each for each in chat)
    return chat if is_chat else []


def example_of(task: Task) -> list[Message] | None:
    """Return the turns of `answered_chat` without personal details, if all are plain text."""
    if not ((chat := answered_chat(task)) and all(map(_is_text, chat))):
        return None
    turns = with_stand_ins(chat)
    return turns if turns and turns[0]["role"] == "user" == turns[-2]["role"] else None


def example_from(success: Episode) -> list[Message] | None:
    """Return its turns without personal details, if it ended cleanly and all are text or tool calls."""
    turns = with_stand_ins(success.plain_messages())
    if not (turns and success.finish_reason == "stop" and turns[0].get("role") == "user"):
        return None
    has_parts = any(isinstance(message.get("content"), list) for message in turns)
    return turns if turns[-1].get("content") and not has_parts else None


def _is_text(message: Any) -> bool:
    match message:
        case {"role": "system" | "developer" | "user" | "assistant", "content": content}:
            parts = content if isinstance(content, list) else [{"text": content}]
            is_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
            return is_text and not message.get("tool_calls")
    return False
