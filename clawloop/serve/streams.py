"""Reads the events of a Messages or Responses stream as chat completions chunks."""

import time
from abc import ABC, abstractmethod

from clawloop.config.llm import Api
from clawloop.core.messages import Json
from clawloop.llm import anthropic_format, responses_format
from clawloop.wire.format import encode


class StreamReader(ABC):
    def __init__(self) -> None:
        self.is_done = False
        """The stream's last event has been read."""
        self._frame: Json = {}

    @abstractmethod
    def chunks(self, event: Json) -> list[Json]:
        """A failure gives a chunk with an `error`."""

    def _begin(self, reply: Json) -> list[Json]:
        self._frame = {"id": reply.get("id"), "object": "chat.completion.chunk", "model": reply.get("model")}
        self._frame["created"] = int(time.time())
        return self._delta({"role": "assistant", "content": ""})

    def _delta(self, delta: Json, finish_reason: str | None = None) -> list[Json]:
        return [self._frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}]

    def _end(self, delta: Json, finish_reason: str | None, usage: Json | None) -> list[Json]:
        self.is_done = True
        counts = [self._frame | {"choices": [], "usage": usage}] if usage else []
        return (self._delta(delta) if delta else []) + self._delta({}, finish_reason) + counts


class MessagesReader(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._block: Json = {}
        self._thinking: list[Json] = []
        self._calls = 0
        self._has_arguments = False
        self._stop_reason: str | None = None
        self._usage: Json = {}

    def chunks(self, event: Json) -> list[Json]:
        match event:
            case {"type": "content_block_delta", "delta": delta}:
                return self._add(delta)
            case {"type": "message_start", "message": message}:
                self._usage = message.get("usage") or {}
                return self._begin(message)
            case {"type": "content_block_start", "content_block": block}:
                return self._start(block)
            case {"type": "content_block_stop"} if self._is_call and not self._has_arguments:
                return self._arguments(encode(self._block.get("input") or {}).decode())
            case {"type": "message_delta", "delta": delta}:
                self._stop_reason = delta.get("stop_reason")
                self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count}
            case {"type": "message_stop"}:
                reason = anthropic_format.FINISH_REASONS.get(self._stop_reason or "", self._stop_reason)
                return self._end(
                    self._signed(), reason, self._usage and anthropic_format.to_usage(self._usage)
                )
            case {"error": _}:
                return [event]
        return []

    @property
    def _is_call(self) -> bool:
        return self._block.get("type") == "tool_use"

    def _start(self, block: Json) -> list[Json]:
        self._block, self._has_arguments = block, False
        if block["type"] in ("thinking", "redacted_thinking"):
            self._thinking.append(block)
            return []
        chunks = self._delta(signed) if (signed := self._signed()) else []
        if self._is_call:
            self._calls += 1
            call = {"index": self._calls - 1, "id": block["id"], "type": "function"}
            chunks += self._delta(
                {"tool_calls": [call | {"function": {"name": block["name"], "arguments": ""}}]}
            )
        return chunks + (self._delta({"content": block["text"]}) if block.get("text") else [])

    def _add(self, delta: Json) -> list[Json]:
        match delta:
            case {"text": text}:
                return self._delta({"content": text})
            case {"partial_json": piece} if piece and self._is_call:
                return self._arguments(piece)
            case {"thinking": text}:
                self._block["thinking"] = self._block.get("thinking", "") + text
                return self._delta({"reasoning_content": text})
            case {"signature": signature}:
                self._block["signature"] = signature
        return []

    def _arguments(self, piece: str) -> list[Json]:
        self._has_arguments = True
        return self._delta({"tool_calls": [{"index": self._calls - 1, "function": {"arguments": piece}}]})

    def _signed(self) -> Json:
        """The thinking so far, in one delta: the openai SDK cannot join lists that have no indexes."""
        blocks, self._thinking = self._thinking, []
        return {"thinking_blocks": blocks} if blocks else {}


class ResponsesReader(StreamReader):
    """Texts are passed on as they come. All else is taken from the last event, which has the whole reply."""

    def __init__(self) -> None:
        super().__init__()
        self._streamed = {"role"}

    def chunks(self, event: Json) -> list[Json]:
        kind = event.get("type", "")
        if field := _TEXT_EVENTS.get(kind):
            self._streamed.add(field)
            return self._delta({field: event["delta"]})
        if kind == "response.created":
            return self._begin(event["response"])
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._whole(responses_format.to_completion(event["response"]))
        if kind == "error" or event.get("error"):
            return [{"error": event.get("error") or {k: event.get(k) for k in ("message", "code", "param")}}]
        return []

    def _whole(self, completion: Json) -> list[Json]:
        if "error" in completion:
            return [completion]
        start, choice = [] if self._frame else self._begin(completion), completion["choices"][0]
        rest = {k: v for k, v in choice["message"].items() if v and k not in self._streamed}
        return start + self._end(rest, choice["finish_reason"], completion.get("usage"))


_TEXT_EVENTS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning_content",
    "response.reasoning_text.delta": "reasoning_content",
}
READERS: dict[Api, type[StreamReader]] = {"messages": MessagesReader, "responses": ResponsesReader}
