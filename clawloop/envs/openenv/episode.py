"""Running an OpenEnv episode over a WebSocket, with the server's action schema as the agent's one tool."""

import asyncio
import json
import logging
import math
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import aiohttp

from clawloop.agent.agent import Agent
from clawloop.core.digest import digest
from clawloop.core.messages import Json, Tool, json_values
from clawloop.core.task import Outcome, Task
from clawloop.envs.openenv.config import OpenEnvConfig
from clawloop.envs.protocol import Built
from clawloop.envs.remote.config import RemoteConfig
from clawloop.envs.remote.http import (
    MAX_REPLY_BYTES,
    BadReply,
    Http,
    Response,
    ServerError,
    field_of,
    number_in,
    parse_object,
    quote,
    retrying,
)
from clawloop.envs.remote.loop import InvalidAction, StepLoop, function_tool, show
from clawloop.envs.remote.pool import Checks, Pool, RemoteAdapter, Server, ServerFull, ask_before_run
from clawloop.llm.protocol import TransientError
from clawloop.wire.completions import ToolCall

CLOSE_SECONDS = 2.0


class Observation(NamedTuple):
    seen: Json
    reward: float | None
    done: bool
    metadata: Json
    """Data meant for the trainer, which may give the answer away."""


class ValidationFailed(ServerError):
    """Something failed validation on the server. The session stays open."""

    def __init__(self, message: str, errors: list[Json]) -> None:
        super().__init__(message)
        self.errors = errors


