"""The green agent: starting it or connecting to it over A2A, and reading its assessments."""

import asyncio
import json
import os
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from yarl import URL

from clawloop.core.errors import ConfigError, EpisodeError, RunFailed
from clawloop.core.messages import one_line, shorten
from clawloop.core.processes import CapturedProcess, unproxied
from clawloop.envs.entropic.config import EntropicConfig
from clawloop.envs.remote.config import RemoteConfig
from clawloop.envs.remote.http import Http, ServerError
from clawloop.llm.protocol import TransientError, Unreachable

CARD_PATH = "/.well-known/agent-card.json"


def text_message(role: Literal["user", "agent"], text: str) -> dict[str, Any]:
    parts = [{"kind": "text", "text": text}]
    return {"kind": "message", "role": role, "messageId": uuid.uuid4().hex, "parts": parts}


def text_in(message: Any) -> str:
    return "\n".join(part["text"] for part in message["parts"] if "text" in part)


class TaskResult(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    task_idx: str
    task_category: str = ""
    crm_reward: float
    total_score: float | None = None
    dimension_scores: dict[str, float] = Field(default_factory=dict)
    original: dict[str, Any] | None = None
    expected_answer: Any = Field(default=None, repr=False)
    error: Any = None
    """The task's error. The task failed if this key is present, even with an empty text."""


class Assessment(BaseModel):
    results: list[TaskResult]
    version: str = "of unknown version"
    extension_metrics: dict[str, Any] = Field(default_factory=dict)

    def row_of(self, task_id: str) -> TaskResult:
        rows = [row for row in self.results if row.task_idx == task_id]
        if len(rows) != 1:
            raise EpisodeError(f"the green's results hold {len(rows)} rows for task {task_id}, not one")
        return rows[0]


class Green:
    def __init__(self, url: str) -> None:
        self.url = url
        self.describe_exit: Callable[[], str] | None = None
        """Describes how a green that we started has exited."""
        self._endpoint = URL(f"{url}/")
        self._http = Http(str(self._endpoint.origin()), RemoteConfig())

    async def aclose(self) -> None:
        await self._http.close()

    async def read_card(self) -> None:
        """Raise `RunFailed` unless an A2A agent answers."""
        try:
            named = URL(json.loads(await self._send("GET", URL(self.url + CARD_PATH)))["url"])
        except TransientError:
            raise self._unreachable() from None
        except (ServerError, ValueError, LookupError, TypeError):
            raise RunFailed(f"{self.url} has no A2A agent card; fix env_config.green_url") from None
        if named.path.strip("/"):  # its host is often 0.0.0.0 or a container's, so only its path is used
            self._endpoint = self._endpoint.with_path(named.path)

    async def assess(self, agent_url: str, config: Mapping[str, Any], seconds: float) -> Assessment:
        order = json.dumps({"participants": {"agent": agent_url}, "config": config})
        message = text_message("user", order)
        call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
        try:
            body = await self._send("POST", self._endpoint, json=call, seconds=seconds)
        except Unreachable:
            raise self._unreachable() from None
        except EpisodeError as error:
            raise EpisodeError(f"the green at {error}") from None
        try:
            return self._read(json.loads(body))
        except ValidationError as error:  # its text would quote the gold answers
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise EpisodeError(f"the green's results have no usable {where}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise EpisodeError(
                f"the green at {self.url} answered with no assessment; check that it is Entropic CRMArena"
            ) from None

    async def _send(self, method: str, url: URL, **request: Any) -> bytes:
        route = f"{method} {url.raw_path}"
        return await self._http.attempt(route, lambda reply: reply.body, allow_redirects=True, **request)

    def _read(self, answer: Any) -> Assessment:
        if error := answer.get("error"):
            raise EpisodeError(f"the green refused the request: {shorten(str(error['message']), 300)}")
        status = answer["result"]["status"]
        if status["state"] != "completed":  # a rejection arrives as a normal result
            reason = one_line(text_in(status.get("message") or {"parts": []}), 300)
            raise EpisodeError(
                f"the green's assessment ended as {status['state']} ({reason}); "
                "check that it has its data, and these task ids"
            )
        parts = [part for artifact in answer["result"]["artifacts"] for part in artifact["parts"]]
        return Assessment.model_validate(
            [part["data"] for part in parts if "results" in part.get("data", ())][-1]
        )

    def _unreachable(self) -> RunFailed:
        if self.describe_exit:
            return RunFailed(self.describe_exit())
        return RunFailed(
            f"no green answers at {self.url}; start one in its checkout "
            "(uv run src/server.py --host 127.0.0.1 --port 9009), "
            "or set env_config.green_url or green_command"
        )


_PORT = "{port}"
_POLL_SECONDS = 0.1


@asynccontextmanager
async def open_green(settings: EntropicConfig) -> AsyncIterator[Green]:
    command, url = settings.green_command or [], settings.green_url
    if any(_PORT in word for word in command):
        port = _free_port()
        command, url = [word.replace(_PORT, str(port)) for word in command], f"http://127.0.0.1:{port}"
    async with aclosing(Green(url)) as green:
        if not command:
            await green.read_card()
            yield green
            return
        if await _answers(green):
            raise ConfigError(
                f"env_config.green_command: a green already answers at {url}; "
                f"remove green_command to use that one, or give it --port {_PORT}"
            )
        async with CapturedProcess(command, env=_env(settings.agent_host), cwd=_folder(settings)) as child:
            await _wait_for(green, child, settings.startup_timeout)
            green.describe_exit = lambda: _describe_exit(child)
            yield green


async def _answers(green: Green) -> bool:
    with suppress(RunFailed):
        await green.read_card()
        return True
    return False


async def _wait_for(green: Green, child: CapturedProcess, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not await _answers(green):
                if child.returncode is not None:
                    raise RunFailed(f"{_describe_exit(child)}; check the command, and env_config.green_dir")
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise RunFailed(
            f"env_config.green_command did not answer at {green.url} in {seconds:g} s "
            f"({_last_output(child)}); give it --host 127.0.0.1 --port {_PORT}, "
            "or raise env_config.startup_timeout"
        ) from None


def _describe_exit(child: CapturedProcess) -> str:
    ending = "stopped answering" if child.returncode is None else f"exited with {child.returncode}"
    return f"the green of env_config.green_command {ending} ({_last_output(child)})"


def _last_output(child: CapturedProcess) -> str:
    lines = (child.stderr.text().strip() or child.stdout.text().strip()).splitlines()
    return shorten(lines[-1], 300) if lines else "it printed nothing"


def _folder(settings: EntropicConfig) -> Path | None:
    if settings.green_dir is None:
        return None
    if not (folder := Path(settings.green_dir)).is_dir():
        raise ConfigError(f"env_config.green_dir: {folder} is not a folder; name the assessor's checkout")
    return folder


def _env(agent_host: str) -> dict[str, str]:
    """Return our environment without API keys.

    The green would spend outside the budget, and version 1 sends OpenAI's key to Nebius.
    """
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    return variables | unproxied(variables, agent_host)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
