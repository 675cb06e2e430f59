"""A config before it is checked: file and overrides merged, and `${…}` resolved by omegaconf."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clawloop.config.document import parse_yaml, read_document
from clawloop.config.fields import Origin, Reference
from clawloop.config.llm import with_models
from clawloop.config.secrets import is_secret
from clawloop.config.tree import KeyPath, leaves, map_strings, value_at
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.hiding import without_passwords
from clawloop.core.imports import make_importable

Override = str | tuple[str, Any]
Overrides = Sequence[Override] | Mapping[str, Any]
"""Texts like `a.b=3`, or dotted keys with their values, which may be objects of Python's."""

CHECKSUMS = "$checksums"
"""The key of a stored config that tells, for each `${oc.env:…}`, whether its value is still the same."""

_INTERPOLATION = re.compile(r"(\\*)\$\{")
_OVERRIDE = re.compile(r"\+{0,2}([\w-]+(?:\.[\w-]+|\[\d+\])*)=(.*)", re.DOTALL)
_UNSET_VARIABLE = re.compile(r"Environment variable '(\w+)' not found")
_HOW_TO_ESCAPE = r"to keep it as text, put a backslash first: \{0} (in double quotes, \\{0})"
_CHANGED = "has another value than when this run began; restore the variable, or override this key"


@dataclass
class Draft:
    data: dict[str, Any]
    origin: Origin | None = None
    problems: list[str] = field(default_factory=list)
    faulty: set[KeyPath] = field(default_factory=set)
    """Keys whose problem is already listed."""
    references: dict[KeyPath, Reference] = field(default_factory=dict)
    """The keys whose values came from the environment."""


def dotted(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def escape(text: str) -> str:
    """Return `text` escaped, so that omegaconf reads it literally."""
    return _INTERPOLATION.sub(lambda found: found[1] * 2 + r"\${", text)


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
    """Replace each `${…}` in the draft with its value, and list those that fail among its problems."""
    checksums = draft.data.pop(CHECKSUMS, {})
    draft.data = map_strings(draft.data, lambda _, text: with_models(text))
    if any(isinstance(leaf, str) and "${" in leaf for _, leaf in leaves(draft.data)):
        _resolve_references(draft, checksums)
    return draft


def _resolve_references(draft: Draft, stored: dict[str, str]) -> None:
    from omegaconf import OmegaConf  # slow to import, and many configs have no reference
    from omegaconf.errors import GrammarParseError, OmegaConfBaseException

    from clawloop.config.references import PAST_LIMIT, Resolver, TooLarge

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
        try:
            value = resolver.resolve(path)
        except (OmegaConfBaseException, RecursionError) as error:
            fail(path, _explain(text, error))
            return text
        except TooLarge:
            raise ConfigError(f"{dotted(path)}: {PAST_LIMIT}") from None
        for key, written in resolver.references(path).items():
            checksum = checksum_of(part := value_at(value, key[len(path) :]))
            is_overridden = draft.origin and text in draft.origin.overridden
            if value_at(stored, (written,), checksum) != checksum and not is_overridden:
                fail(path, f"{written} {_CHANGED}")
                return text
            draft.references[key] = Reference(written, part, checksum)
        return value

    prepared = map_strings(draft.data, prepare)
    try:
        resolver = Resolver(prepared, draft.origin)
    except OmegaConfBaseException as error:
        fail((str(error.full_key or "config"),), f"{str(error).splitlines()[0]}; use plain keys and values")
    else:
        draft.data = map_strings(draft.data, resolve)


def checksum_of(value: object) -> str:
    """Return a hash too short to give a value away. A URL's password is no part, so it may be changed."""
    return digest(without_passwords(str(value)))[:4]


def _explain(text: str, error: Exception) -> str:
    if unset := _UNSET_VARIABLE.search(str(error)):
        return f"the variable {unset[1]} is not set; export {unset[1]}=…"
    if unread := re.search(
        r"(?:MissingFile|ConfigError) raised while resolving interpolation: (.*)", str(error)
    ):
        return unread[1]
    references = re.findall(r"(?<!\\)\$\{[^{}]*\}", text)
    culprit = next((found for found in references if found[2:-1] in str(error)), (references or ["${"])[0])
    remedy = _HOW_TO_ESCAPE.format(culprit)
    return f"{culprit} is read as a reference to another key, and finds none; {remedy}"
