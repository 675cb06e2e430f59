"""Steps that start by themselves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from clawloop.config.serve import ServeConfig
from clawloop.core.errors import RunFailed
from clawloop.proxy.wire import Json
from clawloop.serve import samples
from clawloop.serve.store import Store

POLL_SECONDS = 0.5
FIRST_PAUSE, LONGEST_PAUSE = 30.0, 3600.0
"""Seconds to wait after a step that failed. They double with each failure in a row."""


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
    """`step(n)` has the judge read what is new, and goes on only if `n` rewarded episodes then wait."""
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
