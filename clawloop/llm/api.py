"""Any model server, through the openai SDK's transport."""

import asyncio
import json
import logging
import os
from dataclasses import replace

import httpx2
import openai
from pydantic import SecretStr

from clawloop.config.fields import check_url
from clawloop.config.llm import ENDPOINTS, Api, LLMClientConfig
from clawloop.config.secrets import reveal, reveal_within, secrets_in
from clawloop.core.errors import ClawloopError, ConfigError
from clawloop.core.messages import Json
from clawloop.llm.anthropic_format import with_cache_markers
from clawloop.llm.completions import fault_in, reply_in, with_usage
from clawloop.llm.connection import CONNECTION_ERRORS, connection_error, error_message, no_completion
from clawloop.llm.dialects import DIALECTS, key_headers
from clawloop.llm.protocol import (
    LENGTH_FIELDS,
    LENGTH_OPTIONS,
    Backend,
    NativeRequest,
    Reply,
    ReplyLost,
    Request,
    RequestAdapted,
    TransientError,
)
from clawloop.llm.quirks import SAMPLING_FIELDS, Quirk, adapt, end_at_stop, quirks_shown, warn_of
from clawloop.llm.refusals import Refusal

CONNECT_TIMEOUT = 3.0

_TRANSLATED = {
    *LENGTH_OPTIONS,
    "parallel_tool_calls",
    "reasoning_effort",
    "response_format",
    "stop",
    "thinking",
}

log = logging.getLogger(__name__)


def find_key(role: str, config: LLMClientConfig) -> str:
    """The client's own key; else the provider's, if requests go to the provider; else none."""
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


