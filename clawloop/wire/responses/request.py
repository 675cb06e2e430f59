"""A request to OpenAI's Responses API, as a chat completions request."""

import base64
import json
from itertools import groupby
from typing import Any

from clawloop.config.llm import Api
from clawloop.core.messages import SYSTEM_ROLES, Json, Message, text_of
from clawloop.wire.format import ApiError, Histories, encode, malformed
from clawloop.wire.responses.upstream import tool_call_of
from clawloop.wire.translation import (
    Changes,
    checked,
    flattened,
    function_tool,
    reading,
    text_part,
    unknown_fields,
    with_text_only_results,
)

_SAME = ("model", "temperature", "top_p", "stream", "user")
_TRANSLATED = (
    *("input", "instructions", "previous_response_id", "store", "max_output_tokens", "text", "reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
_HINTS = (
    *("include", "metadata", "client_metadata", "truncation", "service_tier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
)
_KNOWN = frozenset((*_SAME, *_TRANSLATED, *_HINTS))
_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_THINKING_PREFIX = "clawloop:"


def encoded_thinking(thinking_blocks: list[Json]) -> str:
    """Return Anthropic's signed thinking, as the `encrypted_content` that clients send back unread."""
    return _THINKING_PREFIX + base64.b64encode(encode(thinking_blocks)).decode()


class ResponsesRequest:
    """A client's Responses request, with its chat form.

    Only `instructions` gets the role `system`: unlike other system text, it is no part of the history.
    """

    def __init__(self, body: Json, target: Api, histories: Histories) -> None:
        self.untranslatable = unknown_fields(body, _KNOWN)
        self._body = body
        self._target = target
        given = body.get("input") or []
        self._items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(self._items, list):
            raise malformed("input must be a string or a list of items")
        self._earlier = self._history(histories)
        self.conversation = [*self._earlier, *self._input()]
        messages = self.conversation if target == "messages" else with_text_only_results(self.conversation)
        head = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        if not (head or messages):
            if not (self.untranslatable or body.get("previous_response_id")):
                raise malformed("input must be a string or a list of items")
            messages = [{"role": "user", "content": ""}]  # the upstream holds the whole prompt
        chat = {name: body.get(name) for name in _SAME}
        chat |= {"messages": [*head, *messages], "max_tokens": body.get("max_output_tokens")}
        with reading("tools or tool_choice"):
            chat |= self._tools()
        with reading("text or reasoning"):
            chat |= self._output()
        self.chat = checked(chat)

    def with_changes(self, changed: Json) -> Json:
        changes = Changes.between(self.chat, changed)
        body, items = changes.applied_to_tools(self._body, "parameters"), list(self._items)
        # The upstream's own copy of the history has had the policy applied, examples included.
        places: list[str | int] = ["instructions"] if body.get("instructions") else []
        places += ["history" for message in self._earlier if message["role"] in SYSTEM_ROLES]
        places += [n for n, item in enumerate(items) if item.get("role") in SYSTEM_ROLES]
        for position, content in changes.prompts.items():
            if isinstance(place := places[position], int):
                items[place] = items[place] | {"content": _as_input(content)}
            elif place == "instructions":
                body["instructions"] = content
        if changes.added_prompts:
            texts = [*map(text_of, changes.added_prompts), body.get("instructions")]
            body["instructions"] = "\n\n".join(filter(None, texts))
        if not (body.get("previous_response_id") or body.get("conversation")):
            start = next(
                (n for n, item in enumerate(items) if item.get("role") not in SYSTEM_ROLES), len(items)
            )
            items[start:start] = [item for message in changes.examples for item in _items_of(message)]
        return body if items == self._items else body | {"input": items}

    def with_own_history(self) -> Json | None:
        if not self._earlier:
            return None
        rest = {name: value for name, value in self._body.items() if name != "previous_response_id"}
        return rest | {"input": [*(item for each in self._earlier for item in _items_of(each)), *self._items]}

    def _history(self, histories: Histories) -> list[Message]:
        if (id := self._body.get("previous_response_id")) is None:
            return []
        if not (isinstance(id, str) and id.isascii()):
            raise malformed("previous_response_id must be the id of a response")
        if (messages := histories.find(id)) is None and self._target != "responses":
            problem = f"previous_response_id: {id[:100]} is not stored here; send the whole history as input"
            raise ApiError(400, "previous_response_not_found", problem)
        return [message for message in messages or () if message["role"] != "system"]

    def _input(self) -> list[Message]:
        messages: list[Message] = []
        with reading("an item of input"):
            kinds = [(item, item.get("type") or "message") for item in self._items]
            self.untranslatable += [
                f"an input item of type {kind}" for _, kind in kinds if kind not in _ITEMS
            ]
            known = [item for item, kind in kinds if kind in _ITEMS]
            for is_reply, group in groupby(known, _is_the_models):
                items = list(group)
                messages += self._reply(items) if is_reply else map(self._message, items)
        return messages

    def _message(self, item: Json) -> Message:
        if item.get("type") == "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": self._content(item["output"])}
        if item["role"] == "user":
            return {"role": "user", "content": self._content(item["content"])}
        if item["role"] not in SYSTEM_ROLES:
            raise malformed("a role in input must be user, assistant, system or developer")
        if self._target == "responses" and isinstance(item["content"], list):  # they go back as they came
            parts = [p | {"type": "text"} if p["type"] == "input_text" else p for p in item["content"]]
            return {"role": "developer", "content": parts}
        return {"role": "developer", "content": self._content(item["content"])}

    def _reply(self, items: list[Json]) -> list[Message]:
        message = _message_of(items)
        if self._target != "messages":
            message.pop("thinking_blocks", None)
        if "tool_calls" not in message or self._target != "chat_completions":
            message.pop("reasoning_content", None)  # some servers need it back beside tool calls
        return [message] if message["content"] is not None or "tool_calls" in message else []

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        return content if isinstance(content, str) else flattened(list(map(self._part, content)))

    def _part(self, part: Json) -> Json:
        match part:
            case {"type": "input_text" | "output_text" | "text"}:
                return text_part(part["text"])
            case {"type": "input_image", "image_url": str(url)}:
                detail = {"detail": part["detail"]} if part.get("detail") else {}
                return {"type": "image_url", "image_url": {"url": url, **detail}}
            case {"type": "input_file", "file_data": str(data)}:
                return {"type": "file", "file": {"filename": part.get("filename"), "file_data": data}}
        by = next((f" with a {name}" for name in ("file_id", "file_url") if part.get(name)), "")
        self.untranslatable.append(f"a content part of type {part['type']}{by}")
        return text_part(f"[{part['type']}]")

    def _tools(self) -> Json:
        given, choice = self._body.get("tools") or (), self._body.get("tool_choice")
        self.untranslatable += [f"a tool of type {t['type']}" for t in given if t["type"] != "function"]
        if not (tools := [function_tool(t, "parameters") for t in given if t["type"] == "function"]):
            return {}
        if isinstance(choice, dict) and choice["type"] == "function":
            choice = {"type": "function", "function": {"name": choice["name"]}}
        elif isinstance(choice, dict):
            self.untranslatable.append(f"a tool_choice of type {choice['type']}")
            choice = None
        return {
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": self._body.get("parallel_tool_calls"),
        }

    def _output(self) -> Json:
        text, reasoning = self._body.get("text") or {}, self._body.get("reasoning") or {}
        format = text.get("format") or {"type": "text"}
        if format["type"] == "json_schema":
            format = {"type": "json_schema", "json_schema": {k: v for k, v in format.items() if k != "type"}}
        return {
            "response_format": None if format["type"] == "text" else format,
            "verbosity": text.get("verbosity"),
            "reasoning_effort": reasoning.get("effort"),
        }


def _is_the_models(item: Json) -> bool:
    return item.get("type") in ("reasoning", "function_call") or item.get("role") == "assistant"


def _message_of(items: list[Json]) -> Message:
    """Return the one chat message for the items that a model wrote in a turn."""
    texts: list[str] = []
    thoughts: list[str] = []
    lists: dict[str, list[Json]] = {"tool_calls": [], "thinking_blocks": []}
    for item in items:
        if (kind := item.get("type") or "message") == "function_call":
            lists["tool_calls"].append(tool_call_of(item))
        elif kind == "reasoning":
            thoughts += [part["text"] for part in item.get("content") or item.get("summary") or ()]
            if (hidden := item.get("encrypted_content") or "").startswith(_THINKING_PREFIX):
                lists["thinking_blocks"] += json.loads(
                    base64.b64decode(hidden.removeprefix(_THINKING_PREFIX))
                )
        elif kind == "message":
            parts = [{"text": item["content"]}] if isinstance(item["content"], str) else item["content"]
            texts += [part["refusal"] if "refusal" in part else part["text"] for part in parts]
    message = {"role": "assistant", "content": "".join(texts) if texts else None}
    return message | {k: v for k, v in (lists | {"reasoning_content": "".join(thoughts)}).items() if v}


def _items_of(message: Message) -> list[Json]:
    if message["role"] == "tool":
        output = _as_input(message["content"])
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}]
    content = text_of(message) if message["role"] == "assistant" else _as_input(message["content"])
    said = [{"type": "message", "role": message["role"], "content": content}] if content else []
    calls = message.get("tool_calls") or ()
    return said + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def _as_input(content: Any) -> Any:
    def converted(part: Json) -> Json:
        match part:
            case {"type": "text"}:
                return part | {"type": "input_text"}
            case {"type": "image_url", "image_url": {"url": url} | url}:
                return {"type": "input_image", "image_url": url}
            case {"type": "file", "file": file}:
                return {"type": "input_file", **file}
        return part

    return list(map(converted, content)) if isinstance(content, list) else content
