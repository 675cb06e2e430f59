"""Running an agent on the tasks that report a metric, until it is clear whether it holds a limit."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.config.constraints import Limit
from clawloop.core.errors import BudgetExhausted
from clawloop.core.messages import counted
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.measure.constraints import SAME, Case, Readings
from clawloop.measure.intervals import sign_flip_z
from clawloop.measure.scores import EpisodeSummary
from clawloop.rollout.engine import Job
from clawloop.runs.result import format_metric

PURPOSE = "limits"
FIRST_BATCH = 16
MAX_PASSES = 12
NOISE = 1.28
"""The standard errors by which an agent may trail the baseline, and still count as no worse."""
CLEAR = 2.0


class Check(NamedTuple):
    """What a check found of one limit."""

    readings: Readings
    lead: float = -math.inf
    """Its lead over the baseline, in standard errors, if the baseline was run too."""

    def __str__(self) -> str:
        limit, each = self.readings.limit, self.readings.each
        if not each:
            return f"{limit}, since it no longer reports that"
        text = f"{limit}, with {format_metric(fmean(e.value for e in each))}"
        if limit.is_relative:
            text += f" against the baseline's {format_metric(fmean(e.baseline for e in each))}"
        return f"{text} in {counted(len(each), 'episode')} of train and val"

    @property
    def holds(self) -> bool:
        """Whether it is within the limit. An equal of the baseline trails it half the time, by chance."""
        limit = self.readings.limit
        return self.readings.holds or (self.lead > -NOISE and limit.is_relative and self._baseline_holds)

    @property
    def is_inherited(self) -> bool:
        """Whether the baseline breaks the limit too, and by no less."""
        return self.lead > -NOISE and not self._baseline_holds

    @property
    def is_close(self) -> bool:
        """Whether the verdict is within about a standard error of being the other one."""
        if self.is_inherited or (self.readings.limit.is_relative and not self.readings.holds):
            return abs(self.lead + NOISE) < 1
        return not self.readings.limit.is_relative and abs(sign_flip_z(self.readings.margins)) < 1

    @property
    def _baseline_holds(self) -> bool:
        limit, baseline = self.readings.limit, fmean(each.baseline for each in self.readings.each)
        return limit.sign * (baseline - limit.given(baseline)) >= -SAME


@dataclass(frozen=True)
class Checker:
    """Decides at fixed counts, and runs a batch whole or not at all, so a resumed run decides the same."""

    experience: Experience
    baseline: Policy
    tasks: Mapping[str, Sequence[Task]]
    """The tasks that report each metric."""
    most: int
    """The episodes of one agent at which a check ends. A close call may take twice as many."""

    async def check(self, policy: Policy, limit: Limit) -> Check:
        """Raises `BudgetExhausted` if not even the first batch fits."""
        if not (tasks := self.tasks[limit.metric]):  # the budget left no room to look for them
            raise self.experience.budget.exhausted(policy)
        draws = range(min(2 * self.most, MAX_PASSES * len(tasks)))
        jobs = [Job(tasks[n % len(tasks)], policy, n // len(tasks), purpose=PURPOSE) for n in draws]
        finding, size = await self._finding(limit, jobs[:FIRST_BATCH]), FIRST_BATCH
        with suppress(BudgetExhausted):
            while size < len(jobs) and not _is_settled(finding, is_baseline=policy is self.baseline):
                if size >= self.most and not finding.is_close:
                    break
                size += min(size, 2 * FIRST_BATCH)
                finding = await self._finding(limit, jobs[:size], spared=self.most * (size > self.most))
        return finding

    async def run(self, jobs: Sequence[Job], spared: int = 0) -> list[EpisodeSummary]:
        """Run the jobs if that leaves `spared` episodes, and those that error once more."""
        runner, budget = self.experience.runner, self.experience.budget
        new = sum(not runner.has_run(job) for job in jobs)
        if new and new + spared > budget.episodes_left(jobs[-1].policy) + 1e-6:
            raise budget.exhausted(jobs[-1].policy)
        first = await runner.run(jobs, EpisodeSummary.of, trusted=self.baseline)
        errored = [job._replace(attempt=1) for job, e in zip(jobs, first, strict=True) if e.reward is None]
        again = iter(await runner.run(errored, EpisodeSummary.of, trusted=self.baseline))
        return [next(again) if each.reward is None else each for each in first]

    async def _finding(self, limit: Limit, jobs: Sequence[Job], spared: int = 0) -> Check:
        """Run the jobs. The baseline is paid for only where the verdict may depend on it."""
        if not limit.is_relative:
            cases = (
                Case(job.task, [own]) for job, own in zip(jobs, await self.run(jobs, spared), strict=True)
            )
            if (alone := Readings(limit, cases, all_report=True)).holds:
                return Check(alone)
        both = await self.run([each for j in jobs for each in (j._replace(policy=self.baseline), j)], spared)
        pairs = zip(jobs, both[::2], both[1::2], strict=True)
        readings = Readings(limit, (Case(j.task, [own], [old]) for j, old, own in pairs), all_report=True)
        leads = [limit.sign * (each.value - each.baseline) for each in readings.each]
        return Check(readings, sign_flip_z(leads)) if leads else Check(readings)


def _is_settled(finding: Check, *, is_baseline: bool) -> bool:
    """Whether more episodes are unlikely to change the verdict: it is clear, or the agent never varies."""
    if not (readings := finding.readings).each:
        return False
    margin = readings.margin([n] for n in range(len(readings.each)))
    repeats = grouped((each.task.id, each[1:]) for each in readings.each).values()
    is_repeatable = all(len(each) > 1 and len(set(each)) == 1 for each in repeats)
    is_broken = margin.high < 0 and (is_baseline or abs(finding.lead) > CLEAR or not finding.is_inherited)
    return margin.low >= 0 or is_broken or (is_repeatable and len(readings.each) > FIRST_BATCH)
