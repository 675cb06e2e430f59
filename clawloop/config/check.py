"""Validating a config draft, and reporting every problem with its key and remedy."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from clawloop.config.draft import Draft, dotted, escape
from clawloop.config.fields import MAY_CHANGE, PLANNED, Reference, References, Section
from clawloop.config.secrets import is_secret
from clawloop.config.tree import KeyPath, map_strings, value_at
from clawloop.core.errors import did_you_mean
from clawloop.core.hiding import hidden, without_passwords
from clawloop.core.messages import shorten

M = TypeVar("M", bound=BaseModel)

_SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "list_type": "a list, like [a, b]",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "greater_than_equal": "at least {ge}",
    "greater_than": "more than {gt}",
    "less_than_equal": "at most {le}",
    "less_than": "less than {lt}",
}


def check(model: type[M], data: Any, draft: Draft, at: KeyPath = ()) -> M | None:
    """Validate `data`, the part of `draft` at `at`, and add its problems to the draft's.

    If it has any, the result is built from what is left without the bad keys, where that is possible,
    so that checks across keys can report their problems too.
    """

    def check_text(path: KeyPath, text: str) -> None:
        if _SURROGATE.search(text):  # YAML cannot hold one, so the stored config could not be read back
            draft.problems.append(f"{dotted(path)}: holds a broken character; write it again in UTF-8")

    map_strings(data, check_text, at)
    try:
        return _with_references(model.model_validate(data, context=draft.origin), draft, at)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    rest = copy.deepcopy(data)
    for error in errors:
        key = (*at, *(path := _path_in(data, error)))
        if key not in draft.faulty or error["type"] == "value_error":  # a union has one error per member
            draft.faulty.add(key)
            problem = _explain(error, model, path, draft.references.get(key))
            draft.problems.append(f"{dotted(key) or 'config'}: {problem}")
        _remove(rest, path)
    with suppress(ValidationError):
        return model.model_validate(rest, context=draft.origin)
    return None


def _with_references(valid: M, draft: Draft, at: KeyPath) -> M:
    """Record the validated form of each value from the environment, so that storing can recognise it."""
    data = as_data(valid) if draft.references else None
    for key, reference in draft.references.items():
        if key[: len(at)] == at:
            path, text = key[len(at) :], reference.text
            value = value_at(data, path, reference.value)
            folder = _anchoring_folder(reference.value, value, draft)
            is_fixed = not folder and not any(map(may_change, _fields_on(type(valid), path)))
            text = escape(os.path.join(folder, "")) + text if folder else text  # noqa: PTH118
            checksum = reference.checksum if is_fixed else None
            draft.references[key] = replace(reference, text=text, value=value, checksum=checksum)
    if isinstance(valid, Section) and not at:
        valid._references = References(draft.references)
    return valid


def _anchoring_folder(given: object, valid: object, draft: Draft) -> str | None:
    """Return the folder that validation put before a relative path, if it did."""
    if not isinstance(given, str) or os.path.isabs(given):  # noqa: PTH117
        return None
    folders = [*([draft.origin.folder] if draft.origin else []), Path.cwd()]
    return next((str(folder) for folder in folders if os.path.normpath(folder / given) == valid), None)


def references_of(config: Section) -> dict[KeyPath, Reference]:
    """Return the references of a config whose values have not been changed since they were read."""
    if not (references := config._references.by_key):
        return {}
    data = as_data(config)
    return {key: each for key, each in references.items() if value_at(data, key, ...) == each.value}


def as_draft(config: Section) -> Draft:
    """Return a config as a draft, to check it again."""
    return Draft(as_data(config), references=references_of(config))


def may_change(field: FieldInfo) -> bool:
    return MAY_CHANGE in (*field.metadata, *nested_types(field.annotation))


def as_data(value: Any) -> Any:
    """Return a model as plain containers, with its current values, valid or not."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        planned = {name for name in fields if PLANNED in fields[name].metadata} - value.model_fields_set
        given = vars(value) | (value.model_extra or {})
        value = {name: item for name, item in given.items() if name not in planned}
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    return [as_data(item) for item in value] if isinstance(value, list) else value


def _path_in(data: Any, error: ErrorDetails) -> KeyPath:
    """Return the error's location without the labels that pydantic adds for union members and keys."""
    path: list[str | int] = []
    for part in error["loc"]:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            path.append(part)
            data = data[part]  # type: ignore[index]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)


def _remove(data: Any, path: KeyPath) -> None:
    with suppress(LookupError, TypeError):
        for key in path[:-1]:
            data = data[key]
        del data[path[-1]]


def _explain(error: ErrorDetails, model: type[BaseModel], path: KeyPath, reference: Reference | None) -> str:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    shown = f"the value of {without_passwords(reference.text)}" if reference else _show(value)
    if kind == "missing":
        return "is required; add it"
    if kind in ("extra_forbidden", "invalid_key"):
        keys = [key for owner in _types_at(model, path[:-1]) for key in getattr(owner, "model_fields", ())]
        return f"unknown key; {did_you_mean(path[-1], keys)}"
    if kind == "literal_error":
        if error["loc"][-1] == "[key]":
            return f"unknown key; {did_you_mean(value, _quoted(context['expected']))}"
        literals = [option for option in _types_at(model, path) if get_origin(option) is Literal]
        choices = [str(choice) for literal in literals for choice in get_args(literal)]
        hint = did_you_mean(value, choices or _quoted(context["expected"]))
        return f"{shown} is not a choice; {hint}"
    if kind == "string_too_short":
        return "must not be empty"
    problem = hidden(error["msg"].removeprefix("Value error, "))
    if path and is_secret(path[-1]):
        return "must be text, best as ${oc.env:NAME}"
    if kind in _EXPECTED:
        problem = f"must be {_EXPECTED[kind].format(**context)}, not {shown}"
    if reference and isinstance(value, str) and (kind in _EXPECTED or value[:1].isdigit()):
        problem += "; a variable is text until it is decoded: write ${oc.decode:${oc.env:NAME}}"
    return problem


def _quoted(expected: str) -> list[str]:
    return expected.split("'")[1::2]


def _show(value: object) -> str:
    if isinstance(value, dict | list):  # either may hold an API key
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return repr(value) if not isinstance(value, str) or len(value) < 20 else shorten(repr(value), 20)


def nested_types(annotation: Any) -> Iterator[Any]:
    """Yield an annotation and all that it is made of: union members, item types and `Annotated` marks."""
    yield annotation
    for argument in get_args(annotation):
        yield from nested_types(argument)


def _fields_on(model: type[BaseModel], path: KeyPath) -> Iterator[FieldInfo]:
    for depth, key in enumerate(path):
        owners = _types_at(model, path[:depth])
        yield from (owner.model_fields[key] for owner in owners if key in getattr(owner, "model_fields", ()))


def _types_at(model: type[BaseModel], path: KeyPath) -> list[Any]:
    types: list[Any] = [model]
    for key in path:  # a dict key or list index matches no field, and leaves the item types in place
        fields = [owner.model_fields[key] for owner in types if key in getattr(owner, "model_fields", ())]
        types = [part for found in fields for part in nested_types(found.annotation)] or types
    return types
