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
    """Promise to change no record, so that a search need not copy every one that it looks at."""
    token = _read_only.set(enabled)
    try:
        yield
    finally:
        _read_only.reset(token)


class CopyOnWriteTable(dict[str, Any]):
    """Starts as `original`, which it never changes: a record is copied before it is first handed out."""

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
        """Each record that was added, altered or removed. Equal tables have equal changes."""
        find, find_original = super().get, self._original.get
        touched = compress(self, map(is_not, super().values(), map(find_original, self)))
        texts = {key: _text(find(key)) for key in chain(touched, self._original.keys() - self.keys())}
        return {key: text for key, text in texts.items() if text != _text(find_original(key))}

    def _copy_all(self) -> None:
        if not _read_only.get():
            for key in self:
                self.get(key)


def _text(record: object) -> str:
    """As tau2 writes a record to hash it, so 1 differs from 1.0."""
    data = record.model_dump() if isinstance(record, BaseModel) else record
    return json.dumps(data, sort_keys=True, default=str)
