"""The base model and field types that every config section is made of."""

import ast
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from textwrap import dedent
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PrivateAttr,
    ValidationInfo,
    WrapValidator,
)
from pydantic_core import CoreSchema

from clawloop.config.tree import KeyPath
from clawloop.core.files import expand_home
from clawloop.core.imports import FunctionReference

PLANNED = "planned"
"""Marks a key that the run chooses when it is unset, for example from the budget. It is stored unset."""


@dataclass(frozen=True)
class Reference:
    """How a value that came from the environment was written. It is stored in place of that value."""

    text: str
    value: Any = field(repr=False)
    checksum: str | None
    """A hash of the value, if a run's results depend on it."""


@dataclass(frozen=True)
class References:
    """A config's references, by key. Two configs with the same values are equal, whatever these are."""

    by_key: dict[KeyPath, Reference] = field(default_factory=dict, compare=False)


class Section(BaseModel):
    """The base of all config models, strict at every depth. A field's docstring is its help text."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        revalidate_instances="always",
        defer_build=True,
    )
    _references: References = PrivateAttr(default_factory=References)

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # pydantic's use_attribute_docstrings would parse each section's source at every start.
        schema = handler(core)
        properties = handler.resolve_ref_schema(schema)["properties"]
        for section in (base for base in cls.__mro__ if issubclass(base, Section)):
            for name, text in _field_docstrings(section):
                properties.get(name, {}).setdefault("description", text)
        return schema


def _field_docstrings(section: type[Section]) -> Iterator[tuple[str, str]]:
    """Yield the name and docstring of each documented field that this class itself declares."""
    with suppress(OSError, TypeError):  # a class that was made at run time has no source
        definition: Any = ast.parse(dedent(inspect.getsource(section))).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield name, inspect.cleandoc(text)


@dataclass(frozen=True)
class Origin:
    """Where a config came from. Paths are relative to `folder`, or to the cwd if `overridden`."""

    folder: Path
    overridden: frozenset[str] = frozenset()


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _function_as_text(value: Any, as_text: Callable[[Any], str]) -> str:
    if isinstance(value, FunctionReference):
        return value
    return FunctionReference.to(value) if callable(value) else as_text(value)


def anchor(value: str, info: ValidationInfo) -> str:
    origin = info.context
    from_file = isinstance(origin, Origin) and value not in origin.overridden
    folder = origin.folder if origin and from_file else Path.cwd()
    return os.path.normpath(folder / expand_home(value))


def check_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an address that starts with http:// or https://")
    if "api-version=" in parts.query:
        raise ValueError("must hold no query; Azure needs none at https://NAME.openai.azure.com/openai/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no password or query, since it is saved and shown")
    return value.rstrip("/")


MAY_CHANGE = object()
"""Marks a field that a resumed run may change: it does not affect what is measured."""

PositiveInt = Annotated[int, Field(strict=True, ge=1)]
Text = Annotated[str, Field(min_length=1)]
TextOrFunction = Annotated[Text, WrapValidator(_function_as_text)]
Url = Annotated[str, AfterValidator(check_url), MAY_CHANGE]
OutputPath = Annotated[Text, BeforeValidator(_path_as_text), MAY_CHANGE]
InputPath = Annotated[OutputPath, AfterValidator(anchor)]
