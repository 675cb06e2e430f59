"""The proxy's connection to the model's server: which headers cross it, and how its failures are told."""

import re
import urllib.request
from collections.abc import Mapping
from typing import get_args
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from clawloop.config.llm import LLMClientConfig
from clawloop.config.secrets import MARK, SHORTEST_SECRET
from clawloop.config.serve import is_loopback
from clawloop.core.messages import json_or
from clawloop.llm.connection import CONNECTION_ERRORS, connection_error, error_message
from clawloop.llm.dialects import key_headers
from clawloop.llm.protocol import Unreachable
from clawloop.wire.format import ApiError, Headers, KeyHeader

CONNECT_SECONDS = 10.0
SECRET_HEADERS = frozenset({"authorization", "cookie", "set-cookie", *get_args(KeyHeader)})

_NOT_PASSED = re.compile(
    "connection|keep-alive|te|trailers?|transfer-encoding|upgrade|expect|host|date|server|origin|alt-svc"
    "|accept-encoding|strict-transport-security|x-session-done|x-turn-type|x-clawloop-version"
    "|(content|proxy|access-control)-.*",
    re.IGNORECASE,
)


class Connection:
    """Failures are not retried: the client sees the real status, and decides."""

    def __init__(self, config: LLMClientConfig, key: str, role: str = "task") -> None:
        self.config, self.role = config, role
        self._address = config.endpoint.address
        self.name = f"the model's server at {self._address}"
        self._key = key
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def post(self, path: str, data: bytes, request: web.Request) -> aiohttp.ClientResponse:
        """Send `data` for a client's request, with its headers but not its key."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=self.config.timeout),
            headers={"Content-Type": "application/json", **key_headers(self.config, self._key)},
            proxy=_proxy_for(self._address),
        )
        headers = passed_on(request.headers)
        return await self._session.post(
            self._address + path, data=data, headers=headers, allow_redirects=False
        )

    async def forward(self, path: str, data: bytes, request: web.Request) -> web.Response:
        """The server's whole answer, unread."""
        try:
            async with await self.post(path, data, request) as response:
                answer, headers = await response.read(), passed_on(response.headers)
        except CONNECTION_ERRORS as error:
            raise self.failure(error) from None
        if response.status != 200:
            raise self.refusal(response.status if response.status >= 400 else 502, answer, headers)
        return web.Response(body=answer, headers=headers, content_type=response.content_type)

    def refusal(self, status: int, data: bytes, headers: Headers = ()) -> ApiError:
        """Keeps the server's own body if that is a JSON object."""
        data = self.without_key(data)
        error = ApiError(status, "upstream_error", f"{self.name} answered {status}: {error_message(data)}")
        error.headers = headers
        error.body = body if isinstance(body := json_or(data, None), dict) else error.body
        return error

    def failure(self, cause: Exception) -> ApiError:
        error = connection_error(cause, self.name, self.config.timeout, role=self.role)
        if isinstance(error, Unreachable):
            return ApiError(502, "upstream_unreachable", str(error))
        if isinstance(cause, TimeoutError):
            return ApiError(504, "upstream_timeout", str(error))
        return ApiError(502, "upstream_error", str(error))

    def without_key(self, data: bytes) -> bytes:
        """The client may be an agent that should never learn the key, and servers quote a wrong one."""
        return data.replace(self._key.encode(), MARK.encode()) if len(self._key) >= SHORTEST_SECRET else data


def passed_on(headers: Mapping[str, str]) -> Headers:
    return [
        (k, v) for k, v in headers.items() if not (_NOT_PASSED.fullmatch(k) or k.lower() in SECRET_HEADERS)
    ]


def _proxy_for(address: str) -> str | None:
    """Looked up once: aiohttp's own `trust_env` would do it for every request."""
    parts = urlsplit(address)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get(parts.scheme)
