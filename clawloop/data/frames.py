"""Rows from Parquet, Arrow, the Hugging Face Hub, and lists or tables given from Python."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, MissingFile, require_extra
from clawloop.core.files import reading, too_large
from clawloop.core.messages import one_line
from clawloop.data.layouts import Layouts, in_splits
from clawloop.data.rows import MAX_BYTES, SPLIT_NAMES, Row, Wanted
from clawloop.data.values import plain, row_unless_blank

_BATCH_ROWS = 256
_NO_CLASS = -1


def arrow_file_rows(path: Path, wanted: Wanted) -> Iterator[Row]:
    require_extra("parquet", f"{path}: a {path.suffix} file", "pyarrow")
    import pyarrow

    with reading(path), path.open("rb") as file:
        try:
            schema, batches = _open(file)
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            yield from batch_rows(batches, info.get("features") or {}, str(path), wanted)
        except (pyarrow.ArrowException, OSError, json.JSONDecodeError, OverflowError) as error:
            if isinstance(error, MemoryError):
                raise
            problem = str(error).splitlines()[0]
            raise ConfigError(
                f"{path}: not readable as Parquet or Arrow ({problem}); save it again"
            ) from None


def dataset_rows(dataset: Any, where: str, wanted: Wanted) -> Iterator[Row]:
    """Return the rows of a `datasets.Dataset`, read as Arrow so that no image is decoded."""
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return batch_rows(batches, dataset.features.to_dict(), where, wanted)


def batch_rows(batches: Iterable[Any], features: dict[str, Any], where: str, wanted: Wanted) -> Iterator[Row]:
    classes = [name for name, feature in features.items() if _class_names(feature) and wanted.among([name])]
    size = number = 0
    for batch in batches:
        if (size := size + batch.nbytes) > MAX_BYTES:
            raise too_large(where, MAX_BYTES, unpacked=True)
        names = [name for name in batch.schema.names if not name.startswith("__index_level_")]
        for cells in zip(*(_cells(batch[name]) for name in names), strict=True):
            number += 1
            raw = dict(zip(names, cells, strict=True))
            values = {name: _decoded(cell, features.get(name)) for name, cell in raw.items()}
            unlabelled = any(raw.get(name) == _NO_CLASS for name in classes)
            for row in row_unless_blank(values, f"{where}, row {number}", typed=True):
                yield replace(row, unlabelled=True) if unlabelled else row


def _open(file: IO[bytes]) -> tuple[Any, Iterable[Any]]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic == b"ARROW1":
        reader = ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    if magic.startswith(b"\xff\xff\xff\xff"):
        reader = ipc.open_stream(file)
        return reader.schema, reader
    reader = parquet.ParquetFile(file)
    return reader.schema_arrow, reader.iter_batches(_BATCH_ROWS, use_threads=False)


def _cells(column: Any) -> Any:
    if str(column.type) == "float":  # 32 bits: through text, 0.1 stays 0.1
        column = column.cast("string").cast("double")
    return column.to_pylist(maps_as_pydicts="lossy")


def _class_names(feature: Any) -> list[str]:
    is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return feature.get("names") or [] if is_class else []


def _decoded(value: Any, feature: Any) -> Any:
    """Return a cell with class numbers as names. Drops a struct's nulls, which Arrow adds as padding."""
    if isinstance(value, int) and (names := _class_names(feature)):
        return names[value] if 0 <= value < len(names) else None
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        feature = {}
    if feature.get("_type") == "Json" and isinstance(value, str):
        return json.loads(value)
    inner = feature.get("feature", feature) if "_type" in feature else feature
    if isinstance(value, list):
        return [_decoded(item, inner) for item in value]
    if isinstance(value, dict):
        return {key: _decoded(item, inner.get(key)) for key, item in value.items() if item is not None}
    return value


HUB_NAME = r"^[\w.-]+/[\w.-]+(@[\w./-]+)?$"


