"""Any OpenAI-compatible server, through the openai SDK."""

import asyncio
import json
import logging
import os
import re
from typing import Any

import aiohttp
import httpx2
import openai
from pydantic import SecretStr

from clawloop.config.fields import check_url
from clawloop.config.llm import LLMClientConfig
from clawloop.config.secrets import reveal, reveal_within, secrets_in
from clawloop.core.errors import ClawloopError, ConfigError, EpisodeError, RunFailed
from clawloop.core.messages import shorten
from clawloop.llm.protocol import (
    LENGTH_OPTIONS,
    RateLimited,
    Readjusted,
    Reply,
    Request,
    TransientError,
    Unreachable,
)
from clawloop.llm.retry import parse_retry_after

CONNECT_TIMEOUT = 3.0

_BAD_KEY = re.compile(r"invalid.api.key|api.key.(is.)?(not.valid|invalid)|incorrect api key", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance is too low", re.IGNORECASE)
_REFUSES = r"(unsupported|not support|not allowed|deprecated|unrecognized|only|\"param\")"
_NO_TEMPERATURE = re.compile(f"{_REFUSES}.{{0,40}}temperature|temperature.{{0,40}}{_REFUSES}", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|not a valid) model|\bmodel\b.{0,100}(not found|does not exist)",
    re.IGNORECASE,
)


log = logging.getLogger(__name__)


def find_key(role: str, config: LLMClientConfig) -> str:
    """The client's own key; else the provider's, if requests go to the provider; else none."""
    if config.api_key is not None:
        return reveal(config.api_key, f"llm_clients.{role}.api_key")
    if (variable := config.endpoint.key_variable) is None:
        return ""
    if not os.environ.get(variable):
        raise ConfigError(
            f"llm_clients.{role}: no API key; export {variable}=…, set api_key, or try --dry-run"
        )
    return reveal(SecretStr(os.environ[variable]), variable)


def _find_address(config: LLMClientConfig) -> str:
    try:
        return check_url(config.endpoint.address)
    except ValueError as error:  # an api_base has been checked already
        raise ConfigError(f"OPENAI_BASE_URL: {error}") from None


