"""Gathers a call's request and reply from its OpenTelemetry signals, in whichever convention they use."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from clawloop.core.messages import SYSTEM_ROLES, Json
from clawloop.traces.importers.entries import NO_CONTENT, Logged, Signal, Unusable, first, parsed
from clawloop.traces.importers.messages import HIDDEN, is_chat, is_parts, role_of
from clawloop.traces.importers.otlp import ADK_REQUEST, attributes_of, name_of, nested, time_in, value_of
from clawloop.traces.importers.requests import echoed_in, is_cut, messages_among

CUT = "a span that lost attributes or events; raise the application's OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"

_ADK_RESPONSE = "gcp.vertex.agent.llm_response"
_TOOLS = "gen_ai.tool.definitions"
_INHERITED = (ADK_REQUEST, _ADK_RESPONSE, _TOOLS, "ai.schema")
"""What stands on the span above a call: ADK's request, Strands' tools and `generateObject`'s schema."""
_UNSCHEMED = {"type": "json_schema"}
_CHOICE = "gen_ai.choice"

Attributes = dict[str, Any]


def logged_in(signals: Sequence[Signal], above: Sequence[Signal] = ()) -> Logged:
    """Return the call that these signals record. `above` are those of the call or agent that made it."""
    if any(signal.is_cut for signal in signals):
        raise Unusable(CUT)
    attributes = {k: v for signal in above for k, v in signal.attributes.items() if k.startswith(_INHERITED)}
    for signal in signals:
        attributes |= signal.attributes
    events = sorted((event for signal in signals for event in signal.events), key=time_in)
    messages = []
    for event in events:
        if (name := name_of(event, own := attributes_of(event))) == _CHOICE or name.endswith(".message"):
            messages.append((name, _body(event, own)))
        else:
            # ADK logs the tools in both places, and their parameters in only one.
            tools = max(attributes.get(_TOOLS), own.get(_TOOLS), key=lambda logged: len(str(logged or "")))
            attributes |= own | {_TOOLS: tools}
    logged = _adk(attributes) or _vercel(attributes) or _genai(attributes) or _openinference(attributes)
    if not (logged := logged or _numbered(attributes) or _from_events(attributes, messages)):
        raise Unusable(NO_CONTENT)
    return logged


def _adk(attributes: Attributes) -> Logged | None:
    if not (request := parsed(attributes.get(ADK_REQUEST))) or "input.value" in attributes:
        return None
    config = request.get("config", {}) if isinstance(request, dict) else {}
    if config.get("response_mime_type") == "application/json":  # it never logs `response_schema`
        request = request | {"config": config | {"response_mime_type": _UNSCHEMED}}
    return Logged(request, attributes.get(_ADK_RESPONSE))


def _vercel(attributes: Attributes) -> Logged | None:
    if not (request := first(attributes, "ai.prompt.messages", "ai.prompt")):
        return None
    fields = nested(attributes, "ai.settings") or {}
    fields |= {
        "tools": attributes.get("ai.prompt.tools"),
        "toolChoice": attributes.get("ai.prompt.toolChoice"),
    }
    if fields.pop("output", None) == "no-schema":
        fields["format"] = "json"
    if "ai.schema" in attributes:
        fields["format"] = _UNSCHEMED | {
            name: attributes.get(f"ai.schema.{name}") for name in ("name", "description")
        }
        fields["format"]["schema"] = attributes["ai.schema"]
    text = first(attributes, "ai.response.text", "ai.response.object", "ai.result.text")
    reply = {"role": "assistant", "content": text, "tool_calls": attributes.get("ai.response.toolCalls")}
    return Logged({"messages": request} | fields if "ai.prompt.messages" in attributes else request, reply)


def _genai(attributes: Attributes) -> Logged | None:
    if not (request := attributes.get("gen_ai.input.messages")):
        return None
    return Logged(request, attributes.get("gen_ai.output.messages"), [_genai_fields(attributes)])


def _numbered(attributes: Attributes) -> Logged | None:
    """Return a call in the oldest convention, which numbers the messages."""
    if not (request := nested(attributes, "gen_ai.prompt")):
        return None
    replies = nested(attributes, "gen_ai.completion")
    if isinstance(replies, list) and isinstance(replies[0], dict):
        replies = {"role": "assistant"} | replies[0]
    for message in request if is_chat(request) else ():
        if is_parts(parts := parsed(message.get("content"))):
            message["content"] = parts
    return Logged(request, replies, [_genai_fields(attributes)])


