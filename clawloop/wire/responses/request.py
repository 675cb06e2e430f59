"""A request to OpenAI's Responses API, as a chat completions request."""

from itertools import groupby
from typing import Any

from clawloop.config.llm import Api
from clawloop.core.messages import SYSTEM_ROLES, Json, Message, text_of
from clawloop.wire.format import ApiError, Histories, malformed
from clawloop.wire.responses.tools import CALLS, as_function, is_clients, members_of, name_of, with_changes
from clawloop.wire.responses.upstream import message_of, phase_of
from clawloop.wire.roles import joined
from clawloop.wire.signatures import MESSAGE_STATE, add_state, call_fields, state_in
from clawloop.wire.translation import (
    Changes,
    checked,
    flattened,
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
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_ITEMS = ("message", "agent_message", "reasoning", *CALLS.values(), *_RESULTS)
_WITH_TOOLS = ("additional_tools", "tool_search_output")
"""The types of the input items that offer tools."""


class ResponsesRequest:
    """A client's Responses request, with its chat form.

    Only `instructions` gets the role `system`: unlike other system text, it is no part of the history.
    """

    def __init__(self, body: Json, target: Api, histories: Histories) -> None:
        self.untranslatable = unknown_fields(body, _KNOWN)
        self.left_out: list[str] = []
        self.tools: dict[str, Json] = {}
        """The client's tools, by the name of the function that stands for each."""
        self._body = body
        self._target = target
        given = body.get("input") or []
        self._items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(self._items, list):
            raise malformed("input must be a string or a list of items")
        self._earlier = self._history(histories)
        self.conversation = [*self._earlier, *self._input()]
        messages = (
            with_text_only_results(self.conversation) if target == "chat_completions" else self.conversation
        )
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

        def described(owner: Json) -> Json:
            tools = owner.get("tools") if changes.functions else None
            return owner | ({"tools": [with_changes(tool, changes) for tool in tools]} if tools else {})

        body = described(self._body) | changes.model
        items = [described(item) if item.get("type") in _WITH_TOOLS else item for item in self._items]
        items = changes.applied_to_content(items)
        match changed.get("response_format"), body.get("text"):
            case {"json_schema": dict(schema)}, {"format": dict(format)}:
                body["text"] = body["text"] | {"format": format | schema}
        # The upstream's own copy of the history has had the policy applied, examples included.
        places: list[str | int] = ["instructions"] if body.get("instructions") else []
        places += ["history" for message in self._earlier if message["role"] in SYSTEM_ROLES]
        places += [n for n, item in enumerate(items) if item.get("role") in SYSTEM_ROLES and _is_known(item)]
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
            unknown = [
                i["type"] for i in self._items if not (_is_known(i) or i["type"] == "additional_tools")
            ]
            self.untranslatable += [f"an input item of type {kind}" for kind in unknown]
            for is_reply, group in groupby(filter(_is_known, self._items), _is_the_models):
                items = list(group)
                messages += self._reply(items) if is_reply else map(self._message, items)
        return _with_one_result_a_call(messages, keeps_apart=self._target == "responses")

    def _message(self, item: Json) -> Message:
        if (kind := item.get("type")) in _RESULTS:
            found = (
                f"The tool {name_of(tool)} is available." for tool in members_of(item.get("tools") or [])
            )
            output = "\n".join(found) or "None found." if kind == "tool_search_output" else item["output"]
            id = call_fields(item["call_id"])["id"]
            return {"role": "tool", "tool_call_id": id, "content": self._content(output)}
        if kind == "agent_message" or item["role"] == "user":  # the first is from another of Codex's agents
            return {"role": "user", "content": self._content(item["content"])}
        if item["role"] not in SYSTEM_ROLES:
            raise malformed("a role in input must be user, assistant, system or developer")
        if self._target == "responses" and isinstance(item["content"], list):  # they go back as they came
            parts = [p | {"type": "text"} if p["type"] == "input_text" else p for p in item["content"]]
            return {"role": "developer", "content": parts}
        return {"role": "developer", "content": self._content(item["content"])}

    def _reply(self, items: list[Json]) -> list[Message]:
        message = message_of([item for item in items if item.get("type") != "reasoning"])
        if self._target != "responses":
            message = {name: value for name, value in message.items() if name not in MESSAGE_STATE}
        if refusal := message.pop("refusal", None):
            message["content"] = (message["content"] or "") + refusal
        reasoning = [item for item in items if item.get("type") == "reasoning"]
        for item in reasoning:
            add_state(message, state_in(item.get("encrypted_content") or ""))
        parts: list[Json] = [
            p for item in reasoning for p in item.get("content") or item.get("summary") or ()
        ]
        thought = "".join(part["text"] for part in parts)
        if thought and "tool_calls" in message and self._target == "chat_completions":
            message["reasoning_content"] = thought  # some servers need it back beside tool calls
        return [message] if message["content"] is not None or "tool_calls" in message else []

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        """Return chat content. Texts that go back to this API stay apart, since each may be edited."""
        if isinstance(content, str):
            return content
        parts = list(map(self._part, content))
        return parts if self._target == "responses" and len(parts) > 1 else flattened(parts)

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
        owners = [self._body, *(item for item in self._items if item.get("type") in _WITH_TOOLS)]
        is_codex = any(name.startswith("x-codex") for name in self._body.get("client_metadata") or ())
        for tool in members_of([tool for owner in owners for tool in owner.get("tools") or ()]):
            if is_clients(tool):
                self.tools[name_of(tool)] = tool
            else:  # Codex offers OpenAI's search unasked, whichever server it talks to
                is_unasked = is_codex and tool["type"] == "web_search"
                (self.left_out if is_unasked else self.untranslatable).append(
                    f"a tool of type {tool['type']}"
                )
        if not (tools := list(map(as_function, self.tools.values()))):
            return {}
        if isinstance(choice := self._body.get("tool_choice"), dict) and choice["type"] in (
            "function",
            "custom",
        ):
            choice = {"type": "function", "function": {"name": name_of(choice)}}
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


def _is_known(item: Json) -> bool:
    kind = item.get("type") or "message"
    return kind in _ITEMS and (not kind.startswith("tool_search") or is_clients(item))


def _is_the_models(item: Json) -> bool:
    return item.get("type") in ("reasoning", *CALLS.values()) or item.get("role") == "assistant"


def _with_one_result_a_call(messages: list[Message], *, keeps_apart: bool) -> list[Message]:
    """Return the messages with any further result of a call joined to the first, or said by the user.

    Codex's scripts report more than once, and other APIs take one result, right after its call.
    """
    kept: list[Message] = []
    answered: set[str] = set()
    adjacent: dict[str, int] = {}
    for message in messages:
        if (id := message.get("tool_call_id")) in adjacent:
            if keeps_apart and isinstance(message["content"], str):
                message = message | {"content": [text_part(message["content"])]}
            kept[adjacent[id]] = joined(kept[adjacent[id]], message)
        elif id and id not in answered:
            answered.add(id)
            adjacent[id] = len(kept)
            kept.append(message)
        else:
            answered -= {call["id"] for call in message.get("tool_calls") or ()}  # some servers reuse ids
            adjacent = adjacent if id else {}
            kept.append({"role": "user", "content": message["content"]} if id else message)
    return kept


def _items_of(message: Message) -> list[Json]:
    if message["role"] == "tool":
        output = _as_input(message["content"])
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}]
    content = text_of(message) if message["role"] == "assistant" else _as_input(message["content"])
    said = (
        [{"type": "message", "role": message["role"], "content": content} | phase_of(message)]
        if content
        else []
    )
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
