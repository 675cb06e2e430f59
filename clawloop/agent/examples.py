"""A task's known answer, or a success on it, as a worked example."""

from typing import Any

from clawloop.agent.stand_ins import with_stand_ins
from clawloop.core.episode import Episode
from clawloop.core.messages import Message
from clawloop.core.task import Task


def answered_chat(task: Task) -> list[Message] | None:
    """The messages that ask the task, and then its right reply; None unless that is known.

    An environment that wraps a text input, or solves it with tools, declares `Needs(examples=False)`.
    """
    reply = task.answer if task.reply is None else task.reply
    chat = [{"role": "user", "content": task.input}] if isinstance(task.input, str) else task.input
    if not (isinstance(reply, str) and reply.strip() and isinstance(chat, list) and chat):
        return None
    is_chat = all(isinstance(message, dict) and "role" in message for message in chat)
    return [*chat, {"role": "assistant", "content": reply}] if is_chat else None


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
