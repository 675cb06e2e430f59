"""Runs learning steps: one at a time, on a background thread, and automatically once they are due."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from clawloop.config.serve import ServeConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import RunFailed
from clawloop.core.messages import Json
from clawloop.traces import samples
from clawloop.traces.store import Store

POLL_SECONDS = 0.5
FIRST_PAUSE, LONGEST_PAUSE = 30.0, 3600.0
"""Seconds to wait after a step that failed. They double with each failure in a row."""
T = TypeVar("T")


class StepQueue:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._running: asyncio.Future[Json] | None = None
        self._interrupters = 0
        self._closed = False

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    async def run(self, step: Callable[[], Awaitable[Json]]) -> Json | None:
        """Run a step in its turn, and return its result.

        Return None if it was cancelled or never got its turn.
        """
        async with self._turn:
            if self._interrupters or self._closed:
                return None
            self._running = running = asyncio.ensure_future(step())
            await asyncio.wait([running])
            self._running = None
            return None if running.cancelled() else running.result()

    @asynccontextmanager
    async def interrupting(self) -> AsyncIterator[None]:
        """Take the next turn, cancelling the step in progress and those that are queued."""
        self._interrupters += 1
        try:
            if self._running:
                self._running.cancel()
            async with self._turn:
                yield
        finally:
            self._interrupters -= 1

    async def close(self) -> None:
        async with self.interrupting():
            self._closed = True


class Activity:
    def __init__(self) -> None:
        self._in_flight = 0
        self._last = time.monotonic()

    @contextmanager
    def request(self) -> Iterator[None]:
        self._in_flight += 1
        try:
            yield
        finally:
            self._last = time.monotonic()
            self._in_flight -= 1

    @property
    def idle_minutes(self) -> float:
        return 0.0 if self._in_flight else (time.monotonic() - self._last) / 60


async def step_when_due(
    config: ServeConfig, store: Store, activity: Activity, step: Callable[[int], Awaitable[Json]]
) -> None:
    """Start a step whenever one is due.

    `step(n)` has the judge read what is new, and goes on only if `n` rewarded episodes then wait.
    """
    pause = FIRST_PAUSE
    while config.learn_after_episodes or config.learn_after_idle_minutes:
        await asyncio.sleep(POLL_SECONDS)
        is_idle = activity.idle_minutes >= (config.learn_after_idle_minutes or float("inf"))
        if not (needed := 1 if is_idle else config.learn_after_episodes):
            continue
        with suppress(RunFailed):  # a store that cannot be read is reported where it is written
            counts = await store.run(samples.count)
            if counts.waiting + counts.unjudged * config.judge_traffic < needed:
                continue
            if (await step(needed))["status"] == "error":
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                pause = FIRST_PAUSE


class Background:
    """An event loop on a thread of its own, so that a pause in learning never pauses serving."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._work, name="clawloop-learning", daemon=True)
        self._thread.start()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the background loop.

        It outlives a cancelled caller, so that a client which stops waiting cannot cut a step short.
        """
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return await asyncio.shield(asyncio.wrap_future(future))

    @asynccontextmanager
    async def entered(self, context: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        value = await self.run(context.__aenter__())
        try:
            yield value
        finally:
            await self.run(context.__aexit__(None, None, None))

    async def aclose(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        await in_thread(self._thread.join)

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # on exit, it cancels what is left
            runner.get_loop().run_forever()
