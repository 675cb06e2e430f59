"""One chat request, and how a reply is sent: whole, or as a stream that is kept alive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from clawloop.config.llm import Api
from clawloop.core.messages import Json, shorten
from clawloop.proxy.events import KEEPALIVE
from clawloop.proxy.server import json_response
from clawloop.proxy.wire import ApiError, Headers, WireFormat, encode, malformed, parse_object

KEEPALIVE_SECONDS = 10.0

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class ChatExchange:
    """One client's request, as a chat completions `body`, to be answered in the client's format."""

    def __init__(self, request: web.Request, format: WireFormat, data: bytes) -> None:
        self.request = request
        self.format = format
        self.headers: Headers = ()
        """For the reply, however it is sent."""
        self._data = data
        self.body = format.parse_request(sent := parse_object(data))
        self.end_user = _end_user_in(sent)
        if format.untranslatable and not format.is_native:
            names = shorten(", ".join(dict.fromkeys(format.untranslatable)), 300)
            problem = f"{names} cannot be translated for the task model, which speaks {format.target}"
            remedy = f"leave it out, or use a server with llm_clients.task.api: {format.api}"
            raise ApiError(400, "untranslatable", f"{problem}; {remedy}")

    def for_server(self, apis: Sequence[Api]) -> "ChatExchange":
        """The same request, for a model whose server speaks these."""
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
        """Write whole events only, so that no keepalive lands inside one. An `ApiError` ends the stream."""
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
