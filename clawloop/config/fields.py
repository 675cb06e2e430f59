"""The base model and field types that every config section is made of."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationInfo

from clawloop.core.errors import ConfigError

_SECRET_NAME = re.compile(
    r"((api|secret|access|private).?key|secret|password|authorization"
    r"|(?<!eos_|bos_|pad_|end_)(?<!stop_)token)$"
)
_ENV_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*(?:,\s*(.*?)\s*)?\}")


class Section(BaseModel):
    """Strict at every depth. The docstring under a field is its help text in the JSON Schema."""

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        revalidate_instances="always",
        use_attribute_docstrings=True,
        defer_build=True,
    )


@dataclass(frozen=True)
class Origin:
    """Where a config came from. Paths in its file start at `folder`; `overridden` ones, at the cwd."""

    folder: Path
    overridden: frozenset[str] = frozenset()


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def anchor(value: str, info: ValidationInfo) -> str:
    origin = info.context
    from_file = isinstance(origin, Origin) and value not in origin.overridden
    folder = origin.folder if origin and from_file else Path.cwd()
    return os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~nobody)


def _check_url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an address that starts with http:// or https://")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no password or query, since it is saved and shown")
    return value.rstrip("/")


MAY_CHANGE = object()
"""Marks a field that a resumed run may change: it says where or how fast, not what is measured."""

PositiveInt = Annotated[int, Field(strict=True, ge=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, AfterValidator(_check_url), MAY_CHANGE]
OutputPath = Annotated[Text, BeforeValidator(_path_as_text), MAY_CHANGE]
InputPath = Annotated[OutputPath, AfterValidator(anchor)]


def is_secret(key: object, value: object = None) -> bool:
    """Its `${oc.env:…}` then stays unresolved until it is used, and its value is never stored or shown.

    A name like `service_key` may as well be a column's, so it counts only if it is read from a variable.
    """
    name = str(key).lower()
    from_variable = isinstance(value, str) and "oc.env" in value
    return bool(_SECRET_NAME.search(name)) or (
        from_variable and name.endswith(("key", "auth", "credentials"))
    )


def reveal(secret: SecretStr, key: str) -> str:
    """The secret's value, with the variables that it names read now."""

    def read(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if (value := os.environ.get(name, default and default.strip("'\""))) is None:
            raise ConfigError(f"{key}: the variable {name} is not set; export {name}=…")
        return "" if value == "null" else value

    value = _ENV_REFERENCE.sub(read, secret.get_secret_value()).strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{key}: holds a line break or a character that no key has; copy it again")
    return value


def reveal_within(value: Any, path: str) -> Any:
    """Free-form settings with their secrets' variables read, for code that knows nothing of `reveal`."""
    if isinstance(value, dict):
        return {key: reveal_within(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [reveal_within(item, f"{path}.{index}") for index, item in enumerate(value)]
    if isinstance(value, SecretStr):
        return SecretStr(reveal_within(value.get_secret_value(), path))
    if isinstance(value, str) and is_secret(path, value) and _ENV_REFERENCE.search(value):
        return reveal(SecretStr(value), path)
    return value


def env_reference(secret: SecretStr) -> str | None:
    """The `${oc.env:…}` that a secret came from, without a default: the only form that may be stored."""
    reference = re.fullmatch(f"(Bearer |){_ENV_REFERENCE.pattern}", secret.get_secret_value())
    return f"{reference[1]}${{oc.env:{reference[2]}}}" if reference else None
