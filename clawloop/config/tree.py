"""Walking nested lists and mappings."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

KeyPath = tuple[str | int, ...]


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf value with its path. An empty list or mapping counts as a leaf."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def map_leaves(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value)


def map_strings(value: Any, change: Callable[[KeyPath, str], Any], path: KeyPath = ()) -> Any:
    return map_leaves(value, lambda at, leaf: change(at, leaf) if isinstance(leaf, str) else leaf, path)


def value_at(data: Any, path: KeyPath, default: Any = None) -> Any:
    try:
        return reduce(getitem, path, data)
    except (LookupError, TypeError):
        return default


def with_values(data: Any, values: Mapping[KeyPath, Any], path: KeyPath = ()) -> Any:
    """Return a copy of `data` with these values at their paths."""
    if path in values:
        return values[path]
    if isinstance(data, dict):
        return {key: with_values(item, values, (*path, key)) for key, item in data.items()}
    return (
        [with_values(item, values, (*path, n)) for n, item in enumerate(data)]
        if isinstance(data, list)
        else data
    )
