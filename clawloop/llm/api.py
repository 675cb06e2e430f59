"""The backend for a model behind an API: builds each request, and reads its reply or its error."""

import asyncio
import json
import logging
import math
import os
from collections import defaultdict
from dataclasses import replace

from clawloop.config.llm import ENDPOINTS, Api, LLMClientConfig
from clawloop.config.secrets import reveal_within, secrets_in
from clawloop.core.errors import ClawloopError
from clawloop.core.messages import Json
from clawloop.llm.connection import (
    CONNECTION_ERRORS,
    Connection,
    connection_error,
    error_message,
    find_key,
    no_completion,
)
from clawloop.llm.protocol import (
    LENGTH_FIELDS,
    LENGTH_OPTIONS,
    TRANSLATED,
    Backend,
    NativeRequest,
    Reply,
    ReplyLost,
    Request,
    RequestAdapted,
    TransientError,
)
from clawloop.llm.quirks import HOLD_FIELDS, TUNING_FIELDS, Quirks, end_at_stop
from clawloop.llm.refusals import Refusal
from clawloop.wire.completions import fault_in, field_of, finish_of
from clawloop.wire.registry import UPSTREAM_FORMATS
from clawloop.wire.roles import for_translation

_TRANSLATED = {
    *LENGTH_OPTIONS,
    "parallel_tool_calls",
    "reasoning_effort",
    "response_format",
    "stop",
    "thinking",
}

log = logging.getLogger(__name__)


class ApiBackend(Backend):
    def __init__(self, role: str, config: LLMClientConfig) -> None:
        self._role = role
        self._config = config
        key = find_key(role, config)
        self._connection = Connection(config, key, role)
        self._name = f"the {role} model {config.model} at {self._connection.address}"
        self._has_warned = False
        self._quirks: dict[str, Quirks] = defaultdict(lambda: Quirks.of(config.protocol))
        self._sampling = config.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
        self._extra_body = reveal_within(config.extra_body, f"llm_clients.{role}.extra_body")
        in_body = [
            reveal_within(secret, "").get_secret_value() for _, secret in secrets_in(config.extra_body)
        ]
        self._secrets = [secret for secret in (key, *in_body) if secret]
        self._has_answered = False
        self._accepted: set[str] = set()
        """The tuning fields that have been accepted, each with its value and model."""
        self._headers = _openai_headers() if config.endpoint.key_variable == "OPENAI_API_KEY" else {}

    async def complete(self, request: Request) -> Reply:
        model = request.model or self._config.model
        body = {"model": model, "messages": request.messages, **self._sampling}
        if request.native is TRANSLATED:
            body["messages"] = for_translation(request.messages, self._config.protocol)
        if request.tools:
            body["tools"] = request.tools
        overruled = LENGTH_OPTIONS if self._config.max_tokens else ()
        options = {key: value for key, value in request.options.items() if key not in overruled}
        asked = self._capped(
            options | request.hold | body | self._extra_body | request.described, request.cap
        )
        required, quirks = self._required(request), self._quirks[model]
        chat = quirks.adapt(asked, required)
        native = request.native if request.native and request.native.api in self._config.protocols else None
        api = (native and native.api) or self._config.protocol
        sent = (
            self._untranslated(native, chat, api, request)
            if native
            else self._translated(chat, api, request.shared)
        )
        sent, limit = quirks.without_stale(sent), Request([], options=chat).max_tokens
        if request.cap:
            sent |= {name: limit or request.cap for name in LENGTH_FIELDS if name in sent}
        refusal, usage = await self._post(api, sent, native.headers if native else {}), None
        if 200 <= refusal.status < 300:
            try:
                answer = json.loads(refusal.body.decode(errors="replace"))
                completion = UPSTREAM_FORMATS[api].parse_reply(answer)
                if not (fault := fault_in(completion)):
                    self._accepted.update(_tunings(chat).values())
                    if "stop" in asked and "stop" not in chat and not native:
                        end_at_stop(completion, asked["stop"])
                    return self._accept(
                        request, replace(reply_in(completion), native=answer if native else None)
                    )
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise ReplyLost(no_completion(self._name, self._role, refusal.body, self._secrets)) from None
            refusal = Refusal(fault[0], json.dumps(fault[1]).encode(), refusal.headers)
            usage = completion.get("usage")
        if refusal.is_cut_off:  # it reports no usage, but the model did write up to its limit
            return self._accept(request, Reply.from_message({}, "length", output_tokens=limit))
        error = self._adapt_to(refusal, model, chat, sent, required) or self._error_for(refusal, request.cap)
        if usage and isinstance(error, TransientError):
            error.billed = with_usage(Reply(""), usage)
        raise error

    async def close(self) -> None:
        await self._connection.close()

    def refused_fields(self) -> set[str]:
        return {quirk.field for quirk in self._quirks[self._config.model].known}

    def _required(self, request: Request) -> set[str]:
        """Return the fields that stay in a request even if the server refuses them.

        A program chose its tuning and its limit for the model that it names, which ours has replaced.
        """
        has_own_limit = request.max_tokens and not self._config.max_tokens
        others = request.options.keys() - {*TUNING_FIELDS, *LENGTH_OPTIONS}
        return {*self._extra_body, *others, *(() if has_own_limit else LENGTH_OPTIONS)}

    def _capped(self, chat: Json, cap: int | None) -> Json:
        """Return the request with `cap` in place of its own limit, or under the server's name for one."""
        if not cap:
            return chat
        is_openai = self._config.endpoint.address == ENDPOINTS["openai"].address
        own = [name for name in LENGTH_OPTIONS if name in chat]
        return chat | dict.fromkeys(own or ["max_completion_tokens" if is_openai else "max_tokens"], cap)

    def _translated(self, chat: Json, api: Api, shared: int = 0) -> Json:
        """Return a chat request in the format of `api`.

        A field of `extra_body` that has no translation is taken to be the server's own.
        """
        if api == "chat_completions":
            return chat
        own = {key: chat.get(key, value) for key, value in self._extra_body.items() if key not in _TRANSLATED}
        format = UPSTREAM_FORMATS[api]
        chat = format.with_cache_markers(chat, shared)
        return format.render_request({key: chat[key] for key in chat if key not in own}) | own

    def _untranslated(self, native: NativeRequest, chat: Json, api: Api, request: Request) -> Json:
        """Return the program's own request, unstreamed.

        Only the fields that the config overrides, or that the server refuses, are translated.
        """
        own = request.options | {k: v for k, v in request.described.items() if k not in self._extra_body}
        bare = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": request.max_tokens}
        dropped = {name: value for name, value in own.items() if name not in chat and name != "stop"}
        overrides = {k: v for k, v in chat.items() if k not in ("messages", "tools") and v != own.get(k)}
        before = self._translated(bare | dropped, api)
        after = self._translated(bare | dict.fromkeys(dropped) | overrides, api)
        gone = {"stream", "stream_options", *(before.keys() - after.keys())}
        body = {name: value for name, value in native.body(chat).items() if name not in gone}
        return body | {name: value for name, value in after.items() if value != before.get(name)}

    async def _post(self, api: Api, body: Json, headers: dict[str, str]) -> Refusal:
        """Return the server's whole answer, whatever its status."""
        path, data = UPSTREAM_FORMATS[api].path, json.dumps(body).encode()
        try:
            async with (
                asyncio.timeout(self._config.timeout),
                await self._connection.post(path, data, [*(self._headers | headers).items()]) as response,
            ):
                return Refusal(response.status, await response.read(), response.headers)
        except CONNECTION_ERRORS as error:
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

    def _adapt_to(
        self, refusal: Refusal, model: str, chat: Json, sent: Json, required: set[str]
    ) -> RequestAdapted | None:
        accepted = {name for name, tuning in _tunings(chat).items() if tuning in self._accepted}
        if not (learned := self._quirks[model].after(refusal, chat, sent, required, accepted)):
            return None
        learned.warn_of_new(self._quirks[model], model)
        self._quirks[model] = learned
        return RequestAdapted(f"{self._name} refused a field of the request")

    def _error_for(self, refusal: Refusal, cap: int | None) -> ClawloopError:
        problem = f"{self._name} answered {refusal.status}: {error_message(refusal.body, self._secrets)}"
        if cap and (refused := refusal.of_cap(cap, problem)):
            return refused
        return refusal.as_error(problem, self._role, has_answered=self._has_answered)


