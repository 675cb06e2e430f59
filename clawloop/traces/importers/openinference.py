"""OpenInference's spans, as its instrumentors and Phoenix write them."""

from collections.abc import Iterator
from typing import Any

from clawloop.traces.importers.entries import Call, Entry, fields_of, id_in
from clawloop.traces.importers.messages import exchange_of
from clawloop.traces.importers.otlp import Signal, nested
from clawloop.traces.importers.scores import named_rating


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
