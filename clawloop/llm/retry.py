"""When to send again: backoff that honours Retry-After, waiting out an outage, and throttling."""

import asyncio
import logging
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import TypeVar

from clawloop.config.llm import LLMClientConfig
from clawloop.core.errors import BudgetExhausted, EpisodeError, RunFailed
from clawloop.llm.protocol import RateLimited, RequestAdapted, TransientError

T = TypeVar("T")

FIRST_DELAY = 0.25
MAX_DELAY = 30.0
MAX_RETRY_AFTER = 120.0

_jitter = random.SystemRandom()  # leaves the user's seeded `random` alone
OUTAGE_SECONDS = 300.0
_CHECK_RETRIES = 4
_CHECK_SECONDS = 10.0
_LONGEST_PAUSE = 15.0
log = logging.getLogger(__name__)
MAX_PAUSES = 3
"""The most pauses in a row.

After them requests use their retries, so a server that refuses all fails fast.
"""


async def with_retries(attempt: Callable[[], Awaitable[T]], max_retries: int) -> T:
    """Repeat `attempt` while it raises `TransientError`; the last such error is the caller's."""
    retries = 0
    while True:
        try:
            return await attempt()
        except RequestAdapted:
            continue
        except TransientError as error:
            asked = error.retry_after or 0.0
            if retries >= max_retries or asked > MAX_RETRY_AFTER:
                raise
            await asyncio.sleep(asked + backoff(retries))
            retries += 1


def backoff(retries: int) -> float:
    return min(MAX_DELAY, FIRST_DELAY * 2.0 ** min(retries, 16)) * _jitter.uniform(0.5, 1.0)


def parse_retry_after(header: str | None) -> float | None:
    """Return seconds to wait, from either form of the header: a number or a date."""
    with suppress(ValueError):
        return max(0.0, float(header or ""))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header or "").timestamp() - time.time())
    return None


class Health(Enum):
    UP = auto()
    BACK = auto()
    """The server was down and has recovered, so requests that failed meanwhile should be retried."""
    DOWN = auto()


def patience_of(config: LLMClientConfig) -> float:
    """Return the seconds of outage to wait out.

    Whoever lowers `max_retries` wants to hear of a failure soon.
    """
    if config.outage_timeout is not None:
        return config.outage_timeout
    is_hurried = config.max_retries < LLMClientConfig.model_fields["max_retries"].default
    return 0.0 if is_hurried else OUTAGE_SECONDS


async def check_health(probe: Callable[[], Awaitable[object]], seconds: float) -> Health:
    """Whether a few tries of `probe`, a request that should succeed, get any answer."""
    try:
        async with asyncio.timeout(seconds + _CHECK_SECONDS):
            await with_retries(probe, _CHECK_RETRIES)
    except (TransientError, TimeoutError, RunFailed):
        return Health.DOWN
    except EpisodeError:  # a refusal is an answer
        pass
    return Health.UP


async def wait_out(probe: Callable[[], Awaitable[object]], role: str, seconds: float) -> Health:
    """Repeat `probe` until it is answered, for up to `seconds`."""
    deadline, failures = time.monotonic() + seconds, 0
    while True:
        try:
            await with_retries(probe, 0)
        except TransientError as fault:
            left, asked = deadline - time.monotonic(), fault.retry_after or 0.0
            if left <= asked:
                return Health.DOWN
            if not failures:
                message = "Waiting up to %g s (llm_clients.%s.outage_timeout), since %s."
                log.warning(message, seconds, role, fault)
            await asyncio.sleep(min(left, asked + min(backoff(failures), _LONGEST_PAUSE)))
            failures += 1
            continue
        except BudgetExhausted:
            return Health.BACK  # whoever tries again is told of the budget
        except EpisodeError:
            pass
        if failures:
            log.warning("The %s model answers again.", role)
        return Health.BACK if failures else Health.UP


class Throttle:
    """An adaptive limit on requests in flight.

    Open until the first rate limit; then halved at each one, and raised by one per round of successes.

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
