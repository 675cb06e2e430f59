"""An `Agent` behind an OpenAI address of its own, for a program that plays one episode."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from clawloop.agent.agent import Agent
from clawloop.core.errors import ClawloopError, RunStopped
from clawloop.llm.protocol import TransientError
from clawloop.proxy.answers import answer_whole, as_api_error
from clawloop.proxy.server import Route, json_response, listening
from clawloop.proxy.wire import (
    ApiError,
    Json,
    completion_of,
    model_list,
    options_of,
    parse_chat,
    without_developer_role,
)

MODEL = "policy"


class Endpoint:
    """Its port and key serve this episode alone, and nothing but chat."""

    url: str

    def __init__(self, agent: Agent, max_calls: int) -> None:
        self.key = f"sk-clawloop-{secrets.token_hex(16)}"
        self.calls = 0
        self.last_answer = ""
        self.halt: asyncio.Future[ClawloopError | None] = asyncio.get_running_loop().create_future()
        """Set once the program should be ended: with the model's failure, or None when out of calls."""
        self._agent = agent
        self._max_calls = max_calls

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = parse_chat(await request.read())
        return await answer_whole(request, body, self._complete(body))

    async def models(self, request: web.Request) -> web.StreamResponse:
        return json_response(model_list(MODEL))

    async def _complete(self, body: Json) -> Json:
        if self.calls >= self._max_calls:
            self._halt(None)
            raise ApiError(400, "out_of_calls", f"this episode has used its {self._max_calls} model calls")
        self.calls += 1
        messages = without_developer_role(body["messages"])
        try:
            reply = await self._agent.chat(messages, body.get("tools"), options=options_of(body))
        except ClawloopError as error:
            # A refused request the program may mend. The rest has had its retries already.
            if isinstance(error, RunStopped | TransientError):
                self._halt(error)
            raise as_api_error(error) from None
        self.last_answer = reply.content
        return completion_of(reply, body.get("model", MODEL))

    def _halt(self, reason: ClawloopError | None) -> None:
        if not self.halt.done():
            self.halt.set_result(reason)


@asynccontextmanager
async def open_endpoint(agent: Agent, max_calls: int) -> AsyncIterator[Endpoint]:
    endpoint = Endpoint(agent, max_calls)
    routes = [
        Route("POST", "/v1/chat/completions", endpoint.chat, [endpoint.key]),
        Route("GET", "/v1/models", endpoint.models, [endpoint.key]),
    ]
    async with listening(routes) as port:
        endpoint.url = f"http://127.0.0.1:{port}/v1"
        yield endpoint
