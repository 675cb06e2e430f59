"""Reads a chat completion: its message and tool calls, why it ended, and whether it reports a failure."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from clawloop.core.messages import Json, Message, json_or, split_thinking, storable, text_of

Fault = tuple[int, Json]
"""The status and body that the server should have answered with."""

_WORDS = {
    "stop": "stop stop_sequence stop_word eos eos_token end end_turn endoftext complete completed done "
    "finish finished normal function_call_filter malformed_function_call unexpected_tool_call",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_length max_output_tokens model_length token_limit context_length "
    "model_context_window_exceeded repetition",
    "content_filter": "content_filter content_filtered refusal safety image_safety recitation blocklist "
    "prohibited_content spii sensitive guardrail_intervened",
}
_FINISH_REASONS = {word: reason for reason, words in _WORDS.items() for word in words.split()}
_NOT_KEPT = frozenset({"role", "content", "tool_calls", "refusal", "annotations", "audio", "index"})


def finish_of(word: object) -> str | None:
    """Return OpenAI's word for a server's finish reason.

    None if it gave none, and `error` for any unknown one.
    """
    name = re.split("[:.]", str(word or ""))[0].strip().lower()  # Gemini adds a detail after a colon
    return None if name in ("", "none", "null") else _FINISH_REASONS.get(name, "error")


def embedded_error(reply: Json) -> Fault | None:
    """Return the failure that a completion or a chunk reports, though its status was 200."""
    if reply.get("object") == "error" and not reply.get("error"):
        reply = {"error": reply}
    if error := reply.get("error"):
        return _status_of(error), reply
    for choice in reply.get("choices") or ():
        if error := choice.get("error"):
            return _status_of(error), {"error": error}
        for word in (choice.get("finish_reason"), _native_failure(choice)):
            if finish_of(word) == "error":
                return _failure(f"the server ended the reply with finish_reason {word!r}")
    return None


def fault_in(completion: Json) -> Fault | None:
    """Return why a whole completion is not known to be the model's own.

    A blocked choice gets an empty message.
    """
    if fault := embedded_error(completion):
        return fault
    for choice in completion["choices"]:
        reason, message = finish_of(choice.get("finish_reason")), choice.get("message")
        if not message and reason in ("content_filter", "length"):
            choice |= {"message": {"role": "assistant", "content": None}, "finish_reason": reason}
        elif not message or (reason in (None, "tool_calls") and is_empty(message)):
            return _failure("the server sent an empty reply, and no sign that the model ended it")
    return None


def is_empty(message: Json) -> bool:
    has_more = any(message.get(key) for key in ("tool_calls", "function_call", "refusal", "audio"))
    return not (has_more or text_of(message, markers=False).strip())


def field_of(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _native_failure(choice: Json) -> str | None:
    """Return the provider's own finish reason, if that is a failure.

    OpenRouter may say `stop` where the provider behind it said that it failed.
    """
    word = str(choice.get("native_finish_reason"))
    return word if re.search("error|abort|insufficient|time.?out", word, re.IGNORECASE) else None


def _status_of(error: object) -> int:
    code = str(field_of(error, "code"))
    return int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502


def _failure(message: str) -> Fault:
    return 502, {"error": {"message": message, "type": "server_error", "code": "upstream_error"}}


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    raw_arguments: str

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The parsed arguments, or None if they are no JSON object.

        That is the model's failure, not an error.
        """
        parsed = json_or(self.raw_arguments.strip() or "{}", None, strict=False)
        return parsed if isinstance(parsed, dict) else None

    @property
    def as_object(self) -> dict[str, Any]:
        """The arguments for an API that takes only an object. Malformed ones fit no tool's parameters."""
        return {"INVALID_JSON": self.raw_arguments} if (parsed := self.arguments) is None else parsed


def for_history(message: Message) -> Message:
    """Return a server's assistant message in the form to send back with the next request."""
    _, content = split_thinking(text_of(message, markers=False) or message.get("refusal") or "")
    # Servers refuse a history that lacks their reasoning or its signature, and each has its own field.
    kept: Message = {"role": "assistant", "content": storable(content)}
    kept |= {key: value for key, value in message.items() if value is not None and key not in _NOT_KEPT}
    return kept | ({"tool_calls": calls} if (calls := _normalised_calls(message)) else {})


def calls_in(message: Message, id_of: Callable[[Json], str] = itemgetter("id")) -> list[ToolCall]:
    return [
        ToolCall(id_of(call), call["function"]["name"], call["function"]["arguments"])
        for call in _normalised_calls(message)
    ]


def _normalised_calls(message: Message) -> list[Json]:
    return [_normalise_call(call, n) for n, call in enumerate(message.get("tool_calls") or [])]


def _normalise_call(call: dict[str, Any], position: int) -> dict[str, Any]:
    function = call.get("function") or {}
    arguments = function.get("arguments") or "{}"
    return {key: value for key, value in call.items() if key != "index"} | {
        "id": str(call.get("id") or f"call_{position}"),
        "type": "function",
        "function": {
            "name": str(function.get("name") or ""),
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
        },
    }