def _tunings(chat: Json) -> dict[str, str]:
    """Return a key for the value of each tuning field. What a model takes may depend on its effort."""
    model = f"{chat['model']} {chat.get('reasoning_effort')}"
    held = {name: f"{model} {name}" for name in HOLD_FIELDS if name in chat}  # a short list always differs
    return held | {name: f"{model} {name} {chat[name]}" for name in TUNING_FIELDS if name in chat}


def _openai_headers() -> dict[str, str]:
    """Return the headers that OpenAI's SDK takes from the environment. They are for OpenAI alone."""
    ids = {
        "OpenAI-Organization": os.getenv("OPENAI_ORG_ID"),
        "OpenAI-Project": os.getenv("OPENAI_PROJECT_ID"),
    }
    lines = (line.partition(":") for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines())
    custom = {name.strip(): value.strip() for name, colon, value in lines if colon}
    return {name: id for name, id in ids.items() if id} | custom


def reply_in(completion: Json) -> Reply:
    choice = completion["choices"][0]
    reply = Reply.from_message(choice["message"], finish_of(choice.get("finish_reason")))
    return with_usage(replace(reply, logprobs=choice.get("logprobs")), completion.get("usage"))


def with_usage(reply: Reply, usage: object) -> Reply:
    """Return the reply with the tokens and dollars that its server reported."""
    sent, received, total = (_count(usage, f"{kind}_tokens") for kind in ("prompt", "completion", "total"))
    if sent is not None and total is not None and total - sent > (received or 0):
        received = total - sent  # Gemini bills thinking, but leaves it out of completion_tokens
    if not (sent or received):  # zeros are how some servers say that they do not count
        sent = received = None
    details = field_of(usage, "prompt_tokens_details")
    cached = _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens")
    written = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    by_lifetime = field_of(details, "cache_creation_token_details") or field_of(usage, "cache_creation")
    return replace(
        reply,
        input_tokens=sent,
        output_tokens=received,
        cached_tokens=cached
        or _count(usage, "cached_tokens")
        or _count(usage, "cache_read_input_tokens")
        or 0,
        cache_write_tokens=written or 0,
        hour_cache_write_tokens=_count(details, "hour_cache_write_tokens")
        or _count(by_lifetime, "ephemeral_1h_input_tokens")
        or 0,
        usd=_cost(usage),
    )


def _cost(usage: object) -> float | None:
    cost = _number(usage, "cost")
    if cost is not None and field_of(usage, "is_byok"):  # OpenRouter's own figure is then only its fee
        return cost + (_number(field_of(usage, "cost_details"), "upstream_inference_cost") or 0.0)
    return _number(field_of(usage, "cost"), "total_cost") if cost is None else cost


def _number(value: object, name: str) -> float | None:
    number = field_of(value, name)
    return number if type(number) in (int, float) and 0 <= number < math.inf else None


def _count(value: object, name: str) -> int | None:
    return None if (number := _number(value, name)) is None else int(number)
