"""Requests to one server. A read may be repeated; a step, only if its connection never opened."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from clawloop.core.errors import EpisodeError
from clawloop.core.events import printable
from clawloop.core.messages import Json, json_or, one_line
from clawloop.envs.remote.config import RemoteConfig
from clawloop.llm.connection import CONNECTION_ERRORS, connection_error
from clawloop.llm.protocol import TransientError, Unreachable
from clawloop.llm.retry import parse_retry_after, with_retries

T = TypeVar("T")

MAX_REPLY_BYTES = 100 * 2**20
CONNECT_TIMEOUT = 5.0
# Below any server's idle limit: a step sent on a connection that is just closing could not be repeated.
KEEP_ALIVE = 1.0

_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html|head|body|title|h1|center)\b", re.IGNORECASE)


class ServerError(EpisodeError):
    """The server failed this episode, and may fail others."""


class ServerDown(ServerError):
    """No connection opened."""


class BadReply(ValueError):
    """A reply is not what its route gives. The message completes "<url> <route> …"."""


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    content_type: str
    body: bytes

    def json(self) -> Json:
        return parse_object(self.body)

    def plain(self) -> "Response":
        """Return this response, or raise `BadReply` if it is a web page from a proxy or a login."""
        if _PAGE.match(self.body):
            raise BadReply(f"sent a web page: {quote(self.body)}")
        return self


def parse_object(text: str | bytes) -> Json:
    if not isinstance(value := json_or(text, None), dict):
        raise BadReply(f"sent no JSON object: {quote(text)}")
    return value


def field_of(reply: Json, name: str, kind: type[T]) -> T:
    if not isinstance(value := reply.get(name), kind):
        raise BadReply(f"sent no {name}: {quote(reply)}")
    return value


def number_in(reply: Json, name: str) -> float:
    try:
        if math.isfinite(number := float(reply[name])):
            return number
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise BadReply(f"sent no finite {name}: {quote(reply)}")


def quote(sent: object) -> str:
    """Return what a server sent, as one short line that is safe to print."""
    if isinstance(sent, bytes):
        sent = sent[:10_000].decode(errors="replace")
    text = sent if isinstance(sent, str) else json.dumps(sent)
    return printable(one_line(text[:10_000], 200)) or "(nothing)"


class Http:
    """An HTTP client for one server.

    A route is written "GET /path?query", already quoted. `parse` raises `BadReply` to refuse a reply.
    """

    def __init__(self, url: str, config: RemoteConfig) -> None:
        self.url = url
        self.config = config
        self._session: aiohttp.ClientSession | None = None

    async def read(self, route: str, parse: Callable[[Response], T], **request: Any) -> T:
        """Send a request that is safe to repeat, with retries."""
        return await retrying(lambda: self.attempt(route, parse, **request), self.config.max_retries)

    async def step(self, route: str, parse: Callable[[Response], T], **request: Any) -> T:
        """Send a request that changes something. The server receives it at most once."""

        async def attempt() -> T:
            try:
                return await self.attempt(route, parse, **request)
            except Unreachable:
                raise
            except TransientError as error:
                raise ServerError(f"{error}; it may have been carried out, so it is not sent again") from None

        return await retrying(attempt, self.config.max_retries)

    async def attempt(
        self,
        route: str,
        parse: Callable[[Response], T],
        *,
        seconds: float | None = None,
        accept: Collection[int] = (),
        **request: Any,
    ) -> T:
        """Send a request once.

        Raises `TransientError` if a retry may help. `accept` adds to the 2xx statuses.
        """
        method, _, path = route.partition(" ")
        seconds, name = seconds or self.config.timeout, route.partition("?")[0]
        request.setdefault("allow_redirects", False)
        with self.explaining(name, seconds):
            async with (
                asyncio.timeout(seconds),
                self.session.request(method, self.address(path), **request) as sent,
            ):
                response = Response(sent.status, sent.content_type, await _read_body(sent))
            if 200 <= sent.status < 300 or sent.status in accept:
                return parse(response)
        problem = f"{self.url} {name} answered {sent.status}: {quote(response.body)}"
        if sent.status in (408, 429) or sent.status >= 500:
            raise TransientError(problem, parse_retry_after(sent.headers.get("Retry-After")))
        if moved := sent.headers.get("Location"):
            problem = (
                f"{self.url} {name} redirects to {quote(moved.partition('?')[0])}; name the server itself"
            )
        raise ServerError(problem)

    @contextmanager
    def explaining(self, route: str, seconds: float) -> Iterator[None]:
        """Turn any failure of a request into a `TransientError` that names the server and the cause."""
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            raise TransientError(f"{self.url} {route} answered {error.status}, not as a WebSocket") from None
        except CONNECTION_ERRORS as error:
            raise connection_error(error, self.url, seconds, route=route) from None
        except BadReply as error:
            raise TransientError(f"{self.url} {route} {error}") from None

    def address(self, path: str) -> URL:
        return URL(str(URL(self.url)).rstrip("/") + path, encoded=True)

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
                timeout=aiohttp.ClientTimeout(connect=min(CONNECT_TIMEOUT, self.config.timeout * 0.9)),
            )
        return self._session

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def retrying(attempt: Callable[[], Awaitable[T]], retries: int) -> T:
    """Call `attempt` with retries. Ends in a `ServerError`, which the pool can tell from a model's error."""
    try:
        return await with_retries(attempt, retries)
    except TransientError as error:
        raise (ServerDown if isinstance(error, Unreachable) else ServerError)(str(error)) from None


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            raise BadReply(f"sent more than the limit of {MAX_REPLY_BYTES // 2**20} MiB")
    return bytes(body)
