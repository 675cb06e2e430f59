"""What a run has spent, and whether it may spend more."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from itertools import count
from operator import add, sub
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, FiniteFloat

from clawloop.config.budget import BudgetConfig
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted

Record = dict[str, Any]

SHARES = 32
"""The number of parts that the free budget is divided into. A call reserves one, or more if it must."""
LARGEST_SHARE = 32_768
"""The most output tokens in a share. Providers count a request's limit against their rate limits."""
FIRST_ALLOWANCE = 16_384
"""The extra output tokens allowed for a role's first reply. Later ones get less, as lengths become known."""
FIRST_LOST_REPLY = 4096
GROWTH = 4
"""The room given to a reply, as a multiple of the longest so far."""


class Cost(NamedTuple):
    """An amount of each thing that the budget caps; `max_<field>` is the cap."""

    calls: float = 0.0
    tokens: float = 0.0
    usd: float = 0.0
    minutes: float = 0.0

    @classmethod
    def of(cls, usage: Usage, times: float = 1.0) -> "Cost":
        return cls(usage.calls * times, usage.tokens * times, (usage.usd or 0.0) * times)

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(add, self, other))

    def minus(self, other: "Cost") -> "Cost":
        return Cost(*map(sub, self, other))


class Call(BaseModel, defer_build=True):
    """A record of the ledger's journal: a request about to be sent, or what its reply cost."""

    role: str = ""
    seconds: FiniteFloat
    usage: Usage
    at_risk: tuple[FiniteFloat, FiniteFloat] = (0.0, 0.0)
    """The tokens and dollars that a call may be billed if its reply is lost. A reply takes them back."""
    mark: tuple[int, int] | None = None
    """The cap on calls, and the calls spent outside recorded episodes. See `Ledger.mark`."""


class Demand(NamedTuple):
    """The most that a call can cost, for each length of reply. Lengths are in output tokens."""

    role: str
    prompt: Cost
    per_token: Cost = Cost()
    least: int = 0
    """The shortest reply for which the call is worth sending."""
    most: int = 0
    """The longest reply that the request allows as it stands."""
    was_cut: bool = False
    """Whether the request's last reply was cut off by the client's own cap."""

    def cost(self, output: int) -> Cost:
        prompt, each = self.prompt, self.per_token
        return Cost(0, prompt.tokens + output * each.tokens, prompt.usd + output * each.usd)

    def longest_within(self, room: Cost) -> float:
        """Return the longest reply that this much pays for. It is negative if the prompt does not fit."""
        left = room.minus(self.prompt)
        pairs = (left.tokens, self.per_token.tokens), (left.usd, self.per_token.usd)
        return min(-1 if amount < 0 else amount / each if each else math.inf for amount, each in pairs)


class Grant(NamedTuple):
    """Permission to send one call, whose reply may be `output` tokens long."""

    id: int
    output: int


class Meter(Protocol):
    async def admit(self, demand: Demand) -> Grant:
        """Count a call and reserve its worst cost, or raise `BudgetExhausted`."""

    async def charge(self, grant: Grant, usage: Usage | None) -> None:
        """End a call with what it cost, or with None if it may have been billed and no reply says."""


class _Hold(NamedTuple):
    role: str
    worst: Cost
    at_risk: Cost


@dataclass
class _Lengths:
    """Statistics of the lengths of one role's replies."""

    count: int = 0
    total: int = 0
    longest: int = 0

    def note(self, length: int) -> None:
        self.count, self.total, self.longest = self.count + 1, self.total + length, max(self.longest, length)

    @property
    def mean(self) -> int:
        return self.total // (self.count or 1)

    @property
    def margin(self) -> int:
        return GROWTH * self.longest + FIRST_ALLOWANCE // (1 + self.count)

    @property
    def if_lost(self) -> int:
        return GROWTH * self.longest or FIRST_LOST_REPLY


