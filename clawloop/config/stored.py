"""A config as it is stored with a run, and what a resumed run may not change in it."""

from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from clawloop.config.check import as_data, may_change, references_of
from clawloop.config.draft import CHECKSUMS, dotted, escape
from clawloop.config.fields import Section
from clawloop.config.secrets import is_secret, without_secrets, without_url_passwords
from clawloop.config.tree import map_strings, with_values
from clawloop.core.hiding import without_passwords


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes all text, since omegaconf reads more strings as numbers than PyYAML does."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Quoted(str):
    __slots__ = ()


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


def as_stored(config: Section) -> dict[str, Any]:
    """Return every setting, defaults included, with what came from the environment as its `${oc.env:…}`.

    A secret that was written out is left out, and so is the password of a URL.
    """
    written = {key: reference.text for key, reference in references_of(config).items()}
    stored: dict[str, Any] = without_url_passwords(with_values(_storable(as_data(config)), written))
    return stored


def to_yaml(config: Section, *, pinned: bool = True) -> str:
    """Return `as_stored` as YAML. If `pinned`, it fails to load once a relevant variable changes."""
    data = as_stored(config)
    checksums = {
        without_passwords(reference.text): reference.checksum
        for key, reference in references_of(config).items()
        if reference.checksum and key[:2] != ("llm_clients", "reflector")  # it only proposes
    }
    if checksums and pinned and "env_type" in data:  # a server compares with no earlier results
        data[CHECKSUMS] = checksums
    quoted = map_strings(data, lambda path, text: text if is_secret(path[-1], text) else _Quoted(text))
    return yaml.dump(quoted, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value, with its dotted key."""
    for key, value in settings.items():
        if key == CHECKSUMS:
            continue
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _storable(value: Any) -> Any:
    return without_secrets(value, _as_yaml)


def _as_yaml(value: Any) -> Any:
    match value:
        case tuple():
            return _storable(list(value))
        case set() | frozenset():
            return sorted(map(_storable, value))
        case None | bool() | int() | float():
            return value
    return escape(str(getattr(value, "value", value)))


def fixed_settings(value: Any) -> Any:
    """Return plain data, without secrets or what is marked `MAY_CHANGE`."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = {name: item for name, item in value if name not in fields or _counts(fields[name], item)}
    if isinstance(value, dict):
        return {str(key): fixed_settings(item) for key, item in value.items() if not is_secret(key)}
    return [*map(fixed_settings, value)] if isinstance(value, list) else _storable(value)


def _counts(field: FieldInfo, value: object) -> bool:
    """Whether a field is part of the fixed settings.

    A newer field is left out while it is empty, so that stored digests stay valid.
    """
    return not (may_change(field) or (field.exclude_if and field.exclude_if(value)))


def differences(old: Any, new: Any, path: tuple[str, ...] = (), *, everything: bool = False) -> Iterator[str]:
    """Yield the dotted keys that differ. Skips secrets, and `MAY_CHANGE` fields unless `everything`."""
    if isinstance(new, SecretStr) or (path and is_secret(path[-1])):
        return
    if isinstance(old, BaseModel) and isinstance(new, BaseModel):
        for name, field in type(new).model_fields.items():
            if everything or not may_change(field):
                yield from differences(
                    getattr(old, name, None), getattr(new, name), (*path, name), everything=everything
                )
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*path, key), everything=everything)
    elif without_url_passwords(_storable(old)) != without_url_passwords(_storable(new)):
        yield dotted(path)