class ApiBackend(Backend):
    def __init__(self, role: str, config: LLMClientConfig) -> None:
        self._role = role
        self._config = config
        key, address = find_key(role, config), _find_address(config)
        self._name = f"the {role} model {config.model} at {address}"
        self._has_warned = False
        self._quirks: set[Quirk] = set()
        self._sampling = config.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        self._extra_body = reveal_within(config.extra_body, f"llm_clients.{role}.extra_body")
        in_body = [
            reveal_within(secret, "").get_secret_value() for _, secret in secrets_in(config.extra_body)
        ]
        self._secrets = [secret for secret in (key, *in_body) if secret]
        self._has_answered = False
        self._accepted: set[str] = set()
        self._sdk = openai.AsyncOpenAI(
            api_key=key or "none",
            base_url=address,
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
        self._headers |= {"Authorization": openai.omit, **key_headers(config, key)}

    async def complete(self, request: Request) -> Reply:
        body = {"model": request.model or self._config.model, "messages": request.messages, **self._sampling}
        if request.tools:
            body["tools"] = request.tools
        overruled = LENGTH_OPTIONS if self._config.max_tokens else ()
        options = {key: value for key, value in request.options.items() if key not in overruled}
        # A program chose its sampling for the model that it names, which ours has replaced.
        required = {*self._extra_body, *(options.keys() - body.keys() - SAMPLING_FIELDS)}
        asked = self._capped(options | body | self._extra_body, request.cap)
        chat = adapt(asked, self._quirks, required)
        native = request.native if request.native and request.native.api in self._config.protocols else None
        api = native.api if native else self._config.protocol
        sent = (
            self._untranslated(native, chat, request)
            if native
            else self._translated(chat, api, request.shared)
        )
        if request.cap:
            sent |= {name: request.cap for name in LENGTH_FIELDS if name in sent}
        response = await self._post(api, sent, native.headers if native else {})
        refusal, usage = Refusal(response.status_code, response.content, response.headers), None
        if response.is_success:
            try:
                answer = json.loads(refusal.body.decode(errors="replace"))
                completion = DIALECTS[api].to_completion(answer)
                if not (fault := fault_in(completion)):
                    self._accepted.update(chat)
                    if "stop" in asked and "stop" not in chat and not native:
                        end_at_stop(completion["choices"][0]["message"], asked["stop"])
                    return self._accept(
                        request, replace(reply_in(completion), native=answer if native else None)
                    )
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise ReplyLost(no_completion(self._name, self._role, refusal.body, self._secrets)) from None
            refusal = Refusal(fault[0], json.dumps(fault[1]).encode(), response.headers)
            usage = completion.get("usage")
        if refusal.is_cut_off:  # it reports no usage, but the model did write up to its limit
            limit = Request([], options=chat).max_tokens
            return self._accept(request, Reply.from_message({}, "length", output_tokens=limit))
        error = self._adapt_to(refusal, chat, required) or self._error_for(refusal, request.cap)
        if usage and isinstance(error, TransientError):
            error.billed = with_usage(Reply(""), usage)
        raise error

    async def close(self) -> None:
        await self._sdk.close()

    def _capped(self, chat: Json, cap: int | None) -> Json:
        """Return the request with `cap` in place of its own limit, or under the server's name for one."""
        if not cap:
            return chat
        is_openai = self._config.endpoint.address == ENDPOINTS["openai"].address
        own = [name for name in LENGTH_OPTIONS if name in chat]
        return chat | dict.fromkeys(own or ["max_completion_tokens" if is_openai else "max_tokens"], cap)

    def _translated(self, chat: Json, api: Api, shared: int = 0) -> Json:
        """A field of `extra_body` that has no translation is taken to be the server's own."""
        if api == "chat_completions":
            return chat
        own = {key: value for key, value in self._extra_body.items() if key not in _TRANSLATED}
        if api == "messages":
            chat = with_cache_markers(chat, shared)
        return DIALECTS[api].to_request({key: chat[key] for key in chat if key not in own}) | own

    def _untranslated(self, native: NativeRequest, chat: Json, request: Request) -> Json:
        """The program's own request, unstreamed. Only what the config overrides in it is translated."""
        bare = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": request.max_tokens}
        overrides = {
            k: v for k, v in chat.items() if k not in ("messages", "tools") and v != request.options.get(k)
        }
        before, after = (self._translated(body, native.api) for body in (bare, bare | overrides))
        body = {k: v for k, v in native.body(chat).items() if k not in ("stream", "stream_options")}
        return body | {k: v for k, v in after.items() if v != before.get(k)}

    async def _post(self, api: Api, body: Json, headers: dict[str, str]) -> httpx2.Response:
        try:
            async with asyncio.timeout(self._config.timeout):
                # The typed `create` spends more time on each request than all the rest of an episode.
                return await self._sdk.post(
                    DIALECTS[api].path,
                    cast_to=httpx2.Response,
                    content=json.dumps(body).encode(),
                    options={"headers": self._headers | headers},
                )
        except openai.APIStatusError as error:
            return error.response
        except (openai.APIConnectionError, *CONNECTION_ERRORS) as error:
            raise connection_error(error, self._name, self._config.timeout, role=self._role) from None

    def _accept(self, request: Request, reply: Reply) -> Reply:
        self._has_answered = True
        if (
            reply.is_only_reasoning
            and reply.finish_reason == "length"
            and not (request.cap or self._has_warned)
        ):
            self._has_warned = True
            log.warning(
                "Warning: %s spent its reply on reasoning, and so failed; raise max_tokens.", self._name
            )
        return reply

    def _adapt_to(self, refusal: Refusal, sent: Json, required: set[str]) -> RequestAdapted | None:
        # Once such a field has been accepted, a refusal that mentions it is quoting the prompt.
        required = required | (self._accepted & SAMPLING_FIELDS)
        if not (shown := quirks_shown(refusal.status, refusal.body, sent, required)):
            return None
        warn_of(shown - self._quirks, self._config.model)
        self._quirks |= shown
        return RequestAdapted(f"{self._name} refused a field of the request")

    def _error_for(self, refusal: Refusal, cap: int | None) -> ClawloopError:
        problem = f"{self._name} answered {refusal.status}: {error_message(refusal.body, self._secrets)}"
        if cap and (refused := refusal.of_cap(cap, problem)):
            return refused
        return refusal.as_error(problem, self._role, has_answered=self._has_answered)
