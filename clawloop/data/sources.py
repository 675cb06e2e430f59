"""From the data that an `env_config` names to tasks with stable ids."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from clawloop.config.fields import MAY_CHANGE, InputPath, Section, Text
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.messages import counted
from clawloop.core.task import Split, Task
from clawloop.data.files import files_by_split, files_of, read_rows
from clawloop.data.rows import Row

log = logging.getLogger(__name__)


def _is_an_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise ValueError(f"unknown encoding {name!r}; name one like utf-8 or windows-1250") from None
    return name


Encoding = Annotated[Text | None, AfterValidator(_is_an_encoding)]


class FileOptions(Section):
    val_path: InputPath | None = None
    """A file of val rows. If unset, val is sampled from `path`."""
    test_path: InputPath | None = None
    """A file of test rows. If unset, test is sampled from `path`."""
    encoding: Annotated[Encoding, MAY_CHANGE] = None
    """The encoding of text files, like windows-1250. Unset, it is detected."""
    sheet: Annotated[Text | None, MAY_CHANGE] = None
    """The workbook sheet to read. Unset, all that have the columns."""

    @property
    def held_out(self) -> dict[Split, Path]:
        paths: dict[Split, str | None] = {"val": self.val_path, "test": self.test_path}
        return {split: Path(path) for split, path in paths.items() if path}


def read_tasks(
    source: str | Iterable[Row],
    options: FileOptions,
    columns: Collection[str],
    to_task: Callable[[Row], Task | None],
    on_row: Callable[[Row], None] = lambda row: None,
) -> list[Task]:
    """Return a task for each row of a path or other source, with an id that depends on its content alone."""
    duplicates: dict[str, list[Task]] = defaultdict(list)
    unlabelled = 0
    try:
        for row in all_rows(source, options, columns):
            on_row(row)
            if row.unlabelled:
                unlabelled += 1
            elif task := to_task(row):
                # Train is not pinned, so that a split with no rows of its own is drawn from it.
                split = row.split or task.split
                task = replace(task, split=None if split == "train" else split)
                duplicates[digest(task.input, task.answer)].append(task)
        if unlabelled:
            log.warning("Left out %s whose class is withheld (-1).", counted(unlabelled, "row"))
        return [task for name in list(duplicates) for task in numbered(name, duplicates.pop(name))]
    except MemoryError:
        duplicates.clear()
        name = source if isinstance(source, str) else "env_config"
        raise ConfigError(
            f"{name}: the rows do not fit in memory; use a sample of them, since a run needs a few thousand"
        ) from None


def all_rows(source: str | Iterable[Row], options: FileOptions, columns: Collection[str]) -> Iterator[Row]:
    """Yield the rows of every split.

    `val_path` and `test_path` replace the source's own rows of that split.
    """
    held_out = options.held_out

    def read(files: list[Path], split: Split | None) -> Iterator[Row]:
        for file in files:
            for row in read_rows(file, columns, options.encoding, options.sheet):
                if split is None or row.split == split:
                    yield row
                elif row.split is None:
                    yield replace(row, split=split)

    if isinstance(source, str):
        by_split = files_by_split(Path(source))
        source = (
            row for split, files in by_split.items() if split not in held_out for row in read(files, split)
        )
    yield from (row for row in source if row.split not in held_out)
    for split, path in held_out.items():
        yield from read(files_of(path), split)


def surveyed_columns(
    source: str | Iterable[Row], options: FileOptions, columns: Collection[str], *cells: Callable[[Row], Any]
) -> list[list[Any]]:
    """Return the values that each of `cells` finds in the rows. Warnings wait until the tasks are read."""
    found: list[list[Any]] = [[] for _ in cells]
    with quietly():
        for row in all_rows(source, options, columns):
            for values, cell in zip(found, cells, strict=True):
                if not row.unlabelled and (value := cell(row)) is not None:
                    values.append(value)
    return found


@contextmanager
def quietly() -> Iterator[None]:
    """Drop warnings, while rows are looked at that will be read again."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


def numbered(name: str, duplicates: list[Task]) -> Iterator[Task]:
    if len(duplicates) > 1:
        duplicates.sort(key=lambda task: digest(task.split, task.metadata))
    return (replace(task, id=f"{name}-{n}" if n > 1 else name) for n, task in enumerate(duplicates, 1))
