"""The tools and tool calls of the Responses API, as plain functions.

Chat completions have no namespaces, so one becomes a prefix of the name. A custom tool, which takes
free text, becomes a function of one string.
"""

import json
from collections.abc import Iterator

from clawloop.core.digest import digest
from clawloop.core.messages import Json
from clawloop.wire.completions import ToolCall
from clawloop.wire.signatures import call_fields
from clawloop.wire.translation import Changes, function_tool

CALLS = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}
"""The type of a call's item, by the type of its tool."""

_DEFAULT_NAMESPACE = "functions"
_MAX_NAME = 64


def name_of(tool_or_call: Json) -> str:
    """Return the name of the function that stands for a tool, or that a call names."""
    name = "tool_search" if tool_or_call["type"].startswith("tool_search") else str(tool_or_call["name"])
    if (namespace := tool_or_call.get("namespace")) in (None, "", _DEFAULT_NAMESPACE):
        return name
    name = f"{namespace}__{name}"
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{digest(name)[:8]}"


def members_of(tools: list[Json]) -> Iterator[Json]:
    """Yield each tool, with the name of its `namespace` if it is in one."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from (member | {"namespace": tool["name"]} for member in tool["tools"])
        else:
            yield tool


def is_clients(tool_or_item: Json) -> bool:
    """Whether the client runs this tool, or ran this call, and not the server."""
    if (kind := tool_or_item["type"]).startswith("tool_search"):
        return tool_or_item.get("execution") == "client"
    return kind in CALLS or kind in CALLS.values()


def as_function(tool: Json) -> Json:
    if tool["type"] == "custom":
        text = {"type": "string", "description": "The tool's whole input, as raw text."}
        if grammar := (format := tool.get("format") or {}).get("definition"):
            text["description"] += f" It must match this {format.get('syntax')} grammar:\n{grammar}"
        tool = tool | {"parameters": {"type": "object", "properties": {"input": text}, "required": ["input"]}}
    return function_tool(tool | {"name": name_of(tool)}, "parameters")


def with_changes(tool: Json, changes: Changes, namespace: str | None = None) -> Json:
    """Return a tool or a namespace with the descriptions that a policy has edited."""
    if tool["type"] == "namespace":
        return tool | {"tools": [with_changes(member, changes, tool["name"]) for member in tool["tools"]]}
    if not is_clients(tool):
        return tool
    schema_key = None if tool["type"] == "custom" else "parameters"
    return changes.applied_to_tool(tool, name_of(tool | {"namespace": namespace}), schema_key)


def tool_call_of(item: Json) -> Json:
    """Return the chat tool call for a call's item."""
    arguments = {"input": item["input"]} if item["type"] == "custom_tool_call" else item["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": name_of(item), "arguments": text}
    return call_fields(item["call_id"]) | {"type": "function", "function": function}


def item_of(call: ToolCall, tool: Json | None) -> Json:
    """Return the item for a call of the function that stands for `tool`. None is a tool that was made up."""
    tool = tool or {"type": "function", "name": call.name}
    item = {"type": CALLS[tool["type"]], "status": "completed", "call_id": call.id}
    item |= {name: tool[name] for name in ("name", "namespace", "execution") if name in tool}
    if tool["type"] == "custom":
        text = (call.arguments or {}).get("input")
        return item | {"input": text if isinstance(text, str) else call.raw_arguments}
    return item | {"arguments": call.raw_arguments if tool["type"] == "function" else call.as_object}
