"""The one connection to a model's server, for training and the proxy, and the wording of its failures."""

import json
import os
import ssl
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

import aiohttp
from pydantic import SecretStr

from clawloop.config.fields import check_url
from clawloop.config.llm import ENDPOINTS, LLMClientConfig
from clawloop.config.secrets import MARK, SHORTEST_SECRET, reveal
from clawloop.config.serve import is_loopback
from clawloop.core.errors import ConfigError
from clawloop.core.messages import json_or, one_line
from clawloop.llm.protocol import ReplyLost, TransientError, Unreachable
from clawloop.wire.format import Headers
from clawloop.wire.messages.upstream import VERSION

CONNECT_SECONDS, RELAY_CONNECT_SECONDS = 3.0, 10.0
CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError, ConnectionError)


class Connection:
    """A pool of connections to one model's server, with its key. It never retries: its callers decide."""

    def __init__(self, config: LLMClientConfig, key: str, role: str = "task") -> None:
        self.config, self.role = config, role
        self.address = _find_address(config)
        self.name = f"the model's server at {self.address}"
        self._key = key
        self._tls: ssl.SSLContext | bool = _tls_context() if self.address.startswith("https:") else True
        self._session: aiohttp.ClientSession | None = None

    async def post(
        self, path: str, data: bytes, headers: Headers, *, is_relayed: bool = False
    ) -> aiohttp.ClientResponse:
        """Send `data` to an API path like /v1/messages, and return the response once its headers arrive.

        A relayed request may be a long stream, so `config.timeout` limits each read. It follows no redirect.
        For any other request, the caller limits the total time.
        """
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json", **_key_headers(self.config, self._key)},
            proxy=_proxy_for(self.address),
        )
        timeout = aiohttp.ClientTimeout(
            sock_connect=RELAY_CONNECT_SECONDS if is_relayed else CONNECT_SECONDS,
            sock_read=self.config.timeout if is_relayed else None,
        )
        url = self.address.rstrip("/") + path.removeprefix("/v1")
        return await self._session.post(
            url, data=data, headers=headers, timeout=timeout, allow_redirects=not is_relayed
        )

    def without_key(self, data: bytes) -> bytes:
        """Return `data` with the key masked. Servers quote a wrong key, and an agent must not learn it."""
        return data.replace(self._key.encode(), MARK.encode()) if len(self._key) >= SHORTEST_SECRET else data

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def find_key(role: str, config: LLMClientConfig) -> str:
    """Return the client's own key; else the provider's, if requests go to the provider; else none."""
    if config.api_key is not None:
        return reveal(config.api_key, f"llm_clients.{role}.api_key")
    if (variable := config.endpoint.key_variable) is None:
        return ""
    if not os.environ.get(variable):
        if config.api_base not in (None, ENDPOINTS[config.provider].address):
            return ""  # the user's own server, which OPENAI_BASE_URL names too
        raise ConfigError(
            f"llm_clients.{role}: no API key; export {variable}=…, set api_key, or try --dry-run"
        )
    return reveal(SecretStr(os.environ[variable]), variable)


def _find_address(config: LLMClientConfig) -> str:
    try:
        return check_url(config.endpoint.address)
    except ValueError as error:  # an api_base has been checked already
        raise ConfigError(f"OPENAI_BASE_URL: {error}") from None


def _key_headers(config: LLMClientConfig, key: str) -> dict[str, str]:
    """Return the headers that carry the key. Other hosts of the Messages API want it in either of two."""
    bearer = {"Authorization": f"Bearer {key}"} if key else {}
    if config.protocol != "messages":
        return bearer
    own = {"anthropic-version": VERSION} | ({"x-api-key": key} if key else {})
    return own if config.endpoint == ENDPOINTS["anthropic"] else own | bearer


@cache
def _tls_context() -> ssl.SSLContext:
    """Return a context that trusts what the providers' SDKs do. Python's own may have no certificates."""
    import httpx2

    return httpx2.create_ssl_context()


def _proxy_for(address: str) -> str | None:
    """Return the HTTP proxy for an address. aiohttp's `trust_env` would look it up on every request."""
    parts = urlsplit(address)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxies = urllib.request.getproxies()
    # aiohttp cannot use a SOCKS proxy.
    for_all = None if proxies.get("all", "").startswith("socks") else proxies.get("all")
    proxy = proxies.get(parts.scheme) or for_all
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def connection_error(
    error: BaseException, server: str, seconds: float, *, route: str = "", role: str = ""
) -> TransientError:
    """Return the error for a failed connection: `Unreachable` if nothing was sent.

    With a model's `role`, the message names the setting to change.
    """
    cause: BaseException | None = error
    while cause and not isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        cause = cause.__cause__
    if isinstance(cause, OSError):
        has_errno = not isinstance(cause, aiohttp.ClientSSLError) and (cause.errno or 0) > 0
        reason = os.strerror(cause.errno or 0) if has_errno else str(cause.__cause__ or "") or "timed out"
        remedy = role and f"; start the server or fix llm_clients.{role}.api_base"
        return Unreachable(f"{server} cannot be reached ({reason}){remedy}")
    subject = f"{server} {route}".rstrip()
    if isinstance(error, TimeoutError):
        remedy = role and f"; raise llm_clients.{role}.timeout"
        return ReplyLost(f"{subject} gave no reply in {seconds:g} s{remedy}")
    return ReplyLost(f"{subject} dropped the connection ({type(error).__name__})")


def error_message(body: bytes, secrets: Iterable[str] = ()) -> str:
    """Return the message in an error body, or else the body, as one short line without `secrets`."""
    text = body.decode(errors="replace")
    with suppress(RecursionError):
        text = _cause(text)
    for secret in secrets:  # an error may quote the request
        text = text.replace(secret, "[key]")
    return one_line(text[:10_000], 300).rstrip(".")


def _cause(error: object) -> str:
    """Return the innermost message.

    Gemini wraps an error in a list, and OpenRouter a provider's in its own.
    """
    match error:
        case str() if error.lstrip().startswith(("{", "[")) and (parsed := json_or(error, None)):
            return _cause(parsed)
        case {"metadata": {"raw": inner}} if inner:
            return _cause(inner)
        case {"error": inner, **rest} if inner and (isinstance(inner, dict) or "message" not in rest):
            return _cause(inner)
        case {"message": str(inner)} | {"detail": str(inner)} | [{"error": inner}] if inner:
            return _cause(inner)
    return error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)


def no_completion(server: str, role: str, body: bytes, secrets: Iterable[str] = ()) -> str:
    """Return the problem with a successful answer that holds no reply."""
    if body.lstrip()[:1] == b"<":
        remedy = f"check that llm_clients.{role}.api_base is the address of the API (it often ends in /v1)"
        return f"{server} sent a web page and no completion: {error_message(body, secrets)}; {remedy}"
    return f"{server} sent no completion: {error_message(body, secrets)}"