class Session:
    """One connection, which is one instance of the environment. Replies have no ids, only their order."""

    def __init__(self, http: Http, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._http = http
        self._socket = socket
        self._frames: asyncio.Queue[aiohttp.WSMessage] = asyncio.Queue(maxsize=2)
        self._is_answered = True
        # aiohttp answers pings only inside `receive`, and a server hangs up on a client that misses them.
        self._listener = asyncio.create_task(self._listen())

    async def observe(self, kind: str, data: Json) -> Observation:
        """Send a reset or a step, once."""
        route, seconds = f"/ws {kind}", self._http.config.timeout
        try:
            with self._http.explaining(route, seconds):
                async with asyncio.timeout(seconds):
                    return self._read(route, await self._exchange({"type": kind, "data": data}))
        except TransientError as error:
            raise ServerError(str(error)) from None

    async def close(self) -> None:
        """Wait for the server to disconnect, which means the slot is free, unless it is stuck in a step."""
        try:
            with suppress(TimeoutError, aiohttp.ClientError, ConnectionError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    if self._is_answered and not self._listener.done():
                        await self._socket.send_json({"type": "close"})
                        await self._listener
        finally:
            self._listener.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await self._socket.close()

    async def _listen(self) -> None:
        while True:
            await self._frames.put(frame := await self._socket.receive())
            if frame.type is not aiohttp.WSMsgType.TEXT:
                return

    async def _exchange(self, message: Json) -> Json:
        was_asked = self._frames.empty()
        if was_asked:
            self._is_answered = False
            # A full server sends an error and disconnects: this send may fail, but the error is queued.
            with suppress(aiohttp.ClientError, ConnectionError):
                await self._socket.send_str(json.dumps(message))
        frame = await self._frames.get()
        self._is_answered = True
        if frame.type is not aiohttp.WSMsgType.TEXT:
            raise BadReply(f"lost its session ({frame.type.name.lower()}, code {self._socket.close_code})")
        reply = parse_object(frame.data)
        if not was_asked and reply.get("type") != "error":
            raise BadReply(f"sent a reply that nothing asked for: {quote(reply)}")
        return reply

    def _read(self, route: str, reply: Json) -> Observation:
        data = field_of(reply, "data", dict)
        if reply.get("type") == "observation":
            reward = None if data.get("reward") is None else number_in(data, "reward")
            seen = dict(field_of(data, "observation", dict))
            places = (data.get("metadata"), seen.pop("metadata", None))
            metadata = {key: each[key] for each in places if isinstance(each, dict) for key in each}
            return Observation(seen, reward, field_of(data, "done", bool), metadata)
        if reply.get("type") != "error":
            raise BadReply(f"sent no observation: {quote(reply)}")
        code, errors, capacity = data.get("code"), data.get("errors"), data.get("max_sessions")
        problem = f"{self._http.url} {route} answered {quote(code)}: {quote(errors or data.get('message'))}"
        if code == "CAPACITY_REACHED":
            raise ServerFull(problem, capacity if isinstance(capacity, int) and capacity > 0 else None)
        if code == "VALIDATION_ERROR" and isinstance(errors, list):
            raise ValidationFailed(problem, [error for error in errors if isinstance(error, dict)])
        raise ServerError(problem)


class OpenEnvServer(Server):
    def __init__(self, url: str, config: RemoteConfig, sample_reset: Json) -> None:
        super().__init__(url, config)
        self.sample_reset = sample_reset

    def checks(self, *, thorough: bool) -> Checks:
        checks: Checks = {"reachable": lambda: self.http.attempt("GET /health", _healthy)}
        return checks | {"session_ok": self._try_session} if thorough else checks

    async def action_schema(self) -> Json:
        return await self.http.read("GET /schema", lambda response: field_of(response.json(), "action", dict))

    async def description(self) -> str:
        def parse(response: Response) -> str:
            return "" if response.status == 404 else str(response.json().get("description") or "")

        return await self.http.read("GET /metadata", parse, accept=[404])

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        session = Session(self.http, await retrying(self._connect, self.http.config.max_retries))
        try:
            yield session
        finally:
            await session.close()

    async def _connect(self) -> aiohttp.ClientWebSocketResponse:
        http = self.http
        with http.explaining("/ws", http.config.timeout):
            async with asyncio.timeout(http.config.timeout):
                return await http.session.ws_connect(http.address("/ws"), max_msg_size=MAX_REPLY_BYTES)

    async def _try_session(self) -> None:
        async with self.session() as session:
            await session.observe("reset", self.sample_reset)


def _healthy(response: Response) -> None:
    if response.json().get("status") != "healthy":
        raise BadReply(f"is not healthy: {quote(response.body)}")


TOOL_NAME = "step"
INSTRUCTIONS = """\
You act in an environment by calling the tool step, and each call returns what you observe next. \
Earn as much reward as you can. You have {max_steps} steps."""
TASK_KEYS = ("question", "task", "prompt", "problem", "goal", "instruction", "instructions", "company")
OPENINGS_COMPARED = 8

log = logging.getLogger(__name__)


def tool_parameters(schema: Json) -> Json:
    """Return the action schema without the `metadata` that every action inherits."""
    if "$ref" in schema:  # an action that contains itself
        definitions = schema.get("$defs", {})
        schema = definitions.get(schema["$ref"].rpartition("/")[2], {}) | {"$defs": definitions}
    properties = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
    return schema | {"type": "object", "properties": properties}


async def describe(server: OpenEnvServer) -> tuple[str, Tool]:
    """Return the environment's description, and the tool that takes an action in it."""
    parameters, purpose = tool_parameters(await server.action_schema()), "Take one action."
    if parameters["properties"].get("type", {}).get("const") == "call_tool":
        # An MCP environment's schema says only that a tool is called, and not which there are.
        async with server.session() as session:
            await session.observe("reset", server.sample_reset)
            listing = await session.observe("step", {"type": "list_tools"})
        purpose = f"Call one of these tools: {show(listing.seen.get('tools'))}"
    return show(await server.description()), function_tool(TOOL_NAME, purpose, parameters)


class OpenEnvLoop(StepLoop):
    def __init__(self, session: Session, tool: Tool, settings: OpenEnvConfig) -> None:
        super().__init__(settings.max_steps, [tool])
        self._shown = settings.show_metadata or ()
        self.rewards: list[float] = []
        self.last_seen = ""
        self._session = session
        self._fields = tool["function"]["parameters"]["properties"]

    async def step(self, call: ToolCall | str) -> str:
        action = _read_action(call)
        try:
            observation = await self._session.observe("step", action)
        except ValidationFailed as failure:
            raise self._classify(failure, action) from None
        self.done, self.last_seen = observation.done, _as_text(observation, self._shown)
        if observation.reward is not None:
            self.rewards.append(observation.reward)
        return self.last_seen

    def _classify(self, failure: ValidationFailed, action: Json) -> Exception:
        """Return `InvalidAction` if the agent's action failed validation, else the server's failure.

        The server uses one error code for both.
        """
        places = [[str(part) for part in error.get("loc") or []] for error in failure.errors]
        if not places or any(place and place[0] not in {*self._fields, *action} for place in places):
            return failure
        faults = [
            f"{'.'.join(place) or 'action'}: {error.get('msg')}"
            for place, error in zip(places, failure.errors, strict=True)
        ]
        return InvalidAction(show(f"The action is not valid. {'; '.join(faults)}"))


def _read_action(call: ToolCall | str) -> Json:
    if isinstance(call, str):  # a model with no tool calling writes the arguments out
        action = next((value for value in json_values(call) if isinstance(value, dict)), None)
    else:
        action = call.arguments if call.name == TOOL_NAME else None
    if action is None:
        raise InvalidAction(f"Call the tool {TOOL_NAME}, with a JSON object as its arguments.")
    return {name: value for name, value in action.items() if name != "metadata"}


def _as_text(observation: Observation, shown: Collection[str] = ()) -> str:
    seen = observation.seen | {key: value for key, value in observation.metadata.items() if key in shown}
    return show(seen if observation.reward is None else seen | {"reward": observation.reward})


class OpenEnvRunner:
    def __init__(self, settings: OpenEnvConfig, description: str, tool: Tool) -> None:
        self._settings = settings
        self._tool = tool
        self._instructions = f"{INSTRUCTIONS.format(max_steps=settings.max_steps)}\n\n{description}".strip()
        self._openings: dict[str, str] = {}
        self._has_named_metadata = False

    async def run(self, server: OpenEnvServer, task: Task, agent: Agent) -> Outcome:
        async with server.session() as session:
            start = await session.observe("reset", task.input)
            if start.done:
                raise ServerError(f"{server.url} ended the episode at its reset: {_as_text(start)[:200]}")
            opening = _as_text(start._replace(reward=None), self._shown_at_reset(start))
            self._warn_if_identical(task, opening)
            loop = OpenEnvLoop(session, self._tool, self._settings)
            await loop.run(agent, self._instructions, opening)
        feedback = f"{loop.ending} The last observation: {loop.last_seen or opening}".strip()
        if not loop.rewards:
            if loop.done:
                raise ServerError(f"{server.url} ended the episode without ever giving a reward")
            return Outcome(0.0, feedback, loop.metrics)
        reward = math.fsum(loop.rewards) if self._settings.reward == "sum" else loop.rewards[-1]
        return Outcome(self._settings.scaled(reward), feedback, loop.metrics | {"server_reward": reward})

    def _shown_at_reset(self, start: Observation) -> Collection[str]:
        """Return the metadata keys that the agent sees at the reset.

        Some environments, like finqa_env, state the task in the reset's metadata and nowhere else.
        """
        is_blank = all(value in (None, "", [], {}) for value in start.seen.values())
        if self._settings.show_metadata is not None or not is_blank:
            return self._settings.show_metadata or ()
        hidden = [key for key in start.metadata if key not in TASK_KEYS]
        if hidden and not self._has_named_metadata:
            self._has_named_metadata = True
            log.warning(
                "The reset holds only metadata, of which the agent is not shown %s. "
                "List all the keys that it needs in env_config.show_metadata.",
                quote(hidden),
            )
        return TASK_KEYS

    def _warn_if_identical(self, task: Task, opening: str) -> None:
        """Warn if several tasks start alike, the only sign that the server ignores the reset arguments."""
        enough = min(OPENINGS_COMPARED, len(self._settings.tasks or ()))
        if len(self._openings) < enough:
            self._openings[task.id] = opening
            if len(self._openings) == enough > 1 and len(set(self._openings.values())) == 1:
                log.warning(
                    "%d tasks of env_config.tasks all began with the same observation. Check the spelling of "
                    "their keys: the server drops those that it does not know.",
                    enough,
                )


def _tasks(settings: OpenEnvConfig) -> list[Task]:
    if settings.tasks is None:
        return [Task(f"seed-{seed}", settings.reset | {"seed": seed}) for seed in range(settings.num_tasks)]
    return list({digest(own): Task(digest(own), settings.reset | own) for own in settings.tasks}.values())


async def connect(settings: OpenEnvConfig) -> Built:
    tasks = _tasks(settings)
    servers = [OpenEnvServer(url, settings, tasks[0].input) for url in settings.base_url]
    pool = Pool(servers, settings.episodes_per_server, settings.max_outage)
    description, tool = await ask_before_run(pool, describe)
    return RemoteAdapter(pool, OpenEnvRunner(settings, description, tool).run), tasks
