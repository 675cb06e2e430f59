"""The client that every role uses: each attempt is throttled, sized, admitted and charged."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from clawloop.config.llm import AGENT_ROLES, LLMClientConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted, ClawloopError, EpisodeError, RunFailed, RunStopped
from clawloop.core.messages import Message, Tool, count_message_tokens, count_tokens
from clawloop.llm.ledger import Cost, Demand, Grant, Meter
from clawloop.llm.prices import dearest_rates, has_price, usd_for
from clawloop.llm.protocol import (
    Backend,
    CapRefused,
    ContextTooLong,
    Reply,
    ReplyLost,
    Request,
    RequestAdapted,
    TransientError,
    Unreachable,
)
from clawloop.llm.retry import (
    MAX_RETRY_AFTER,
    Health,
    Throttle,
    check_health,
    patience_of,
    wait_out,
    with_retries,
)
from clawloop.llm.sizing import Sizer, Sizing, was_prompt_cut

T = TypeVar("T")

_HELLO = Request([{"role": "user", "content": "Say OK."}])
_MAX_OUTAGES = 3
"""The most outages that one request waits out. The request may itself be what brings the server down."""
_LONG_WAIT = 10.0

log = logging.getLogger(__name__)


@dataclass
class EpisodeUsage:
    """The calls of one episode, by any role.

    A failure stays on it until that role's next success, so an environment that swallows the
    exception still cannot turn it into a reward.
    """

    seed: int = 0
    usage: Usage = field(default_factory=Usage)
    own: Usage = field(default_factory=Usage)
    """The usage of the agent itself, without that of a judge or a simulated user."""
    failures: dict[str, ClawloopError] = field(default_factory=dict)
    last_failure: ClawloopError | None = None
    """The latest failure, kept even after a later success."""

    def add(self, role: str, usage: Usage) -> None:
        self.usage += usage
        if role in AGENT_ROLES:
            self.own += usage

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _episode.set(self)
        try:
            yield
        finally:
            _episode.reset(token)


_episode: ContextVar[EpisodeUsage | None] = ContextVar("episode", default=None)


class LLMClient:
    """The client of one role's model. Create it on the event loop that it will run on."""

    def __init__(
        self,
        role: str,
        config: LLMClientConfig,
        backend: Backend,
        meter: Meter,
        answered: set[str] | None = None,
    ) -> None:
        """Create the client. `answered` holds the servers that have answered, and is shared within a run."""
        self.role = role
        self.config = config
        self.backend = backend
        self._meter = meter
        self._throttle = Throttle()
        self._sizers: dict[str | None, Sizer] = {}
        self._loop = asyncio.get_running_loop()
        self._from_threads: set[Future[Any]] = set()
        self._closed = self._has_given_text = False
        self._last_answered: Request | None = None
        self._last_fault: TransientError | None = None
        """The latest failure since the last successful request."""
        self._check: asyncio.Task[Health] | None = None
        self._answered = set() if answered is None else answered
        self._server = config.api_base or config.provider
        self._announced_until = 0.0

    async def chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Reply:
        spent = _episode.get()
        seed = seed_from(spent.seed, self.role, spent.usage.calls) if spent else None
        return await self.send(Request(list(messages), list(tools) if tools else None, seed))

    def chat_sync(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Reply:
        """Call `chat` from code that runs in a thread."""
        return self.wait_for(self.chat(messages, tools))

    async def send(self, request: Request) -> Reply:
        spent = _episode.get() or EpisodeUsage()
        try:
            reply = await self._send(request, spent)
            self._check_reply(request, reply)
        except ClawloopError as error:
            spent.failures[self.role] = spent.last_failure = error
            raise
        spent.failures.pop(self.role, None)
        return reply

    async def embed(self, model: str, most: int, send: Callable[[], Awaitable[tuple[T, int | None]]]) -> T:
        """Count a call for embeddings of up to `most` tokens, which `send` makes.

        It returns the answer, and the tokens that the server counted. A model with no list price is counted
        at this client's input price.
        """
        listed = self.config.model_copy(update={"model": model, "input_price": None, "output_price": None})
        config = listed if has_price(listed) else self.config
        spent = _episode.get() or EpisodeUsage()
        try:
            grant = await self._admit(
                Demand(self.role, Cost(0, most, most * dearest_rates(config, most).input)), spent
            )
        except ClawloopError as error:
            spent.failures[self.role] = spent.last_failure = error
            raise
        usage = None
        try:
            answer, counted = await send()
            tokens = most if counted is None else counted
            usage = Usage(0, tokens, 0, usd_for(config, tokens, 0))
            return answer
        finally:
            await self._charge(spent, grant, usage)

    def wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the client's loop, and block this thread until it is done."""
        if asyncio._get_running_loop() is self._loop:
            coroutine.close()
            raise RuntimeError("chat_sync would block the event loop: in async code, await chat instead")
        if self._closed:
            coroutine.close()
            raise RunStopped("the run has ended")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._from_threads.add(future)
        try:
            return future.result()
        finally:
            self._from_threads.discard(future)

    async def close(self) -> None:
        self._closed = True
        if self._check:
            self._check.cancel()
        for future in self._from_threads.copy():
            future.cancel()
        await self.backend.close()

    def priced(self, sent: int, received: int) -> Usage:
        return Usage(0, sent, received, usd_for(self.config, sent, received))

    def _check_reply(self, request: Request, reply: Reply) -> None:
        """Raise if the server's setup spoiled the reply, so that it is never scored as the model's."""
        if self.config.provider == "local":
            return
        server = f"the server of the {self.role} model {self.config.model}"
        if was_prompt_cut(request, reply):
            raise ContextTooLong(
                f"{server} counted far fewer tokens than it was sent, so it cut the prompt; "
                "raise its context length (OLLAMA_CONTEXT_LENGTH in Ollama)"
            )
        self._has_given_text |= bool(reply.content or reply.tool_calls)
        if reply.is_only_reasoning and reply.finish_reason == "stop" and not self._has_given_text:
            raise EpisodeError(
                f"{server} has sent only reasoning, and no answer; its reasoning parser may not fit the "
                "model (--reasoning-parser in vLLM and SGLang, --reasoning-format in llama.cpp)"
            )

    async def _send(self, request: Request, spent: EpisodeUsage, outages: int = 0) -> Reply:
        sizing = self._sizer(request).start(request)
        try:
            return await with_retries(lambda: self._attempt(request, sizing, spent), self.config.max_retries)
        except TransientError as error:
            health = await self._health_after(error)
            if health is Health.BACK and outages < _MAX_OUTAGES:
                return await self._send(request, spent, outages + 1)
            if isinstance(error, Unreachable) and health is Health.DOWN:
                raise RunFailed(str(error)) from None
            if health is Health.DOWN:
                raise RunFailed(
                    f"{error}; it fails other requests too, so try again once it is back"
                ) from None
            raise
        except BudgetExhausted:
            if self._last_fault and self._last_answered is None:  # retries alone have spent it
                raise RunFailed(str(self._last_fault)) from None
            raise

    async def _health_after(self, error: TransientError) -> Health:
        """Test the server with its last successful request. Callers share a test."""
        patience = patience_of(self.config) if self._server in self._answered else 0.0
        is_unreachable = isinstance(error, Unreachable)
        if is_unreachable and not patience:
            return Health.DOWN

        request = self._last_answered or _HELLO
        sizing = self._sizer(request).start(request)

        async def probe() -> Reply:
            return await self._attempt(request, sizing, EpisodeUsage())

        async def test() -> Health:
            if patience:
                return await wait_out(probe, self.role, patience)
            try:
                return await check_health(probe, self.config.timeout)
            except BudgetExhausted:
                return Health.UP if self._last_answered else Health.DOWN

        health = Health.UP
        if self._last_fault:
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(test())
            health = await asyncio.shield(self._check)
        return Health.BACK if is_unreachable and health is Health.UP else health

    async def _attempt(self, request: Request, sizing: Sizing, spent: EpisodeUsage) -> Reply:
        sizer, usage = self._sizer(request), None
        async with self._throttle.slot():
            grant = await self._admit(demand := sizer.demand(self.role, sizing), spent)
            cap = sizer.cap(sizing, demand, grant)
            try:
                reply = await self.backend.complete(replace(request, cap=cap) if cap else request)
                sizer.note(sizing, usage := self._cost_of(request, sizing, reply))
            except ClawloopError as error:
                usage = self._note_failure(request, sizing, error)
                if isinstance(error, CapRefused):
                    sizer.note_refusal(sizing, error)
                raise
            finally:
                await self._charge(spent, grant, usage)
        self._last_answered, self._last_fault = request, None
        self._answered.add(self._server)
        if sizer.was_cut(sizing, cap, reply):
            raise RequestAdapted("the reply needs more room than it was given")
        return reply

    def _sizer(self, request: Request) -> Sizer:
        if (model := request.model) not in self._sizers:
            self._sizers[model] = Sizer(self.config.for_model(model) if model else self.config)
        return self._sizers[model]

    def _cost_of(self, request: Request, sizing: Sizing, reply: Reply) -> Usage:
        """Return a reply's tokens and dollars. What a server does not report is estimated."""
        sent, received = reply.input_tokens, reply.output_tokens
        if sent is None:
            sent = count_message_tokens(request.messages) + count_tokens(str(request.tools or ""))
        if received is None:
            reasoning = reply.original.get("reasoning_content") or reply.original.get("reasoning") or ""
            received = count_message_tokens([reply.original or reply.message]) + count_tokens(str(reasoning))
        cache = reply.cached_tokens, reply.cache_write_tokens, reply.hour_cache_write_tokens
        usd = usd_for(self._sizer(request).config, sent, received, *cache, sizing.bounds.service_tier)
        # A gateway that knows no price may report a cost of 0.
        return Usage(0, sent, received, reply.usd if reply.usd or usd is None else usd)

    def _note_failure(self, request: Request, sizing: Sizing, error: ClawloopError) -> Usage | None:
        """Return what the failed call cost, or None if that is not known."""
        if not isinstance(error, TransientError):
            return Usage()
        if isinstance(error, CapRefused):
            return Usage()
        self._last_fault = error
        self._announce_wait(error.retry_after or 0.0)
        if error.billed and (error.billed.input_tokens or error.billed.output_tokens):
            return self._cost_of(request, sizing, error.billed)
        return None if isinstance(error, ReplyLost) else Usage(calls=-isinstance(error, Unreachable))

    def _announce_wait(self, seconds: float) -> None:
        if _LONG_WAIT <= seconds <= MAX_RETRY_AFTER and time.monotonic() > self._announced_until:
            self._announced_until = time.monotonic() + seconds
            log.warning("Waiting %.0f s, as the %s model's server asks.", seconds, self.role)

    async def _admit(self, demand: Demand, spent: EpisodeUsage) -> Grant:
        grant = await self._meter.admit(demand)
        spent.add(self.role, Usage(calls=1))
        return grant

    async def _charge(self, spent: EpisodeUsage, grant: Grant, usage: Usage | None) -> None:
        spent.add(self.role, usage or Usage())
        await self._meter.charge(grant, usage)
