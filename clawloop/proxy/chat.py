"""The routes of a model's API, and how a chat reply is sent: whole, or as a stream that is kept alive."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from typing import Protocol

from aiohttp import web

from clawloop.config.llm import Api
from clawloop.core.errors import ClawloopError, EpisodeError
from clawloop.core.messages import Json, count_message_tokens, count_tokens, shorten
from clawloop.llm.connection import Connection
from clawloop.llm.protocol import ContextTooLong, Reply, Request, TransientError
from clawloop.proxy.forwarding import forward
from clawloop.proxy.server import Route, json_response
from clawloop.wire.events import KEEPALIVE
from clawloop.wire.format import (
    NATIVE,
    ApiError,
    Headers,
    Histories,
    WireFormat,
    encode,
    malformed,
    new_id,
    options_of,
    parse_object,
)
from clawloop.wire.messages.format import Messages
from clawloop.wire.registry import FORMATS

KEEPALIVE_SECONDS = 10.0

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
Embed = Callable[[Json, Callable[[], Awaitable[web.Response]]], Awaitable[web.Response]]
"""A handler of embeddings requests. It takes the body and a function that forwards it."""

log = logging.getLogger(__name__)


class ChatExchange:
    """One client's request, as a chat completions `body`, to be answered in the client's format."""

    def __init__(self, request: web.Request, format: WireFormat, data: bytes) -> None:
        self.request = request
        self.format = format
        self.headers: Headers = ()
        """Extra headers for the reply, whether it is whole or streamed."""
        self._data = data
        self.body = format.parse_request(sent := parse_object(data))
        self.end_user = _end_user_in(sent)
        if format.untranslatable and not format.is_native:
            names = shorten(", ".join(dict.fromkeys(format.untranslatable)), 300)
            problem = f"{names} cannot be translated for the task model, which speaks {format.target}"
            remedy = f"leave it out, or use a server with llm_clients.task.api: {format.api}"
            raise ApiError(400, "untranslatable", f"{problem}; {remedy}")
        for name in () if format.is_native else format.left_out:
            _warn_once(f"Warning: {name} is left out, since the task model speaks {format.target}.")

    def for_server(self, apis: Sequence[Api]) -> "ChatExchange":
        """Return the same request, for a model whose server speaks these."""
        format = type(self.format)
        return ChatExchange(
            self.request, format(format.target_among(apis), self.format.histories), self._data
        )

    def with_own_history(self) -> "ChatExchange":
        """Return the same request, free of what a policy has put into the upstream's copy of its history."""
        if (body := self.format.with_own_history()) is None:
            return self
        format = type(self.format)(self.format.target, self.format.histories)
        return ChatExchange(self.request, format, encode(body))

    async def answer(self, complete: Callable[[], Awaitable[Json]]) -> web.StreamResponse:
        """Answer from a model that gives its completion in one piece."""
        if self.body.get("n") not in (None, 1):
            raise malformed("n must be 1 here; send the request again for another reply")
        completion = asyncio.ensure_future(complete())
        try:
            await asyncio.wait([completion], timeout=KEEPALIVE_SECONDS if self.body.get("stream") else None)
            if completion.done():  # an early failure can still have its own status
                return await self.send(completion.result())
            async with self.stream((), lambda: self.format.stream_whole(completion.result())) as response:
                await completion
            return response
        finally:
            completion.cancel()

    async def send(self, completion: Json, headers: Headers = ()) -> web.StreamResponse:
        if not self.body.get("stream"):
            return json_response(self.format.render_reply(completion), headers=[*headers, *self.headers])
        events = self.format.stream_whole(completion)
        async with self.stream(headers, lambda: events) as response:
            return response

    @asynccontextmanager
    async def stream(
        self, headers: Headers, last_events: Callable[[], bytes]
    ) -> AsyncIterator[web.StreamResponse]:
        """Open an event stream to the client.

        Write whole events only, so that no keepalive lands inside one. An `ApiError` ends the stream.
        """
        response = web.StreamResponse(headers=[*headers, *self.headers])
        response.headers.update(_STREAM_HEADERS)
        await response.prepare(self.request)
        keepalive = asyncio.create_task(_keep_alive(response))
        try:
            yield response
            ending = last_events()
        except ApiError as error:
            ending = self.format.stream_end(error)
        finally:
            keepalive.cancel()
        await response.write_eof(ending)


@cache
def _warn_once(warning: str) -> None:
    log.warning(warning)


def _end_user_in(body: Json) -> object:
    """Return the application's name for its user, from whichever field the API has for it."""
    metadata = body.get("metadata")
    anthropic = metadata.get("user_id") if isinstance(metadata, dict) else None
    return body.get("safety_identifier") or body.get("user") or anthropic


async def _keep_alive(response: web.StreamResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            await response.write(KEEPALIVE)


class Model(Protocol):
    """The model that answers behind the routes."""

    connection: Connection | None
    """The connection to the model's server, or None for a model that runs in this process."""

    async def chat(self, exchange: ChatExchange) -> web.StreamResponse: ...

    async def with_policy(self, body: Json) -> Json:
        """Return a chat request as the model would be sent it."""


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
        body = await model.with_policy(exchange.body)
        if model.connection and exchange.format.is_native:
            data = encode(exchange.format.native_request(body))
            return await forward(model.connection, request.path, data, request)
        tools = sum(count_tokens(encode(tool).decode()) for tool in body.get("tools") or ())
        return json_response({"input_tokens": count_message_tokens(body["messages"]) + tools})

    async def embeddings(request: web.Request) -> web.StreamResponse:
        if model.connection is None:
            problem = "the task model has no server that could give embeddings; ask another address for them"
            raise ApiError(404, "no_embeddings", problem)
        data = await request.read()
        return await embed(
            parse_object(data), partial(forward, model.connection, request.path, data, request)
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


def as_api_error(error: ClawloopError) -> ApiError:
    """Return the client's error for a model's.

    It keeps the wording: agents compact their history when it mentions context length.
    """
    if isinstance(error, TransientError):
        return ApiError(502, "upstream_error", str(error))
    if isinstance(error, ContextTooLong):
        return ApiError(400, "context_length_exceeded", str(error))
    return ApiError(400, "invalid_request" if isinstance(error, EpisodeError) else "stopped", str(error))


def request_of(body: Json) -> Request:
    seed = body["seed"] if type(body.get("seed")) is int else None
    return Request(
        body["messages"], body.get("tools") or None, seed, options=options_of(body), own_sampling=True
    )


def body_of(request: Request, original: Json) -> Json:
    """Return the chat request `original`, with what a policy has changed in `request_of` it."""
    tools = {"tools": request.tools} if request.tools else {}
    return original | {"messages": request.messages} | tools | request.described


def completion_of(reply: Reply, model: object, id_prefix: str = "") -> Json:
    message = {"content": None} | reply.original | {"role": "assistant"}
    message.pop("tool_calls", None)
    if reply.tool_calls:
        message |= {"content": message["content"] or None, "tool_calls": reply.message["tool_calls"]}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish_reason}
    completion = {
        "id": new_id(id_prefix),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | ({"logprobs": reply.logprobs} if reply.logprobs else {})],
    }
    if (sent := reply.input_tokens) is not None and (received := reply.output_tokens) is not None:
        counts = {"prompt_tokens": sent, "completion_tokens": received, "total_tokens": sent + received}
        completion["usage"] = counts
    return completion | (
        {"id": reply.native.get("id") or completion["id"], NATIVE: reply.native} if reply.native else {}
    )
