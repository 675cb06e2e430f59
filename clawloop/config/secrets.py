"""Keeping keys out of config data that leaves this process."""

from collections.abc import Iterator
from typing import Any

from pydantic import SecretStr

from clawloop.config.draft import KeyPath
from clawloop.config.fields import env_reference, is_secret


def secrets_in(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, SecretStr]]:
    if secret := as_secret(value, path[-1] if path else None):
        yield path, secret
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from secrets_in(item, (*path, key))


def without_secrets(value: Any, key: object = None) -> Any:
    """A copy in which each secret is the `${oc.env:…}` that it came from, or else None."""
    if secret := as_secret(value, key):
        return env_reference(secret)
    if isinstance(value, dict):
        return {name: without_secrets(item, name) for name, item in value.items()}
    return [without_secrets(item) for item in value] if isinstance(value, list) else value


def as_secret(value: object, key: object) -> SecretStr | None:
    if isinstance(value, str) and is_secret(key, value):
        return SecretStr(value)
    return value if isinstance(value, SecretStr) else None
