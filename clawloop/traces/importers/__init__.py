"""Reads other systems' logs. Each record's format is detected from its content, so a folder may mix them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from clawloop.data.files import files_of, read_log_records
from clawloop.traces.importers import otlp
from clawloop.traces.importers.entries import Entry, Fields, Unusable, fields_of
from clawloop.traces.importers.platforms import (
    is_observation,
    is_run,
    is_trace,
    is_turn,
    read_observation,
    read_run,
    read_served,
    read_trace,
    records_of,
)
from clawloop.traces.importers.scores import is_row, ratings_in, read_row
from clawloop.traces.store import TRAFFIC

GENAI, OPENINFERENCE, LANGFUSE, LANGSMITH = "OpenTelemetry GenAI", "OpenInference", "Langfuse", "LangSmith"
CHAT, SERVED, SCORES = "chat rows", "served traffic", "scores"
UNKNOWN = "a record in no known format"

_ODD = (AttributeError, IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
"""The errors that an importer raises when a field has another type than its format specifies."""
_BUNDLED = ("trace", "observations", "scores", "data", "traces", "runs", "childruns", "spans")


class Skip(NamedTuple):
    reason: str
    span_id: str = ""
    """The id of the skipped span. Another record may yet hold its content."""


Found = tuple[str, Entry | Skip]
"""The name of a format, and something read in it."""


def records_in(
    source: Path, encoding: str | None, on_broken: Callable[[str], object]
) -> Iterator[tuple[str, Any]]:
    """Yield each record of a file, a folder or a served directory, with its location."""
    if (database := source if source.name == TRAFFIC else source / TRAFFIC).is_file():
        yield from records_of(database)
        return
    for file in files_of(source):
        yield from read_log_records(file, encoding, on_broken)


def entries_in(record: Any, reward_key: str | None) -> Iterator[Found]:
    try:
        yield from _entries(record, reward_key)
    except _ODD:
        yield "", Skip(UNKNOWN)


def scores_in(record: Any, reward_key: str | None) -> Iterator[Found]:
    """Yield the ratings in a record of a scores file.

    A file of scores may repeat the prompt and the reply, which are not turns of their own.
    """
    fields = fields_of(record)
    try:
        ratings = ratings_in(fields, reward_key) if is_row(fields) else []
    except _ODD:
        ratings = []
    yield from [(SCORES, rating) for rating in ratings] or entries_in(record, reward_key)


def _entries(record: Any, reward_key: str | None) -> Iterator[Found]:
    fields = fields_of(record)
    inner = [*_bundled(fields)]
    if otlp.is_envelope(fields):
        yield from _signals(otlp.in_envelope(fields))
    elif otlp.is_span(fields):
        yield from _signals(otlp.signals_of(fields, record))
    elif is_turn(fields):
        yield from _guarded(SERVED, read_served(fields))
    elif is_run(fields):
        yield from _guarded(LANGSMITH, read_run(fields))
    elif is_observation(fields):
        yield from _guarded(LANGFUSE, read_observation(fields))
    elif is_trace(fields):
        yield from _guarded(LANGFUSE, read_trace(fields))
    elif is_row(fields):
        yield from _guarded(CHAT, read_row(fields, reward_key))
        return
    elif not inner:
        if not (ratings := ratings_in(fields, reward_key)):
            yield "", Skip(UNKNOWN)
        yield from ((SCORES, rating) for rating in ratings)
    for each in inner:
        yield from entries_in(each, reward_key)


def _bundled(fields: Fields) -> Iterator[dict[str, Any]]:
    """Return the records inside a download, or inside a page of an API's results."""
    for name in _BUNDLED:
        if value := fields.get(name):
            yield from (
                each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
            )


def _signals(signals: Iterator[otlp.Signal]) -> Iterator[Found]:
    for signal in signals:
        if not signal.is_event:
            yield "", signal.span
        if otlp.is_openinference(signal):
            yield from _guarded(OPENINFERENCE, otlp.read_openinference(signal), signal.span.id)
        elif otlp.is_genai(signal):
            yield from _guarded(GENAI, otlp.read_genai(signal), signal.span.id)


def _guarded(format: str, entries: Iterator[Entry], span_id: str = "") -> Iterator[Found]:
    try:
        for entry in entries:
            yield format, entry
    except Unusable as reason:
        yield format, Skip(str(reason), span_id)
    except _ODD:
        yield format, Skip(f"a record that is not laid out as in {format}", span_id)
