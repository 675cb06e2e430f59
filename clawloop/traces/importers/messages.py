"""Logged requests and replies as OpenAI chat messages.

Loggers store whatever the application sent: chat completions, Responses items, Anthropic blocks, Gemini
or OpenTelemetry parts, or LangChain objects. So the shape is told from the value, whatever the log.
"""

from collections.abc import Iterator
from typing import Any

from clawloop.core.messages import SYSTEM_ROLES, Message, Tool, text_of
from clawloop.data.rows import as_text
from clawloop.traces.importers.entries import NO_CONTENT, NO_REPLY, Exchange, Unusable, first, parsed

_ROLES = {
    **dict.fromkeys(SYSTEM_ROLES, "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk", "model", "gpt", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_CALLS = ("tool_call", "tool_use", "function_call")
_RESULTS = ("tool_call_response", "tool_result", "function_call_output")
_REASONING = ("reasoning", "thinking", "redacted_thinking")
_HIDDEN = "__REDACTED__"
"""What OpenInference writes in place of content that it is told to hide."""


def exchange_of(request: Any, response: Any, tools: Any = None, system: Any = None) -> Exchange:
    """Return a logged request and reply as an `Exchange`.

    `request` is a whole body, its messages or a prompt. `tools` and `system` were logged beside it.
    """
    body = found if isinstance(found := parsed(request), dict) else {}
    if isinstance(prompt := first(body, "messages", "contents", "input", "prompt"), list | str):
        request, system = prompt, system or first(body, "system", "instructions")
    if not request or request == _HIDDEN:
        raise Unusable(NO_CONTENT)
    messages = messages_of(request)
    if system and not any(message["role"] == "system" for message in messages):
        content = parts if is_parts(parts := parsed(system)) else system
        messages[:0] = _messages({"role": "system", "content": content})
    if not any(message["role"] == "user" for message in messages):
        raise Unusable("a request with no user message")
    form = body.get("response_format")
    form = form if isinstance(form, dict) and str(form.get("type")).startswith("json") else None
    return Exchange(messages, reply_of(response), _tools(tools or body.get("tools")), form)


def messages_of(value: Any) -> list[Message]:
    """Return a logged value as chat messages. Anything but a list of messages is what the user said."""
    match parsed(value):
        case [[*items]] | [*items] if is_chat(items):  # LangChain logs a batch of one
            return _joined([message for item in items for message in _messages(item)])
        case dict(item) if is_chat([item]):
            return list(_messages(item))
    return [{"role": "user", "content": _as_said(value)}]


def reply_of(value: Any) -> Message:
    match found := parsed(value):
        case {"choices": [{"message": inner}, *_]} | {"choices": [{"text": inner}, *_]}:
            return reply_of(inner)
        case {"generations": [[inner, *_], *_]} | {"generations": [inner, *_]}:
            return reply_of(inner.get("message") or inner.get("text"))
        case {"candidates": [{"content": inner}, *_]} | {"messages": [*_, inner]} if is_chat([inner]):
            return reply_of(inner)
        case {"message": dict(inner)} | {"output": [*inner]} if inner and is_chat(_listed(inner)):
            return reply_of(inner)
        case {"output": str(inner)} if isinstance(value, dict) and len(value) == 1:
            return reply_of(inner)
        case {"error": error} if error and not isinstance(value, str):
            raise Unusable(NO_REPLY)
    if is_chat(_listed(found)):
        replies = [message for message in messages_of(_listed(found)) if message["role"] == "assistant"]
    elif is_parts(found):
        replies = list(_messages({"role": "assistant", "content": found}))
    else:
        replies = [{"role": "assistant", "content": _as_said(value)}] if found not in (None, [], {}) else []
    if not replies or not (replies[-1].get("tool_calls") or text_of(replies[-1]).strip()):
        raise Unusable(NO_REPLY)
    return replies[-1]


def is_chat(items: Any) -> bool:
    match items:
        case [{"role": _, "content": _}, *_]:  # an unknown role is then named, and not read as text
            return True
        case [item, *_]:
            return bool(role_of(item)) or _is_item(item)
    return False


def is_parts(items: Any) -> bool:
    match items:
        case [{"type": kind}, *_]:
            return kind in ("text", *_CALLS, *_REASONING)
    return False


def role_of(item: Any) -> str | None:
    match item:
        case {"lc": _, "id": [*_, str(name)]}:
            return _ROLES.get(name.partition("Message")[0].lower())
        case {"role": str(role)} | {"from": str(role)} | {"type": str(role), "content": _}:
            return _ROLES.get(role.strip().lower())
    return None


def _is_item(item: Any) -> bool:
    """Whether this is a Responses API call, result or reasoning item, which stand between the messages."""
    return isinstance(item, dict) and item.get("type") in (
        "function_call",
        "function_call_output",
        "reasoning",
    )


def _messages(item: Any) -> Iterator[Message]:
    """Yield the chat messages in one logged item.

    Some shapes hold tool results inside a message, so one may become several.
    """
    if _is_item(item):
        item = {"role": "assistant", "content": [item]}
    if not (role := role_of(item)):
        raise Unusable("a message with an unknown role")
    item = item["kwargs"] if "lc" in item else item
    content = item.get("content") or item.get("parts") or item.get("value") or item.get("refusal") or ""
    if content == _HIDDEN:
        raise Unusable(NO_CONTENT)
    parts, results = [], []
    calls = [_call(call) for call in parsed(item.get("tool_calls")) or ()]
    for part in content if isinstance(content, list) else [as_text(content)]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALLS:
            calls += [] if item.get("tool_calls") else [_call(part)]  # LangChain logs both
        elif kind in _RESULTS:
            results.append(_result(part))
        elif kind not in _REASONING:
            parts.append(_part(part, role))
    yield from results
    is_text = all(part["type"] == "text" for part in parts)
    message: Message = {"role": role, "content": "\n".join(p["text"] for p in parts) if is_text else parts}
    if calls:
        yield message | {"content": message["content"] or None, "tool_calls": calls}
    elif role == "tool" and not results:
        yield message | {"tool_call_id": str(first(item, "tool_call_id", "name") or "")}
    elif parts:
        yield message


def _joined(messages: list[Message]) -> list[Message]:
    """Return the messages with separately logged calls joined to the reply before them."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] == "assistant" and message["content"] is None:
            joined[-1]["tool_calls"] = [*joined[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            joined.append(message)
    return joined


def _part(part: Any, role: str) -> dict[str, Any]:
    match part:
        case (
            str(text) | {"text": str(text)} | {"type": "text", "content": str(text)} | {"refusal": str(text)}
        ):
            return {"type": "text", "text": text}
        case (
            {"image_url": {"url": str(url)} | str(url)}
            | {"type": "image", "source": {"url": str(url)}}
            | {"type": "image", "image": {"image": {"url": str(url)}}}
            | {"modality": "image", "uri": str(url)}
        ) if url.startswith(("http://", "https://", "data:")):
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}} | {
            "modality": "image",
            "mime_type": str(kind),
            "content": str(data),
        }:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    if role == "tool":
        return {"type": "text", "text": as_text(part)}
    raise Unusable("a message with a part that cannot be replayed, like audio or an image stored elsewhere")


def _call(call: Any) -> dict[str, Any]:
    function = (call := parsed(call)).get("function") or call
    name, arguments = str(function["name"]), first(function, "arguments", "args", "input")
    function = {"name": name, "arguments": as_text(arguments or {})}
    return {"id": str(first(call, "call_id", "id") or name), "type": "function", "function": function}


def _result(part: Any) -> Message:
    content = first(part, "response", "result", "output", "content")
    text = text_of({"content": content}) if is_parts(content) else as_text(content)
    id = first(part, "call_id", "tool_use_id", "id")
    return {"role": "tool", "content": text, "tool_call_id": str(id or "")}


def _tools(logged: Any) -> list[Tool] | None:
    """Return logged tools in the chat format.

    A provider's built-in tools have no schema, and are left out.
    """
    tools = []
    if isinstance(logged := parsed(logged), dict):  # Langfuse lists them by name
        logged = [{"name": name, **parsed(tool)} for name, tool in logged.items()]
    for tool in map(parsed, logged or ()):
        function = tool.get("function") or tool
        schema = parsed(first(function, "parameters", "input_schema"))
        if function.get("name") and (schema or tool.get("type", "function") == "function"):
            kept = {
                "name": function["name"],
                "description": function.get("description"),
                "parameters": schema,
            }
            tools.append({"type": "function", "function": {key: each for key, each in kept.items() if each}})
    return tools or None


def _as_said(value: Any) -> str:
    """Return a logged value as text.

    Text that is JSON stays as it was written, unless it is a quoted string.
    """
    return text if isinstance(text := parsed(value), str) else as_text(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