def _genai_fields(attributes: Attributes) -> Json:
    prefix = "gen_ai.request."
    fields = {
        name.removeprefix(prefix): value for name, value in attributes.items() if name.startswith(prefix)
    }
    kind = first(attributes, "gen_ai.openai.request.response_format", "gen_ai.output.type")
    return {
        "system": attributes.get("gen_ai.system_instructions"),
        "tools": attributes.get(_TOOLS) or nested(attributes, "llm.request.functions"),
        "response_format": _UNSCHEMED if kind == "json" else kind,  # it stands for a schema too
    } | fields


def _openinference(attributes: Attributes) -> Logged | None:
    """Return a call from the request as it was sent, if the span holds it: its attributes leave parts out."""
    request, response = attributes.get("input.value"), attributes.get("output.value")
    messages, replies = (
        _messages(nested(attributes, f"llm.{side}_messages")) for side in ("input", "output")
    )
    fields = parsed(attributes.get("llm.invocation_parameters")) or nested(
        attributes, "llm.invocation_parameters"
    )
    tools = [each["tool"]["json_schema"] for each in nested(attributes, "llm.tools") or ()]
    if isinstance(fields, dict) and "created_at" in fields:  # the Agents SDK's are a whole response
        fields = echoed_in(fields | {"object": "response"})
    beside = [{"tools": tools}, echoed_in(response), fields]
    said, others = messages_among(request)
    if is_cut(request) or is_chat(said) or (said and others.keys() & {"model", "previous_response_id"}):
        if not (is_chat(said) and any(role_of(item) in SYSTEM_ROLES for item in said)):
            beside.insert(0, {"system": [*takewhile(lambda each: role_of(each) in SYSTEM_ROLES, messages)]})
    elif messages:
        request = messages
    return Logged(request, replies or response, beside) if request and request != HIDDEN else None


def _messages(items: Any) -> list[Json]:
    messages = []
    for message in (item["message"].copy() for item in items or ()):
        parts = [part["message_content"] for part in message.pop("contents", ())]
        if name := message.pop("function_call_name", None):
            message["function_call"] = {
                "name": name,
                "arguments": message.get("function_call_arguments_json"),
            }
        message["tool_calls"] = [call["tool_call"] for call in message.get("tool_calls", ())]
        messages.append(
            message | {"parts": parts} | ({"role": "tool"} if message.get("tool_call_id") else {})
        )
    return messages


def _from_events(attributes: Attributes, events: list[tuple[str, Json]]) -> Logged | None:
    """Return a call that has an event for each message."""
    choices = [body for name, body in events if name == _CHOICE]
    if len(choices) > 1 and choices[0] == choices[1]:
        raise Unusable("a call whose events were logged twice")
    messages = [_message(name.split(".")[1], body) for name, body in events if name != _CHOICE]
    reply = None
    if choices:
        inner = parsed(choices[0].get("message", choices[0]))
        is_message = isinstance(inner, dict) and not inner.keys().isdisjoint(
            ("content", "tool_calls", "role")
        )
        reply = _message("assistant", inner if is_message else {"content": choices[0].get("message")})
        reply.setdefault("tool_calls", choices[0].get("tool_calls"))
    return Logged(messages, reply, [_genai_fields(attributes)]) if messages else None


def _body(event: Json, attributes: Attributes) -> Json:
    """Return an event's message. A span's event has no body, so it stands among the attributes."""
    if (body := event.get("body")) and isinstance(body, dict) and next(iter(body)).lower().endswith("value"):
        body = value_of(body)
    if body := body or first(attributes, "gen_ai.event.content", "event.body"):
        return found if isinstance(found := parsed(body), dict) else {"content": body}
    names = ("role", "content", "message", "tool_calls", "id", "tool_call_id")
    own = {name: attributes[name] if name in attributes else nested(attributes, name) for name in names}
    return {name: value for name, value in own.items() if value is not None}


def _message(role: str, body: Json) -> Json:
    match content := parsed(body.get("content")):
        case {"parts": list()}:  # ADK calls each a user's, and gives the real role inside
            body = dict(content)
        case list() if is_parts(content):
            body = body | {"content": content}
    return {"role": role} | ({"tool_call_id": body.get("id")} if role == "tool" else {}) | body
