"""Secrets in a config: detecting them, reading them at use, and keeping them out of stored copies."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import SecretStr

from clawloop.config.tree import map_strings
from clawloop.core.errors import ConfigError
from clawloop.core.hiding import hide_variable, without_passwords

MARK = "[redacted]"
SHORTEST_SECRET = 6
"""The minimum length of a secret. A shorter key is a placeholder, and redacting it would damage text."""

_SECRET_NAME = re.compile(
    r"((api|secret|access|private).?keys?|secret|password|authorization"
    r"|(?<!eos_|bos_|pad_|end_)(?<!stop_)token)$"
)
_ENV_REFERENCE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*(?:,\s*(.*?)\s*)?\}")


def is_secret(key: object, value: object = None) -> bool:
    """Whether a config key holds a secret.

    A secret's `${oc.env:…}` stays unresolved until it is used, and its value is never stored or shown.
    A name like `service_key` may as well be a column's, so it counts only if it is read from a variable.
    """
    name = str(key).lower()
    from_variable = isinstance(value, str) and "oc.env" in value
    return bool(_SECRET_NAME.search(name)) or (
        from_variable and name.endswith(("key", "auth", "credentials"))
    )


def reveal(secret: SecretStr, key: str) -> str:
    """Return the secret's value, with the variables that it names read now."""

    def read(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        hide_variable(name)
        if (value := os.environ.get(name, default and default.strip("'\""))) is None:
            raise ConfigError(f"{key}: the variable {name} is not set; export {name}=…")
        return "" if value == "null" else value

    value = _ENV_REFERENCE.sub(read, secret.get_secret_value()).strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{key}: holds a line break or a character that no key has; copy it again")
    return value


def reveal_within(value: Any, path: str) -> Any:
    """Return free-form settings with their secrets' variables read."""
    if isinstance(value, dict):
        return {key: reveal_within(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [reveal_within(item, path) for item in value]
    if (secret := _as_secret(value, path)) is None or not _ENV_REFERENCE.search(secret.get_secret_value()):
        return value
    return SecretStr(reveal(secret, path)) if value is secret else reveal(secret, path)


def env_reference(secret: SecretStr) -> str | None:
    """Return a secret's `${oc.env:…}` without its default, the only form that may be stored."""
    reference = re.fullmatch(f"(Bearer |){_ENV_REFERENCE.pattern}", secret.get_secret_value())
    return f"{reference[1]}${{oc.env:{reference[2]}}}" if reference else None


def env_variable(secret: SecretStr) -> str | None:
    """Return the name of the variable that holds a secret, if it is written as a reference to one."""
    reference = _ENV_REFERENCE.fullmatch(secret.get_secret_value())
    return reference[1] if reference else None


def secrets_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], SecretStr]]:
    """Yield each secret, with the keys that lead to it."""
    if secret := _as_secret(value, path[-1] if path else None):
        yield path, secret
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, path)


def without_secrets(value: Any, other: Callable[[Any], Any] = lambda leaf: leaf, key: object = None) -> Any:
    """Return a copy in which each secret is the `${oc.env:…}` that it came from, or else None.

    Every other leaf is passed through `other`.
    """
    if (secret := _as_secret(value, key)) is not None:
        return env_reference(secret) if secret else ""
    if isinstance(value, dict):
        return {name: without_secrets(item, other, name) for name, item in value.items()}
    return [without_secrets(item, other, key) for item in value] if isinstance(value, list) else other(value)


def omit_secrets(value: Any) -> Any:
    """Return a copy without the keys that hold secrets."""
    if isinstance(value, dict):
        return {key: omit_secrets(item) for key, item in value.items() if not is_secret(key, item)}
    return [*map(omit_secrets, value)] if isinstance(value, list) else value


def _as_secret(value: object, key: object) -> SecretStr | None:
    if isinstance(value, str) and is_secret(key, value):
        return SecretStr(value)
    return value if isinstance(value, SecretStr) else None


def without_url_passwords(data: Any) -> Any:
    """Return a copy with no password in a URL. The agent's prompt is no setting, and stays word for word."""
    return map_strings(data, lambda path, text: text if "system_prompt" in path else without_passwords(text))
