"""Chat requests, completions and errors, as the JSON that goes over the wire."""

import json
import secrets
import time
from typing import Any, NoReturn

from clawloop.core.messages import SYSTEM_ROLES, Message
from clawloop.llm.protocol import Reply

Json = dict[str, Any]

_NOT_OPTIONS = frozenset({"model", "messages", "tools", "stream", "stream_options", "n"})
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A refusal in OpenAI's shape. Clients retry a 5xx, so a fault that will last has a 4xx."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


def malformed(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message)


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def parse_object(data: bytes) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        body = json.loads(data, parse_constant=refuse)
    except ValueError as error:
        raise malformed(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise malformed("the body must be a JSON object")
    return body


def parse_chat(data: bytes) -> Json:
    """Only what clawloop itself reads is checked. The rest is for the model's server to judge."""
    body = parse_object(data)
    if not (body.get("messages") and _is_objects(body["messages"])):
        raise malformed('messages must be a list like [{"role": "user", "content": "Hi"}]')
    for position, message in enumerate(body["messages"]):
        if problem := problem_with(message):
            raise malformed(f"messages[{position}].{problem}")
    if not _is_objects(body.get("tools") or []):
        raise malformed("tools must be a list of objects")
    if not isinstance(body.get("stream"), bool | None):
        raise malformed("stream must be true or false")
    if not isinstance(body.get("stream_options"), dict | None):
        raise malformed("stream_options must be an object")
    return body


def problem_with(message: Message) -> str | None:
    content, calls = message.get("content"), message.get("tool_calls") or []
    if not isinstance(message.get("role"), str):
        return "role must be a string, like user"
    is_parts = _is_objects(content) and all(isinstance(p.get("text"), str | None) for p in content or [])
    if not (isinstance(content, str | None) or is_parts):
        return "content must be a string, null or a list of parts"
    if not (_is_objects(calls) and _is_objects([call.get("function", {}) for call in calls])):
        return "tool_calls must be a list of calls"
    return None


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def options_of(body: Json) -> Json:
    """The fields that shape the reply, besides the messages and tools."""
    return {key: value for key, value in body.items() if key not in _NOT_OPTIONS}


def wants_usage(body: Json) -> bool:
    return bool((body.get("stream_options") or {}).get("include_usage"))


def without_developer_role(messages: list[Message]) -> list[Message]:
    """Every server knows `system`, and only some its newer name."""
    return [m | {"role": "system"} if m["role"] in SYSTEM_ROLES else m for m in messages]


def new_completion_id() -> str:
    return f"chatcmpl-{secrets.token_hex(12)}"


def completion_of(reply: Reply, model: object) -> Json:
    message = {"content": None} | reply.original | {"role": "assistant"}
    message.pop("tool_calls", None)
    if reply.tool_calls:
        message |= {"content": message["content"] or None, "tool_calls": reply.message["tool_calls"]}
    completion = {
        "id": new_completion_id(),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reply.finish_reason}],
    }
    if (sent := reply.input_tokens) is not None and (received := reply.output_tokens) is not None:
        counts = {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}
        completion["usage"] = counts
    return completion


def chunks_of(completion: Json, with_usage: bool) -> list[Json]:
    """A whole completion as the chunks of a stream."""
    frame = {key: value for key, value in completion.items() if key != "usage"}
    frame["object"] = "chat.completion.chunk"
    chunks = []
    for index, choice in enumerate(completion["choices"]):
        delta = dict(choice["message"])
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
        start = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        end = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
        chunks += [frame | {"choices": [start]}, frame | {"choices": [end]}]
    if with_usage and completion.get("usage"):
        chunks.append(frame | {"choices": [], "usage": completion["usage"]})
    return chunks


def mend_finish_reason(choice: Json, message: Message) -> bool:
    """Some servers end tool calls with `stop`, and some agents then drop them. True if that was mended."""
    if choice.get("finish_reason") not in (None, "stop") or not message.get("tool_calls"):
        return False
    if any(call.arguments is None for call in Reply.from_message(message).tool_calls):
        return False
    choice["finish_reason"] = "tool_calls"
    return True


def model_list(name: str) -> Json:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "clawloop"}]}
