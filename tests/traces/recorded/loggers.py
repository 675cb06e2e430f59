"""The ways to log an application. Each is a context that gives `turn` and `hooks`, and fills `records`.

`turn(session, rating)` is a context around the one or two calls that answer a question.
"""

import importlib
import io
import json
import os
import uuid
from contextlib import contextmanager

from scenario import received

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@contextmanager
def _opentelemetry(records, instrumentor=None, **variables):
    os.environ.update(variables)
    from opentelemetry import _logs, trace
    from opentelemetry.exporter.otlp.json.file import FileSpanExporter
    from opentelemetry.exporter.otlp.json.file._log_exporter import FileLogExporter
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    stream, spans, logs = io.StringIO(), TracerProvider(), LoggerProvider()
    spans.add_span_processor(SimpleSpanProcessor(FileSpanExporter(stream=stream)))
    logs.add_log_record_processor(SimpleLogRecordProcessor(FileLogExporter(stream=stream)))
    trace.set_tracer_provider(spans)
    _logs.set_logger_provider(logs)
    if instrumentor:
        module, name = instrumentor.split(":")
        getattr(importlib.import_module(module), name)().instrument()

    @contextmanager
    def turn(session, rating):
        attributes = {"gen_ai.conversation.id": session, "session.id": session}
        with spans.get_tracer("shop").start_as_current_span("turn", attributes=attributes):
            yield
            said = {"name": "thumb", "score.value": float(rating[0]), "explanation": rating[1]}
            attributes = {f"gen_ai.evaluation.{key}": value for key, value in said.items()}
            logs.get_logger("shop").emit(event_name="gen_ai.evaluation.result", attributes=attributes)

    yield turn, {}
    records += map(json.loads, stream.getvalue().splitlines())


def _genai(app, records, content):
    is_own = app in ("adk", "strands")
    instrumentor = None if is_own else "opentelemetry.instrumentation.genai.openai:OpenAIInstrumentor"
    latest = "gen_ai_latest_experimental,gen_ai_tool_definitions"
    return _opentelemetry(records, instrumentor, **{CAPTURE: content}, OTEL_SEMCONV_STABILITY_OPT_IN=latest)


def spans(url, app, records):
    return _genai(app, records, "SPAN_ONLY")


def events(url, app, records):
    return _genai(app, records, "EVENT_ONLY")


def no_content(url, app, records):
    return _genai(app, records, "NO_CONTENT")


def legacy(url, app, records):
    """The older conventions, with an event for each message. ADK adds a span with the whole request."""
    instrumentor = "opentelemetry.instrumentation.openai_v2:OpenAIInstrumentor" if app == "chat" else None
    return _opentelemetry(records, instrumentor, **{CAPTURE: "true"}, ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN="1")


def openinference(url, app, records):
    instrumentor = {
        "agents": "openai_agents:OpenAIAgentsInstrumentor",
        "langchain": "langchain:LangChainInstrumentor",
        "adk": "google_adk:GoogleADKInstrumentor",
    }.get(app.partition("_")[0], "openai:OpenAIInstrumentor")
    return _opentelemetry(records, f"openinference.instrumentation.{instrumentor}")


@contextmanager
def langfuse(url, app, records):
    """Langfuse exports on its server. These are the spans that its SDK sent, in an export's columns."""
    from langfuse import Langfuse, propagate_attributes
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    client, hooks = Langfuse(public_key="public", secret_key="none", base_url=url), {}
    if app.startswith("langchain"):
        hooks["callbacks"] = lambda: [importlib.import_module("langfuse.langchain").CallbackHandler()]
    else:
        importlib.import_module("langfuse.openai")

    @contextmanager
    def turn(session, rating):
        with (
            client.start_as_current_observation(name="turn") as span,
            propagate_attributes(session_id=session),
        ):
            yield
            span.score_trace(name="thumb", value=rating[0], comment=rating[1], data_type="BOOLEAN")

    def row(span):
        found = {each.key.removeprefix("langfuse."): each.value.string_value for each in span.attributes}
        metadata = "observation.metadata."
        return {
            "id": span.span_id.hex(),
            "trace_id": span.trace_id.hex(),
            "parent_observation_id": span.parent_span_id.hex(),
            "type": found.get("observation.type", "span").upper(),
            "start_time": span.start_time_unix_nano,
            "session_id": found.get("session.id", ""),
            "input": found.get("observation.input", ""),
            "output": found.get("observation.output", ""),
            "model_parameters": found.get("observation.model.parameters", ""),
            "metadata": {k.removeprefix(metadata): v for k, v in found.items() if k.startswith(metadata)},
        }

    yield turn, hooks
    client.shutdown()
    batches = [ExportTraceServiceRequest.FromString(body) for path, body in received if "otel" in path]
    scopes = [scope for batch in batches for each in batch.resource_spans for scope in each.scope_spans]
    records += [row(span) for scope in scopes for span in scope.spans]
    records += [score for path, body in received if "/scores" in path for score in json.loads(body)]


@contextmanager
def langsmith(url, app, records):
    """LangSmith exports on its server. These are the runs and the feedback that its SDK sent."""
    from langsmith import Client, configure, trace
    from langsmith.wrappers import wrap_openai

    client = Client(url, api_key="none", auto_batch_tracing=False, omit_traced_runtime_info=True)
    configure(client=client, enabled=True)
    if app.startswith("agents"):
        from agents import set_trace_processors
        from langsmith.integrations.openai_agents_sdk import OpenAIAgentsTracingProcessor

        set_trace_processors([OpenAIAgentsTracingProcessor(client)])
    elif app == "adk":
        importlib.import_module("langsmith.integrations.google_adk").configure_google_adk()

    @contextmanager
    def turn(session, rating):
        with trace("turn", metadata={"thread_id": session}) as run:
            yield
        client.create_feedback(run.id, "thumb", score=rating[0], comment=rating[1], session_id=uuid.uuid4())

    yield turn, {"wrap": wrap_openai}
    runs = {}
    for run in (json.loads(body) for path, body in received if "/runs" in path):
        runs.setdefault(run["id"], {}).update({key: value for key, value in run.items() if value is not None})
        runs[run["id"]].get("extra", {}).pop("runtime", None)  # it describes this machine
        runs[run["id"]].get("extra", {}).get("metadata", {}).pop("revision_id", None)
    records += [*runs.values(), *(json.loads(body) for path, body in received if "/feedback" in path)]


@contextmanager
def own(url, app, records):
    """The traces of the OpenAI Agents SDK, as its exporter would send them."""
    from agents import set_trace_processors, trace
    from agents.tracing.processors import BatchTraceProcessor

    class Exporter:
        def export(self, items):
            records.extend(item.export() for item in items)

    set_trace_processors([processor := BatchTraceProcessor(Exporter())])

    @contextmanager
    def turn(session, rating):
        with trace("turn", group_id=session) as traced:
            yield
        records.append({"trace_id": traced.trace_id, "rating": rating[0], "comment": rating[1]})

    yield turn, {}
    processor.shutdown()
