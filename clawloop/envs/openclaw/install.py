"""Finding OpenClaw, and a Node that can run it."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from clawloop.core.errors import ConfigError
from clawloop.core.messages import shorten
from clawloop.core.processes import run_program, which
from clawloop.envs.openclaw.config import OpenClawConfig

OLDEST_OPENCLAW = (2026, 9, 6)
GET_OPENCLAW = (
    "install it with `npm install --global openclaw@2026.9.6`, or set env_config.openclaw to its path"
)
GET_NODE = (
    "OpenClaw needs Node 24.16+ or 26.1+, and not 25; install it with "
    '`conda install -c conda-forge "nodejs>=26.1"`, or set env_config.node to its path'
)
OFFLINE = {
    "OPENCLAW_NO_AUTO_UPDATE": "1",
    "OPENCLAW_OFFLINE": "1",
    "OPENCLAW_DISABLE_BONJOUR": "1",
    "DO_NOT_TRACK": "1",
}
_VERSION_SECONDS = 180


class Install(NamedTuple):
    program: str
    node: str
    search_path: str
    """A PATH on which the right Node comes first."""


async def find_install(config: OpenClawConfig) -> Install:
    """Asking for the version also lets a new install finish its set-up, before several start at once."""
    program, search_path = which(config.openclaw), os.environ.get("PATH", os.defpath)
    beside = program and shutil.which("node", path=Path(program).parent)
    node = which(config.node or beside or "node")
    problems = [] if program else [f"env_config.openclaw: {config.openclaw} was not found; {GET_OPENCLAW}"]
    if node is None:
        raise ConfigError(f"env_config.node: {config.node or 'node'} was not found; {GET_NODE}", *problems)
    search_path = os.pathsep.join([str(Path(node).parent), search_path])
    version = await _version_of(node, search_path, GET_NODE)
    if not ((24, 16) <= version < (25,) or version >= (26, 1)):
        problems.insert(0, f"env_config.node: {node} is version {_dotted(version)}; {GET_NODE}")
    if problems or program is None:
        raise ConfigError(*problems)
    if (version := await _version_of(program, search_path, GET_OPENCLAW)) < OLDEST_OPENCLAW:
        raise ConfigError(f"env_config.openclaw: {program} is too old ({_dotted(version)}); {GET_OPENCLAW}")
    return Install(program, node, search_path)


async def _version_of(program: str, search_path: str, remedy: str) -> tuple[int, ...]:
    with tempfile.TemporaryDirectory(prefix="clawloop-") as home:
        env = OFFLINE | {"PATH": search_path, "HOME": home, "TMPDIR": home}
        finished = await run_program([program, "--version"], env=env, seconds=_VERSION_SECONDS)
    if finished.returncode != 0 or not (found := re.search(r"(\d+)\.(\d+)\.(\d+)", finished.stdout)):
        output = shorten((finished.stderr or finished.stdout).strip(), 300)
        raise ConfigError(f"env_config: `{program} --version` failed ({output or 'no output'}); {remedy}")
    return tuple(map(int, found.groups()))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
