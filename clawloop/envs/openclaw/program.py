"""One headless turn of OpenClaw, with state and settings of its own."""

import json
import math
import tempfile
from dataclasses import replace
from typing import Any

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import Message, json_values, shorten
from clawloop.core.processes import Finished
from clawloop.envs.command.adapter import ProgramAdapter
from clawloop.envs.command.sandbox import Bubblewrap
from clawloop.envs.command.workspace import Workspace
from clawloop.envs.openclaw.config import OpenClawConfig
from clawloop.envs.openclaw.install import OFFLINE, Install
from clawloop.llm.factory import Clients
from clawloop.proxy.episode import MODEL, Endpoint
from clawloop.traces.history import dialogue

DEFAULT_MAX_TOKENS = 4096
_EXIT_TIMEOUT = 2
_CLEANUP_FAILED = "Agent exec cleanup failed"
"""A turn that went well, but left a process running. Its report then lacks the answer."""


class OpenClawAdapter(ProgramAdapter):
    _config: OpenClawConfig
    always_calls_model = True

    def __init__(self, install: Install, config: OpenClawConfig, clients: Clients) -> None:
        is_confined = config.sandbox in ("auto", "bubblewrap")
        bubblewrap = (
            Bubblewrap([install.program, install.node], [], config.answer_paths) if is_confined else None
        )
        super().__init__(config, clients, bubblewrap)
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
        """OpenClaw's own prompt is long, and differs between episodes only in a temporary path."""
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
        return {
            "update": {"checkOnStart": False},
            "telemetry": off,
            "plugins": off,
            "memory": {"search": off},
            "models": {"mode": "replace", "catalogRefresh": off, "providers": {"clawloop": provider}},
            "agents": {"defaults": {"model": {"primary": f"clawloop/{MODEL}"}, "skills": []}},
            "tools": {"allow": self._config.tools, "toolSearch": False},
        }


def _with_answer(finished: Finished, endpoint: Endpoint) -> Finished:
    """OpenClaw prints a JSON report, and the answer is one field of it."""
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
