"""Finding the rows in a document of lists and mappings, as JSON or Python holds one."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from clawloop.core.errors import ConfigError
from clawloop.data.rows import SPLIT_NAMES, Row, Wanted
from clawloop.data.values import row_unless_blank

_SEQUENCE = (list, tuple)
_MAX_WRAPPERS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layouts:
    wanted: Wanted
    typed: bool = False
    """Whether the values are Python objects, and not parsed JSON."""

    def in_document(self, document: Any, where: str, depth: int = 0) -> Iterator[Row] | None:
        """Return the rows in a document, or None if it holds none and so may itself be one."""
        if isinstance(document, _SEQUENCE):
            return self._in_list(document, where)
        if not (isinstance(document, dict) and document) or depth > _MAX_WRAPPERS:
            return None
        if (records := self._records(document)) is not None:
            return self._in_list(records, where)
        if self.wanted.among(document):
            return None
        inner = {
            key: rows
            for key, value in document.items()
            if _is_table(value) and (rows := self.in_document(value, f"{where}, {key}", depth + 1))
        }
        if any(str(key).lower() in SPLIT_NAMES for key in inner):
            return in_splits(inner, where)
        keys = [key for key in inner if self._has_wanted_columns(document[key])] or list(inner)
        if len(keys) > 1 and "data" in keys:
            keys = ["data"]
        elif len(keys) > 1 and not self.wanted.names:
            keys = [max(keys, key=lambda key: len(document[key]))]
        return inner[keys[0]] if len(keys) == 1 else None

    def in_items(self, items: Iterator[tuple[str, Any]]) -> Iterator[Row]:
        """Yield a row for each item, which is an object or a list of cells."""
        first = list(islice(items, 1))
        names: list[str] = []
        is_header = False
        if first and isinstance(first[0][1], _SEQUENCE):
            names, is_header = self._names(*first[0])
        for where, item in items if is_header else chain(first, items):
            if names and isinstance(item, _SEQUENCE):
                if len(item) > len(names):
                    raise ConfigError(f"{where}: more cells than the first row's {len(names)}; fix it")
                item = dict(zip(names, item, strict=False))
            if not isinstance(item, Mapping):
                raise ConfigError(
                    f'{where}: a row must be an object, like {{"question": "…", "answer": "…"}}'
                )
            yield from row_unless_blank(item, where, typed=self.typed)

    def _in_list(self, items: Iterable[Any], where: str) -> Iterator[Row]:
        return self.in_items((f"{where}, item {n}", item) for n, item in enumerate(items, 1))

    def _names(self, where: str, first: Any) -> tuple[list[str], bool]:
        """Return the column names of rows that are lists, and whether the first row is what gave them."""
        positions, columns = [str(n) for n in range(len(first))], self.wanted.columns
        if self.wanted.by_position:
            return positions, False
        if self.wanted.among(first):
            return list(map(str, first)), True
        if len(columns) == len(first) == 2:
            log.warning(
                "%s has no column names, so its cells are read as %r, then %r. To choose, name columns "
                "by position: input_key: 0, answer_key: 1.",
                *(where, *columns),
            )
            return columns, False
        return positions, False

    def _records(self, document: dict[Any, Any]) -> Iterable[Any] | None:
        """Return the rows of the forms that pandas writes: split, columns, list and index."""
        match document:
            case {"columns": [*names], "data": [[*_], *_] as data} if all(map(_is_scalar, names)):
                return (dict(zip(names, cells, strict=False)) if _is_list(cells) else cells for cells in data)
        values = list(document.values())
        if not self.wanted.among(document) and any(str(key).lower() in SPLIT_NAMES for key in document):
            return None
        if all(map(_is_list, values)):
            cells = values[0]
            is_one_chat = any(isinstance(v[0], dict) and "role" in v[0] for v in values if v)
            named = self.wanted.among(document) or not (self.wanted.names or all(map(_is_table, values)))
            if named and cells and not is_one_chat and all(len(value) == len(cells) for value in values):
                return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))
        elif all(isinstance(value, dict) for value in values):
            return self._indexed_records(document, values)
        return None

    def _indexed_records(self, document: dict[Any, Any], values: list[Any]) -> Iterable[Any] | None:
        inner = values[0].keys()
        is_grid = all(value.keys() == inner for value in values)
        if self.wanted.among(document) and not (self.wanted.among(inner) and not self.wanted.by_position):
            # One row may also have objects for cells, but hardly with so many keys in common.
            by_column = (is_grid and len(inner) > 3) or _share_row_numbers(values, is_grid)
            if not by_column:
                return None
        elif len(values) == 1 and not _are_numbers(document) and all(map(_is_list, values[0].values())):
            return None  # a wrapper around columns or splits
        elif self.wanted.among(inner):
            by_column = False
        elif is_grid:
            by_column = not _are_numbers(document) and (_are_numbers(inner) or len(inner) > len(document))
        elif _are_numbers(document):
            return values
        elif not (by_column := _share_row_numbers(values, is_grid)):
            return None
        if not by_column:
            return values
        keys = dict.fromkeys(chain(*values))
        return ({name: cells.get(key) for name, cells in document.items()} for key in keys)

    def _has_wanted_columns(self, table: Any) -> bool:
        return bool(self.wanted.among(table if isinstance(table, dict) else table[0]))


def in_splits(parts: Mapping[Any, Iterable[Row]], where: str) -> Iterator[Row]:
    """Yield the rows of the parts named train, val or test, with that split. With no train, pools all."""
    splits = {name: SPLIT_NAMES.get(str(name).lower()) for name in parts}
    if "train" not in splits.values():
        yield from chain.from_iterable(parts.values())
        return
    if others := [str(name) for name, split in splits.items() if split is None]:
        log.warning("%s: left out %s; only train, val and test are read.", where, ", ".join(others))
    for name, rows in parts.items():
        if split := splits[name]:
            yield from (replace(row, split=split) for row in rows)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) or (_is_list(value) and bool(value) and not _is_scalar(value[0]))


def _is_list(value: Any) -> bool:
    return isinstance(value, _SEQUENCE)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, (dict, *_SEQUENCE))


def _share_row_numbers(columns: list[Any], is_grid: bool) -> bool:
    """Whether these are columns keyed by row number, even if some lack a cell or have a stray one."""
    shared = set(columns[0]).intersection(*columns)
    return _are_numbers(shared) and (is_grid or len(shared) > 1)


def _are_numbers(keys: Iterable[Any]) -> bool:
    return all(str(key).isdecimal() for key in keys)
