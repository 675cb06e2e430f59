"""Finds the records in a log's files."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from clawloop.core.messages import json_or
from clawloop.data.files import files_of, json_items, json_lines_of, read_rows
from clawloop.traces.importers.platforms import served_records
from clawloop.traces.store import TRAFFIC

_HEAD_LINES = 20


def records_in(source: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield each record of a file, a folder or a served directory, with its location.

    A line of JSONL is yielded as text, so that one which is not wanted costs nothing to parse.
    """
    if (database := source if source.name == TRAFFIC else source / TRAFFIC).is_file():
        return served_records(database)
    return chain.from_iterable(_records(file, encoding) for file in files_of(source))


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    if (lines := json_lines_of(path, encoding)) is None:
        return ((row.where, row.values) for row in read_rows(path, encoding=encoding))
    head = list(islice(lines, _HEAD_LINES))
    if not _is_jsonl(head):
        return json_items(path, chain(head, lines))
    place = f"{path}, line "
    return ((f"{place}{n}", line) for n, line in enumerate(chain(head, lines), 1) if not line.isspace())


def _is_jsonl(head: list[str]) -> bool:
    start = next((line.strip() for line in head if line.strip()), "")
    whole_lines = (line for line in head if line.startswith("{") and line.rstrip().endswith("}"))
    is_document = re.match(r"\[\s*(\{|$)|\{$", start)
    return not is_document and any(json_or(line, None, strict=False) for line in whole_lines)
