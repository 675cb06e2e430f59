"""Reading a YAML or JSON file as plain data, and reporting repeated keys."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from clawloop.core.errors import ConfigError
from clawloop.core.files import read_text

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_NODES = 50_000

_PAST_LIMIT = (
    f"past the limit: more than {MAX_DEPTH} levels or {MAX_NODES:,} values, counting each use of an alias; "
    "keep data in its own file"
)
_PASTED = {"\xa0": "replace its no-break spaces with plain ones", "```": "remove the code fence"}
"""Text that is often pasted in from a web page or a chat, with the remedy for each."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A loader that reads YAML as OmegaConf does: 3e-4 is a float, a date is text, a `Path` is a path."""


_TAG = "tag:yaml.org,2002:"
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), None
)
_Loader.add_constructor(f"{_TAG}timestamp", _Loader.construct_yaml_str)
_Loader.add_multi_constructor(
    f"{_TAG}python/object/apply:pathlib.", lambda loader, _, node: Path(*loader.construct_sequence(node))
)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as a list of pairs, which keeps its repeated keys."""


def read_document(path: Path, problems: list[str]) -> dict[str, Any]:
    """Return a config file's mapping, adding repeated keys to `problems`. Raises if it cannot be parsed."""
    text = read_text(path, MAX_BYTES)
    try:
        if path.suffix.lower() == ".json":
            data = _from_json(json.loads(text, object_pairs_hook=_Pairs), (), problems)
        else:
            data = parse_yaml(text, problems)
    except json.JSONDecodeError as error:
        remedy = _remedy(text, error.lineno, "fix the JSON, which allows no comment or trailing comma")
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}; {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: must hold `key: value` lines; `clawloop init math` writes an example")
    return data


def parse_yaml(text: str, problems: list[str]) -> Any:
    loader = _Loader(text)
    try:
        _check_source_size(text)
        if (root := loader.get_single_node()) is None:
            return None
        problems += _drop_repeats(root, (), count())
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem).split(". ")[0]
        if "nesting depth" in problem:  # libyaml reads ahead, and may reach its own limit first
            raise ValueError(f"line {line}: {_PAST_LIMIT}") from None
        remedy = _remedy(text, line, "indent with spaces, not tabs, and quote text with : or #")
        raise ValueError(f"line {line}: {problem}; {remedy}") from None
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(f"not valid YAML ({str(error).splitlines()[0]})") from None


def _remedy(text: str, line: int, otherwise: str) -> str:
    near = "".join(text.splitlines()[max(0, line - 2) : line])  # a parser may notice only on the next line
    return next((remedy for mark, remedy in _PASTED.items() if mark in near), otherwise)


def _check_source_size(text: str) -> None:
    """Refuse YAML that is too deep or large. Runs before a tree is built, since libyaml would crash."""
    depth = 0
    for values, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_size(depth, values)


def _check_size(depth: int, values: int) -> None:
    if depth > MAX_DEPTH or values > MAX_NODES:
        raise ValueError(_PAST_LIMIT)


def _repeated(path: tuple[object, ...]) -> str:
    return f"{'.'.join(map(str, path))}: given twice; keep one"


def _drop_repeats(node: yaml.Node, path: tuple[object, ...], visits: Iterator[int]) -> Iterator[str]:
    _check_size(len(path), next(visits))  # an alias counts each time that it is used
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _drop_repeats(item, (*path, index), visits)
    elif isinstance(node, yaml.MappingNode):
        pairs = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) else "?"
            if name in pairs:
                yield _repeated((*path, name))
            pairs[name] = (key, value)
            yield from _drop_repeats(key, (*path, name), visits)
            yield from _drop_repeats(value, (*path, name), visits)
        node.value = list(pairs.values())


def _from_json(value: Any, path: tuple[object, ...], problems: list[str]) -> Any:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep; flatten it")
    if isinstance(value, _Pairs):
        mapping = {}
        for key, item in value:
            if key in mapping:
                problems.append(_repeated((*path, key)))
            mapping[key] = _from_json(item, (*path, key), problems)
        return mapping
    if isinstance(value, list):
        return [_from_json(item, (*path, index), problems) for index, item in enumerate(value)]
    return value
