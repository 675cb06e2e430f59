"""How a failed HTTP request is classified and worded, for models and environments alike."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress

import aiohttp

from clawloop.core.messages import json_or, one_line
from clawloop.llm.protocol import ReplyLost, TransientError, Unreachable

CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError, ConnectionError)


def connection_error(
    error: BaseException, server: str, seconds: float, *, route: str = "", role: str = ""
) -> TransientError:
    """`Unreachable` if nothing was sent. With a model's `role`, the message names the setting to change."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        cause = cause.__cause__  # the openai SDK wraps aiohttp's errors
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
    """The message in an error body, or else the body, as one short line without `secrets`."""
    text = body.decode(errors="replace")
    with suppress(RecursionError):
        text = _cause(text)
    for secret in secrets:  # an error may quote the request
        text = text.replace(secret, "[key]")
    return one_line(text[:10_000], 300).rstrip(".")


def _cause(error: object) -> str:
    """The innermost message. Gemini wraps an error in a list, and OpenRouter a provider's in its own."""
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
    """The problem with a successful answer that holds no reply."""
    if body.lstrip()[:1] == b"<":
        remedy = f"check that llm_clients.{role}.api_base is the address of the API (it often ends in /v1)"
        return f"{server} sent a web page and no completion: {error_message(body, secrets)}; {remedy}"
    return f"{server} sent no completion: {error_message(body, secrets)}"
