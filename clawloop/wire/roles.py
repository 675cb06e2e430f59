"""Fits the roles of a conversation to a server or a chat template that takes only some orders."""

from typing import Any

from clawloop.config.llm import Api
from clawloop.core.messages import SYSTEM_ROLES, Message


def without_developer_role(messages: list[Message]) -> list[Message]:
    """Return the messages with `developer` renamed to `system`, which every server knows."""
    return [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]


def for_translation(messages: list[Message], target: Api) -> list[Message]:
    """Return another API's messages with only the roles that every server of `target` takes."""
    if target == "chat_completions":
        return without_system(messages, keep_first=True)
    return without_developer_role(messages)


def without_system(messages: list[Message], *, keep_first: bool = False) -> list[Message]:
    """Turn system messages into user messages. With `keep_first`, the leading ones merge into one instead."""
    merged: list[Message] = []
    leads, was_system = keep_first, False
    for message in messages:
        is_system = message["role"] in SYSTEM_ROLES
        leads = leads and is_system
        role = "system" if leads else "user" if is_system else message["role"]
        if merged and merged[-1]["role"] == role and (is_system or was_system):
            merged[-1] = joined(merged[-1], message)
        elif leads or not is_system or message.get("content"):
            merged.append(message | {"role": role})
        was_system = is_system
    return merged


def joined(first: Message, second: Message) -> Message:
    """Return the first message, with the content and the tool calls of the second added."""
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    contents = [content for message in (first, second) if (content := message.get("content"))]
    has_parts = any(isinstance(content, list) for content in contents)
    content = [part for each in contents for part in _parts(each)] if has_parts else "\n\n".join(contents)
    return first | {"content": content} | ({"tool_calls": calls} if calls else {})


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
