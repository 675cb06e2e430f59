"""What a run has spent, and whether it may spend more."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from clawloop.config.train import BudgetConfig
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted

Record = dict[str, Any]


class Cost(NamedTuple):
    """An amount of each thing that the budget caps; `max_<field>` is the cap."""

    calls: float = 0.0
    tokens: float = 0.0
    usd: float = 0.0
    minutes: float = 0.0


class Meter(Protocol):
    async def admit(self, role: str) -> None:
        """Count a request that is about to be sent, or raise `BudgetExhausted`."""

    async def charge(self, role: str, usage: Usage) -> None:
        """Add the tokens and dollars of a reply."""


class Ledger:
    """Counts a call before it is sent, so that no crash or race can take a run past `max_calls`."""

    def __init__(self, budget: BudgetConfig) -> None:
        self.budget = budget
        self.usage = Usage()
        self.reserve = Cost()
        """Set aside for later: calls are refused that would eat into it."""
        self._journal: Callable[[Record], object] = lambda record: None
        self._started = time.monotonic()

    def attach(self, earlier: Iterable[Record], journal: Callable[[Record], object]) -> None:
        """Count the records of earlier sittings, and write this one's to `journal`."""
        seconds = 0.0
        for record in earlier:
            seconds = record["seconds"]
            self.usage += Usage(**record["usage"])
        self._started = time.monotonic() - seconds
        self._journal = journal

    @property
    def spent(self) -> Cost:
        minutes = (time.monotonic() - self._started) / 60
        return Cost(self.usage.calls, self.usage.tokens, self.usage.usd or 0.0, minutes)

    def require(self, calls: float) -> None:
        """Raise `BudgetExhausted` unless `calls` more calls fit, and no other cap is reached."""
        for name, spent, reserved in zip(Cost._fields, self.spent, self.reserve, strict=True):
            if (cap := getattr(self.budget, f"max_{name}")) is None:
                continue
            left = cap - spent - reserved
            if left < calls if name == "calls" else left <= 0:
                raise BudgetExhausted(f"budget.max_{name} ({cap:g}) is spent")

    async def admit(self, role: str) -> None:
        self.require(calls=1)
        self._add(role, {"calls": 1})

    async def charge(self, role: str, usage: Usage) -> None:
        self._add(role, {key: getattr(usage, key) for key in ("input_tokens", "output_tokens", "usd")})

    def _add(self, role: str, usage: Record) -> None:
        self._journal({"role": role, "seconds": round(time.monotonic() - self._started, 3), "usage": usage})
        self.usage += Usage(**usage)
