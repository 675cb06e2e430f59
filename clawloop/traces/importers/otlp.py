"""Finds the model calls and ratings among OpenTelemetry spans and log records."""

from collections.abc import Iterator, Mapping
from typing import Any

from clawloop.core.messages import Json
from clawloop.data.rows import flattened
from clawloop.traces.importers.entries import (
    Call,
    Entry,
    Fields,
    Rating,
    Score,
    Signal,
    Span,
    fields_of,
    first,
    id_in,
    id_of,
    parsed,
    rating_value,
    time_of,
)
from clawloop.traces.importers.scores import named_rating

GENAI, OPENINFERENCE, VERCEL, ADK = "OpenTelemetry GenAI", "OpenInference", "Vercel AI SDK", "Google ADK"
ADK_REQUEST = "gcp.vertex.agent.llm_request"

_SESSIONS = (
    "gen_ai.conversation.id",
    "session.id",
    "gcp.vertex.agent.session_id",
    "ai.telemetry.metadata.sessionId",
)
_CHATS = ("chat", "text_completion", "generate_content", "completion")
_AGENTS = ("invoke_agent", "invoke_workflow")
_TIMES = ("starttimeunixnano", "starttime", "timeunixnano", "timestamp", "observedtimeunixnano")
_EVALUATION = "gen_ai.evaluation.name"


def read_envelope(fields: Fields, record: Any) -> list[Entry]:
    entries: list[Entry] = []
    for resource in fields.get("resourcespans", ()):
        for scope in first(resource, "scopeSpans", "scope_spans") or ():
            for span in scope.get("spans", ()):
                entries += _read(fields_of(span), attributes_of(span))
    for resource in fields.get("resourcelogs", ()):
        for scope in first(resource, "scopeLogs", "scope_logs") or ():
            for log in first(scope, "logRecords", "log_records") or ():
                entries += _read(fields_of(log), attributes_of(log), log)
    return entries


def read_bare(fields: Fields, record: Any) -> Iterator[Entry] | None:
    """Read a span or log record without an envelope, as Phoenix and the console exporter write it.

    A table has a column for each attribute, or for each group of them.
    """
    fields = fields | fields_of(fields.get("context"))
    if not ("spanid" in fields or "context.spanid" in fields):
        return None
    attributes = attributes_of(fields)
    for name, value in record.items():
        name = name.lower() if name[:1] == "A" else name  # a spreadsheet's header
        if name.startswith("attributes.") and value not in (None, ""):
            is_group = isinstance(value, str) and value.startswith("{'") and not name.endswith(".value")
            attributes |= flattened({name.removeprefix("attributes."): parsed(value) if is_group else value})
    if fields.get("spankind") == "LLM":
        attributes.setdefault("openinference.span.kind", "LLM")
    return _read(fields, attributes, record if "body" in fields or "eventname" in fields else None)


def _read(fields: Fields, attributes: dict[str, Any], log: Json | None = None) -> Iterator[Entry]:
    span = Span(
        id_in(fields, "spanid", "context.spanid").removeprefix("0x"),
        id_in(fields, "parentspanid", "parentid").removeprefix("0x"),
        id_in(fields, "traceid", "context.traceid").removeprefix("0x"),
        id_in(attributes, *_SESSIONS),
        time_of(first(fields, *_TIMES)),
        time_of(first(fields, "endtimeunixnano", "endtime")),
    )
    events = [log] if log else found if isinstance(found := parsed(fields.get("events")), list) else []
    said = []
    for event in events:
        if _EVALUATION in (own := attributes if log else attributes_of(event)):
            yield _evaluation(own, span)
        elif name_of(event, own).startswith("gen_ai.") or "gen_ai.input.messages" in own:
            said.append(event)
    if log:
        if said:
            yield Call(GENAI, span, Signal({}, said), id_of(attributes.get("gen_ai.response.id")))
        return
    if _EVALUATION in attributes:
        yield _evaluation(attributes, span)
    names = " ".join(attributes)
    if "annotations" in names:
        yield from _annotations(attributes, span)
    format, is_whole_trace = _kind_of(attributes, names, bool(said))
    if format:
        is_cut = bool(
            int(fields.get("droppedattributescount", 0)) or int(fields.get("droppedeventscount", 0))
        )
        is_bare = not (
            said or "messages" in names or "prompt." in names or "input.value" in names or format == ADK
        )
        signal = Signal(attributes, said, is_cut, is_bare)
        yield Call(format, span, signal, _response_id(attributes), (), is_whole_trace)
    else:
        yield span


