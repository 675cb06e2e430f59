"""Finding OpenClaw and its Node, and running one headless turn with isolated state and settings."""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.messages import Message, json_values, shorten
from clawloop.core.processes import Finished, run_program, which
from clawloop.envs.command.adapter import ProgramAdapter
from clawloop.envs.command.workspace import Bubblewrap, Workspace
from clawloop.envs.openclaw.config import OpenClawConfig
from clawloop.llm.factory import Clients
from clawloop.proxy.episode import MODEL, Endpoint
from clawloop.traces.history import dialogue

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
    """Find OpenClaw and a Node that can run it.

    Asking for the version also lets a new install finish its set-up before several copies start.
    """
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


DEFAULT_MAX_TOKENS = 4096
_EXIT_TIMEOUT = 2
_CLEANUP_FAILED = "Agent exec cleanup failed"
"""The error of a turn that succeeded but left a process running. Its report then lacks the answer."""


class OpenClawAdapter(ProgramAdapter):
    _config: OpenClawConfig
    always_calls_model = True

    def __init__(
        self, install: Install, config: OpenClawConfig, clients: Clients, files: Sequence[str] = ()
    ) -> None:
        is_confined = config.sandbox in ("auto", "bubblewrap")
        bubblewrap = (
            Bubblewrap([install.program, install.node], [], config.answer_paths) if is_confined else None
        )
        super().__init__(config, clients, bubblewrap, files)
        self._install = install
        self._max_tokens = clients["task"].config.max_tokens or DEFAULT_MAX_TOKENS
        self._cache = tempfile.TemporaryDirectory(prefix="clawloop-node-", ignore_cleanup_errors=True)

    def close(self) -> None:
        self._cache.cleanup()

    async def run(self, instruction: str, workspace: Workspace, endpoint: Endpoint) -> Finished:
        endpoint.ignores_limits = True  # maxTokens is only there since OpenClaw requires it
        state, settings = workspace.root / "state", workspace.root / "openclaw.json"
        state.mkdir()
        settings.write_text(json.dumps(self._settings(endpoint)))
        workspace.env["PATH"] = self._install.search_path  # the task's check gets this Node too
        env = OFFLINE | {
            "OPENCLAW_STATE_DIR": str(state),
            "OPENCLAW_CONFIG_PATH": str(settings),
            "CLAWLOOP_KEY": endpoint.key,
        }
        if self._bubblewrap:  # a shared cache would let one episode write code for the next
            env["NODE_DISABLE_COMPILE_CACHE"] = "1"
        else:
            env["NODE_COMPILE_CACHE"] = self._cache.name
        flags = {
            "--config": settings,
            "--state-dir": state,
            "--cwd": workspace.folder,
            "--message-file": "-",
            "--timeout": math.ceil(self._config.timeout),
        }
        argv = [self._install.program, "agent", "exec", "--json"]
        argv += [str(word) for flag in flags.items() for word in flag]
        return _with_answer(await workspace.run(argv, instruction, env), endpoint)

    def transcript(self, messages: list[Message]) -> list[Message]:
        """Return the messages without OpenClaw's own prompt, which is long and nearly constant."""
        return dialogue(messages)

    def _settings(self, endpoint: Endpoint) -> dict[str, Any]:
        model = {
            "id": MODEL,
            "name": MODEL,
            "contextWindow": self._config.context_window,
            "maxTokens": self._max_tokens,
            "reasoning": True,  # or it drops reasoning from the history, which some servers refuse
            "compat": {"supportsReasoningEffort": False},
        }
        provider = {
            "baseUrl": endpoint.url,
            "api": "openai-completions",
            "apiKey": "${CLAWLOOP_KEY}",
            "timeoutSeconds": math.ceil(self._config.timeout),
            "models": [model],
        }
        off = {"enabled": False}
        skills = [path.parent.name for path in map(Path, self._own_files) if path.name == "SKILL.md"]
        return {
            "update": {"checkOnStart": False},
            "telemetry": off,
            "plugins": off,
            "memory": {"search": off},
            "models": {"mode": "replace", "catalogRefresh": off, "providers": {"clawloop": provider}},
            "agents": {"defaults": {"model": {"primary": f"clawloop/{MODEL}"}, "skills": skills}},
            "tools": {"allow": self._config.tools, "toolSearch": False},
        }


def _with_answer(finished: Finished, endpoint: Endpoint) -> Finished:
    """Return the result with the answer from OpenClaw's JSON report as its stdout."""
    reports = [value for value in json_values(finished.stdout) if isinstance(value, dict) and "ok" in value]
    if finished.returncode is None or (finished.returncode == _EXIT_TIMEOUT and reports):
        return replace(finished, returncode=None)
    if finished.returncode:
        error = json.dumps(reports[-1].get("error")) if reports else finished.stdout
        if _CLEANUP_FAILED in error:
            return replace(finished, returncode=0, stdout=endpoint.last_answer)
        return replace(finished, stdout=error)
    if not reports:
        raise EpisodeError(f"OpenClaw printed no report: {shorten(finished.stdout, 300)!r}")
    return replace(finished, stdout=str(reports[-1].get("final") or ""))