def hub_rows(name: str, subset: str | None, wanted: Wanted) -> Iterator[Row]:
    """Yield the rows of a Hub dataset.

    `name` is owner/dataset, with an optional @revision. A dataset that needs its own script is refused.
    """
    require_extra("hub", "env_config.hf_dataset", "datasets")
    from datasets import load_dataset

    repository, _, revision = name.partition("@")
    try:
        parts = load_dataset(repository, subset, revision=revision or None)
    except Exception as error:  # the library has no base class for its errors
        problem = one_line(str(error), 400)
        raise MissingFile(
            f"env_config.hf_dataset: cannot load {name} ({problem}); check the name, hf_subset and HF_TOKEN"
        ) from None
    rows = {str(split): dataset_rows(part, f"{name}, {split}", wanted) for split, part in parts.items()}
    yield from in_splits(rows, name)


_WHERE = "env_config.rows"
_LABEL = re.compile(r"<\d+ rows from Python, \w+>")


class Rows:
    """Rows given from Python, wrapped so that a config is cheap to copy and stores only a label."""

    def __init__(self, source: Any) -> None:
        self._source = source

    @classmethod
    def validate(cls, value: Any) -> Self | None:
        if value is None or isinstance(value, cls):
            return value
        if isinstance(value, str) and not _LABEL.fullmatch(value):
            raise ValueError("must be the rows themselves; to name a file, use path")
        rows = cls(value)
        try:
            str(rows)  # reads them, so that a wrong type is found with the config's other problems
        except ConfigError as error:  # the key is put ahead of it again
            raise ValueError(str(error).removeprefix(_WHERE).lstrip(":, ")) from None
        return rows

    @property
    def is_label_only(self) -> bool:
        """Whether only the label is left, as in a stored config. The run's tasks.jsonl has the tasks."""
        return isinstance(self._source, str)

    def read(self, wanted: Wanted) -> Iterator[Row]:
        if self.is_label_only:
            raise MissingFile(
                f"{_WHERE}: they were given from Python, so only their own run has them; pass them again "
                "as env_config['rows'], or name a file with env_config.path=FILE"
            )
        return _rows_in(self._source, _WHERE, wanted)

    def records(self) -> list[Mapping[Any, Any]]:
        """Return the rows of lists and DataFrames with their cells as given. Empty for any other source."""
        parts = self._source.values() if _is_by_split(self._source) else [self._source]
        lists = (rows for rows in map(_records_of, parts) if isinstance(rows, list | tuple))
        return [row for rows in lists for row in rows if isinstance(row, Mapping)]

    @cached_property
    def _label(self) -> str:
        if self.is_label_only:
            return str(self._source)
        hashes = sorted(digest(row.values, row.split) for row in self.read(Wanted()))
        return f"<{len(hashes)} rows from Python, {digest(hashes)}>"

    def __repr__(self) -> str:
        return self._label

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _rows_in(source: Any, where: str, wanted: Wanted) -> Iterator[Row]:
    """Return the rows of a list, mapping or table.

    Tables are known by their methods, so that none of their libraries is imported.
    """
    if _is_by_split(source):
        return in_splits(
            {name: _rows_in(rows, f"{where}, {name}", wanted) for name, rows in source.items()}, where
        )
    if hasattr(type(source), "save_to_disk"):
        return dataset_rows(source, where, wanted)
    if hasattr(type(source), "to_batches"):
        return batch_rows(source.to_batches(), {}, where, wanted)
    source = _records_of(source)
    if (rows := Layouts(wanted, typed=True).in_document(source, where)) is None:
        raise ConfigError(f"must be a list of dicts, a DataFrame or a Dataset, not a {type(source).__name__}")
    return rows


def _is_by_split(source: Any) -> bool:
    return isinstance(source, Mapping) and any(str(name).lower() in SPLIT_NAMES for name in source)


def _records_of(frame: Any) -> Any:
    """Return a DataFrame's rows as dicts, and anything else as it is. A named index counts as a column."""
    if hasattr(type(frame), "to_dicts"):  # Polars
        return frame.to_dicts()
    if not hasattr(type(frame), "itertuples"):
        return frame
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if frame.columns.has_duplicates:
        raise ConfigError(
            f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}; rename one"
        )
    columns = [map(_native, frame[name].array, frame[name].isna()) for name in frame.columns]
    return [dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _native(cell: Any, is_missing: bool) -> Any:
    """Return a NumPy number as Python's, and a missing cell as None, so a program can send it as JSON."""
    is_number = getattr(cell, "ndim", None) == 0 and cell.dtype.kind in "biuf"
    return None if is_missing else plain(cell, _WHERE) if is_number and math.isfinite(cell) else cell
