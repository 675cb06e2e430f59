"""Logged messages and replies as OpenAI chat messages.

Loggers store whatever the application sent: chat completions, Responses items, Anthropic or Bedrock blocks,
Gemini, Vercel or OpenTelemetry parts, or LangChain objects. So the shape is told from the value, whatever
the log. A model's earlier reasoning is left out, and anything else that has no chat form raises `Unusable`.
"""

import json
import re
from collections.abc import Callable, Container, Iterable
from itertools import count
from typing import Any

from clawloop.core.messages import Json, Message, text_of
from clawloop.data.rows import as_text, fold_name
from clawloop.traces.importers.entries import (
    NO_CONTENT,
    NO_REPLY,
    Fields,
    Lacking,
    Unusable,
    fields_of,
    first,
    id_in,
    is_filled,
    parsed,
    quotable,
)

HIDDEN = "__REDACTED__"
"""What OpenInference writes in place of content that it is told to hide."""

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "ai", "aimessagechunk", "model", "gpt", "bot", "function_call"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "toolresult", "observation"), "tool"),
}
_ITEMS = {"function_call": "assistant", "reasoning": "assistant", "function_call_output": "tool"}
"""The items of the Responses API that stand between its messages."""

_TEXTS = ("text", "inputtext", "outputtext", "refusal")
_CALLS = ("toolcall", "tooluse", "functioncall")
_RESULTS = ("toolcallresponse", "toolresult", "functioncalloutput", "functionresponse")
_REASONING = ("reasoning", "thinking", "thought", "redactedthinking", "redactedreasoning", "reasoningcontent")
_UNSENT = (*_REASONING, "cachepoint", "stepstart")
_KINDS = (*_TEXTS, *_CALLS, *_RESULTS, *_UNSENT)

_READ = ("content", "parts", "value", "toolcalls", "invalidtoolcalls", "functioncall", "additionalkwargs")
_NOTES = re.compile(
    "reason|think|thought|signature|meta|usage|cache|provider|annotation|logprob|parsed|artifact|chunks"
    "|feedback|rating|score|review|correct"
)
"""The fields of a message that hold notes on it, and nothing that the model read."""
_NAME = re.compile(r"[^\s<|\\/>]+")
"""The names of a speaker that the API takes. Any other was not sent."""
_ATTACHED = re.compile("(input)?(image|audio|video|file|document|media|inline|blob)(url|data)?")
_MEDIA = re.compile("image|audio|video|attachment|^file")


