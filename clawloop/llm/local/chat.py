"""From chat messages to a prompt's token ids, and from sampled ids to a reply."""

from typing import Any

from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError, describe
from clawloop.core.messages import SYSTEM_ROLES, Message, Tool, split_thinking, storable, text_of
from clawloop.llm.local import tool_calls
from clawloop.llm.protocol import Reply

_PROBE = "a_probe_of_the_template"
_QUESTION = {"role": "user", "content": "Hi"}


class ChatFormat:
    """A tokenizer's chat template, with plain text in place of what the template lacks."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self.stop_ids = stop_ids
        self._tokenizer = tokenizer
        self._has_system = self._shows_probe([{"role": "system", "content": _PROBE}, _QUESTION], None)
        parameters = {"type": "object", "properties": {}}
        tool = {"name": _PROBE, "description": "A probe.", "parameters": parameters}
        self._has_tools = self._shows_probe([_QUESTION], [{"type": "function", "function": tool}])

    def encode(self, messages: list[Message], tools: list[Tool] | None, /, **settings: Any) -> list[int]:
        messages = [_as_text(message) for message in messages]
        if self._has_tools:
            messages = [tool_calls.with_parsed_arguments(message) for message in messages]
        else:
            messages, tools = tool_calls.spell_out(messages, tools), None
        if not self._has_system:
            messages = _without_system(messages)
        try:
            text = self._render(messages, tools, **settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise EpisodeError(
                f"the model's chat template refuses the messages: {describe(error)}"
            ) from error
        ids: list[int] = self._tokenizer.encode(storable(text), add_special_tokens=False, verbose=False)
        return ids

    def decode(self, turn: Turn, tools: list[Tool] | None) -> Reply:
        stopped = turn.sampled_ids[-1] in self.stop_ids
        ids = turn.sampled_ids[:-1] if stopped else turn.sampled_ids
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        message: Message = {"content": text}
        if tools:
            content, calls = tool_calls.parse(split_thinking(text)[1], tools, len(turn.prompt_ids))
            message = {"content": content, "tool_calls": calls}
        finish_reason = "stop" if stopped else "length"
        return Reply.from_message(message, finish_reason, len(turn.prompt_ids), len(turn.sampled_ids), turn)

    def _render(self, messages: list[Message], tools: list[Tool] | None, /, **settings: Any) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools=tools, add_generation_prompt=True, tokenize=False, **settings))

    def _shows_probe(self, messages: list[Message], tools: list[Tool] | None) -> bool:
        try:
            return _PROBE in self._render(messages, tools)
        except Exception:
            return False


def _as_text(message: Message) -> Message:
    content = message.get("content")
    for part in content if isinstance(content, list) else []:
        if part.get("type") != "text":
            raise EpisodeError(
                f"provider: local reads text only, and a message has a part of type {part.get('type')}; "
                "serve a model that reads it, and set api_base"
            )
    role = "system" if message.get("role") in SYSTEM_ROLES else message.get("role")
    return message | {"role": role, "content": text_of(message)}


def _without_system(messages: list[Message]) -> list[Message]:
    """System messages become the user's. Such templates also want the roles to alternate."""
    merged: list[Message] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if merged and merged[-1]["role"] == role == "user":
            merged[-1]["content"] += f"\n\n{message['content']}"
        else:
            merged.append(message | {"role": role})
    return merged
