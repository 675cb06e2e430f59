"""Tool calls as text: reading the ones that a model writes, and offering tools without a template."""

import json
import re
from typing import Any

from clawloop.core.messages import Message, Tool, json_or, json_values
from clawloop.wire.completions import ToolCall

_INSTRUCTIONS = """You can call these tools:
{tools}
To call one, reply with only {{"name": <its name>, "arguments": <a JSON object>}}"""
_MARKER = re.compile(r'<\|?tool_call>|\[TOOL_CALLS\]|<function=|(?:```(?:json)?\s{0,9})?(?:\[\s{0,9})?\{\s*"')
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^{}\[\],:\s]++)\s*+:")
_XML_ARGUMENT = re.compile(r"<parameter=([^<>]+)>")


def parse(text: str, tools: list[Tool]) -> tuple[str, list[tuple[str, Any]]]:
    """Split a reply into its text and the calls that follow, each as its name and arguments.

    Reads JSON calls, bare or in any tags (Qwen, Llama, Mistral, Hermes), Qwen's XML calls, and Gemma 4's.
    """
    schemas = {function_of(tool).get("name"): function_of(tool).get("parameters") or {} for tool in tools}
    found = _gemma_calls(text) or _xml_calls(text, schemas) or _json_calls(text, schemas)
    marker = _MARKER.search(text)
    return (text[: marker.start()].strip(), found) if found and marker else (text, [])


def with_ids(calls: list[tuple[str, Any]], serial: int) -> list[dict[str, Any]]:
    """Return the calls with ids of nine characters, as Mistral's template needs.

    `serial` makes them unique.
    """
    return [
        {"id": f"c{serial:06d}{n:02d}", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    function = tool_or_call.get("function")
    return function if isinstance(function, dict) else tool_or_call


def _json_calls(text: str, schemas: dict[Any, Any]) -> list[tuple[str, Any]]:
    calls = []
    for value in json_values(text):
        for item in value if isinstance(value, list) else [value]:
            call = function_of(item) if isinstance(item, dict) else {}
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if not isinstance(name, str) or (arguments and arguments == schemas.get(name)):
                continue  # a model that recites a tool's definition has not called it
            if arguments is not None or (name in schemas and len(call) == 1):
                calls.append((name, arguments))
    return calls


def _gemma_calls(text: str) -> list[tuple[str, Any]]:
    """Parse calls like `<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>`."""
    calls = []
    for block in text.split("<|tool_call>call:")[1:]:
        call, closed, _ = block.partition("<tool_call|>")
        name, brace, body = call.partition("{")
        pieces = enumerate((brace + body).split('<|"|>'))
        if closed:
            as_json = (_dump(piece) if n % 2 else _BARE_KEY.sub(r'"\1":', piece) for n, piece in pieces)
            calls.append((name.strip(), "".join(as_json)))
    return calls


def _xml_calls(text: str, schemas: dict[Any, Any]) -> list[tuple[str, Any]]:
    calls = []
    for block in text.split("<function=")[1:]:
        call, closed, _ = block.partition("</function>")
        name, _, body = call.partition(">")
        properties = schemas.get(name, {}).get("properties") or {}
        pieces = _XML_ARGUMENT.split(body)
        arguments = {}
        for key, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            value = piece.partition("</parameter>")[0].strip("\n")
            is_text = properties.get(key, {}).get("type") == "string"
            arguments[key] = value if is_text else json_or(value, value)
        if closed:
            calls.append((name, arguments))
    return calls


def with_parsed_arguments(message: Message) -> Message:
    """Return a message as templates expect it: arguments as objects, and no empty list of calls."""
    calls = [call | {"function": _parsed(function_of(call))} for call in message.get("tool_calls") or []]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"tool_calls": calls} if calls else rest


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = ToolCall("", "", arguments).arguments or {}
    return {"name": function.get("name"), "arguments": arguments}


def with_calls_in_text(message: Message, *, tagged: bool = False) -> Message:
    """Return a message with its calls after its content, as JSON: bare, or in `<tool_call>` tags."""
    form = "<tool_call>\n{}\n</tool_call>" if tagged else "{}"
    calls = [form.format(_dump(_parsed(function_of(call)))) for call in message.get("tool_calls") or []]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def spell_out(messages: list[Message], tools: list[Tool] | None) -> list[Message]:
    """Return the same conversation in system, user and assistant text, for a template that ignores tools."""
    plain: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        role, content = message["role"], message["content"]
        if role != "tool":
            plain.append({"role": role, "content": with_calls_in_text(message)["content"]})
        elif previous.get("role") == "tool":
            plain[-1]["content"] += f"\nTool result: {content}"
        else:
            plain.append({"role": "user", "content": f"Tool result: {content}"})
    if tools:
        offer = _INSTRUCTIONS.format(tools="\n".join(_dump(function_of(tool)) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{offer}"
        else:
            plain.insert(0, {"role": "system", "content": offer})
    return plain


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
