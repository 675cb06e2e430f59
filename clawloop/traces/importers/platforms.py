"""Reads the records of Langfuse and LangSmith, and the traffic that `clawloop serve` stored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clawloop.traces.history import as_said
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
from clawloop.traces.importers.messages import exchange_of, is_chat
from clawloop.traces.importers.scores import SESSION_FIELDS
from clawloop.traces.samples import read_turn
from clawloop.traces.store import reading

_TYPES = (
    *("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN"),
    *("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)
_TURN = "servedturn"


def is_observation(fields: Fields) -> bool:
    return "traceid" in fields and str(fields.get("type")).upper() in _TYPES


def is_trace(fields: Fields) -> bool:
    own = ("htmlpath", "bookmarked", "observations")
    return "id" in fields and "traceid" not in fields and any(name in fields for name in own)


def read_observation(fields: Fields) -> Iterator[Entry]:
    id, parent, trace = (id_in(fields, name) for name in ("id", "parentobservationid", "traceid"))
    yield (span := Span(id, parent, trace, id_in(fields, "sessionid"), time_of(fields.get("starttime"))))
    if fields["type"].upper() != "GENERATION":
        return
    request, tools = fields.get("input"), None
    if is_chat(items := parsed(request)):  # its LangChain handler logs each tool's schema as a message
        tools = [item["content"] for item in items if _is_schema(item)]
        request = [item for item in items if not _is_schema(item)]
    if not (tools or (isinstance(items, dict) and items.get("tools"))):
        tools = fields.get("tooldefinitions")
    response = None if fields.get("level") == "ERROR" else fields.get("output")
    yield Call(span, exchange_of(request, response, tools))


def read_trace(fields: Fields) -> Iterator[Entry]:
    id, time = id_in(fields, "id"), time_of(first(fields, "timestamp", "createdat"))
    yield (span := Span(trace=id, session=id_in(fields, "sessionid"), time=time))
    if "input" in fields and "output" in fields:
        yield Call(span._replace(id=id), exchange_of(fields["input"], fields["output"]), is_whole_trace=True)


def _is_schema(message: object) -> bool:
    match message:
        case {"role": "tool", "content": {"type": "function"} | {"input_schema": _}}:
            return True
    return False


def is_run(fields: Fields) -> bool:
    return "runtype" in fields


def read_run(fields: Fields) -> Iterator[Entry]:
    extra = fields_of(fields.get("extra"))
    id, parent, trace = (id_in(fields, name) for name in ("id", "parentrunid", "traceid"))
    session = id_in(fields_of(extra.get("metadata")), *SESSION_FIELDS)  # the run's own is its project
    yield (span := Span(id, parent, trace, session, time_of(fields.get("starttime"))))
    for name, stats in (parsed(fields.get("feedbackstats")) or {}).items():
        if (mean := fields_of(stats).get("avg")) is not None:
            yield Rating(name, mean, target=id)
    if fields["runtype"] == "llm":
        response = None if fields.get("error") else parsed(fields.get("outputs"))
        tools = fields_of(extra.get("invocationparams")).get("tools")
        yield Call(span, exchange_of(parsed(fields.get("inputs")), response, tools))


def records_of(database: Path) -> Iterator[tuple[str, Any]]:
    with reading(database) as db:
        for row in db.execute("SELECT n, id, conversation, rated_by FROM turns WHERE reply IS NOT NULL"):
            yield f"{database}, turn {row['n']}", {**row, _TURN: read_turn(db, row["id"])}


def is_turn(fields: Fields) -> bool:
    return _TURN in fields


def read_served(fields: Fields) -> Iterator[Entry]:
    turn, rated_by = fields[_TURN], fields.get("ratedby")
    exchange = exchange_of(turn.options | {"messages": as_said(turn.messages)}, turn.reply, turn.tools)
    ratings = (
        (Rating(rated_by, turn.reward, turn.feedback, by_model=rated_by == "judge"),) if rated_by else ()
    )
    yield Call(
        Span(turn.id, session=str(fields["conversation"]), time=fields["n"]), exchange, ratings=ratings
    )