class Ledger:
    """Counts a call and reserves its worst cost before it is sent, so that no race or crash passes a cap."""

    def __init__(self, budget: BudgetConfig, default: BudgetConfig | None = None) -> None:
        self.budget = budget
        self.default = default
        """The caps used in place of an empty `budget`, counted from the last `attach`.

        No learner plans for them.
        """
        self.usage = Usage()
        self.reserve = Cost()
        """Budget kept for later: a call that would need it is refused."""
        self.unplanned_stop: BudgetExhausted | None = None
        """The error for work that was refused unplanned: under the default caps, or after a cut reply."""
        self._paid = self._paid_before = self._lost = self._held = Cost()
        self._holds: dict[int, _Hold] = {}
        self._lengths: dict[str, _Lengths] = defaultdict(_Lengths)
        self._ids = count()
        self._queue, self._released = asyncio.Lock(), asyncio.Event()
        self._reflections = self._written_off = 0
        self._mark: tuple[int, int] | None = None
        self._journal: Callable[[Record], object] = lambda record: None
        self._started = time.monotonic()

    def attach(
        self, earlier: Iterable[Record], journal: Callable[[Record], object], recorded: int | None = None
    ) -> None:
        """Count the records of earlier invocations, and write this one's to `journal`.

        `recorded` is the calls of their stored episodes. With it, calls that a kill wasted are written off.
        """
        seconds = 0.0
        for call in map(Call.model_validate, earlier):
            seconds, self._mark = call.seconds, call.mark or self._mark
            self._count(call.role, call.usage)
            self._lost = self._lost.plus(Cost(0, *call.at_risk))
        self._written_off, self.unplanned_stop = 0, None
        if recorded is not None and self._mark and self._mark[0] == self.budget.max_calls:
            self._written_off = max(0, self._unrecorded(recorded) - self._mark[1])
        self._paid_before = self._paid.plus(self._lost)
        self._started = time.monotonic() - seconds
        self._journal = journal

    def mark(self, recorded: int) -> None:
        """Note that no episode is under way, so that a resumed run can tell which calls a kill wasted.

        Those count against `max_calls`, but not in `spent`: the run then plans as if it were never killed.
        """
        if cap := self.budget.max_calls:
            mark = cap, self._unrecorded(recorded) - self._written_off
            if mark != self._mark:
                self._write("task", {}, mark=mark)
                self._mark = mark

    @property
    def spent(self) -> Cost:
        """The spending that plans are based on. It leaves out calls that a kill wasted."""
        minutes = (time.monotonic() - self._started) / 60
        return self._paid.plus(self._lost).plus(Cost(calls=-self._written_off, minutes=minutes))

    def require(self, calls: float, tokens: float = 0.0, usd: float = 0.0) -> None:
        """Raise `BudgetExhausted` unless this much more fits under every cap, outside the reserve."""
        self._require(Cost(calls, tokens, usd), self._room())

    def exhausted(self, name: str) -> BudgetExhausted:
        key, cap = f"budget.max_{name}", getattr(self.default or self.budget, f"max_{name}")
        if self.default:
            limit = f"${cap:,g}" if name == "usd" else f"{cap:,} {name}"
            return BudgetExhausted(f"the default limit of {limit} (set {key} to raise it) is spent")
        return BudgetExhausted(f"{key} ({cap:,.15g}) is spent")

    async def admit(self, demand: Demand) -> Grant:
        """Admit calls in order. One that would fit without the calls in flight waits for them."""
        async with self._queue:
            while (output := self._allowance(demand)) is None:
                self._released.clear()
                await self._released.wait()
        hold = _Hold(demand.role, demand.cost(output), Cost())
        if (caps := self.default or self.budget).max_tokens or caps.max_usd:
            hold = hold._replace(at_risk=demand.cost(min(output, self._lengths[demand.role].if_lost)))
        self._write(demand.role, {"calls": 1}, hold.at_risk)
        self._count(demand.role, Usage(calls=1))
        grant = Grant(next(self._ids), output)
        self._holds[grant.id], self._held = hold, self._held.plus(hold.worst)
        return grant

    async def charge(self, grant: Grant, usage: Usage | None) -> None:
        hold = self._holds.pop(grant.id)
        self._held = self._held.minus(hold.worst) if self._holds else Cost()
        self._released.set()
        if usage is None:
            self._lost = self._lost.plus(hold.at_risk)
            return
        self._count(hold.role, usage)
        amounts = {key: value for key, value in asdict(usage).items() if value != 0}
        if amounts or any(hold.at_risk):
            self._write(hold.role, amounts, Cost().minus(hold.at_risk))

    def _allowance(self, demand: Demand) -> int | None:
        """Return the longest reply that the call may have now, or None if it should wait."""
        room, lengths = self._room(), self._lengths[demand.role]
        least = min(demand.most, max(demand.least, lengths.mean))
        needed = min(demand.most, least + lengths.margin)
        self._require(demand.cost(least)._replace(calls=1), room, was_cut=demand.was_cut)
        if (longest := demand.longest_within(room.minus(self._held))) < needed:
            return None if self._holds else max(least, int(longest))
        # The default is a backstop, which leaves requests as they are for as long as it can.
        share = longest / (2 if self.default else SHARES)
        return demand.most if share >= demand.most else max(needed, int(min(share, LARGEST_SHARE)))

    def _room(self) -> Cost:
        """Return what is left under each cap, outside the reserve, before the calls in flight are billed."""
        caps = Cost(*(cap or math.inf for _, cap in self.default or self.budget))
        spent = self.spent.minus(self._paid_before) if self.default else self.spent
        reserve = self.reserve._replace(calls=max(self.reserve.calls, self._written_off))
        return caps.minus(spent).minus(reserve)

    def _require(self, wanted: Cost, room: Cost, *, was_cut: bool = False) -> None:
        for name, amount, left in zip(Cost._fields, wanted, room, strict=True):
            if amount > left:
                if self.default or was_cut:
                    self.unplanned_stop = self.exhausted(name)
                raise self.exhausted(name)

    def _unrecorded(self, recorded: int) -> int:
        """Return the ended calls that gave neither a stored episode nor a reflection."""
        return self.usage.calls - len(self._holds) - recorded - self._reflections

    def _count(self, role: str, usage: Usage) -> None:
        self.usage += usage
        self._paid = self._paid.plus(Cost.of(usage))  # one unknown price hides none of the others
        self._reflections += role == "reflector" and usage.tokens > 0
        if usage.output_tokens:
            self._lengths[role].note(usage.output_tokens)

    def _write(self, role: str, usage: Record, at_risk: Cost = Cost(), **more: object) -> None:  # noqa: B008
        record = {"role": role, "seconds": round(time.monotonic() - self._started, 3), "usage": usage}
        risk = {"at_risk": [at_risk.tokens, at_risk.usd]} if any(at_risk) else {}
        self._journal(record | risk | more)
