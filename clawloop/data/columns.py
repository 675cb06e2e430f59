"""One column of a dataset, and what its values look like."""

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from clawloop.data.rows import as_text, fold_name

MAX_LABELS = 500
SAMPLE_ROWS = 200


@dataclass
class Column:
    name: str
    values: list[Any]
    """Of the rows that have one."""

    @property
    def key(self) -> str:
        return fold_name(self.name.rpartition(".")[2])

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(as_text(value).strip() for value in self.values)

    @cached_property
    def length(self) -> float:
        return fmean(len(as_text(value)) for value in self.values[:SAMPLE_ROWS])

    def all_are(self, kind: type) -> bool:
        return all(isinstance(parsed(value), kind) for value in self.values)

    def all_match(self, pattern: str) -> bool:
        return all(re.search(pattern, text) for text in self.counts)

    @property
    def is_labels(self) -> bool:
        """Whether it holds a few short values, each used several times."""
        return (
            2 <= len({text.casefold() for text in self.counts}) <= min(MAX_LABELS, len(self.values) / 2)
            and all(len(text) <= 100 and "\n" not in text for text in self.counts)
            and not any(isinstance(parsed(value), list | dict) for value in self.values)
        )

    @property
    def is_chat(self) -> bool:
        first = parsed(self.values[0])
        return isinstance(first, list) and any(isinstance(turn, dict) and "role" in turn for turn in first)


def parsed(cell: Any) -> Any:
    """Return the list or mapping in a cell of a table: JSON, or Python's spelling, which pandas writes."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(cell)))
    return cell
