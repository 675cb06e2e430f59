"""The config type for a benchmark's task ids, which are text even where they look like numbers."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from clawloop.config.fields import Text


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _distinct(ids: list[str]) -> list[str]:
    if not ids:
        raise ValueError("names no task; list some, or leave it out")
    return list(dict.fromkeys(ids))


TaskIds = Annotated[
    list[Annotated[Text, BeforeValidator(_as_text, json_schema_input_type=str | int)]],
    AfterValidator(_distinct),
]
