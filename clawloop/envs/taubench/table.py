"""A copy-on-write database table, so that an episode copies only the records that it touches."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, compress
from operator import is_not
from typing import Any

from pydantic import BaseModel

_read_only = ContextVar("read_only", default=False)


@contextmanager
def read_only(enabled: bool = True) -> Iterator[None]:
    """Declare that no record will change, so that a search need not copy each one that it reads."""
    token = _read_only.set(enabled)
    try:
        yield
    finally:
        _read_only.reset(token)


class CopyOnWriteTable(dict[str, Any]):
    """A table that starts as `original` and never changes it: each record is copied on first access."""

    def __init__(self, original: dict[str, BaseModel]) -> None:
        super().__init__(original)
        self._original = original

    def __getitem__(self, key: str) -> Any:
        record = super().__getitem__(key)
        if record is self._original.get(key) and not _read_only.get():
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
        self._copy_all()
        return super().values()

    def items(self) -> Any:
        self._copy_all()
        return super().items()

    def changes(self) -> dict[str, str]:
        """Return each record that was added, altered or removed. Equal tables have equal changes."""
        find, find_original = super().get, self._original.get
        touched = compress(self, map(is_not, super().values(), map(find_original, self)))
        texts = {key: _text(find(key)) for key in chain(touched, self._original.keys() - self.keys())}
        return {key: text for key, text in texts.items() if text != _text(find_original(key))}

    def _copy_all(self) -> None:
        if not _read_only.get():
            for key in self:
                self.get(key)


def _text(record: object) -> str:
    """Return a record as the JSON that tau2 hashes, in which 1 differs from 1.0."""
    data = record.model_dump() if isinstance(record, BaseModel) else record
    return json.dumps(data, sort_keys=True, default=str)
