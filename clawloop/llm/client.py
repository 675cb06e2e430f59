"""The client that every role uses: each attempt is admitted, journalled, throttled and charged."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from clawloop.config.llm import LLMClientConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Usage
from clawloop.core.errors import ClawloopError, RunFailed, RunStopped
from clawloop.core.messages import Message, Tool, count_message_tokens
from clawloop.llm.ledger import Meter
from clawloop.llm.protocol import Backend, Reply, Request, Unreachable
from clawloop.llm.retry import with_retries
from clawloop.llm.throttle import Throttle

T = TypeVar("T")


@dataclass
class Tab:
    """The calls of one episode, by any role.

    A failure stays on it until that role's next success, so an environment that swallows the
    exception still cannot turn it into a reward.
    """

    seed: int = 0
    usage: Usage = field(default_factory=Usage)
    failures: dict[str, ClawloopError] = field(default_factory=dict)

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _tab.set(self)
        try:
            yield
        finally:
            _tab.reset(token)


_tab: ContextVar[Tab | None] = ContextVar("tab", default=None)


class LLMClient:
    """A model in one role. Make it on the event loop that it is to run on."""

    def __init__(self, role: str, config: LLMClientConfig, backend: Backend, meter: Meter) -> None:
        self.role = role
        self.config = config
        self.backend = backend
        self._meter = meter
        self._throttle = Throttle()
        self._loop = asyncio.get_running_loop()
        self._from_threads: set[Future[Any]] = set()
        self._closed = False

    async def chat(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Reply:
        tab = _tab.get()
        seed = seed_from(tab.seed, self.role, tab.usage.calls) if tab else None
        return await self.send(Request(list(messages), list(tools) if tools else None, seed))

    def chat_sync(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Reply:
        """`chat`, for code that runs in a thread."""
        return self.wait_for(self.chat(messages, tools))

    async def send(self, request: Request) -> Reply:
        tab = _tab.get() or Tab()
        try:
            reply = await with_retries(lambda: self._attempt(request, tab), self.config.max_retries)
        except Unreachable as error:
            tab.failures[self.role] = failure = RunFailed(str(error))
            raise failure from None
        except ClawloopError as error:
            tab.failures[self.role] = error
            raise
        tab.failures.pop(self.role, None)
        return reply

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
        for future in self._from_threads.copy():
            future.cancel()
        await self.backend.close()

    async def _attempt(self, request: Request, tab: Tab) -> Reply:
        async with self._throttle.slot():
            await self._meter.admit(self.role)
            tab.usage += Usage(calls=1)
            reply = await self.backend.complete(request)
        cost = self.cost_of(request, reply)
        tab.usage += cost
        await self._meter.charge(self.role, cost)
        return reply

    def cost_of(self, request: Request, reply: Reply) -> Usage:
        """Tokens and dollars. What a server does not report is estimated, so that caps still hold."""
        sent, received = reply.input_tokens, reply.output_tokens
        if sent is None:
            sent = count_message_tokens(request.messages)
        if received is None:
            received = count_message_tokens([reply.message])
        price = self.config.price
        return Usage(
            0, sent, received, (sent * price.input + received * price.output) / 1e6 if price else None
        )
