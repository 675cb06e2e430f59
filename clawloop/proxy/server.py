"""An HTTP server that lets in only whom it should, and refuses in OpenAI's shape."""

import hmac
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web

from clawloop.config.serve import MAX_BODY_MB, is_loopback
from clawloop.core.errors import RunFailed
from clawloop.proxy.wire import ApiError, encode, malformed

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

log = logging.getLogger(__name__)


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    keys: Sequence[str] = ()
    """Any one of these opens it. With none, it is open."""


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def key_of(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


@asynccontextmanager
async def listening(
    routes: Sequence[Route],
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    max_body_mb: float = MAX_BODY_MB,
    closing_seconds: float = 0.01,
) -> AsyncIterator[int]:
    """Serve `routes`, and give the port. A handler is cancelled when its client leaves."""
    door = _Door(routes, is_loopback(host), max_body_mb)
    app = web.Application(client_max_size=door.max_bytes)
    app.router.add_route("*", "/{path:.*}", door.answer)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=closing_seconds)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, UnicodeError) as error:  # the second is for a name that no host can have
            reason = os.strerror(code) if (code := getattr(error, "errno", None) or 0) > 0 else error
            raise RunFailed(
                f"cannot listen on {host}:{port} ({reason}); stop what is there, "
                "or set another serve.port or serve.host"
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class _Door:
    def __init__(self, routes: Sequence[Route], on_loopback: bool, max_body_mb: float) -> None:
        self.max_bytes = int(max_body_mb * 2**20)
        self._routes = {route.path: route for route in routes}
        self._on_loopback = on_loopback
        self._keys = {key for route in routes for key in route.keys}

    async def answer(self, request: web.Request) -> web.StreamResponse:
        try:
            self._refuse_web_pages(request)
            route = self._route_for(request)
            if (request.content_length or 0) > self.max_bytes:
                raise web.HTTPRequestEntityTooLarge(self.max_bytes, 0)
            return await route.handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            limit = f"{self.max_bytes / 2**20:g} MiB"
            refusal = ApiError(413, "request_too_large", f"the body is over the limit of {limit}")
        except web.RequestPayloadError:
            refusal = malformed("the body is cut short, or not encoded as its headers say")
        except RecursionError:
            refusal = malformed("the body is nested too deeply")
        except ConnectionError:
            refusal = ApiError(499, "client_left", "the client closed the connection")
        except Exception:
            log.exception("A request failed.")
            refusal = ApiError(500, "internal_error", "clawloop failed; its log has the details")
        return json_response(refusal.body, refusal.status)

    def _refuse_web_pages(self, request: web.Request) -> None:
        """A page can post to loopback, or have its own name resolve there. Elsewhere it lacks the token."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        is_foreign = origin is not None and origin.partition("://")[2] != (host or None)
        if is_foreign or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise ApiError(403, "foreign_origin", "requests from web pages are refused")
        if self._on_loopback and host and not is_loopback(_name_in(host)):
            raise ApiError(403, "foreign_host", "this server answers only as localhost or 127.0.0.1")

    def _route_for(self, request: web.Request) -> Route:
        route = self._routes.get(request.path)
        given = key_of(request).encode(errors="replace")
        opened = {key for key in self._keys if hmac.compare_digest(key.encode(), given)}
        if not opened and (route.keys if route else self._keys):
            raise ApiError(401, "invalid_api_key", "send this server's token as `Authorization: Bearer …`")
        if route is None:
            raise ApiError(
                404,
                "unknown_route",
                f"no route {request.path[:100]}; clawloop speaks OpenAI's chat API alone, at "
                "POST /v1/chat/completions, so use a client of that API with a base URL that ends in /v1",
            )
        if route.keys and opened.isdisjoint(route.keys):
            raise ApiError(403, "key_not_allowed", f"this key is for chat only; {route.path} takes the token")
        if request.method != route.method and (request.method, route.method) != ("HEAD", "GET"):
            raise ApiError(405, "method_not_allowed", f"{route.path} takes {route.method}")
        return route


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
