"""A request to Anthropic's Messages API, as a chat completions request."""

from typing import Any

from clawloop.core.messages import Json, Message
from clawloop.wire.format import malformed
from clawloop.wire.messages.upstream import MARKER, to_completion, to_request
from clawloop.wire.signatures import add_state, call_fields, state_in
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

_SAME = ("model", "max_tokens", "temperature", "top_p", "top_k", "stream")
_OUTPUT_FIELDS = ("output_config", "output_format")
_ANTHROPICS_OWN = ("thinking", *_OUTPUT_FIELDS, MARKER)
_TRANSLATED = ("messages", "system", "tools", "tool_choice", "stop_sequences")
_HINTS = ("metadata", "service_tier", "speed", "context_management", "diagnostics")
_KNOWN = frozenset((*_SAME, *_ANTHROPICS_OWN, *_TRANSLATED, *_HINTS))
_BILLING = "x-anthropic-billing-header:"
"""The start of a block from Claude Code that varies, and so would void another server's prompt cache."""
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORT_BELOW = {"low": 4_096, "medium": 16_384}


class MessagesRequest:
    """A client's Messages request, with its chat form.

    With `for_anthropic`, the chat request keeps what only that API reads: markers and signed thinking.
    """

    def __init__(self, body: Json, for_anthropic: bool) -> None:
        self.untranslatable = unknown_fields(body, _KNOWN)
        self._body = body
        self._tool_changes: list[Json] = []
        self._for_anthropic = for_anthropic
        if not (body.get("messages") and isinstance(body["messages"], list)):
            raise malformed('messages must be a list like [{"role": "user", "content": "Hi"}]')
        chat = {name: body.get(name) for name in (*_SAME, *(_ANTHROPICS_OWN if for_anthropic else ()))}
        chat |= {"messages": self._messages(), "stop": body.get("stop_sequences") or None}
        with reading("tools or tool_choice"):
            chat |= self._tools()
        with reading("thinking or output_config"):
            chat |= {} if for_anthropic else self._output()
        self.chat = checked(chat)

    def with_changes(self, changed: Json) -> Json:
        changes = Changes.between(self.chat, changed)
        body, messages = self._body | changes.model, changes.applied_to_content(self._body["messages"])
        body |= {name: changed[name] for name in _OUTPUT_FIELDS if name in body and changed.get(name)}
        if changes.functions and body.get("tools"):
            body["tools"] = [changes.applied_to_tool(t, t.get("name"), "input_schema") for t in body["tools"]]
        places: list[int | None] = [None] if body.get("system") else []
        places += [n for n, message in enumerate(messages) if message["role"] == "system"]
        for position, content in changes.prompts.items():
            if (place := places[position]) is None:
                body["system"] = _without_blanks(content)
            else:
                messages[place] = messages[place] | {"content": _without_blanks(content)}
        if added := [block for prompt in changes.added_prompts for block in _blocks(prompt["content"])]:
            body["system"] = [*added, *_blocks(body.get("system"))]
        if changes.examples:
            messages[:0] = to_request({"messages": changes.examples})["messages"]
        emptied: list[Json] = [{"role": "system", "content": ""}, {"role": "system", "content": []}]
        return body | {"messages": [message for message in messages if message not in emptied]}

    def _messages(self) -> list[Message]:
        with reading("system"):
            system = self._body.get("system")
            if isinstance(system, list) and not self._for_anthropic:
                system = [block for block in system if not block.get("text", "").startswith(_BILLING)]
            messages = [{"role": "system", "content": self._content(system)}] if system else []
        for position, message in enumerate(self._body["messages"]):
            with reading(f"messages[{position}]"):
                role, content = message["role"], message["content"]
                if role not in ("user", "assistant", "system"):
                    raise malformed(f"messages[{position}].role must be user or assistant")
                if isinstance(content, str):
                    messages.append({"role": role, "content": content})
                elif role == "assistant":
                    messages.append(self._reply(content))
                else:
                    results = [self._result(block) for block in content if block["type"] == "tool_result"]
                    rest = [block for block in content if block["type"] != "tool_result"]
                    said = [{"role": role, "content": self._content(rest)}] if rest or not results else []
                    messages += [*results, *said]
        return messages if self._for_anthropic else with_text_only_results(messages)

    def _reply(self, blocks: list[Json]) -> Message:
        message: Message = to_completion({"content": blocks})["choices"][0]["message"]
        known = ("text", "tool_use", "thinking", "redacted_thinking")
        self.untranslatable += [f"a block of type {b['type']}" for b in blocks if b["type"] not in known]
        if self._for_anthropic:
            return message | next(filter(None, map(self._marker, blocks)), {})
        thinking = message.pop("thinking_blocks", ())
        thought = "".join(block.get("thinking", "") for block in thinking)
        for block in thinking:
            add_state(message, state_in(block.get("signature") or ""))
        # Some servers refuse a history whose tool calls come back without their reasoning.
        return message | ({"reasoning_content": thought} if thought and "tool_calls" in message else {})

    def _result(self, block: Json) -> Message:
        content = self._content(block.get("content") or "")
        result = {"role": "tool", "tool_call_id": call_fields(block["tool_use_id"])["id"], "content": content}
        if self._for_anthropic:
            return result | {name: block[name] for name in ("is_error", MARKER) if block.get(name)}
        is_failure = block.get("is_error") and isinstance(content, str)
        return result | ({"content": f"The tool failed: {content}"} if is_failure else {})

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        if isinstance(content, str):
            return content
        parts = [self._part(block) | self._marker(block) for block in content]
        return parts if self._for_anthropic else flattened(parts)

    def _part(self, block: Json) -> Json:
        match block:
            case {"type": "text"}:
                return text_part(block["text"])
            case {"type": "image", "source": {"type": "base64" | "url"} as source}:
                return {"type": "image_url", "image_url": {"url": _url(source)}}
            case {"type": "document", "source": {"type": "base64"} as source}:
                return {"type": "file", "file": {"filename": "document.pdf", "file_data": _url(source)}}
            case {"type": "document", "source": {"type": "text", "data": text}}:
                return text_part(text)
            case {"type": "tool_reference"}:  # a translation offers deferred tools from the start
                return text_part(f"The tool {block['tool_name']} is available.")
            case {
                "type": "tool_addition" | "tool_removal",
                "tool": {"name": name} | {"definition": {"name": name}},
            }:
                self._tool_changes.append(block)
                when = "now" if block["type"] == "tool_addition" else "no longer"
                return text_part(f"The tool {name} is {when} available.")
            case {"source": {"type": source}}:
                self.untranslatable.append(f"a block of type {block['type']} with a {source} source")
            case _:
                self.untranslatable.append(f"a block of type {block['type']}")
        return text_part(f"[{block['type']}]")

    def _marker(self, owner: Json) -> Json:
        return {MARKER: owner[MARKER]} if self._for_anthropic and owner.get(MARKER) else {}

    def _offered(self) -> list[Json]:
        """Return the request's tools, after its messages have added and removed some."""
        tools, is_offered = list(self._body.get("tools") or ()), {}
        for change in self._tool_changes:
            if definition := change["tool"].get("definition"):
                tools = [*(tool for tool in tools if tool.get("name") != definition["name"]), definition]
            is_offered[(definition or change["tool"])["name"]] = change["type"] == "tool_addition"
        return [tool for tool in tools if is_offered.get(tool.get("name"), True)]

    def _tools(self) -> Json:
        tools = []
        for tool in self._offered():
            if tool.get("type") in (None, "custom"):
                tools.append(function_tool(tool, "input_schema") | self._marker(tool))
            else:
                self.untranslatable.append(f"a tool of type {tool['type']}")
        if not (tools and (choice := self._body.get("tool_choice"))):
            return {"tools": tools or None}
        named = {"type": "function", "function": {"name": choice["name"]}} if "name" in choice else None
        return {
            "tools": tools,
            "tool_choice": named or _TOOL_CHOICES[choice["type"]],
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        }

    def _output(self) -> Json:
        output, thinking = self._body.get("output_config") or {}, self._body.get("thinking") or {}
        effort = "high" if output.get("effort") == "max" else output.get("effort")
        if budget := thinking.get("budget_tokens"):
            effort = next((name for name, limit in _EFFORT_BELOW.items() if budget < limit), "high")
        if not (format := output.get("format") or self._body.get("output_format")):
            return {"reasoning_effort": effort}
        schema = {"name": "output", "schema": format["schema"]}
        return {"reasoning_effort": effort, "response_format": {"type": "json_schema", "json_schema": schema}}


def _url(source: Json) -> str:
    is_link = source["type"] == "url"
    return str(source["url"]) if is_link else f"data:{source['media_type']};base64,{source['data']}"


def _blocks(content: Any) -> list[Json]:
    return content if isinstance(content, list) else [text_part(content)] if content else []


def _without_blanks(content: Any) -> Any:
    """Return content without its blank blocks.

    An edit may delete a block's whole text, and the API refuses an empty block.
    """
    if not isinstance(content, list):
        return content
    return [block for block in content if "text" not in block or block["text"].strip()]
