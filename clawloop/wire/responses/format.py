"""OpenAI's Responses API, as clients speak it."""

import time
from itertools import count
from typing import NamedTuple

from clawloop.core.messages import Json, Message
from clawloop.wire.blocks import BlockFormat, Kind, blocks_in
from clawloop.wire.completions import ToolCall, calls_in, for_history
from clawloop.wire.events import typed_event
from clawloop.wire.format import NATIVE, ApiError, new_id
from clawloop.wire.responses.request import ResponsesRequest
from clawloop.wire.responses.tools import item_of
from clawloop.wire.responses.upstream import ResponsesReader, to_completion, to_request
from clawloop.wire.signatures import add_state, as_signature, signed_id

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}

_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "model")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
}
_KINDS: dict[str, Kind] = {"summary_text": "reasoning", "output_text": "text", "refusal": "refusal"}


class _Names(NamedTuple):
    """The names of a kind of block's events, and of the fields that hold its part's index and its text."""

    part: str
    text: str
    position: str = "content_index"
    field: str = "text"


_NAMES = {
    "reasoning": _Names("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
    "text": _Names("content_part", "output_text"),
    "refusal": _Names("content_part", "refusal", field="refusal"),
}


class Responses(BlockFormat):
    path = "/v1/responses"
    api = "responses"
    id_prefix = "resp_"
    stream_reader = ResponsesReader
    render_request = staticmethod(to_request)
    parse_reply = staticmethod(to_completion)

    def parse_request(self, body: Json) -> Json:
        self._request = ResponsesRequest(body, self.target, self.histories)
        self.untranslatable, self.left_out = self._request.untranslatable, self._request.left_out
        self._settings = {k: default if body.get(k) is None else body[k] for k, default in _ECHOED.items()}
        self._response: Json = {}
        self._output: list[Json] = []
        self._numbers = count()
        return self._request.chat

    def native_request(self, changed: Json) -> Json:
        return self._request.with_changes(changed)

    def with_own_history(self) -> Json | None:
        return self._request.with_own_history() if self.passes_through else None

    def remember(self, id: str, reply: Message) -> None:
        if self._settings["store"]:
            self.histories.keep(id, [*self._request.conversation, for_history(reply)])

    def render_reply(self, completion: Json) -> Json:
        message = (choice := completion["choices"][0])["message"]
        if self.passes_through and NATIVE in completion:
            self.remember(completion["id"], message)
            return {**completion[NATIVE], "id": completion["id"]}
        self._response = self._empty(completion)
        signature = as_signature(add_state({}, message))
        self._output = [_item(kind, text, signature) for kind, text in blocks_in(message)]
        self._output += map(self._item_for, calls_in(message, signed_id))
        return self._finished(message, choice.get("finish_reason"), completion.get("usage"))

    def render_error(self, error: ApiError) -> Json:
        return error.as_openai

    def stream_whole(self, completion: Json) -> bytes:
        response = self.render_reply(completion)
        self._output = []
        events = [self._started(response | {"status": "in_progress", "output": [], "usage": None})]
        events += map(self._whole_item, response["output"])
        return b"".join([*events, self._event(response.get("status") or "completed", response=response)])

    def begin(self, first_chunk: Json) -> bytes:
        return self._started(self._empty(first_chunk))

    def open_block(self, kind: Kind) -> bytes:
        return self._add(_item(kind, "")) + self._open_part(kind, 0)

    def add_text(self, kind: Kind, text: str, index: int = 0) -> bytes:
        return self._part_event(kind, f"{_NAMES[kind].text}.delta", index, delta=text)

    def close_block(self, kind: Kind, text: str, signature: str) -> bytes:
        item = _item(kind, text, signature) | {"id": self._output[-1]["id"]}
        return self._close_part(kind, 0, _part(kind, text)) + self._done(item)

    def streams(self, tool: str) -> bool:
        return self._request.tools.get(tool, {}).get("type") in (None, "function")

    def open_call(self, call: ToolCall) -> bytes:
        return self._add(self._item_for(call))

    def add_arguments(self, piece: str) -> bytes:
        return self._item_event("function_call_arguments.delta", delta=piece)

    def close_call(self, call: ToolCall) -> bytes:
        return self._end_call(self._output[-1] | {"arguments": call.raw_arguments})

    def add_call(self, call: ToolCall) -> bytes:
        return self._whole_item(self._item_for(call))

    def end(self, message: Message, finish_reason: str | None, usage: Json | None) -> bytes:
        response = self._finished(message, finish_reason, usage)
        return self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        """Return the two events that end a failed stream.

        The SDK raises at the first event's `error`, and other clients look for the second event.
        """
        reason = {"code": error.code, "message": str(error), "param": None}
        first = typed_event("error", reason | {"error": reason, "sequence_number": next(self._numbers)})
        response = self._response or self._empty({"id": new_id(self.id_prefix)})
        return first + self._event("failed", response=response | {"status": "failed", "error": reason})

    def _item_for(self, call: ToolCall) -> Json:
        return {"id": new_id("fc_")} | item_of(call, self._request.tools.get(call.name))

    def _empty(self, source: Json) -> Json:
        response = {"id": source["id"], "object": "response", "created_at": int(time.time())}
        response |= self._settings | ({"model": source["model"]} if source.get("model") else {})
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return response | unset | {"status": "in_progress", "output": []}

    def _finished(self, message: Message, finish_reason: str | None, usage: Json | None) -> Json:
        self.remember(self._response["id"], message)
        reason = _INCOMPLETE.get(finish_reason or "")
        return self._response | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": self._output,
            "usage": _usage(usage) if usage else None,
        }

    def _started(self, response: Json) -> bytes:
        self._response = response
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def _whole_item(self, item: Json) -> bytes:
        events = [self._add(item)]
        for index, part in enumerate(item.get("summary") or item.get("content") or ()):
            if kind := _KINDS.get(part["type"]):
                events += [self._open_part(kind, index), self.add_text(kind, part[_NAMES[kind].field], index)]
                events.append(self._close_part(kind, index, part))
        if item["type"] == "function_call":
            return b"".join([*events, self.add_arguments(item["arguments"]), self._end_call(item)])
        if item["type"] == "custom_tool_call":
            events.append(self._item_event("custom_tool_call_input.delta", delta=item["input"]))
            events.append(self._item_event("custom_tool_call_input.done", input=item["input"]))
        return b"".join([*events, self._done(item)])

    def _end_call(self, item: Json) -> bytes:
        done = self._item_event(
            "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
        )
        return done + self._done(item)

    def _add(self, item: Json) -> bytes:
        self._output.append(item)
        blank: Json = {"summary": [], "content": [], "input": "", "status": "in_progress"}
        blank |= {"arguments": ""} if item["type"] == "function_call" else {}
        started = item | {name: value for name, value in blank.items() if name in item}
        return self._event("output_item.added", output_index=len(self._output) - 1, item=started)

    def _open_part(self, kind: Kind, index: int) -> bytes:
        return self._part_event(kind, f"{_NAMES[kind].part}.added", index, part=_part(kind, ""))

    def _close_part(self, kind: Kind, index: int, part: Json) -> bytes:
        names = _NAMES[kind]
        text = self._part_event(kind, f"{names.text}.done", index, **{names.field: part[names.field]})
        return text + self._part_event(kind, f"{names.part}.done", index, part=part)

    def _done(self, item: Json) -> bytes:
        self._output[-1] = item
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part_event(self, kind: Kind, name: str, index: int, /, **fields: object) -> bytes:
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._item_event(name, **{_NAMES[kind].position: index}, **fields)

    def _item_event(self, kind: str, /, **fields: object) -> bytes:
        position = len(self._output) - 1
        return self._event(kind, item_id=self._output[position].get("id"), output_index=position, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return typed_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})


def _item(kind: Kind, text: str, signature: str = "") -> Json:
    parts = [_part(kind, text)]
    if kind == "reasoning":
        signed = {"encrypted_content": signature} if signature else {}
        return {"id": new_id("rs_"), "type": "reasoning", "summary": parts, **signed}
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": parts,
    }


def _part(kind: Kind, text: str) -> Json:
    if kind == "text":
        return {"type": "output_text", "text": text, "annotations": []}
    return (
        {"type": "refusal", "refusal": text} if kind == "refusal" else {"type": "summary_text", "text": text}
    )


def _usage(usage: Json) -> Json:
    sent, received = (usage.get(f"{side}_tokens") or 0 for side in ("prompt", "completion"))
    cache, output = (usage.get(f"{side}_tokens_details") or {} for side in ("prompt", "completion"))
    return {
        "input_tokens": sent,
        "input_tokens_details": {k: cache.get(k) or 0 for k in ("cached_tokens", "cache_write_tokens")},
        "output_tokens": received,
        "output_tokens_details": {"reasoning_tokens": output.get("reasoning_tokens") or 0},
        "total_tokens": sent + received,
    }
