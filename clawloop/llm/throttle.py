"""An adaptive limit on requests in flight, lowered when the server rate-limits."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from clawloop.llm.retry import FIRST_DELAY, MAX_RETRY_AFTER
from clawloop.llm.protocol import RateLimited

MAX_PAUSES = 3
"""Consecutive pauses. After them requests use up their retries, so a server that refuses all fails fast."""


class Throttle:
    """Open until the first rate limit; then halved at each one, and raised by one per round of successes.

    If even a lone request is refused, the limit is on the rate, and everyone waits as long as asked.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self._in_flight = 0
        self._cuts = 0
        self._paused_until = 0.0
        self._pauses = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        while self._in_flight + 1 > self.limit:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await turn
            except asyncio.CancelledError:
                self._wake()  # it may have been woken already, and must pass the slot on
                raise
        self._in_flight += 1
        cuts_at_start = self._cuts
        try:
            if (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            yield
        except RateLimited as refusal:
            if cuts_at_start == self._cuts:  # a burst of refusals is one signal
                if (
                    self.limit == 1
                    and self._pauses < MAX_PAUSES
                    and (refusal.retry_after or 0) <= MAX_RETRY_AFTER
                ):
                    self._pauses += 1
                    self._paused_until = time.monotonic() + (refusal.retry_after or FIRST_DELAY)
                self._cuts += 1
                self.limit = max(1.0, min(self.limit, self._in_flight) / 2)
            raise
        else:
            self.limit += 1 / self.limit
            self._pauses = 0
        finally:
            self._in_flight -= 1
            self._wake()

    def _wake(self) -> None:
        free = self.limit - self._in_flight
        while self._waiting and free >= 1:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                free -= 1
