"""Rows and columns of data, whatever they were read from, and how a config's names find them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.task import Split

MAX_BYTES = 512 * 2**20
"""The size limit of one file, and of what a compressed one unpacks to."""

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
}

_ABSENT: Any = object()


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    where: str
    """The file and the line or item number."""
    split: Split | None = None
    """The split that its source puts it in."""
    folder: Path = Path()
    """The folder that paths in its cells are relative to."""
    unlabelled: bool = False
    """Whether its publisher withheld its class, as for the test split of a leaderboard."""

    def find(self, column: str) -> str | None:
        """Return this row's own spelling of a column's name: case, spaces, `_` and `-` may differ."""
        return self._spelling(self.values, column)

    def has(self, column: str) -> bool:
        return self._lookup(column) is not _ABSENT

    def get(self, column: str) -> Any:
        """Return a column's value, or a nested one like `user.text`. None if it is absent or blank."""
        value = self._lookup(column)
        return None if value is _ABSENT or (isinstance(value, str) and not value.strip()) else value

    def require(self, column: str, key: str, *, allow_blank: bool = False) -> Any:
        """Return the value in the column that the config's `key` names."""
        if (value := self.get(column)) is not None:
            return value
        if not self.has(column):
            names = [*islice(self.values, 30), *(islice(flattened(self.values), 30) if "." in column else ())]
            hint = did_you_mean(column, set(names)) if names else "the row is empty"
            if hint.startswith("choose") and any(len(name.split()) > 3 for name in self.values):
                hint = "if the file has no header, name columns by position, like input_key: 0, answer_key: 1"
            raise self.error(f"no column {column!r} for env_config.{key}; {hint}")
        if not allow_blank:
            raise self.error(f"{column!r} is empty; fill it in or delete the row")
        return None

    def with_defaults(self, defaults: dict[str, Any]) -> "Row":
        """Return the row with these values in the columns that it leaves out or blank."""
        filled = {
            self.find(name) or name: value for name, value in defaults.items() if self.get(name) is None
        }
        return replace(self, values=self.values | filled) if filled else self

    def check(self, validate: Callable[[Any], None], value: Any) -> None:
        """Run `validate`, adding this row's location to its ValueError."""
        try:
            validate(value)
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    def _lookup(self, column: str) -> Any:
        if (name := self.find(column)) is not None:
            return self.values[name]
        value: Any = self.values
        for step in _steps(column):
            if isinstance(value, str):  # JSON in a cell of a table
                with suppress(ValueError, RecursionError):
                    value = json.loads(value, strict=False)
            if isinstance(value, dict) and (name := self._spelling(value, step)) is not None:
                value = value[name]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return _ABSENT
        return value

    def _spelling(self, values: dict[str, Any], column: str) -> str | None:
        if column in values:
            return column
        matches = [name for name in values if fold_name(name) == fold_name(column)]
        if len(matches) > 1:
            raise self.error(f"the columns {matches[0]!r} and {matches[1]!r} both match; rename one")
        return matches[0] if matches else None


class Wanted:
    """The columns that a config names. They tell a header from a title, and rows from what wraps them."""

    def __init__(self, columns: Collection[str] = ()) -> None:
        self.columns = list(dict.fromkeys(columns))
        self.names = {fold_name(name) for column in columns for name in (column, _steps(column)[0])}
        self.by_position = bool(columns) and all(re.fullmatch(r"\d\d?", _steps(c)[0]) for c in columns)

    def among(self, names: Iterable[object]) -> int:
        return len(self.names & {fold_name(name) for name in names if isinstance(name, str)})


def as_text(value: Any) -> str:
    """Return a cell as text: a string unchanged, None as an empty string, anything else as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """Return nested fields under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": item for inner, item in flattened(value).items()}
        else:
            flat[name] = value
    return flat


@lru_cache(maxsize=1024)
def fold_name(name: str) -> str:
    """Return the comparison key of a column's name."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).casefold()


@lru_cache(maxsize=1024)
def _steps(column: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[(\d+)\]", r".\1", column).split("."))


MAX_LABELS = 500
SAMPLE_ROWS = 200


@dataclass
class Column:
    name: str
    values: list[Any]
    """The column's values, from the rows that have one."""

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


def parsed(cell: Any) -> Any:
    """Return the list or mapping in a cell of a table: JSON, or Python's spelling, which pandas writes."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (partial(json.loads, strict=False), ast.literal_eval):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(cell.strip())))
    return cell


def items_in(cell: Any) -> list[str]:
    """Return the items of a cell that is a list, or text with commas, semicolons or bars between them."""
    items = value if isinstance(value := parsed(cell), list) else re.split("[,;|、\n]", as_text(cell))
    return [text for item in items if (text := as_text(item).strip())]
