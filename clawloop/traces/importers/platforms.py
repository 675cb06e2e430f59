"""Reads the records of Langfuse, LangSmith and the OpenAI Agents SDK, and what `clawloop serve` stored."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clawloop.traces.history import as_said
from clawloop.traces.importers.entries import (
    Call,
    Entry,
    Fields,
    Logged,
    Rating,
    Score,
    Span,
    Unusable,
    fields_of,
    first,
    id_in,
    id_of,
    parsed,
    rating_value,
    time_of,
)
from clawloop.traces.importers.messages import is_chat
from clawloop.traces.importers.scores import SESSION_FIELDS
from clawloop.traces.samples import read_turn
from clawloop.traces.store import reading

LANGFUSE, LANGSMITH, AGENTS, SERVED = "Langfuse", "LangSmith", "OpenAI Agents SDK", "served traffic"
TURN = "servedturn"

_TYPES = (
    *("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN"),
    *("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)


def read_observation(fields: Fields, record: Any) -> list[Entry] | None:
    if (kind := str(fields["type"]).upper()) not in _TYPES and "parentobservationid" not in fields:
        return None
    get = fields.get
    ids = id_of(get("id")), id_of(get("parentobservationid")), id_of(get("traceid")), id_of(get("sessionid"))
    span = Span(*ids, time_of(get("starttime")))
    return [Call(LANGFUSE, span, partial(_generation, fields)) if kind == "GENERATION" else span]


def _generation(fields: Fields) -> Logged:
    request, metadata = fields.get("input"), fields_of(fields.get("metadata"))
    tools = metadata.get("tools") or fields.get("tooldefinitions")
    if is_chat(items := parsed(request)):  # its LangChain handler logs each tool's schema as a message
        tools = [item["content"] for item in items if _is_schema(item)] or tools
        request = [item for item in items if not _is_schema(item)]
    # Among the parameters, `system` is the provider's name.
    parameters = {k: v for k, v in (parsed(fields.get("modelparameters")) or {}).items() if k != "system"}
    beside = [{"tools": tools, "response_format": metadata.get("responseformat")}, parameters]
    return Logged(request, None if fields.get("level") == "ERROR" else fields.get("output"), beside)


def _is_schema(message: object) -> bool:
    match message:
        case {"role": "tool", "content": dict(), **others}:
            return not others  # a result also names its call
    return False


def read_trace(fields: Fields, record: Any) -> Iterator[Entry]:
    id, time = id_in(fields, "id"), time_of(first(fields, "timestamp", "createdat"))
    yield (span := Span(trace=id, session=id_in(fields, "sessionid"), time=time))
    if "input" in fields and "output" in fields:
        content = partial(Logged, fields["input"], fields["output"])
        yield Call(LANGFUSE, span._replace(id=id), content, is_whole_trace=True)


def read_run(fields: Fields, record: Any) -> list[Entry]:
    get, extra = fields.get, fields_of(fields.get("extra"))
    # The run's own session is its project.
    session = id_in(fields_of(extra["metadata"]), *SESSION_FIELDS) if "metadata" in extra else ""
    span = Span(
        id_of(get("id")), id_of(get("parentrunid")), id_of(get("traceid")), session, time_of(get("starttime"))
    )
    entries: list[Entry] = [
        Call(LANGSMITH, span, partial(_run, fields, extra)) if get("runtype") == "llm" else span
    ]
    for name, stats in (parsed(get("feedbackstats")) or {}).items():
        if (mean := fields_of(stats).get("avg")) is not None:
            entries.append(Score(Rating(name, rating_value(mean)), span.id))
    return entries


def _run(fields: Fields, extra: Fields) -> Logged:
    response = None if fields.get("error") else parsed(fields.get("outputs"))
    return Logged(parsed(fields.get("inputs")), response, [extra.get("invocationparams")])


def read_agents_span(fields: Fields, record: Any) -> list[Entry] | None:
    if fields.get("object") == "trace":
        return [Span(trace=id_in(fields, "id"), session=id_in(fields, "groupid"))]
    if "spandata" not in fields:
        return None
    id, parent, trace = (id_in(fields, name) for name in ("id", "parentid", "traceid"))
    span, data = Span(id, parent, trace, time=time_of(fields.get("startedat"))), fields_of(fields["spandata"])
    if data.get("type") not in ("generation", "response"):
        return [span]
    response = None if fields.get("error") else first(data, "output", "response")
    content = partial(
        Logged, data.get("input"), response, [{"tools": data.get("tools")}, data.get("modelconfig")]
    )
    return [Call(AGENTS, span, content, id_in(data, "responseid") or id_in(fields_of(response), "id"))]


def served_records(database: Path) -> Iterator[tuple[str, Any]]:
    query = "SELECT n, id, conversation, rated_by, reward, feedback FROM turns WHERE reply IS NOT NULL"
    with reading(database) as db:
        for row in db.execute(query):
            yield f"{database}, turn {row['n']}", {**row, TURN: partial(_served, database, row["id"])}


def read_served(fields: Fields, record: Any) -> list[Entry] | None:
    if not callable(content := fields[TURN]):
        return None
    rater, said = fields.get("ratedby"), fields.get("feedback", "")
    ratings = [Rating(rater, fields.get("reward"), said, by_model=rater == "judge")] if rater else []
    span = Span(fields["id"], session=str(fields["conversation"]), time=fields["n"])
    return [Call(SERVED, span, content, ratings=ratings)]


def _served(database: Path, id: str) -> Logged:
    with reading(database) as db:
        if not (turn := read_turn(db, id)):
            raise Unusable("a turn that the server dropped while it was read")
    request = turn.options | {"messages": as_said(turn.messages), "tools": turn.tools}
    return Logged(request, turn.reply, is_whole=True)
