"""Resolving `${…}` with omegaconf: each text once, within a limit, noting which read the environment.

Left to itself, omegaconf resolves a text anew at each use, so a few levels of references never end.
"""

import re
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from clawloop.config.document import MAX_BYTES, MAX_NODES
from clawloop.config.fields import Origin
from clawloop.config.tree import KeyPath, leaves, map_strings, value_at
from clawloop.core.files import expand_home, read_text
from clawloop.core.hiding import hide_variable

PAST_LIMIT = (
    f"past the limit: more than {MAX_NODES:,} values or {MAX_BYTES // 2**20} MiB, counting each use of a "
    "reference; keep data in its own file"
)

_VARIABLE = re.compile(r"""(?<!\\)(?:\\\\)*\$\{\s*oc\.env\s*:\s*["']?(\w*)""")
_FILE = re.compile(r"((?<!\\)\$\{\s*)file\s*:")
_KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")

_active: ContextVar["Resolver"] = ContextVar("resolver")


class TooLarge(BaseException):
    """The references expand past the limit. Not an `Exception`, which omegaconf would wrap or swallow."""


@dataclass
class _Text:
    path: KeyPath
    written: str
    value: Any = None
    size: tuple[int, int] | None = None
    """The number of its values and of its characters, once it is resolved."""
    reads_environment: bool = False


class Resolver:
    """A resolver that expands each text with a `${…}` once, on first use, within a size limit."""

    def __init__(self, data: dict[str, Any], origin: Origin | None = None) -> None:
        self._origin = origin
        self._texts: list[_Text] = []
        self._by_path: dict[tuple[str, ...], _Text] = {}
        self._open: list[_Text] = []
        self._values = self._characters = 0
        self._tree = OmegaConf.create(map_strings(data, self._deferred), flags={"allow_objects": True})

    def resolve(self, path: KeyPath) -> Any:
        """Return the text at `path`, resolved, as plain data."""
        token = _active.set(self)
        try:
            return _plain(reduce(getitem, path, self._tree))
        finally:
            _active.reset(token)

    def references(self, path: KeyPath) -> dict[KeyPath, str]:
        """Return the `${…}` for each part of the resolved text at `path` that came from the environment."""
        text = self._by_path[_names(path)]
        if not text.reads_environment:
            return {}
        if (whole := _KEY_REFERENCE.fullmatch(text.written)) and (copied := self._copied(path, whole)):
            return copied

        def inlined(key: re.Match[str]) -> str:
            return self._copied(path, key).get(path, key[0])

        is_flat = "${" not in _KEY_REFERENCE.sub("", text.written)
        return {path: _KEY_REFERENCE.sub(inlined, text.written) if is_flat else text.written}

    def _copied(self, path: KeyPath, key: re.Match[str]) -> dict[KeyPath, str]:
        """Return the references under the key that the text at `path` names, as if they stood at `path`."""
        target = (*_names(path[: -len(key[1])] if key[1] else ()), *re.findall(r"[\w-]+", key[2]))
        return {
            (*path, *inner[len(target) :]): written
            for names, text in self._by_path.items()
            if names[: len(target)] == target
            for inner, written in self.references(text.path).items()
        }

    def _deferred(self, path: KeyPath, written: str) -> str:
        if "${" not in written:
            return written
        self._texts.append(text := _Text(path, written))
        self._by_path[_names(path)] = text
        return _call(len(self._texts) - 1)

    def use(self, number: int) -> Any:
        """Return a text's value for omegaconf, and count it."""
        text = self._texts[number]
        if any(each is text for each in self._open):
            raise RecursionError(text.written)
        if text.size is None:
            self._resolve(number)
        values, characters = text.size or (0, 0)
        self._values, self._characters = self._values + values, self._characters + characters
        if self._values > MAX_NODES or self._characters > MAX_BYTES:
            raise TooLarge
        if self._open:
            self._open[-1].reads_environment |= text.reads_environment
        return text.value

    def read(self, name: str) -> str:
        """Return the text of a `${file:…}`. The path is from the config, or in an override from the cwd."""
        origin = self._origin
        folder = origin.folder if origin and self._open[-1].written not in origin.overridden else Path()
        return read_text(folder / expand_home(name), MAX_BYTES)

    def _resolve(self, number: int) -> None:
        text = self._texts[number]
        for name in _VARIABLE.findall(text.written):
            text.reads_environment = True
            hide_variable(name)
        parent: Any = value_at(self._tree, text.path[:-1])
        counted = self._values, self._characters
        self._open.append(text)
        try:
            parent[text.path[-1]] = _FILE.sub(r"\g<1>clawloop.file:", text.written)
            text.value = parent[text.path[-1]]
            found = [leaf for _, leaf in leaves(_plain(text.value))]
        finally:
            parent[text.path[-1]] = _call(number)
            self._open.pop()
        text.size = len(found), sum(len(leaf) for leaf in found if isinstance(leaf, str))
        self._values, self._characters = counted  # its size stands for all that it used


def _call(number: int) -> str:
    return f"${{clawloop.text:{number}}}"


def _names(path: KeyPath) -> tuple[str, ...]:
    return tuple(map(str, path))


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


OmegaConf.register_resolver("clawloop.text", lambda number: _active.get().use(number), replace=True)
OmegaConf.register_resolver("clawloop.file", lambda name: _active.get().read(str(name)), replace=True)
