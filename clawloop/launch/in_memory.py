"""What no file's hash covers of a user's function: its code in a notebook or script, and its prompts."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType

from clawloop.core.digest import digest
from clawloop.core.imports import is_users


def checksums_in_memory(function: object) -> dict[str, str]:
    """Return a checksum for each variable that a function reaches, and under "" one for the function.

    Text counts if it is prose, since a key, an id or a counter may differ with no effect on a reward.
    """
    found: dict[str, list[object]] = {}
    waiting, seen = [("", function)], set[int]()
    while waiting:
        name, value = waiting.pop()
        parts = found.setdefault(name, [])
        if isinstance(value, str):
            parts += [value] if len(value.split(maxsplit=2)) > 2 else []
        elif not isinstance(value, int | float | None) and id(value) not in seen:
            seen.add(id(value))
            if inspect.isfunction(value) and value.__module__ == "__main__":
                codes = _code_in(value.__code__)
                parts += [(c.co_code, c.co_names, [*filter(_is_literal, c.co_consts)]) for c in codes]
            waiting += _held_by(name, value)
    return {name: digest(parts) for name, parts in found.items()}


def _held_by(name: str, value: object) -> list[tuple[str, object]]:
    """Return the values that one holds, with their names. Of a library's object, only its own text counts."""
    if isinstance(value, dict | list | tuple):
        return [(name, each) for each in list(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, partial):
        arguments = {str(n): each for n, each in enumerate(value.args)} | value.keywords
        return [(name, value.func), *((f"{name}({key})", each) for key, each in arguments.items())]
    if inspect.ismethod(value):
        return [(name, value.__func__), (name, value.__self__)]
    if inspect.isfunction(value):
        return [*_read_by(value)] if is_users(Path(value.__code__.co_filename)) else []
    if isinstance(value, staticmethod | classmethod):
        return [(name, value.__func__)]
    is_own = _is_users_class(kind := value if isinstance(value, type) else type(value))
    if inspect.ismodule(value) or (value is kind and not is_own):
        return []
    held = [
        (f"{name}.{key}".removeprefix("."), each)
        for key, each in dict(getattr(value, "__dict__", {})).items()
        if inspect.isfunction(each) or not str(key).startswith("__")
        if is_own or isinstance(each, str)
    ]
    classes = kind.__bases__ if value is kind else [kind]
    return held + [(each.__name__, each) for each in classes if is_own and _is_users_class(each)]


def _read_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the globals that a function names, its defaults, and the variables of its closure."""
    code = function.__code__
    names = (name for each in _code_in(code) for name in each.co_names)
    yield from ((name, function.__globals__[name]) for name in names if name in function.__globals__)
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            yield name, cell.cell_contents


def _is_users_class(kind: type) -> bool:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and is_users(Path(file).absolute()))


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _code_in(constant)


def _is_literal(constant: object) -> bool:
    return isinstance(constant, str | int | float | tuple)
