"""Reads other systems' logs. Each record's format is detected from its content, so a folder may mix them."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from clawloop.core.messages import json_or
from clawloop.traces.importers import otlp, platforms
from clawloop.traces.importers.entries import ODD, Entry, Fields, Score, Skip, fields_of, id_in, parsed
from clawloop.traces.importers.rows import is_row, read_row
from clawloop.traces.importers.scores import scores_in

BROKEN = "a line that is not valid JSON"
UNKNOWN = "a record in no known format"

_BUNDLED = ("trace", "observations", "scores", "data", "traces", "runs", "childruns", "spans")
_IDS = re.compile(r'(?:trace|session|conversation|thread)[_.]?id"\s*:\s*"(?:0x)?([^"]+)"', re.IGNORECASE)

Reader = Callable[[Fields, Any], Iterable[Entry] | None]
"""Takes a record's fields and the record. Returns None if it turns out to be in another format."""


def entries_in(record: Any, reward_key: str | None, *, is_score: bool = False) -> list[Entry]:
    """Return what a record or a line of JSONL holds.

    A row of a scores file (`is_score`) may repeat the prompt and the reply, which are no turn of their own.
    """
    if isinstance(line := record, str):
        try:
            record = from_json(line)
        except (ValueError, TypeError):
            if not (text := line.strip(" \t\n,\ufeff")):
                return []
            if (record := json_or(text, None, strict=False)) is None:
                return [Skip(BROKEN, _IDS.findall(text))]
    fields: Fields = {}
    try:
        fields = fields_of(record := parsed(record) if isinstance(record, str) else record)
        if is_score and is_row(fields) and (scores := scores_in(fields, reward_key)):
            return [*scores]
        return _entries(fields, record, reward_key)
    except ODD:
        return [Skip(UNKNOWN, [id_in(fields, "traceid", "context.traceid")])]


def _entries(fields: Fields, record: Any, reward_key: str | None) -> list[Entry]:
    readers, bundles = _layout(tuple(fields))
    inner = (
        [entry for each in _bundled(fields, bundles) for entry in entries_in(each, reward_key)]
        if bundles
        else []
    )
    for read in readers:
        if (entries := read(fields, record)) is not None:
            return [*entries, *inner]
    if is_row(fields):
        return read_row(fields, record, reward_key)
    found: list[Entry] | list[Score] = inner or scores_in(fields, reward_key)
    return [*found] or [Skip(UNKNOWN)]


@lru_cache(maxsize=1024)
def _layout(names: tuple[str, ...]) -> tuple[list[Reader], list[str]]:
    """Return the readers that may take a record with these fields, and the fields that may bundle others."""
    has = set(names)
    readers: dict[Reader, object] = {
        otlp.read_envelope: has & {"resourcespans", "resourcelogs"},
        otlp.read_bare: has & {"spanid", "context.spanid", "context"}
        and any(name.startswith(("attributes", "body")) for name in names),
        platforms.read_served: platforms.TURN in has,
        platforms.read_agents_span: has & {"spandata", "workflowname"},
        platforms.read_run: "runtype" in has,
        platforms.read_observation: has >= {"traceid", "type"},
        platforms.read_trace: has & {"htmlpath", "bookmarked", "observations"}
        and has & {"id", "traceid"} == {"id"},
    }
    return [read for read, fits in readers.items() if fits], [name for name in _BUNDLED if name in has]


def _bundled(fields: Fields, names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the records inside a download, or inside a page of an API's results."""
    for value in map(fields.get, names):
        yield from (
            each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
        )
