"""An `Agent` behind its own HTTP endpoint, for a program that runs one episode."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from clawloop.agent.agent import Agent, with_policy
from clawloop.core.errors import ClawloopError, RunStopped
from clawloop.core.messages import Json, json_or
from clawloop.llm.connection import Connection, find_key
from clawloop.llm.protocol import LENGTH_OPTIONS, TRANSLATED, NativeRequest, TransientError
from clawloop.llm.sizing import tokens_at_most
from clawloop.proxy.chat import ChatExchange, as_api_error, body_of, completion_of, model_routes, request_of
from clawloop.proxy.server import Handler, listening
from clawloop.wire.format import ApiError, Histories, options_of
from clawloop.wire.messages.format import Messages
from clawloop.wire.roles import without_developer_role

T = TypeVar("T")

MODEL = "policy"
TIMED_OUT = re.compile(r"time[d_ -]*out", re.IGNORECASE)
"""How a program says that it gave up waiting."""
_FEATURE_HEADERS = ("anthropic-beta", "openai-beta")
_FROM_CONTAINERS = ("host.docker.internal", "host.containers.internal")


class ModelClock:
    """A clock for the time that a program waits for its model. Calls that overlap count once."""

    def __init__(self) -> None:
        self._waiting, self._since, self._seconds, self._was_abandoned = 0, 0.0, 0.0, False

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._since if self._waiting else 0)

    @property
    def has_unanswered_call(self) -> bool:
        return self._was_abandoned or bool(self._waiting)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._count(+1)
        try:
            yield
        except asyncio.CancelledError:
            self._was_abandoned = True
            raise
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        self._seconds, self._since = self.seconds, time.monotonic()
        self._waiting += change


class Endpoint:
    """The chat routes of one episode, on their own port and with their own key."""

    url: str

    def __init__(self, agent: Agent, max_calls: int, connection: Connection | None) -> None:
        self.connection = connection
        self.key = f"sk-clawloop-{secrets.token_hex(16)}"
        self.calls, self.clock = 0, ModelClock()
        self.last_answer = ""
        self.ignores_limits = False
        """Whether to ignore the program's limit on a reply's length, because clawloop had to give it one."""
        self.halt: asyncio.Future[ClawloopError | None] = asyncio.get_running_loop().create_future()
        """A future that ends the program: set to the model's failure, or to None when out of calls."""
        self._agent = agent
        self._max_calls = max_calls

    async def until_halt(self, program: Coroutine[Any, Any, T]) -> T | None:
        """Run a program and return its result, or None if it ran out of calls. Raises the model's failure."""
        running = asyncio.create_task(program)
        try:
            either: list[asyncio.Future[Any]] = [running, self.halt]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
        if self.halt.done():
            if failure := self.halt.result():
                raise failure
            return None
        return running.result()

    async def chat(self, exchange: ChatExchange) -> web.StreamResponse:
        return await exchange.answer(lambda: self._complete(exchange))

    async def with_policy(self, body: Json) -> Json:
        config = self._agent.client_config
        model = {"model": config.kept(body.get("model")) or config.model} if self.connection else {}
        await self._agent.embed_request((request := request_of(body)).messages)
        return body_of(with_policy(request, self._agent.policy.route(request.messages)), body | model)

    async def embed(self, body: Json, forward: Callable[[], Awaitable[web.Response]]) -> web.Response:
        """Forward a request for embeddings, within the budget and as part of the episode's cost."""

        async def send() -> tuple[web.Response | ApiError, int | None]:
            try:
                response = await forward()
            except ApiError as refusal:
                return refusal, None if refusal.status == 504 else 0  # a time-out may have been billed
            match json_or(response.body if isinstance(response.body, bytes) else b"", None):
                case {"usage": {"prompt_tokens": int(tokens)} | {"total_tokens": int(tokens)}} if tokens > 0:
                    return response, tokens
            return response, None

        try:
            answer = await self._agent.embed(str(body.get("model")), tokens_at_most(body), send)
        except RunStopped as stop:
            self._halt(stop)
            raise as_api_error(stop) from None
        if isinstance(answer, ApiError):
            raise answer
        return answer

    async def _complete(self, exchange: ChatExchange) -> Json:
        if self.calls >= self._max_calls:
            self._halt(None)
            raise ApiError(400, "out_of_calls", f"this episode has used its {self._max_calls} model calls")
        self.calls += 1
        body, format = exchange.body, exchange.format
        native = None if format.is_native else TRANSLATED
        if format.passes_through:
            headers = {k: v for k, v in exchange.request.headers.items() if k.lower() in _FEATURE_HEADERS}
            native = NativeRequest(format.target, format.native_request, headers)
        messages = without_developer_role(body["messages"])
        model = self._agent.client_config.kept(body.get("model"))
        options = {
            k: v for k, v in options_of(body).items() if not (self.ignores_limits and k in LENGTH_OPTIONS)
        }
        try:
            with self.clock.waiting():
                reply = await self._agent.chat(
                    messages, body.get("tools"), options=options, model=model, native=native
                )
        except ClawloopError as error:
            # The program may correct a refused request. Other errors have had their retries.
            if isinstance(error, RunStopped | TransientError):
                self._halt(error)
            raise as_api_error(error) from None
        self.last_answer = reply.content
        return completion_of(reply, body.get("model", MODEL), format.id_prefix)

    def _halt(self, reason: ClawloopError | None) -> None:
        if not self.halt.done():
            self.halt.set_result(reason)


def connection_for(agent: Agent) -> Connection | None:
    """Return a connection to the server of the agent's model, or None if it has none."""
    if (config := agent.client_config).provider == "local" or config.dry_run_role:
        return None
    return Connection(config, find_key(agent.role, config), agent.role)


async def _without_prefix(handler: Handler, request: web.Request) -> web.StreamResponse:
    return await handler(request.clone(rel_url=request.path_qs.removeprefix("/v1")))


@asynccontextmanager
async def open_endpoint(
    agent: Agent, max_calls: int, connection: Connection | None = None
) -> AsyncIterator[Endpoint]:
    """Serve an agent on a port of its own.

    `connection` is to the server of the agent's model, if it has one. It is closed with the endpoint.
    """
    endpoint = Endpoint(agent, max_calls, connection)
    routes = model_routes(endpoint, MODEL, [endpoint.key], Histories(), endpoint.embed)
    # Anthropic's SDKs add a /v1 of their own, and `endpoint.url` is for every SDK.
    routes += [
        route._replace(path=f"/v1{route.path}", handler=partial(_without_prefix, route.handler))
        for route in routes
        if route.format is Messages
    ]
    try:
        async with listening(routes, allowed_hosts=_FROM_CONTAINERS) as port:
            endpoint.url = f"http://127.0.0.1:{port}/v1"
            yield endpoint
    finally:
        if connection:
            await connection.close()
