"""A database table that is one episode's own, but costs only the records that the episode touches."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

_only_reading = ContextVar("only_reading", default=False)


@contextmanager
def only_reading() -> Iterator[None]:
    """Promise to change no record, so that a search need not copy every one that it looks at."""
    token = _only_reading.set(True)
    try:
        yield
    finally:
        _only_reading.reset(token)


class Table(dict[str, Any]):
    """Starts as `original`, which it never changes: a record is copied before it is first handed out."""

    def __init__(self, original: dict[str, BaseModel]) -> None:
        super().__init__(original)
        self._original = original

    def __getitem__(self, key: str) -> Any:
        record = super().__getitem__(key)
        if record is self._original.get(key) and not _only_reading.get():
            record = self[key] = pickle.loads(pickle.dumps(record))  # several times quicker than deepcopy
        return record

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def setdefault(self, key: str, default: Any = None) -> Any:
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def values(self) -> Any:
        self._own_all()
        return super().values()

    def items(self) -> Any:
        self._own_all()
        return super().items()

    def changes(self) -> dict[str, str | None]:
        """Each record that is not as it was, or None for one removed. Equal tables have equal changes."""
        original = self._original
        changes: dict[str, str | None] = dict.fromkeys(original.keys() - self.keys())
        for key, record in super().items():
            if record is not (before := original.get(key)) and (text := _text(record)) != _text(before):
                changes[key] = text
        return changes

    def _own_all(self) -> None:
        if not _only_reading.get():
            for key in self:
                self.get(key)


def _text(record: object) -> str:
    """As tau2 writes a record to hash it, so 1 differs from 1.0."""
    data = record.model_dump() if isinstance(record, BaseModel) else record
    return json.dumps(data, sort_keys=True, default=str)
