"""A config before it is checked: file and overrides merged, and `${…}` resolved by omegaconf."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from clawloop.config.document import parse_yaml, read_document
from clawloop.config.fields import Origin
from clawloop.config.models import MODELS
from clawloop.config.secrets import is_secret
from clawloop.core.imports import make_importable

KeyPath = tuple[str | int, ...]
Override = str | tuple[str, Any]
Overrides = Sequence[Override] | Mapping[str, Any]
"""Texts like `a.b=3`, or dotted keys with their values, which may be objects of Python's."""

_INTERPOLATION = re.compile(r"(\\*)\$\{")
_OVERRIDE = re.compile(r"\+{0,2}([\w-]+(?:\.[\w-]+|\[\d+\])*)=(.*)", re.DOTALL)
_UNSET_VARIABLE = re.compile(r"Environment variable '(\w+)' not found")
_HOW_TO_ESCAPE = r"to keep it as text, put a backslash first: \{0} (in double quotes, \\{0})"

OmegaConf.register_resolver("clawloop.model", lambda name: MODELS[name], replace=True)


@dataclass
class Draft:
    data: dict[str, Any]
    origin: Origin | None = None
    problems: list[str] = field(default_factory=list)
    faulty: set[KeyPath] = field(default_factory=set)
    """Keys whose problem is already listed."""
    from_variables: set[KeyPath] = field(default_factory=set)


def dotted(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def escape(text: str) -> str:
    """`text` in the form that omegaconf resolves back to it."""
    return _INTERPOLATION.sub(lambda found: found[1] * 2 + r"\${", text)


def map_leaves(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value)


def map_strings(value: Any, change: Callable[[KeyPath, str], Any], path: KeyPath = ()) -> Any:
    return map_leaves(value, lambda at, leaf: change(at, leaf) if isinstance(leaf, str) else leaf, path)


def listed(overrides: Overrides) -> list[Override]:
    return [*overrides.items()] if isinstance(overrides, Mapping) else [*overrides]


def read_draft(file: Path, overrides: Overrides = ()) -> Draft:
    return resolve_draft(read_unresolved(file, overrides))


def read_unresolved(file: Path, overrides: Overrides = ()) -> Draft:
    draft = Draft({})
    draft.data = read_document(file, draft.problems)
    draft.data.pop("$schema", None)
    overridden = {text for override in listed(overrides) for text in apply_override(draft, override)}
    draft.origin = Origin(file.absolute().parent, frozenset(overridden))
    make_importable(draft.origin.folder)
    return draft


def apply_override(draft: Draft, override: Override) -> list[str]:
    """Set one key, and return the strings in its value."""
    if not isinstance(override, str):
        key, value = override
        return _set(draft, key, map_strings(value, lambda _, text: escape(text)))
    if not (parsed := _OVERRIDE.fullmatch(override)):
        shown = override if len(override) < 24 else override[:8] + "…"  # a long one may be a key
        draft.problems.append(f"{shown!r}: an override is key=value, like n_iterations=3")
        return []
    key, text = parsed.groups()
    try:
        value = parse_yaml(text, draft.problems)
    except ValueError:
        value = text
    if isinstance(value, dict | str) and not text.lstrip().startswith(("{", "'", '"')):
        value = text  # prose with a colon or a # in it is not YAML to the person who typed it
    return _set(draft, key, value)


def _set(draft: Draft, key: str, value: Any) -> list[str]:
    *parents, last = re.findall(r"[\w-]+", key) or [key]
    node: Any = draft.data
    try:
        for name in parents:
            if isinstance(node, dict):  # copied, since a YAML anchor may share it with another key
                node[name] = node[name].copy() if isinstance(node.get(name), dict | list) else {}
            node = node[int(name) if isinstance(node, list) else name]
        if isinstance(node, dict):
            both_mappings = isinstance(value, dict) and isinstance(node.get(last), dict)
            node[last] = _merge(node[last], value) if both_mappings else value
        else:
            node[int(last)] = value
    except (IndexError, TypeError, ValueError):
        draft.problems.append(f"{key}: no such item in that list; set the whole list, like key=[a,b]")
    strings: list[str] = []
    map_strings(value, lambda _, string: strings.append(string))
    return strings


def _merge(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {key: _merge(base.get(key), value) for key, value in update.items()}


def resolve_draft(draft: Draft) -> Draft:
    def fail(path: KeyPath, problem: str) -> None:
        draft.faulty.add(path)
        draft.problems.append(f"{dotted(path)}: {problem}")

    def prepare(path: KeyPath, text: str) -> str:
        if "${" not in text:
            return text
        key = next((part for part in reversed(path) if isinstance(part, str)), None)  # skips list indices
        if is_secret(key, text) and "oc.env" in text:
            return escape(text)  # read when it is used, so that checking a config needs no key
        try:
            OmegaConf.create([text])
        except (GrammarParseError, RecursionError):
            fail(path, "holds a ${ that is no reference; " + _HOW_TO_ESCAPE.format("${"))
            return escape(text)
        return text

    def resolve(path: KeyPath, text: str) -> Any:
        if "${" not in text or path in draft.faulty:
            return text
        if text.startswith("${oc.env"):
            draft.from_variables.add(path)
        try:
            node: Any = tree
            for key in path:
                node = node[key]
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except (OmegaConfBaseException, RecursionError) as error:
            fail(path, _explain(text, error))
            return text

    prepared = map_strings(draft.data, prepare)
    try:
        tree = OmegaConf.create(prepared, flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        fail((str(error.full_key or "config"),), f"{str(error).splitlines()[0]}; use plain keys and values")
    else:
        draft.data = map_strings(draft.data, resolve)
    return draft


def _explain(text: str, error: Exception) -> str:
    if unset := _UNSET_VARIABLE.search(str(error)):
        return f"the variable {unset[1]} is not set; export {unset[1]}=…"
    references = re.findall(r"(?<!\\)\$\{[^{}]*\}", text)
    culprit = next((found for found in references if found[2:-1] in str(error)), (references or ["${"])[0])
    remedy = _HOW_TO_ESCAPE.format(culprit)
    return f"{culprit} is read as a reference to another key, and finds none; {remedy}"
