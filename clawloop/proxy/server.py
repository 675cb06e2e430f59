"""The HTTP server: listening, routing, checking keys and origins, and rendering errors."""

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
from clawloop.wire.chat_completions import ChatCompletions
from clawloop.wire.format import ApiError, Headers, WireFormat, encode, malformed, too_deep
from clawloop.wire.registry import FORMATS

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

log = logging.getLogger(__name__)


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    keys: Sequence[str] = ()
    """The keys that grant access. With none, the route is public."""
    format: type[WireFormat] = ChatCompletions


def json_response(body: object, status: int = 200, headers: Headers = ()) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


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
    allowed_hosts: Sequence[str] = (),
) -> AsyncIterator[int]:
    """Serve `routes`, and yield the port. A handler is cancelled when its client leaves."""
    app = web.Application(client_max_size=int(max_body_mb * 2**20))
    app.router.add_route("*", "/{path:.*}", _Router(routes, is_loopback(host), allowed_hosts).answer)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=closing_seconds)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, UnicodeError) as error:  # the second is for a name that no host can have
            reason = os.strerror(code) if (code := getattr(error, "errno", None) or 0) > 0 else error
            remedy = "stop what is there, or set another serve.port or serve.host"
            raise RunFailed(f"cannot listen on {host}:{port} ({reason}); {remedy}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class _Router:
    def __init__(self, routes: Sequence[Route], on_loopback: bool, allowed_hosts: Sequence[str]) -> None:
        self._routes = {route.path: route for route in routes}
        self._on_loopback = on_loopback
        self._allowed_hosts = {_name_in(host) for host in allowed_hosts} - {""}
        self._keys = {key for route in routes for key in route.keys}

    async def answer(self, request: web.Request) -> web.StreamResponse:
        route = self._routes.get(request.path)
        format = route.format if route else ChatCompletions
        try:
            self._refuse_web_pages(request)
            handler = self._authorise(request, route).handler
            if (request.content_length or 0) > request.client_max_size:
                raise web.HTTPRequestEntityTooLarge(request.client_max_size, 0)
            return await handler(request)
        except ApiError as error:
            failure = error
        except web.HTTPRequestEntityTooLarge:
            limit = f"{request.client_max_size / 2**20:g} MiB"
            failure = ApiError(413, "request_too_large", f"the body is over the limit of {limit}")
        except web.RequestPayloadError:
            failure = malformed("the body is cut short, or not encoded as its headers say")
        except RecursionError:
            failure = too_deep()
        except ConnectionError:
            failure = ApiError(499, "client_left", "the client closed the connection")
        except Exception:
            log.exception("A request failed.")
            failure = ApiError(500, "internal_error", "clawloop failed; its log has the details")
        return json_response(format().render_error(failure), failure.status, failure.headers)

    def _refuse_web_pages(self, request: web.Request) -> None:
        """Refuse cross-site requests and DNS rebinding. Off loopback, the token blocks the latter."""
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        is_foreign = origin is not None and origin.partition("://")[2] != (host or None)
        if is_foreign or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            raise ApiError(403, "foreign_origin", "requests from web pages are refused")
        if (
            self._on_loopback
            and host
            and not (is_loopback(name := _name_in(host)) or name in self._allowed_hosts)
        ):
            problem = "this server answers only as localhost or 127.0.0.1"
            raise ApiError(403, "foreign_host", f"{problem}; list other names in serve.allowed_hosts")

    def _authorise(self, request: web.Request, route: Route | None) -> Route:
        # A client sends its key the same way to every route, feedback and the list of models included.
        own = [request.headers.get(format.key_header, "") for format in FORMATS if format.key_header]
        given = [key.encode(errors="replace") for key in (key_of(request), *own)]
        matched = {key for key in self._keys for each in given if hmac.compare_digest(key.encode(), each)}
        if not matched and (route.keys if route else self._keys):
            raise ApiError(401, "invalid_api_key", "send this server's token as your client's API key")
        if route is None:
            offered = ", ".join(known.path for known in FORMATS)
            remedy = f"clawloop takes POST {offered}; OpenAI's base URL ends in /v1, and Anthropic's does not"
            raise ApiError(404, "unknown_route", f"no route {request.path[:100]}; {remedy}")
        if route.keys and matched.isdisjoint(route.keys):
            raise ApiError(403, "key_not_allowed", f"this key is for chat only; {route.path} takes the token")
        if request.method != route.method and (request.method, route.method) != ("HEAD", "GET"):
            raise ApiError(405, "method_not_allowed", f"{route.path} takes {route.method}")
        return route


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
