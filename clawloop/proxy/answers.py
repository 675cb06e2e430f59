"""Sending a reply, whole or as a stream that stays alive while the model is silent."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, Self

from aiohttp import web

from clawloop.core.errors import ClawloopError, EpisodeError
from clawloop.llm.protocol import TransientError
from clawloop.proxy.events import DONE, KEEPALIVE, event
from clawloop.proxy.server import json_response
from clawloop.proxy.wire import ApiError, Json, chunks_of, malformed, wants_usage

KEEPALIVE_SECONDS = 10.0


class EventStream:
    """A 200 that has begun. Only whole events are written, so a keepalive never lands inside one."""

    def __init__(self, request: web.Request, headers: Iterable[tuple[str, str]] = ()) -> None:
        self.response = web.StreamResponse(headers=list(headers))
        self.response.headers.update(
            {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        )
        self._request = request

    async def __aenter__(self) -> Self:
        await self.response.prepare(self._request)
        self._pulse = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pulse.cancel()

    async def write(self, events: bytes) -> None:
        await self.response.write(events)

    async def end(self, events: bytes = b"") -> None:
        await self._close(events + event(DONE))

    async def fail(self, error: Json) -> None:
        """A stream that merely closed would look like a finished one."""
        await self._close(event(error))

    async def _close(self, events: bytes) -> None:
        self._pulse.cancel()
        await self.response.write_eof(events)

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEPALIVE_SECONDS)
                await self.response.write(KEEPALIVE)


def events_of(completion: Json, body: Json) -> bytes:
    return b"".join(map(event, chunks_of(completion, wants_usage(body))))


async def answer_whole(
    request: web.Request, body: Json, completing: Coroutine[Any, Any, Json]
) -> web.StreamResponse:
    """Answer `body` from a model that gives its completion in one piece."""
    if body.get("n") not in (None, 1):
        completing.close()
        raise malformed("n must be 1 here; send the request again for another reply")
    if not body.get("stream"):
        return json_response(await completing)
    completion = asyncio.create_task(completing)
    try:
        await asyncio.wait([completion], timeout=KEEPALIVE_SECONDS)
        if completion.done():
            completion.result()  # an early failure can still have its own status
        async with EventStream(request) as stream:
            try:
                await stream.end(events_of(await completion, body))
            except ApiError as error:
                await stream.fail(error.body)
        return stream.response
    finally:
        completion.cancel()


def as_api_error(error: ClawloopError) -> ApiError:
    """The model's own wording is kept: agents compact their history when it speaks of context length."""
    if isinstance(error, TransientError):
        return ApiError(502, "upstream_error", str(error))
    return ApiError(400, "invalid_request" if isinstance(error, EpisodeError) else "stopped", str(error))
