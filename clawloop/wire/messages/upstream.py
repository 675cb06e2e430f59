"""The Messages API as upstreams speak it: renders requests, and reads replies and streams.

A reply's signed thinking travels in the chat message as `thinking_blocks`, and goes back unchanged.
"""

import json
import re
from collections.abc import Iterator

from clawloop.core.messages import SYSTEM_ROLES, Json, Message, Tool, json_or
from clawloop.wire.format import StreamReader, encode, openai_error
from clawloop.wire.messages import DEFAULT_MAX_TOKENS
from clawloop.wire.signatures import call_fields
from clawloop.wire.translation import Untranslatable, translating

VERSION = "2023-06-01"
"""The value of the `anthropic-version` header."""
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}

MARKER = "cache_control"
_THINKING = ("thinking", "redacted_thinking")
_SAME_FIELDS = ("model", "top_p", "top_k", "thinking", "output_config", "stream", MARKER)
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)
_EMPTY = "(empty)"


def to_request(chat: Json) -> Json:
    """Return the Messages request for a chat request.

    Mere hints, like `seed` and the penalties, are left out.
    """
    with translating(chat, "Messages"):
        return _request(chat)


def with_cache_markers(chat: Json, shared: int = 0) -> Json:
    """Mark where the tools, the system prompt, the first `shared` messages and the history end.

    Writing to the cache costs extra, so a lone question is not marked. A caller's own markers are left
    as the only ones, since the API takes four at most.
    """
    messages, tools = list(chat["messages"]), list(chat.get("tools") or ())
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    if any(isinstance(item, dict) and MARKER in item for item in (chat, *tools, *messages, *parts)):
        return chat
    system = _prompt_length(messages)
    goes_on = tools or any(message.get("role") == "assistant" for message in messages[shared:])
    marker = {MARKER: {"type": "ephemeral"}}
    for end in {system, min(shared, len(messages)), len(messages) if goes_on else 0} - {0}:
        messages[end - 1] = messages[end - 1] | marker
    return chat | {"messages": messages} | ({"tools": [*tools[:-1], tools[-1] | marker]} if tools else {})


def _prompt_length(messages: list[Message]) -> int:
    return next((n for n, m in enumerate(messages) if m.get("role") not in SYSTEM_ROLES), len(messages))


def to_completion(reply: Json) -> Json:
    """Return the chat completion for a Messages reply. An unknown stop reason is kept as it is."""
    if reply.get("type") == "error":
        return openai_error(reply)
    blocks, reason = reply["content"], reply.get("stop_reason")
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    message: Message = {"role": "assistant", "content": "".join(texts) if texts else None}
    if thinking := [block for block in blocks if block["type"] in _THINKING]:
        message["thinking_blocks"] = thinking
    if calls := [_tool_call(block) for block in blocks if block["type"] == "tool_use"]:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": reason and FINISH_REASONS.get(reason, reason)}
    completion = {"id": reply.get("id"), "object": "chat.completion", "model": reply.get("model")}
    usage = {"usage": to_usage(reply["usage"])} if reply.get("usage") else {}
    return completion | {"choices": [choice]} | usage


def _tool_call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)}
    return call_fields(block["id"]) | {"type": "function", "function": function}


def to_usage(usage: Json) -> Json:
    """Return Messages usage in the chat format.

    Anthropic's `input_tokens` leaves out what the cache read and wrote; `prompt_tokens` has it all.
    """
    read, written = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
    sent, received = (usage.get("input_tokens") or 0) + read + written, usage.get("output_tokens") or 0
    details = {"cached_tokens": read, "cache_write_tokens": written}
    if for_an_hour := (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens"):
        details["hour_cache_write_tokens"] = for_an_hour
    return {
        "prompt_tokens": sent,
        "completion_tokens": received,
        "total_tokens": sent + received,
        "prompt_tokens_details": details,
    } | ({"cost": usage["cost"]} if "cost" in usage else {})


def _request(chat: Json) -> Json:
    request = {name: chat[name] for name in _SAME_FIELDS if chat.get(name) is not None}
    thinking_budget = (chat.get("thinking") or {}).get("budget_tokens", 0)
    limit = chat.get("max_completion_tokens") or chat.get("max_tokens")
    request["max_tokens"] = limit or DEFAULT_MAX_TOKENS + thinking_budget
    if chat.get("temperature") is not None:
        request["temperature"] = min(chat["temperature"], 1)
    stops = [stop] if isinstance(stop := chat.get("stop") or [], str) else stop
    if stops := [stop for stop in stops if stop.strip()]:  # the API refuses a blank one
        request["stop_sequences"] = stops
    if chat.get("tools"):
        request["tools"] = [_tool(tool) for tool in chat["tools"]]
        if choice := _tool_choice(chat):
            request["tool_choice"] = choice

    # A later system message stays where it is: moving it up would void the cache and signed thinking.
    start = _prompt_length(messages := chat["messages"])
    system = [block for message in messages[:start] for block in _marked(_content(message), message)]
    match chat.get("response_format"):
        case {"type": "json_schema", "json_schema": {"strict": True, "schema": schema}}:
            format = {"format": {"type": "json_schema", "schema": schema}}
            request["output_config"] = request.get("output_config", {}) | format
        case {"type": "json_schema", "json_schema": {"schema": schema}}:  # the API enforces only strict ones
            system += _text(f"Reply with JSON alone, in this schema: {json.dumps(schema)}")
        case {"type": "json_object"}:
            system += _text("Reply with one JSON object alone.")
    return request | ({"system": system} if system else {}) | {"messages": _turns(messages[start:])}


def _tool(tool: Tool) -> Json:
    if "function" not in tool:
        raise Untranslatable(f"a tool of type {tool.get('type')}")
    function = tool["function"]
    schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    described = {name: function[name] for name in ("description", "strict") if function.get(name)}
    return _marked([{"name": function["name"], **described, "input_schema": schema}], tool)[0]


def _tool_choice(chat: Json) -> Json | None:
    serial = {"disable_parallel_tool_use": True} if chat.get("parallel_tool_calls") is False else {}
    match chat.get("tool_choice"):
        case None | "auto":
            return {"type": "auto", **serial} if serial else None
        case "none":
            return {"type": "none"}
        case "required":
            return {"type": "any", **serial}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name, **serial}
    raise Untranslatable("this tool_choice")