class ApiBackend:
    def __init__(self, role: str, config: LLMClientConfig) -> None:
        self._role = role
        self._config = config
        self._key = find_key(role, config)
        self._address = _find_address(config)
        self._sampling = config.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        self._extra_body = reveal_within(config.extra_body, f"llm_clients.{role}.extra_body")
        in_body = [
            reveal_within(secret, "").get_secret_value() for _, secret in secrets_in(config.extra_body)
        ]
        self._secrets = [secret for secret in (self._key, *in_body) if secret]
        self._has_answered = False
        self._sdk = openai.AsyncOpenAI(
            api_key=self._key or "none",
            base_url=self._address,
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            http_client=openai.DefaultAioHttpClient(limits=httpx2.Limits(max_connections=10_000)),
        )
        self._headers: dict[str, str | openai.Omit] = {}
        if config.endpoint.key_variable != "OPENAI_API_KEY":
            # The SDK fills these from the environment, and they are meant for OpenAI alone.
            custom = [
                line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()
            ]
            self._headers = dict.fromkeys(["OpenAI-Organization", "OpenAI-Project", *custom], openai.omit)
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit

    async def complete(self, request: Request) -> Reply:
        body = {"model": self._config.model, "messages": request.messages, **self._sampling}
        if request.tools:
            body["tools"] = request.tools
        overruled = LENGTH_OPTIONS if self._config.max_tokens else ()
        options = {key: value for key, value in request.options.items() if key not in overruled}
        try:
            async with asyncio.timeout(self._config.timeout):
                # The typed `create` spends more time on each request than all the rest of an episode.
                response = await self._sdk.post(
                    "/chat/completions",
                    cast_to=httpx2.Response,
                    content=json.dumps(options | body | self._extra_body).encode(),
                    options={"headers": self._headers},
                )
        except openai.APIStatusError as error:
            raise self._refusal(error.status_code, error.response, body) from None
        except TimeoutError:
            raise TransientError(self._about(f"gave no reply in {self._config.timeout:g} s")) from None
        except (openai.APIConnectionError, aiohttp.ClientError) as error:
            raise self._broken_connection(error) from None
        return self._read(response, body)

    async def close(self) -> None:
        await self._sdk.close()

    def _read(self, response: httpx2.Response, body: dict[str, Any]) -> Reply:
        try:
            data = json.loads(response.content.decode(errors="replace"))
            if isinstance(error := data.get("error"), dict):  # gateways wrap their upstream's error in a 200
                code = error.get("code")
                raise self._refusal(code if isinstance(code, int) else 502, response, body)
            choice, usage = data["choices"][0], data.get("usage") or {}
            counts = [usage.get("prompt_tokens"), usage.get("completion_tokens")]
            sent, received = (count if isinstance(count, int) and count >= 0 else None for count in counts)
            reply = Reply.from_message(choice["message"], choice.get("finish_reason"), sent, received)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise TransientError(self._about(f"sent no completion: {self._quote(response)}")) from None
        if reply.finish_reason == "error":
            raise TransientError(self._about(f"failed in mid-reply: {self._quote(response)}"))
        self._has_answered = True
        return reply

    def _refusal(self, status: int, response: httpx2.Response, body: dict[str, Any]) -> ClawloopError:
        text, key = response.text[:10_000], f"llm_clients.{self._role}"
        problem = self._about(f"answered {status}: {self._quote(response)}")
        if status == 402 or _NO_CREDIT.search(text):
            return RunFailed(f"{problem}; add credit to the account")
        if status in (408, 409, 429) or status >= 500:
            kind = RateLimited if status in (429, 529) else TransientError
            return kind(problem, parse_retry_after(response.headers.get("retry-after")))
        # Once the key has worked, a 403 is about this request: some gateways moderate with it.
        if status == 401 or (not self._has_answered and (status == 403 or _BAD_KEY.search(text))):
            return RunFailed(f"{problem}; check the API key ({key}.api_key)")
        if status in (404, 405) or (_NO_MODEL.search(text) and not self._has_answered):
            return RunFailed(f"{problem}; check {key}.model, and that api_base ends as it should (often /v1)")
        if (
            "max_tokens" in body
            and "max_completion_tokens" in text
            and re.search("support|instead|deprec", text)
        ):
            self._sampling["max_completion_tokens"] = self._sampling.pop("max_tokens", body["max_tokens"])
            return Readjusted(problem)
        # Once a temperature has been accepted, a refusal that has the word in it is quoting the prompt.
        accepted = self._has_answered and "temperature" in self._sampling
        if "temperature" in body and not accepted and _NO_TEMPERATURE.search(text):
            if self._sampling.pop("temperature", None) is not None:
                log.warning("%s refuses a temperature, so it samples at its own.", self._config.model)
            return Readjusted(problem)
        return EpisodeError(problem)

    def _broken_connection(self, error: BaseException) -> TransientError:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                reason = os.strerror(cause.errno) if (cause.errno or 0) > 1 else str(cause)  # type: ignore[arg-type]
                remedy = f"start the server or fix llm_clients.{self._role}.api_base"
                return Unreachable(self._about(f"cannot be reached ({reason}); {remedy}"))
            cause = cause.__cause__
        return TransientError(self._about("dropped the connection"))

    def _about(self, what: str) -> str:
        return f"the {self._role} model {self._config.model} at {self._address} {what}"

    def _quote(self, response: httpx2.Response) -> str:
        try:
            text = str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            text = response.text
        for secret in self._secrets:  # a refusal may quote the request
            text = text.replace(secret, "[key]")
        return shorten(" ".join(text.split()), 300).rstrip(".")
