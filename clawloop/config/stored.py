"""A config as it is stored with a run, and what a resumed run may not change in it."""

from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel

from clawloop.config.check import as_data, nested_types
from clawloop.config.draft import dotted, escape
from clawloop.config.fields import MAY_CHANGE, env_reference, is_secret
from clawloop.config.secrets import as_secret


class _Dumper(yaml.SafeDumper):
    """Quotes every value that is text: omegaconf reads more of them as numbers than PyYAML does."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


class _Quoted(str):
    __slots__ = ()


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


def to_yaml(config: BaseModel) -> str:
    """Every setting, defaults included. A secret stays the `${oc.env:…}` it came from, or is left out."""
    return yaml.dump(
        _storable(as_data(config)), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30
    )


def _storable(value: Any, key: object = None) -> Any:
    if (secret := as_secret(value, key)) is not None:
        return env_reference(secret)
    match value:
        case dict():
            return {name: _storable(item, name) for name, item in value.items()}
        case list() | tuple():
            return [_storable(item) for item in value]
        case set() | frozenset():
            return sorted(map(_storable, value))
        case None | bool() | int() | float():
            return value
    return _Quoted(escape(str(getattr(value, "value", value))))


def differences(old: Any, new: Any, path: tuple[str, ...] = (), *, everything: bool = False) -> Iterator[str]:
    """The dotted keys that differ, leaving out those marked `MAY_CHANGE` unless `everything`."""
    if isinstance(old, BaseModel) and isinstance(new, BaseModel):
        fields = type(new).model_fields
        for name, field in fields.items():
            if is_secret(name):
                continue
            if everything or not any(
                mark is MAY_CHANGE for mark in (*field.metadata, *nested_types(field.annotation))
            ):
                yield from differences(
                    getattr(old, name, None), getattr(new, name), (*path, name), everything=everything
                )
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if not is_secret(key):
                yield from differences(old.get(key), new.get(key), (*path, key), everything=everything)
    elif _storable(old) != _storable(new):
        yield dotted(path)
