"""The `env_config` of the `function` environment, and what its program is given."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import PlainValidator, PositiveFloat, WithJsonSchema, model_validator

from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Text, TextOrFunction
from clawloop.core.errors import ConfigError
from clawloop.core.imports import import_function
from clawloop.data.frames import Rows
from clawloop.data.rows import Row, Wanted
from clawloop.data.sources import FileOptions
from clawloop.grading.criteria import CriteriaConfig

Function = Callable[[Any, Any], Any]

USE_LLM = "make its client in each call, from llm.base_url and llm.api_key"


@dataclass(frozen=True)
class LLM:
    """The model of one episode, for any SDK. The address and key stop working when the episode ends."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


class FunctionConfig(CriteriaConfig, FileOptions):
    """The program, its metric and its rows."""

    program: TextOrFunction
    """The agent, as module:function. It takes a row and an `llm` with base_url, api_key and model."""
    metric: TextOrFunction
    """A module:function that takes a row and the program's output, and returns a number or an Outcome."""
    path: InputPath | None = None
    """A JSONL, JSON, CSV, Parquet or Excel file, or a folder of them. Or else set rows."""
    rows: Annotated[
        Rows | None,
        PlainValidator(Rows.validate),
        WithJsonSchema({"anyOf": [{"type": kind} for kind in ("array", "string", "null")]}),
    ] = None
    """The rows themselves: a list of mappings, or from Python also a DataFrame or a Dataset."""
    group_by: Text | None = None
    """Rows with the same value in this column stay in one split. Unset, the longest text that varies."""
    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 600.0
    """The time limit in seconds for one episode."""
    max_calls: PositiveInt = 50
    """The most model calls in one episode. A program that wants more scores 0."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.rows and self.rows.is_label_only and self.path:
            self.rows = None  # a stored run, pointed at other data
        if (self.path is None) == (self.rows is None):
            raise ValueError("needs one source of rows; set path or rows, and only that one")
        return self

    def source(self, columns: list[str]) -> str | Iterator[Row]:
        """Return the path of the data, or else the rows themselves."""
        return self.rows.read(Wanted(columns)) if self.rows else str(self.path)

    def functions(self) -> tuple[Function, Function]:
        """Return the program and the metric."""
        return _load(self.program, "program", "row, llm"), _load(self.metric, "metric", "row, output")


def _load(reference: str, name: str, parameters: str) -> Function:
    function = import_function(reference, f"env_config.{name}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"env_config.{name}: is a generator; wrap it in a function that returns the whole")
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise ConfigError(
            f"env_config.{name}: is called as {name}({parameters}), which fails ({error}); "
            "give it those two parameters"
        ) from None
    return function
