"""What a run has spent, and whether it may spend more."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, FiniteFloat

from clawloop.config.budget import BudgetConfig
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted

Record = dict[str, Any]

FIRST_CALL_SECONDS = 30.0
"""Under `max_usd`, how long other calls wait to learn what a role's first one costs."""


class Call(BaseModel, defer_build=True):
    """A record of the ledger's journal: a request about to be sent, or what its reply cost."""

    role: str = ""
    seconds: FiniteFloat
    usage: Usage


class Cost(NamedTuple):
    """An amount of each thing that the budget caps; `max_<field>` is the cap."""

    calls: float = 0.0
    tokens: float = 0.0
    usd: float = 0.0
    minutes: float = 0.0

    @classmethod
    def of(cls, usage: Usage, times: float = 1.0) -> "Cost":
        return cls(usage.calls * times, usage.tokens * times, (usage.usd or 0.0) * times)


class Meter(Protocol):
    async def admit(self, role: str) -> None:
        """Count a request that is about to be sent, or raise `BudgetExhausted`."""

    async def charge(self, role: str, usage: Usage) -> None:
        """End an admitted call: with its tokens and dollars if any, or taking it back if it was not sent."""


@dataclass
class _RoleCalls:
    """What one role's calls have cost, to tell what those in flight will."""

    usd: float = 0.0
    paid: int = 0
    in_flight: int = 0
    one_has_ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def mean_usd(self) -> float:
        return self.usd / self.paid if self.paid else 0.0

    def note(self, usage: Usage) -> None:
        if usage.usd:
            self.usd, self.paid = self.usd + usage.usd, self.paid + 1


class Ledger:
    """Counts a call before it is sent, so that no crash or race can take a run past `max_calls`."""

    def __init__(self, budget: BudgetConfig) -> None:
        self.budget = budget
        self.usage = Usage()
        self.reserve = Cost()
        """Budget kept for later: a call that would need it is refused."""
        self._roles: dict[str, _RoleCalls] = defaultdict(_RoleCalls)
        self._journal: Callable[[Record], object] = lambda record: None
        self._started = time.monotonic()

    def attach(self, earlier: Iterable[Record], journal: Callable[[Record], object]) -> None:
        """Count the records of earlier invocations, and write this one's to `journal`."""
        seconds = 0.0
        for call in map(Call.model_validate, earlier):
            seconds = call.seconds
            self.usage += call.usage
            self._roles[call.role].note(call.usage)
        self._started = time.monotonic() - seconds
        self._journal = journal

    @property
    def spent(self) -> Cost:
        return Cost.of(self.usage)._replace(minutes=(time.monotonic() - self._started) / 60)

    def require(self, calls: float, tokens: float = 0.0, usd: float = 0.0) -> None:
        """Raise `BudgetExhausted` unless this much more fits under every cap, outside the reserve."""
        amounts = zip(Cost._fields, Cost(calls, tokens, usd), self.spent, self.reserve, strict=True)
        for name, wanted, spent, reserved in amounts:
            if (cap := getattr(self.budget, f"max_{name}")) is not None and spent + wanted + reserved > cap:
                raise self.exhausted(name)

    def exhausted(self, name: str) -> BudgetExhausted:
        return BudgetExhausted(f"budget.max_{name} ({getattr(self.budget, f'max_{name}'):,.15g}) is spent")

    async def admit(self, role: str) -> None:
        """The calls in flight, and this one, count against `max_usd` at the mean cost of their role's."""
        calls = self._roles[role]
        if self.budget.max_usd and calls.in_flight and not (calls.paid or calls.one_has_ended.is_set()):
            with suppress(TimeoutError):
                await asyncio.wait_for(calls.one_has_ended.wait(), FIRST_CALL_SECONDS)
        unbilled = sum(each.in_flight * each.mean_usd for each in self._roles.values())
        self.require(calls=1, tokens=1, usd=unbilled + calls.mean_usd)
        self._add(role, {"calls": 1})
        calls.in_flight += 1

    async def charge(self, role: str, usage: Usage) -> None:
        calls = self._roles[role]
        calls.in_flight = max(0, calls.in_flight - 1)
        calls.note(usage)
        calls.one_has_ended.set()
        if amounts := {key: value for key, value in asdict(usage).items() if value != 0}:
            self._add(role, amounts)

    def _add(self, role: str, usage: Record) -> None:
        self._journal({"role": role, "seconds": round(time.monotonic() - self._started, 3), "usage": usage})
        self.usage += Usage(**usage)
