"""Telling a bad request from a server that is down, and waiting for such a server to come back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto

from clawloop.config.llm import LLMClientConfig
from clawloop.core.errors import BudgetExhausted, EpisodeError, RunFailed
from clawloop.llm.protocol import TransientError
from clawloop.llm.retry import backoff, with_retries

OUTAGE_SECONDS = 300.0

_CHECK_RETRIES = 4
_CHECK_SECONDS = 10.0
_LONGEST_PAUSE = 15.0

log = logging.getLogger(__name__)


class Health(Enum):
    UP = auto()
    BACK = auto()
    """It was down, so the requests that failed meanwhile deserve another go."""
    DOWN = auto()


def patience_of(config: LLMClientConfig) -> float:
    """Seconds of outage to wait out. Whoever lowers `max_retries` wants to hear of a failure soon."""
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
