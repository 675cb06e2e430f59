"""A server's keys and address: kept in its directory, where clawloop's own commands find them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from clawloop.config.secrets import reveal
from clawloop.config.serve import ServeConfig
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home, read_text, write_atomically, writing
from clawloop.runs.layout import ADDRESS
from clawloop.runs.writer import InUse, lock

TOKEN, API_KEY = "serve.token", "serve.api_key"
"""The names of the key files in a served directory. Each is named after the setting that it replaces."""

_MAX_BYTES = 4096


class Keys(NamedTuple):
    token: str
    """The key that opens every route."""
    api_key: str
    """The key that opens only the model's routes."""


class Running(NamedTuple):
    """A server of this user's that is up now."""

    address: str
    token: str
    """The server's generated token. Empty if its config names one."""


def configured_keys(config: ServeConfig) -> dict[str, str]:
    """Return the keys that the config sets, by the setting's name."""
    given = {TOKEN: config.token, API_KEY: config.api_key}
    keys = {name: reveal(secret, name) for name, secret in given.items() if secret is not None}
    if empty := [name for name, key in keys.items() if not key]:
        raise ConfigError(*(f"{name}: is empty; give it a long random value, or remove it" for name in empty))
    if len(set(keys.values())) < len(keys):
        raise ConfigError("serve.api_key: is the same as serve.token, and so opens every route; use another")
    return keys


def settle_keys(folder: Path, configured: dict[str, str]) -> Keys:
    """Return both keys. One that is not configured is made once, and read from its file ever after."""

    def settle(name: str) -> str:
        with writing(file := folder / name):
            if name in configured:
                file.unlink(missing_ok=True)
                return configured[name]
            file.touch(mode=0o600)
            file.chmod(0o600)
            if not _read(file):
                file.write_text(f"sk-clawloop-{secrets.token_hex(24)}\n")
        return _read(file)

    return Keys(settle(TOKEN), settle(API_KEY))


def describe_keys(folder: Path, configured: dict[str, str]) -> str:
    token, api_key = (name if name in configured else f"in {folder / name}" for name in (TOKEN, API_KEY))
    return f"The API key is {token} (it opens every route). One that can only chat is {api_key}"


@contextmanager
def announced(folder: Path, address: str, port: int) -> Iterator[None]:
    """Record where the server listens, so that a command finds it by its directory or by its port."""
    write_atomically(folder / ADDRESS, [f"{address}\n".encode()])
    link = _link_for(port)
    with suppress(OSError):  # with no home to write to, commands need the CONFIG
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.write_bytes(os.fsencode(folder.absolute()))
    try:
        yield
    finally:
        with suppress(OSError):
            link.unlink()


def running_in(folder: Path) -> Running | None:
    """Return the server that holds this directory. Once it is down, anybody may have taken its port."""
    if not (address := _read(folder / ADDRESS)):
        return None
    try:
        with lock(folder, "output_dir"):
            return None
    except InUse:
        return Running(address, _read(folder / TOKEN))


def running_on(port: int) -> Running | None:
    """Return this user's server on that port."""
    with suppress(OSError):
        server = running_in(Path(os.fsdecode(_link_for(port).read_bytes())))
        return server if server and server.address.endswith(f":{port}") else None
    return None


def _link_for(port: int) -> Path:
    """Return the file that names the directory served on that port."""
    return expand_home(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / f"clawloop/ports/{port}"


def _read(file: Path) -> str:
    return read_text(file, _MAX_BYTES).strip() if file.is_file() else ""