def role_of(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    if (role := item.get("role") or item.get("from")) is None:
        match item:
            case {"lc": _, "id": [*_, str(name)], "kwargs": dict(own)}:
                role = own.get("role") or name.partition("Message")[0]
            case {"type": str(kind)} if kind in _ITEMS:
                return _ITEMS[kind]
            case {"type": role, "content": _} | {"type": role, "data": {"content": _}}:
                pass
    return _ROLES.get(role) or _ROLES.get(role.strip().lower()) if isinstance(role, str) else None


def is_chat(items: Any) -> bool:
    """Whether this is a list of messages. An unknown role is then named, and not read as text."""
    if not (isinstance(items, list) and items and isinstance(item := items[0], dict)):
        return False
    return ("role" in item and "content" in item) or "parts" in item or any(map(role_of, items[:3]))


def is_parts(items: Any) -> bool:
    """Whether this is a list of a message's parts, one of which at least is of a known kind."""
    return isinstance(items, list) and any(
        isinstance(part, dict) and ("type" in part or len(part) == 1) and _kind_of(part)[0] in _KINDS
        for part in items
    )


def messages_in(item: Any, without: Container[str] | None = None) -> list[Message]:
    """Return the chat messages in one logged item. Tool results inside a message become their own.

    With `without`, a field that the model may have read raises `Lacking`, unless it is among those.
    """
    role, fields = _unwrapped(item)
    if without is not None:
        _refuse_unread(fields, without)
    content = fields.get("parts") or first(fields, "content", "value", "refusal")
    if role == "tool" and not (
        isinstance(content, list) and any(_kind_of(p)[0] in _RESULTS for p in content)
    ):
        answers = {"tool_call_id": id_in(fields, "toolcallid"), "name": id_in(fields, "name")}
        return [{"role": role, "content": _result_text(content)} | answers]
    calls = [*(parsed(fields.get("toolcalls")) or ()), *fields.get("invalidtoolcalls", ())]
    calls = [_call(call) for call in calls or filter(None, [fields.get("functioncall")])]
    has_calls = bool(calls)  # LangChain logs them among the parts too
    parts, results = [], []
    for part in content if isinstance(content, list) else [as_text(content)] if content is not None else []:
        kind, inner = _kind_of(part)
        if kind in _CALLS:
            calls += [] if has_calls else [_call(inner)]
        elif kind in _RESULTS:
            results.append(_result(inner))
        elif kind not in _UNSENT:
            parts.append(_part(kind, inner))
    is_text = all(part["type"] == "text" for part in parts)
    message: Message = {"role": "user" if role == "tool" else role}
    message["content"] = "\n".join(part["text"] for part in parts) if is_text else parts
    if "name" in fields and _NAME.fullmatch(name := id_in(fields, "name")):
        message["name"] = name
    if calls:
        return [*results, message | {"content": message["content"] or None, "tool_calls": calls}]
    if content in (None, []) and role != "assistant" and item.get("content") != "":
        raise Unusable(NO_CONTENT)
    return [*results, message] if parts or not content else results


def history_of(items: Iterable[Any], convert: Callable[[Any], list[Message]] = messages_in) -> list[Message]:
    """Return logged items as a chat history: calls stand on their reply, and each result names its call."""
    history: list[Message] = []
    unanswered: list[Json] = []
    ids = (f"call_{n}" for n in count(1))
    for item in items:
        for message in convert(item):
            if "tool_calls" in message:
                calls = [call if call["id"] else call | {"id": next(ids)} for call in message["tool_calls"]]
                unanswered += calls
                if message["content"] is None and history and history[-1]["role"] == "assistant":
                    message = history.pop()
                    calls = [*message.get("tool_calls", ()), *calls]
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool":
                id = _answered(message, unanswered)
                message = {"role": "tool", "content": message["content"], "tool_call_id": id}
            history.append(message)
    return history


def reply_of(value: Any) -> Message:
    match found := parsed(value):
        case {"choices": [{"message": inner}, *_]} | {"choices": [{"text": inner}, *_]}:
            return reply_of(inner)
        case {"generations": [[inner, *_], *_]} | {"generations": [inner, *_]}:
            return reply_of(inner.get("message") or inner.get("text"))
        case (
            {"candidates": [{"content": inner}, *_]}
            | {"messages": [*_, inner]}
            | {"content": {"parts": _} as inner}
            | {"message": dict(inner)}
            | {"output": {"message": inner} | [*inner]}
        ) if is_chat(_listed(inner)):
            return reply_of(inner)
        case {"output": str(inner)} if isinstance(value, dict) and len(value) == 1:
            return reply_of(inner)
        case {"output_text": str(inner)} if inner:
            return reply_of(inner)
        case {"toolCalls": calls} if "role" not in found:
            found = {"role": "assistant", "content": first(found, "text", "content"), "tool_calls": calls}
        case {"error": error} | {"error_code": error} if error and not isinstance(value, str):
            raise Unusable(NO_REPLY)
        case {"object": "response" | "chat.completion"}:
            raise Unusable(NO_REPLY)
    if is_chat(items := _listed(found)):
        replies = history_of(item for item in items if role_of(item) in ("assistant", None))
    elif is_parts(found):
        replies = history_of([{"role": "assistant", "content": found}])
    else:
        replies = [{"role": "assistant", "content": as_said(value)}] if found not in (None, [], {}) else []
    if not replies or not (replies[-1].get("tool_calls") or text_of(replies[-1]).strip()):
        raise Unusable(NO_REPLY)
    if replies[-1]["content"] == HIDDEN:
        raise Unusable(NO_CONTENT)
    return replies[-1]


def as_said(value: Any) -> str:
    """Return a logged value as text. JSON stays as it was written, unless it is a quoted string."""
    return text if isinstance(text := parsed(value), str) else as_text(value)


def _unwrapped(item: Any) -> tuple[str, Fields]:
    """Return a logged message's role and fields, from inside any wrapper of LangChain's."""
    role = role_of(item)
    if isinstance(item, dict) and "role" not in item:
        if "parts" in item:  # Gemini's default
            role = role or "user"
        elif item.get("type") in _ITEMS:
            item = {"content": [item]}
        elif not role and "type" in item:
            raise Unusable(f"a request with an item of type {quotable(item['type'])}")
        item = item.get("kwargs") or item.get("data") or item
    if not role:
        raise Unusable("a message with an unknown role")
    fields = fields_of(item)
    if fields.get("from") == "function_call":  # ShareGPT
        fields["toolcalls"] = _listed(parsed(fields.pop("value")))
    for name, value in fields_of(fields.get("additionalkwargs")).items():
        if not (fields.get(name) or (name == "toolcalls" and fields.get("invalidtoolcalls"))):
            fields[name] = value
    return fields.get("openairole", role), fields


def _refuse_unread(fields: Fields, without: Container[str]) -> None:
    for name, value in fields.items():
        is_content = name not in _READ and (isinstance(value, list | dict) or _MEDIA.search(name))
        if is_content and is_filled(value) and not (name in without or _NOTES.search(name)):
            raise Lacking(f"a message with the unknown field {quotable(name)}", name)


def _kind_of(part: Any) -> tuple[str, Fields]:
    """Return a part's type and fields. Gemini and Bedrock nest the fields under the type's name."""
    if not isinstance(part, dict):
        return "text", {"text": as_text(part)}
    fields = fields_of(part)
    if fields.get("thought") is True:
        return "thought", {}
    names = (name for name in fields if name != "text" and (name in _KINDS or not _NOTES.search(name)))
    kind = fold_name(str(fields.get("type") or next((name for name in names if fields[name]), "text")))
    inner = fields.get(kind)
    return kind, fields | fields_of(inner) if isinstance(inner, dict) and kind != "json" else fields


def _part(kind: str, fields: Fields) -> Json:
    if kind in _TEXTS:
        if (text := as_text(first(fields, "text", "content", "refusal"))) == HIDDEN:
            raise Unusable(NO_CONTENT)
        return {"type": "text", "text": text}
    for name in ("source", "image", "imageurl"):
        fields |= fields_of(fields.get(name))
    media = str(first(fields, "mediatype", "mimetype") or fields.get("modality"))
    if "image" not in kind and not media.startswith("image"):
        raise Unusable(f"a message with a part of type {quotable(fields.get('type', kind))}")
    detail = {"detail": fields["detail"]} if "detail" in fields else {}
    for name in ("url", "uri", "fileuri", "imageurl", "image", "data", "base64", "content"):
        if isinstance(url := fields.get(name), str):
            if "/" in media and re.fullmatch(r"[\w+/=-]+", url) and url != HIDDEN:
                url = f"data:{media};base64,{url.translate(str.maketrans('-_', '+/'))}"
            if url.startswith(("http://", "https://", "data:")):
                return {"type": "image_url", "image_url": {"url": url, **detail}}
    raise Unusable("a message with an image that the log lacks")


def _call(logged: Any) -> Json:
    call = fields_of(logged)
    call |= fields_of(call.get("function"))
    if not (name := id_in(call, "name", "toolname")) or call.get("providerexecuted"):
        raise Unusable("a call of a tool that is no function")
    function = {"name": name, "arguments": as_text(first(call, "arguments", "args", "input") or {})}
    return {
        "id": id_in(call, "callid", "toolcallid", "tooluseid", "id"),
        "type": "function",
        "function": function,
    }


def _result(fields: Fields) -> Message:
    content = first(fields, "response", "result", "output", "content")
    if "toolname" in fields:  # Vercel's AI SDK
        match content:
            case _ if "result" in fields:
                content = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
            case {"type": "json" | "error-json", "value": value}:
                content = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            case {"type": "text" | "error-text" | "content", "value": value}:
                content = value
    text = "\n".join(map(_result_text, [content, *([part] for part in fields.get("parts", ()))]))
    id = id_in(fields, "callid", "toolcallid", "tooluseid", "id")
    return {"role": "tool", "content": text, "tool_call_id": id, "name": id_in(fields, "name", "toolname")}


def _result_text(content: Any) -> str:
    """Return a tool's result as text. Unless it is a list of parts, it is the tool's own data."""
    if content == HIDDEN:
        raise Unusable(NO_CONTENT)
    parts = (
        [_kind_of(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    )
    if any(_ATTACHED.fullmatch(kind) for kind, _ in parts):
        raise Unusable("a tool result with an image or a file")
    are_parts = (kind in (*_TEXTS, "json") and ("type" in own or len(own) == 1) for kind, own in parts)
    if not (parts and len(parts) == len(content) and all(are_parts)):
        return as_text(content)
    return "\n".join(as_text(first(own, "text", "content", "json")) for _, own in parts)


def _answered(result: Message, unanswered: list[Json]) -> str:
    """Remove the call that a result answers, and return its id. Gemini's have only their tool's name."""
    id, name = result["tool_call_id"], result["name"]
    for n, call in enumerate(unanswered):
        if call["id"] == id if id else name in ("", call["function"]["name"]):
            return str(unanswered.pop(n)["id"])
    raise Unusable("a tool result whose call was not logged")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
