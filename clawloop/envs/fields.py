"""Field types that the configs of several environments share."""

import shlex
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from clawloop.config.fields import Text


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _distinct(ids: list[str]) -> list[str]:
    if not ids:
        raise ValueError("names no task; list some, or leave it out")
    return list(dict.fromkeys(ids))


def _as_words(command: object) -> object:
    if isinstance(command, list):
        return list(map(_as_text, command))
    return shlex.split(command) if isinstance(command, str) else command


TaskIds = Annotated[
    list[Annotated[Text, BeforeValidator(_as_text, json_schema_input_type=str | int)]],
    AfterValidator(_distinct),
]
"""A benchmark's ids, which are text even where they look like numbers."""

SPLIT_INTO_WORDS = BeforeValidator(_as_words, json_schema_input_type=str | list[str])
"""Marks a list of a command's words, which may also be written as one line."""
