"""Anthropic's Messages API, as clients speak it."""

from dataclasses import replace

from clawloop.core.messages import Json, Message, shorten
from clawloop.wire.blocks import BlockFormat, Kind, blocks_in, is_whole
from clawloop.wire.completions import ToolCall, calls_in
from clawloop.wire.events import typed_event
from clawloop.wire.format import NATIVE, ApiError, encode
from clawloop.wire.messages.request import MessagesRequest
from clawloop.wire.messages.upstream import MessagesReader, to_completion, to_request, with_cache_markers
from clawloop.wire.signatures import add_state, as_signature, signed_id

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Messages(BlockFormat):
    path = "/v1/messages"
    api = "messages"
    key_header = "x-api-key"
    id_prefix = "msg_"
    stream_reader = MessagesReader
    render_request = staticmethod(to_request)
    with_cache_markers = staticmethod(with_cache_markers)
    parse_reply = staticmethod(to_completion)

    _index = -1

    def parse_request(self, body: Json) -> Json:
        self._request = MessagesRequest(body, for_anthropic=self.is_native)
        self.untranslatable = self._request.untranslatable
        return self._request.chat

    def native_request(self, changed: Json) -> Json:
        return self._request.with_changes(changed)

    def render_reply(self, completion: Json) -> Json:
        if self.passes_through and NATIVE in completion:
            return {**completion[NATIVE], "id": completion["id"]}
        message = (choice := completion["choices"][0])["message"]
        signature = as_signature(add_state({}, message))
        content = [_block(kind, text, signature) for kind, text in blocks_in(message)]
        content += map(_tool_use, calls_in(message, signed_id))
        stop = _stop(message, choice.get("finish_reason"))
        return self._empty(completion) | stop | {"content": content, "usage": _usage(completion.get("usage"))}

    def render_error(self, error: ApiError) -> Json:
        if error.body.get("type") == "error" and isinstance(error.body.get("error"), dict):
            return error.body
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        # Anthropic's clients compact their history when they read these words.
        overflow = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{overflow}{error}"}}

    def stream_whole(self, completion: Json) -> bytes:
        reply = self.render_reply(completion)
        stop = {name: value for name, value in reply.items() if name.startswith("stop_")}
        start = typed_event("message_start", {"message": reply | dict.fromkeys(stop) | {"content": []}})
        blocks = map(self._whole_block, reply["content"])
        return b"".join([start, *blocks, _last_events(stop, reply.get("usage") or _usage(None))])

    def begin(self, first_chunk: Json) -> bytes:
        return typed_event("message_start", {"message": self._empty(first_chunk)})

    def open_block(self, kind: Kind) -> bytes:
        return self._start(_block(kind, ""))

    def add_text(self, kind: Kind, text: str) -> bytes:
        field = "thinking" if kind == "reasoning" else "text"
        return self._event("delta", delta={"type": f"{field}_delta", field: text})

    def close_block(self, kind: Kind, text: str, signature: str) -> bytes:
        signed = self._event("delta", delta={"type": "signature_delta", "signature": signature})
        return (signed if signature else b"") + self._event("stop")

    def open_call(self, call: ToolCall) -> bytes:
        return self._start(_tool_use(replace(call, raw_arguments="")))

    def add_arguments(self, piece: str) -> bytes:
        return self._event("delta", delta={"type": "input_json_delta", "partial_json": piece})

    def close_call(self, call: ToolCall) -> bytes:
        return self._event("stop")

    def error_for(self, last: ToolCall, finish_reason: str | None) -> ApiError | None:
        # Anthropic's SDKs parse as much as they can, so they would run the tool with some arguments missing.
        if is_whole(last) or finish_reason in _STOP_REASONS:
            return None
        problem = f"the model called {last.name} with malformed arguments"
        return ApiError(502, "malformed_arguments", f"{problem}: {shorten(last.raw_arguments, 300)}")

    def add_call(self, call: ToolCall) -> bytes:
        return self._whole_block(_tool_use(call))

    def end(self, message: Message, finish_reason: str | None, usage: Json | None) -> bytes:
        return _last_events(_stop(message, finish_reason), _usage(usage))

    def fail(self, error: ApiError) -> bytes:
        return typed_event("error", self.render_error(error))

    def _empty(self, source: Json) -> Json:
        model = source.get("model") or self._request.chat.get("model")
        message = {"id": source["id"], "type": "message", "role": "assistant", "model": model, "content": []}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": _usage(None)}

    def _whole_block(self, block: Json) -> bytes:
        texts = [name for name in ("text", "thinking", "signature") if name in block]
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        empty: Json = dict.fromkeys(texts, "")
        if "input" in block:
            deltas.append({"type": "input_json_delta", "partial_json": encode(block["input"]).decode()})
            empty["input"] = {}
        start = self._start(block | empty)
        return b"".join([start, *(self._event("delta", delta=d) for d in deltas), self._event("stop")])

    def _start(self, block: Json) -> bytes:
        self._index += 1
        return self._event("start", content_block=block)

    def _event(self, kind: str, **fields: Json) -> bytes:
        return typed_event(f"content_block_{kind}", {"index": self._index, **fields})


def _last_events(stop: Json, usage: Json) -> bytes:
    return typed_event("message_delta", {"delta": stop, "usage": usage}) + typed_event("message_stop", {})


def _block(kind: Kind, text: str, signature: str = "") -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.as_object}


def _stop(message: Message, finish_reason: str | None) -> Json:
    usual = "tool_use" if message.get("tool_calls") else "refusal" if message.get("refusal") else "end_turn"
    return {"stop_reason": _STOP_REASONS.get(finish_reason or "", usual), "stop_sequence": None}


def _usage(usage: Json | None) -> Json:
    """Return chat usage in the Messages format. The API has no word for an unknown count, so that is 0."""
    usage = usage or {}
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return {
        "input_tokens": max((usage.get("prompt_tokens") or 0) - cached, 0),
        "cache_read_input_tokens": cached,
        "output_tokens": usage.get("completion_tokens") or 0,
    }
