"""Reads OpenTelemetry spans and events, in the GenAI and OpenInference conventions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from clawloop.data.rows import flattened
from clawloop.traces.importers.entries import (
    Call,
    Entry,
    Fields,
    Rating,
    Span,
    fields_of,
    first,
    id_in,
    parsed,
    time_of,
)
from clawloop.traces.importers.messages import exchange_of
from clawloop.traces.importers.scores import named_rating

_SESSIONS = ("gen_ai.conversation.id", "session.id")
_CHATS = ("chat", "text_completion", "generate_content")
_AGENTS = ("invoke_agent", "invoke_workflow")


class Signal(NamedTuple):
    """A span or an event."""

    span: Span
    attributes: dict[str, Any]
    is_event: bool = False


def is_envelope(fields: Fields) -> bool:
    return "resourcespans" in fields or "resourcelogs" in fields


def in_envelope(fields: Fields) -> Iterator[Signal]:
    for kind, records in (("spans", "spans"), ("logs", "logrecords")):
        for resource in map(fields_of, fields.get(f"resource{kind}", ())):
            for scope in map(fields_of, resource.get(f"scope{kind}", ())):
                for record in map(fields_of, scope.get(records, ())):
                    yield from signals_of(record, is_event=kind == "logs")


def is_span(fields: Fields) -> bool:
    """Whether this is a span without an envelope, as Phoenix and the console exporter write it."""
    has_id = "spanid" in fields or "context.spanid" in fields or "spanid" in fields_of(fields.get("context"))
    return has_id and any(name.startswith("attributes") for name in fields)


def signals_of(
    fields: Fields, columns: Mapping[str, Any] = {}, *, is_event: bool = False
) -> Iterator[Signal]:
    """Yield a span and then its events. A table has a column for each attribute."""
    attributes = _attributes(fields.get("attributes"))
    for name, value in columns.items():
        if name.startswith("attributes.") and value not in (None, ""):
            attributes |= flattened({name.removeprefix("attributes."): value})
    if fields.get("spankind") == "LLM":
        attributes.setdefault("openinference.span.kind", "LLM")
    ids = fields | fields_of(fields.get("context"))
    span = Span(
        id_in(ids, "spanid", "context.spanid").removeprefix("0x"),
        id_in(ids, "parentspanid", "parentid").removeprefix("0x"),
        id_in(ids, "traceid", "context.traceid").removeprefix("0x"),
        id_in(attributes, *_SESSIONS),
        time_of(first(fields, "starttimeunixnano", "starttime", "timeunixnano", "observedtimeunixnano")),
    )
    yield Signal(span, attributes, is_event)
    for event in events if isinstance(events := parsed(fields.get("events")), list) else ():
        yield Signal(span, _attributes(event.get("attributes")), is_event=True)


def nested(attributes: Mapping[str, Any], prefix: str) -> Any:
    """Return the attributes under `prefix` as one value: `a.0.b` becomes `[{"b": …}]`.

    None if there are none.
    """
    if prefix in attributes:
        return _regrouped(parsed(attributes[prefix]))
    start = f"{prefix}."
    found = {name[len(start) :]: value for name, value in attributes.items() if name.startswith(start)}
    return _regrouped(found) if found else None


def _regrouped(value: Any) -> Any:
    if isinstance(value, list):
        return [_regrouped(item) for item in value]
    if not isinstance(value, dict):
        return value
    groups: dict[str, Any] = {}
    for name, item in value.items():
        head, dot, rest = name.partition(".")
        if dot:
            groups.setdefault(head, {})[rest] = item
        else:
            groups[head] = item
    if groups and all(map(str.isdecimal, groups)):
        return [_regrouped(groups[index]) for index in sorted(groups, key=int)]
    return {name: _regrouped(item) for name, item in groups.items()}


def _attributes(logged: Any) -> dict[str, Any]:
    if isinstance(logged := parsed(logged), list):
        return {each["key"]: _value(each.get("value")) for each in logged}
    return flattened(logged or {})


def _value(wrapped: Any) -> Any:
    """Return an attribute's plain value.

    OTLP wraps each value in the name of its type, and writes integers as text.
    """
    for kind, value in (wrapped or {}).items():
        if kind.startswith("array"):
            return [_value(item) for item in value.get("values", ())]
        if kind.startswith("kvlist"):
            return _attributes(value.get("values", []))
        return int(value) if kind.startswith("int") else value
    return None


def is_genai(signal: Signal) -> bool:
    return any(name.startswith("gen_ai.") for name in signal.attributes)


def read_genai(signal: Signal) -> Iterator[Entry]:
    span, attributes = signal.span, signal.attributes
    response_id = id_in(attributes, "gen_ai.response.id")
    if name := id_in(attributes, "gen_ai.evaluation.name"):
        value = first(attributes, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
        comment = str(attributes.get("gen_ai.evaluation.explanation") or "")
        yield Rating(name, value, comment, target=response_id or span.id, time=span.time)
        return
    # Older emitters number the messages, and name no operation.
    request = attributes.get("gen_ai.input.messages") or nested(attributes, "gen_ai.prompt")
    operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type")
    if operation in _CHATS or (request and operation in (None, *_AGENTS)):
        exchange = exchange_of(
            request,
            attributes.get("gen_ai.output.messages") or nested(attributes, "gen_ai.completion"),
            attributes.get("gen_ai.tool.definitions") or nested(attributes, "llm.request.functions"),
            attributes.get("gen_ai.system_instructions"),
        )
        yield Call(span, exchange, response_id, is_whole_trace=operation in _AGENTS)


def is_openinference(signal: Signal) -> bool:
    return "openinference.span.kind" in signal.attributes


def read_openinference(signal: Signal) -> Iterator[Entry]:
    span, attributes = signal.span, signal.attributes
    for prefix, target in (("", span.id), ("trace.", span.trace), ("session.", span.session)):
        for item in nested(attributes, f"{prefix}annotations") or ():
            yield from (each._replace(target=target) for each in named_rating(fields_of(item["annotation"])))
    if attributes["openinference.span.kind"] != "LLM":
        return
    request, response = attributes.get("input.value"), attributes.get("output.value")
    if messages := _messages(nested(attributes, "llm.input_messages")):
        request = {"messages": messages} | _format(attributes.get("llm.invocation_parameters"))
    tools = [each["tool"]["json_schema"] for each in nested(attributes, "llm.tools") or ()]
    exchange = exchange_of(request, _messages(nested(attributes, "llm.output_messages")) or response, tools)
    yield Call(span, exchange, id_in(fields_of(response), "id"))


def _messages(items: Any) -> list[dict[str, Any]]:
    messages = [item["message"] for item in items or ()]
    return [
        message
        | {
            "content": message.get("content") or [p["message_content"] for p in message.get("contents", ())],
            "tool_calls": [call["tool_call"] for call in message.get("tool_calls", ())],
        }
        | ({"role": "tool"} if message.get("tool_call_id") else {})
        for message in messages
    ]


def _format(parameters: Any) -> dict[str, Any]:
    return {"response_format": fields_of(parameters).get("responseformat")}
