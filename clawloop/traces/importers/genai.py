"""OpenTelemetry's GenAI conventions: messages on a span or on its event, and scores as events."""

from collections.abc import Iterator

from clawloop.traces.importers.entries import Call, Entry, Rating, first, id_in
from clawloop.traces.importers.messages import exchange_of
from clawloop.traces.importers.otlp import Signal, nested

_CHATS = ("chat", "text_completion", "generate_content")
_AGENTS = ("invoke_agent", "invoke_workflow")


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
