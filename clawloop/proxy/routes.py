"""The routes that a model's API has: one for each wire format, token counts, embeddings and models."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

from aiohttp import web

from clawloop.core.messages import Json, count_message_tokens, count_tokens
from clawloop.proxy.chat import ChatExchange
from clawloop.proxy.connection import Connection
from clawloop.proxy.formats import FORMATS
from clawloop.proxy.formats.messages import Messages
from clawloop.proxy.histories import Histories
from clawloop.proxy.server import Route, json_response
from clawloop.proxy.wire import ApiError, WireFormat, encode, parse_object

Embed = Callable[[Json, Callable[[], Awaitable[web.Response]]], Awaitable[web.Response]]
"""Given a request for embeddings and a function that forwards it, returns the answer."""


class Model(Protocol):
    """What answers behind the routes."""

    connection: Connection | None
    """None for a model that runs in this process."""

    async def chat(self, exchange: ChatExchange) -> web.StreamResponse: ...

    def with_policy(self, body: Json) -> Json:
        """A chat request as the model would be sent it."""


def model_routes(
    model: Model,
    name: str,
    keys: Sequence[str],
    histories: Histories,
    embed: Embed = lambda body, forward: forward(),
) -> list[Route]:
    apis = model.connection.config.protocols if model.connection else ("chat_completions",)

    async def read(format: type[WireFormat], request: web.Request) -> ChatExchange:
        return ChatExchange(request, format(format.target_among(apis), histories), await request.read())

    async def chat(format: type[WireFormat], request: web.Request) -> web.StreamResponse:
        return await model.chat(await read(format, request))

    async def count(request: web.Request) -> web.StreamResponse:
        exchange = await read(Messages, request)
        body = model.with_policy(exchange.body)
        if model.connection and exchange.format.is_native:
            data = encode(exchange.format.native_request(body))
            return await model.connection.forward("/messages/count_tokens", data, request)
        tools = sum(count_tokens(encode(tool).decode()) for tool in body.get("tools") or ())
        return json_response({"input_tokens": count_message_tokens(body["messages"]) + tools})

    async def embeddings(request: web.Request) -> web.StreamResponse:
        if model.connection is None:
            problem = "the task model has no server that could give embeddings; ask another address for them"
            raise ApiError(404, "no_embeddings", problem)
        data = await request.read()
        return await embed(
            parse_object(data), partial(model.connection.forward, "/embeddings", data, request)
        )

    async def models(request: web.Request) -> web.StreamResponse:
        entry = {"id": name, "object": "model", "created": 0, "owned_by": "clawloop"}
        entry |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}  # Anthropic's
        return json_response({"object": "list", "data": [entry], "has_more": False})

    return [
        *(Route("POST", format.path, partial(chat, format), keys, format) for format in FORMATS),
        Route("POST", f"{Messages.path}/count_tokens", count, keys, Messages),
        Route("POST", "/v1/embeddings", embeddings, keys),
        Route("GET", "/v1/models", models, keys),
    ]
