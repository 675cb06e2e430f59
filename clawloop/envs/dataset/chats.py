"""Conversations in a cell, as fine-tuning files hold them, and the tool calls that some end in."""

import json
import re
from typing import Any

from clawloop.core.messages import Message, Tool, json_or, text_of
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import Row, as_text, parsed
from clawloop.grading.base import expectation
from clawloop.grading.fields import FieldsGrader

TOOLS_KEY = "clawloop.tools"
"""The metadata key of the tools that a row offers."""
EXPECTS_CALL = "clawloop.expects_call"
"""The metadata key of a row whose right reply calls a tool."""

_ROLES = ("system", "developer", "user", "assistant", "tool")
_STARTS_AS_CHAT = re.compile(r'\[\s*\{\s*"(?:role|content|from)"')
_SPEAKER = re.compile(r"(?:\A\s*|\n\n|(?=### ))(?:### )?(Human|Assistant): ?")


def turns_in(cell: Any) -> list[Any] | None:
    """Return a cell's turns as they are written, or None if it holds no conversation."""
    match parsed(cell):
        case {"messages": [*turns]} | [*turns] if any(map(_is_turn, turns)):
            return turns
        case str(text) if _STARTS_AS_CHAT.match(text):
            raise ValueError("starts like a chat, but is not valid JSON")
    return None


def transcript_in(cell: Any) -> list[Message] | None:
    """Return the turns of a text like "Human: … Assistant: …", if it ends in a reply."""
    if not (isinstance(cell, str) and _SPEAKER.match(cell)):
        return None
    _, *parts = _SPEAKER.split(cell)
    turns = [
        {"role": "user" if speaker == "Human" else "assistant", "content": text.strip()}
        for speaker, text in zip(parts[::2], parts[1::2], strict=True)
    ]
    return turns if turns[-1]["role"] == "assistant" and turns[-1]["content"] else None


def as_messages(turns: list[Any], system: Any = None) -> list[Message]:
    """Return turns as OpenAI chat messages. ShareGPT's may have their `system` beside them."""
    if all(map(_is_message, turns)):
        return turns
    # Slow to import, and most files do without.
    from clawloop.traces.importers.entries import Unusable
    from clawloop.traces.importers.messages import history_of

    try:
        messages = history_of(turns)
    except Unusable as reason:
        raise ValueError(
            f'must be chat messages like {{"role": "user", "content": "Hi"}}, but has {reason}'
        ) from None
    lacks_system = isinstance(system, str) and all(message["role"] != "system" for message in messages)
    return [{"role": "system", "content": system}] * lacks_system + messages


def reply_in(cell: Any) -> Message | None:
    """Return the reply in a cell that is an assistant's message, or a chat that ends in one."""
    turns = value if isinstance(value := parsed(cell), list) else [value]
    try:
        messages = as_messages(turns) if turns and all(map(_is_turn, turns)) else []
    except ValueError:
        return None
    return messages[-1] if messages and messages[-1]["role"] == "assistant" else None


class Calls(dict[str, Any]):
    """A reply's tool calls, as an answer: {"tool": …, "arguments": …}, or several under "calls"."""


def answer_of(reply: Message) -> str | Calls | None:
    functions = [
        call.get("function", call) for call in reply.get("tool_calls") or () if isinstance(call, dict)
    ]
    calls = [{"tool": each.get("name"), "arguments": parsed(each.get("arguments"))} for each in functions]
    return Calls(calls[0] if len(calls) == 1 else {"calls": calls}) if calls else text_of(reply) or None


def right_call(task: Task) -> Message | None:
    """Return the reply of a task whose answer is a call of the tools that it offers."""
    if not (isinstance(task.metadata, dict) and task.metadata.keys() >= {EXPECTS_CALL, TOOLS_KEY}):
        return None
    functions = (
        {"name": call["tool"], "arguments": json.dumps(call["arguments"] or {}, ensure_ascii=False)}
        for call in task.answer.get("calls", [task.answer])
    )
    calls = [{"id": f"call{n:05}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tools_of(row: Row) -> list[Tool]:
    listed = parsed(row.get("tools") or row.get("functions"))
    return [
        tool if "type" in tool else {"type": "function", "function": tool}
        for tool in (listed if isinstance(listed, list) else ())
        if isinstance(tool, dict)
    ]


async def grade_calls(task: Task, reply: Message, cut_off: bool) -> Outcome:
    """Score a reply's tool calls: 0 for other tools, and else a share for the tool and for each argument."""
    given = answer_of(reply)
    if isinstance(given, str) and TOOLS_KEY not in task.metadata:  # with no tools, a call can only be written
        given = Calls(value) if isinstance(value := json_or(given, None), dict) else None
    if not isinstance(given, Calls) or _tools_in(given) != _tools_in(task.answer):
        return Outcome(0, f"The reply does not call the right tools. {expectation(task.answer)}")
    return await FieldsGrader().grade(task, as_text(given), cut_off)


def _tools_in(answer: dict[str, Any]) -> list[str]:
    calls = found if isinstance(found := answer.get("calls"), list) else [answer]
    return sorted(str(call.get("tool")) for call in calls if isinstance(call, dict))


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys())


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in _ROLES or message.get("function_call"):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in content)
    return isinstance(content, str) or bool(message.get("tool_calls"))
