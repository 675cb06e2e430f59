"""An append-only file of JSON lines that is whole after any crash."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from clawloop.core.errors import ConfigError
from clawloop.core.files import open_private, write_atomically, writing

T = TypeVar("T")
Record = dict[str, Any]

_BLOCK = 2**16


def _plain(value: Any) -> Any:
    """Return a form that JSON takes. The user's metrics and metadata may hold NumPy values or anything."""
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def encode(record: object) -> bytes:
    return json.dumps(record, default=_plain, skipkeys=True).encode() + b"\n"


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    return read_as(path, lambda record: {**record})


def read_as(path: Path, parse: Callable[[Any], T]) -> Iterator[tuple[int, T]]:
    """Yield each whole line, parsed, with its offset. A torn last line was never used, and is skipped."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return  # were it still being written, its rest would be read as a line of its own
            if line.strip():
                try:
                    parsed = parse(json.loads(line))
                except (ValueError, TypeError, RecursionError):
                    raise ConfigError(f"{path}, line {number}: damaged; restore or delete it") from None
                yield offset, parsed
            offset += len(line)


def record_at(path: Path, offset: int) -> Record:
    with path.open("rb") as file:
        file.seek(offset)
        record: Record = json.loads(file.readline())
    return record


class Journal:
    """A file to append to. A line survives `kill -9` once `append` returns, and power loss after `sync`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open()

    def _open(self) -> None:
        with writing(self.path):
            self._file = open(self.path, "a+b", buffering=0, opener=open_private)  # noqa: SIM115
        self.size = self._file.seek(0, os.SEEK_END)
        self.truncate(self.size)

    def append(self, record: Record) -> int:
        """Write one line, or nothing, and return its offset."""
        line, offset = encode(record), self.size
        with writing(self.path):
            try:
                written = 0
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                with suppress(OSError):
                    self._file.truncate(offset)
                raise
        self.size += len(line)
        return offset

    def rewrite(self, records: Iterable[Record]) -> None:
        """Replace every line, or none. Offsets from before no longer hold."""
        self._file.close()  # Windows cannot replace an open file
        try:
            write_atomically(self.path, map(encode, records))
        finally:
            self._open()

    def truncate(self, size: int) -> None:
        """Keep the whole lines within `size`."""
        if (end := self._end_of_last_line(min(size, self.size))) < self.size:
            with writing(self.path):
                self.size = self._file.truncate(end)

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _end_of_last_line(self, size: int) -> int:
        for end in range(size, 0, -_BLOCK):
            start = self._file.seek(max(0, end - _BLOCK))
            if (newline := self._file.read(end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
        return 0
