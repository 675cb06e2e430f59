"""Reading a chat completion: whether it is the model's own reply, why it ended, and what it cost."""

import math
import re
from dataclasses import replace
from typing import Any

from clawloop.core.messages import Json, text_of
from clawloop.llm.protocol import Reply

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


def finish_of(word: object) -> str | None:
    """OpenAI's word for a server's finish reason. None if it gave none, and `error` for any unknown one."""
    name = re.split("[:.]", str(word or ""))[0].strip().lower()  # Gemini adds a detail after a colon
    return None if name in ("", "none", "null") else _FINISH_REASONS.get(name, "error")


def embedded_error(reply: Json) -> Fault | None:
    """The failure that a completion or a chunk reports, though its status was 200."""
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
    """Why a whole completion is not known to be the model's own. A blocked choice gets an empty message."""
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


def reply_in(completion: Json) -> Reply:
    choice = completion["choices"][0]
    reply = Reply.from_message(choice["message"], finish_of(choice.get("finish_reason")))
    return with_usage(replace(reply, logprobs=choice.get("logprobs")), completion.get("usage"))


def with_usage(reply: Reply, usage: object) -> Reply:
    """The reply with the tokens and dollars that its server reported."""
    sent, received, total = (_count(usage, f"{kind}_tokens") for kind in ("prompt", "completion", "total"))
    if sent is not None and total is not None and total - sent > (received or 0):
        received = total - sent  # Gemini bills thinking, but leaves it out of completion_tokens
    if not (sent or received):  # zeros are how some servers say that they do not count
        sent = received = None
    details = _field(usage, "prompt_tokens_details")
    cached = _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens")
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    return replace(
        reply,
        input_tokens=sent,
        output_tokens=received,
        cached_tokens=cached
        or _count(usage, "cached_tokens")
        or _count(usage, "cache_read_input_tokens")
        or 0,
        cache_write_tokens=written or 0,
        hour_cache_write_tokens=_count(details, "hour_cache_write_tokens") or 0,
        usd=_cost(usage),
    )


def _cost(usage: object) -> float | None:
    cost = _number(usage, "cost")
    if cost is not None and _field(usage, "is_byok"):  # OpenRouter's own figure is then only its fee
        return cost + (_number(_field(usage, "cost_details"), "upstream_inference_cost") or 0.0)
    return _number(_field(usage, "cost"), "total_cost") if cost is None else cost


def _field(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _number(value: object, name: str) -> float | None:
    number = _field(value, name)
    return number if type(number) in (int, float) and 0 <= number < math.inf else None


def _count(value: object, name: str) -> int | None:
    return None if (number := _number(value, name)) is None else int(number)


def _native_failure(choice: Json) -> str | None:
    """OpenRouter may say `stop` where the provider behind it said that it failed."""
    word = str(choice.get("native_finish_reason"))
    return word if re.search("error|abort|insufficient|time.?out", word, re.IGNORECASE) else None


def _status_of(error: object) -> int:
    code = str(_field(error, "code"))
    return int(code) if re.fullmatch("[45][0-9][0-9]", code) else 502


def _failure(message: str) -> Fault:
    return 502, {"error": {"message": message, "type": "server_error", "code": "upstream_error"}}