def _turns(messages: list[Message]) -> list[Json]:
    """Return chat messages as Messages turns.

    Turns alternate, begin with the user's, and are never empty. Tool results come first in theirs.
    """
    turns: list[Json] = [{"role": "user", "content": []}]
    for role, blocks in _blocks_by_message(messages):
        if role != turns[-1]["role"] and (blocks or role == "user"):
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    for turn in turns:
        turn["content"] = sorted(turn["content"] or _text(_EMPTY), key=lambda b: b["type"] != "tool_result")
    if turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1])["type"] == "text":
        last["text"] = last["text"].rstrip()  # a reply that the model continues may not end in a space
    return turns


def _blocks_by_message(messages: list[Message]) -> Iterator[tuple[str, list[Json]]]:
    """Yield each message's role and blocks.

    A call's id must be plain and unique here, while other servers' ids repeat and hold any character.
    """
    ids: dict[str, str] = {}
    taken: set[str] = set()
    for message in messages:
        blocks = _content(message)
        if (role := message["role"]) == "tool":
            id = message["tool_call_id"]
            result: Json = {"type": "tool_result", "tool_use_id": ids.get(id, id)}
            markers = [block.pop(MARKER) for block in blocks if MARKER in block]
            result |= {MARKER: markers[-1]} if markers else {}
            result |= {"is_error": True} if message.get("is_error") else {}
            blocks = [result | ({"content": blocks} if blocks else {})]
        elif role == "assistant":
            for call in message.get("tool_calls") or ():
                id = re.sub(r"[^\w-]", "_", call["id"], flags=re.ASCII)
                while not id or id in taken:
                    id += f"_{len(taken)}"
                taken.add(id)
                ids[call["id"]] = id
                blocks.append(_tool_use(id, call["function"]))
            blocks = blocks and [*(message.get("thinking_blocks") or ()), *blocks]
        elif role not in ("user", *SYSTEM_ROLES):
            raise Untranslatable(f"the role {role}")
        yield "assistant" if role == "assistant" else "user", _marked(blocks, message)


def _tool_use(id: str, function: Json) -> Json:
    given = function.get("arguments")
    parsed = json_or(given, None, strict=False) if isinstance(given, str) else given
    arguments = parsed if isinstance(parsed, dict) else {}
    return {"type": "tool_use", "id": id, "name": function["name"], "input": arguments}


def _content(message: Message) -> list[Json]:
    if not isinstance(content := message.get("content"), list):
        return _text(str(content or ""))
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [block for part in parts for block in _marked(_blocks_of(part), part)]


def _blocks_of(part: Json) -> list[Json]:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return _text(text or "")
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return [{"type": "image", "source": _source(url)}]
        case {"type": "file", "file": {"file_data": url}}:
            return [{"type": "document", "source": _source(url)}]
    raise Untranslatable(f"a content part of type {part.get('type')}")


def _source(url: str) -> Json:
    if inline := _DATA_URL.fullmatch(url):
        return {"type": "base64", "media_type": inline[1], "data": inline[2]}
    return {"type": "url", "url": url}


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _marked(blocks: list[Json], owner: Json) -> list[Json]:
    """Return the blocks, with the cache marker of their message, part or tool on the last."""
    if blocks and owner.get(MARKER):
        return [*blocks[:-1], blocks[-1] | {MARKER: owner[MARKER]}]
    return blocks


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
                reason = FINISH_REASONS.get(self._stop_reason or "", self._stop_reason)
                return self._end(self._signed(), reason, self._usage and to_usage(self._usage))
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
        """Return the thinking so far, in one delta: the openai SDK cannot join lists that have no indexes."""
        blocks, self._thinking = self._thinking, []
        return {"thinking_blocks": blocks} if blocks else {}
