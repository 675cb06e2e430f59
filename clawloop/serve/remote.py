"""Reaching a running server from the command line."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from clawloop.config.secrets import reveal
from clawloop.config.serve import TOKEN_VARIABLE, ServeConfig, address_of
from clawloop.core.errors import ClawloopError, ConfigError
from clawloop.core.messages import json_or, shorten
from clawloop.envs.remote.config import RemoteConfig
from clawloop.envs.remote.http import Http, Response
from clawloop.llm.protocol import TransientError, Unreachable
from clawloop.serve.access import Running, running_in, running_on
from clawloop.serve.config import is_url, load_serve_section, served_directory


class ServerDown(ClawloopError):
    """Nothing listens at the address."""


@dataclass(frozen=True)
class Remote:
    """A client of a server's admin routes.

    It follows no redirect and uses no HTTP proxy, to protect the token.
    """

    address: str
    token: str = field(repr=False)

    async def call(self, method: str, action: str, body: object, seconds: float) -> dict[str, Any]:
        http = Http(self.address, RemoteConfig(timeout=seconds))
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        route = f"{method} /v1/admin/{action}"
        try:
            return await http.attempt(route, self._read, accept=range(1000), json=body, headers=headers)
        except (Unreachable, ValueError) as error:  # the second is for a name that no host can have
            remedy = "start a server with `clawloop serve CONFIG`, or give its --port or --url"
            if action in ("rollback", "approve"):
                remedy += f". `clawloop {action} CONFIG`, with neither, also works while it is down"
            raise ServerDown(f"{error}; {remedy}") from None
        except TransientError as error:
            raise ClawloopError(
                f"{error}. A step that has begun goes on, and `clawloop status` and the server's log show "
                "how it ends; if the request timed out, raise --timeout"
            ) from None
        finally:
            await http.close()

    def not_ours(self, detail: str) -> ClawloopError:
        return ClawloopError(
            f"{self.address} is not answering as clawloop serve does ({detail}); check --port or --url"
        )

    def _read(self, response: Response) -> dict[str, Any]:
        status, reply = response.status, json_or(response.body, None)
        if status in (401, 403):
            remedy = f"pass its CONFIG or directory, or export {TOKEN_VARIABLE} with the value of serve.token"
            raise ClawloopError(f"{self.address} refused the request ({status}: {_reason(reply)}); {remedy}")
        if not isinstance(reply, dict) or status in (404, 405):
            raise self.not_ours(f"status {status}")
        if status == 200 and reply.get("status") == "error":
            raise ClawloopError(_reason(reply))
        if status != 200:
            raise ClawloopError(
                f"{_reason(reply)}\nThe server's log and `clawloop status` say more; then try again."
            )
        return reply


def find_server(config: Path | None, port: int | None, url: str | None) -> Remote:
    if port is not None and url is not None:
        raise ConfigError("--port and --url are both given; keep one")
    section = load_serve_section(config) if config else ServeConfig()
    folder = served_directory(config) if config else None
    own = running_in(folder) if folder else None
    if url is not None:
        address = _checked(url)
        own = own if folder else _running_at(address)
    else:
        own = own if folder else running_on(port or section.port)
        address = (
            own.address if own and not (config and port) else address_of(section.host, port or section.port)
        )
    return Remote(address, (own and own.token) or _token(section))


def _running_at(address: str) -> Running | None:
    own = running_on(urlsplit(address).port or 0)
    return own if own and own.address == address.replace("//localhost:", "//127.0.0.1:") else None


def _checked(url: str) -> str:
    if not is_url(url := url if "://" in url else f"http://{url}"):
        raise ConfigError("--url: must be an address like http://127.0.0.1:30000, with no password in it")
    return url.rstrip("/").removesuffix("/v1")


def _token(section: ServeConfig) -> str:
    given = reveal(SecretStr(os.environ.get(TOKEN_VARIABLE, "")), TOKEN_VARIABLE)
    try:
        return (reveal(section.token, "serve.token") if section.token else "") or given
    except ConfigError:
        if given:
            return given
        raise


def _reason(reply: Any) -> str:
    """Return the message of our error, of an OpenAI error, or of a gateway's."""
    while isinstance(reply, dict):
        reply = reply.get("message") or reply.get("error") or reply.get("detail")
    return shorten(str(reply or "no reason given"), 2000)
