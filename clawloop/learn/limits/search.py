"""Check the changes that break a limit, so that the others can be kept."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.config.constraints import Limit
from clawloop.core.errors import BudgetExhausted
from clawloop.learn.limits.changes import Change, changes_between, without
from clawloop.learn.limits.cheaper import cheaper_forms
from clawloop.learn.limits.checking import FIRST_BATCH, PURPOSE, Check, Checker
from clawloop.measure.constraints import value_of
from clawloop.measure.scores import EpisodeSummary
from clawloop.rollout.engine import Job

PAIRS_PER_ROUND = 8
FIRST_DRAW = 1000
"""The first draw of the search. The luck that cleared a set of changes must not also pass its check."""
CLEAR_LEAD = 6
"""The lead over the next suspect, in typical differences, at which a change is the cause."""
SUSPECT, GUILTY = 1.5, 2.5
"""The standard errors of harm from which a change is worth a check without it, and gets no second chance."""
MAX_SECOND_CHANCES = 4


class Harm(NamedTuple):
    """What a change takes from the margin, on the tasks where the limit broke."""

    mean: float
    z: float


class Selection(NamedTuple):
    policy: Policy
    dropped: Mapping[Change, Check | None]
    """The changes that go, each with the limit that it broke. None if the budget ended before its check."""
    unmet: Sequence[Check] = ()
    """The limits that the others still break, though by no more than the baseline does."""
    reduced: Mapping[Change, str] = {}
    """How much is kept of any of the dropped changes."""


class Search:
    def __init__(self, checker: Checker, limits: Sequence[Limit], final: Policy) -> None:
        self._checker, self._limits, self._final = checker, limits, final
        self._changes = changes_between(checker.baseline, final)
        self.stop: BudgetExhausted | None = None
        """The error, if the budget ended before any set of changes had passed."""

    def _without(self, dropped: Collection[Change]) -> Policy:
        baseline = self._checker.baseline
        return baseline if len(dropped) == len(self._changes) else without(dropped, baseline, self._final)

    async def select(self) -> Selection:
        """Drop the changes that do most harm until the rest pass a check. Nothing is kept unchecked."""
        dropped: dict[Change, Check] = {}
        doubted: list[Change] = []
        no_worse: Selection | None = None
        try:
            for attempt in count():
                if not (kept := [change for change in self._changes if change not in dropped]):
                    break
                if not (broken := await self._broken(self._without(dropped))):
                    return await self._restored(dropped, doubted)
                harms = await self._harms(kept, dropped, broken[0])
                if broken[0].is_inherited:  # these changes are returned, unless fewer meet the limit
                    no_worse = no_worse or Selection(self._without(dropped), {**dropped}, broken)
                    if max(harm.z for harm in harms.values()) < SUSPECT:
                        break
                culprits = _culprits(harms, broken[0], fewest=2**attempt // 2)
                doubted += [change for change in culprits if harms[change].z < GUILTY and len(kept) > 1]
                dropped |= dict.fromkeys(culprits, broken[0])
        except BudgetExhausted as stop:
            self.stop = None if no_worse else stop
        if no_worse:
            return no_worse
        if self.stop:
            return Selection(self._checker.baseline, dict.fromkeys(self._changes) | dropped)
        return await self._restored(dropped, doubted)

    async def _broken(self, policy: Policy) -> list[Check]:
        """Return the first limit that the policy breaks, or else all that the baseline breaks too."""
        inherited = []
        for limit in self._limits:
            if (finding := await self._checker.check(policy, limit)).holds:
                continue
            if not finding.is_inherited:
                return [finding]
            inherited.append(finding)
        return inherited

    async def _restored(self, dropped: dict[Change, Check], doubted: Sequence[Change]) -> Selection:
        """Bring back what fits: changes that were blamed on little evidence, and less of a dear one."""
        with suppress(BudgetExhausted):
            for change in doubted[:MAX_SECOND_CHANCES]:
                others = {each: why for each, why in dropped.items() if each is not change}
                if others and not await self._broken(self._without(others)):
                    dropped = others
            for change in (each for each, why in dropped.items() if why.readings.limit.metric == "usd"):
                whole = self._without(dropped.keys() - {change})
                for policy, words in cheaper_forms(change.part, whole, self._checker.experience):
                    if not await self._broken(policy):
                        return Selection(policy, dropped, reduced={change: words})
        return Selection(self._without(dropped), dropped)

    async def _harms(
        self, kept: Sequence[Change], dropped: Collection[Change], broken: Check
    ) -> dict[Change, Harm]:
        """Return each change's harm, the greatest first.

        A pair of episodes has half of the changes in one and the rest in the other, so it is evidence on all
        of them. Changes that are as suspect as each other so far are put on opposite sides.
        """
        checker, readings, limit = self._checker, broken.readings, broken.readings.limit
        failed = [e.task for e, margin in zip(readings.each, readings.margins, strict=True) if margin < 0]
        tasks, rng = failed or checker.tasks[limit.metric], random.Random(len(dropped))
        totals, losses = dict.fromkeys(reversed(kept), 0.0), list[float]()
        with suppress(BudgetExhausted):
            while len(kept) > 1 and 2 * len(losses) < checker.most and not _has_clear_lead(totals, losses):
                ranked = sorted(totals, key=lambda change: -totals[change])
                halves = [_half_of(ranked, rng) for _ in range(PAIRS_PER_ROUND)]
                jobs = [
                    Job(
                        tasks[n % len(tasks)],
                        self._without({*dropped, *off}),
                        FIRST_DRAW + n,
                        purpose=PURPOSE,
                    )
                    for n, half in enumerate(halves, len(losses))
                    for off in (half, set(kept) - half)
                ]
                episodes = await checker.run(jobs, spared=FIRST_BATCH)
                for half, *pair in zip(halves, episodes[::2], episodes[1::2], strict=True):
                    losses.append(loss := _loss(limit, *pair))
                    for change in kept:
                        totals[change] += loss if change in half else -loss
        spread = math.hypot(*losses) or 1.0
        ranked = sorted(totals, key=lambda change: -totals[change])
        return {each: Harm(totals[each] / (len(losses) or 1), totals[each] / spread) for each in ranked}


def _half_of(ranked: Sequence[Change], rng: random.Random) -> set[Change]:
    """Return one of each two neighbours. Half the time the first stands alone, so it can join the second."""
    places: list[Change | None] = [*[None] * (len(ranked) > 2 and rng.random() < 0.5), *ranked, None]
    return set(filter(None, (rng.choice(two) for two in zip(places[::2], places[1::2], strict=False))))


def _loss(limit: Limit, without_half: EpisodeSummary, with_half: EpisodeSummary) -> float:
    """Return how much worse the second episode is. One that lacks the metric is worse by a whole point."""
    before, after = (value_of(limit.metric, each) for each in (without_half, with_half))
    if before is None or after is None:
        return ((after is None) - (before is None)) * (abs(before or after or 0) or 1.0)
    return limit.sign * (before - after)


def _has_clear_lead(totals: Mapping[Change, float], losses: Sequence[float]) -> bool:
    *_, second, first = sorted(totals.values())
    decided = [loss**2 for loss in losses if loss]
    return bool(decided) and first - second >= CLEAR_LEAD * math.sqrt(fmean(decided))


def _culprits(harms: Mapping[Change, Harm], broken: Check, fewest: int) -> list[Change]:
    """Return the most harmful changes: `fewest`, and any more that the shortfall clearly takes."""
    shortfall, culprits = -fmean(broken.readings.margins or [0]), list[Change]()
    for change, harm in harms.items():
        if len(culprits) >= max(1, fewest) and (shortfall <= 0 or harm.z < GUILTY):
            break
        culprits.append(change)
        shortfall -= harm.mean
    return culprits
