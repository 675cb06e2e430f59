"""Forwards a client's request to the model's server. Nothing is retried: the client sees the real status."""

import re
from collections.abc import Mapping
from typing import get_args

import aiohttp
from aiohttp import web

from clawloop.core.messages import json_or
from clawloop.llm.connection import CONNECTION_ERRORS, Connection, connection_error, error_message
from clawloop.llm.protocol import Unreachable
from clawloop.wire.format import ApiError, Headers, KeyHeader

SECRET_HEADERS = frozenset({"authorization", "cookie", "set-cookie", *get_args(KeyHeader)})

_NOT_PASSED = re.compile(
    "connection|keep-alive|te|trailers?|transfer-encoding|upgrade|expect|host|date|server|origin|alt-svc"
    "|accept-encoding|strict-transport-security|x-session-done|x-turn-type|x-clawloop-version"
    "|(content|proxy|access-control)-.*",
    re.IGNORECASE,
)


def passed_on(headers: Mapping[str, str]) -> Headers:
    return [
        (k, v) for k, v in headers.items() if not (_NOT_PASSED.fullmatch(k) or k.lower() in SECRET_HEADERS)
    ]


async def relay_post(
    connection: Connection, path: str, data: bytes, request: web.Request
) -> aiohttp.ClientResponse:
    """Send `data` for a client's request, with the client's headers but not its key."""
    return await connection.post(path, data, passed_on(request.headers), is_relayed=True)


async def forward(connection: Connection, path: str, data: bytes, request: web.Request) -> web.Response:
    """Return the server's whole answer, unparsed."""
    try:
        async with await relay_post(connection, path, data, request) as response:
            answer, headers = await response.read(), passed_on(response.headers)
    except CONNECTION_ERRORS as error:
        raise upstream_failure(connection, error) from None
    if response.status != 200:
        raise upstream_refusal(
            connection, response.status if response.status >= 400 else 502, answer, headers
        )
    return web.Response(body=answer, headers=headers, content_type=response.content_type)


def upstream_refusal(connection: Connection, status: int, data: bytes, headers: Headers = ()) -> ApiError:
    """Return the client's error for a refused request. It keeps the server's body if that is an object."""
    data = connection.without_key(data)
    error = ApiError(status, "upstream_error", f"{connection.name} answered {status}: {error_message(data)}")
    error.headers = headers
    error.body = body if isinstance(body := json_or(data, None), dict) else error.body
    return error


def upstream_failure(connection: Connection, cause: Exception) -> ApiError:
    """Return the client's error for a connection that failed."""
    error = connection_error(cause, connection.name, connection.config.timeout, role=connection.role)
    if isinstance(error, Unreachable):
        return ApiError(502, "upstream_unreachable", str(error))
    if isinstance(cause, TimeoutError):
        return ApiError(504, "upstream_timeout", str(error))
    return ApiError(502, "upstream_error", str(error))
