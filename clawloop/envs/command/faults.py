"""Telling a program's own failure, which scores 0, from a failure of what it relies on, which is an error."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from clawloop.core.processes import Finished

P = ParamSpec("P")
T = TypeVar("T")

_CANNOT_START = (126, 127)
_NOT_INSTALLED = re.compile(
    r"^(ModuleNotFoundError|ImportError|bwrap):|: can't open file "
    r"|Cannot find (module|package) |No module named ",
    re.MULTILINE,
)
_TIMED_OUT = re.compile(r"time[d_ -]*out", re.IGNORECASE)


class ModelClock:
    """Measures how long a program waits for its model. Calls that overlap count once."""

    def __init__(self) -> None:
        self._waiting, self._since, self._seconds, self._was_abandoned = 0, 0.0, 0.0, False

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._since if self._waiting else 0)

    @property
    def has_unanswered_call(self) -> bool:
        return self._was_abandoned or bool(self._waiting)

    def timing(self, call: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        async def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            self._count(+1)
            try:
                return await call(*args, **kwargs)
            except asyncio.CancelledError:
                self._was_abandoned = True
                raise
            finally:
                self._count(-1)

        return timed

    def _count(self, change: int) -> None:
        self._seconds, self._since = self.seconds, time.monotonic()
        self._waiting += change


def could_not_start(finished: Finished) -> bool:
    """Whether a program that ended before its first model call is missing, or lacks a package."""
    return finished.returncode in _CANNOT_START or bool(_NOT_INSTALLED.search(finished.stderr))


def was_kept_waiting(finished: Finished, clock: ModelClock, limit: float) -> bool:
    """Whether the model's slowness ended a program: by our time limit, or by its own on one call."""
    if finished.returncode is None:
        return clock.seconds > limit / 2
    return clock.has_unanswered_call and bool(_TIMED_OUT.search(finished.stderr + finished.stdout))
