"""Reading and writing the JSON files of a run directory."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from clawloop.core.errors import ConfigError
from clawloop.core.files import read_text, write_atomically

T = TypeVar("T")

_MAX_BYTES = 2**31


def read_json(file: Path) -> Any:
    text = read_text(file, _MAX_BYTES)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: damaged ({error.msg}); restore or fix it") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{file}: damaged by a value that is too long or deep; restore or fix it") from None


def read_model(file: Path, model: type[T]) -> T:
    return checked(read_json(file), model, file)


def checked(data: object, model: type[T], file: Path, context: object = None) -> T:
    """Validate `data` as a pydantic model or a dataclass. An error names `file`."""
    try:
        value: T = _adapter(model).validate_python(data, context=context)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(f"{file}: damaged at {where} ({first['msg']}); restore or fix it") from None
    return value


def to_json(value: object, indent: int | None = 2, context: object = None) -> bytes:
    data = _adapter(type(value)).dump_python(value, context=context)
    # Scraped data holds half surrogate pairs, and this writes them as JSON's own escapes.
    return f"{json.dumps(data, indent=indent, ensure_ascii=False, default=str)}\n".encode(
        errors="backslashreplace"
    )


def write_model(file: Path, value: object, indent: int | None = 2, context: object = None) -> None:
    write_atomically(file, [to_json(value, indent, context)])


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