def _kind_of(attributes: dict[str, Any], names: str, has_events: bool) -> tuple[str, bool]:
    """Return the format of a span that is a model call or an agent's run, and whether it is a run."""
    operation = first(attributes, "gen_ai.operation.name", "llm.request.type")
    kind = attributes.get("openinference.span.kind")
    if step := attributes.get("ai.operationId"):
        is_call = step.endswith((".doGenerate", ".doStream"))
        return VERCEL if is_call or "ai.prompt" in attributes else "", not is_call
    if ADK_REQUEST in attributes and "gen_ai.request.model" in attributes and kind in (None, "LLM"):
        return ADK, False
    # A span that has too many attributes loses the first, its kind among them.
    if kind == "LLM" or (not kind and "put_messages" in names):
        return OPENINFERENCE, False
    if operation in _AGENTS:
        return GENAI if has_events or "gen_ai.input.messages" in attributes else "", True
    # Older emitters name no operation.
    is_old = not (operation or kind) and (
        has_events
        or "gen_ai.prompt" in names
        or "gen_ai.input." in names
        or "gen_ai.request.model" in attributes
    )
    return GENAI if is_old or operation in _CHATS else "", False


def _response_id(attributes: dict[str, Any]) -> str:
    if (id := first(attributes, "gen_ai.response.id", "ai.response.id")) is not None:
        return id_of(id)
    return id_in(fields_of(attributes.get("output.value")), "id")


def _evaluation(attributes: dict[str, Any], span: Span) -> Score:
    value = first(attributes, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
    rating = Rating(
        id_of(attributes[_EVALUATION]),
        rating_value(value),
        str(attributes.get("gen_ai.evaluation.explanation") or ""),
    )
    return Score(rating, id_of(attributes.get("gen_ai.response.id")) or span.id, span.time)


def _annotations(attributes: dict[str, Any], span: Span) -> Iterator[Score]:
    for prefix, target in (("", span.id), ("trace.", span.trace), ("session.", span.session)):
        for item in nested(attributes, f"{prefix}annotations") or ():
            if rating := named_rating(fields_of(item["annotation"])):
                yield Score(rating, target)


def name_of(event: Json, attributes: Mapping[str, Any]) -> str:
    return str(attributes.get("event.name") or first(event, "name", "eventName", "event_name") or "")


def time_in(event: Json) -> float:
    return time_of(first(fields_of(event), *_TIMES))


def attributes_of(record: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(logged := parsed(record.get("attributes")), list):
        return {each["key"]: value_of(each.get("value")) for each in logged}
    return flattened(logged or {})


def value_of(wrapped: Any) -> Any:
    """Return an attribute's plain value.

    OTLP wraps each value in the name of its type, and writes integers as text.
    """
    if not wrapped or "stringValue" in wrapped:
        return wrapped["stringValue"] if wrapped else None
    [(kind, value)] = wrapped.items()
    if kind.startswith("array"):
        return [value_of(item) for item in value.get("values", ())]
    if kind.startswith("kvlist"):
        return {each["key"]: value_of(each.get("value")) for each in value.get("values", ())}
    return int(value) if kind.startswith("int") else value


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
            groups[head] = groups.get(head, {}) | {rest: item}
        else:
            groups[head] = groups[head] | item if head in groups else item
    if groups and all(map(str.isdecimal, groups)):
        return [_regrouped(groups[index]) for index in sorted(groups, key=int)]
    return {name: _regrouped(item) for name, item in groups.items()}
