"""Running a candidate beside the agent that it would replace, and the verdict on it."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.messages import counted, one_line
from clawloop.core.stats import grouped, means_by
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.experience import Experience
from clawloop.measure.intervals import paired_interval
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner

MAX_NAMED = 3
ALREADY_PROPOSED = "it was already proposed"

Finding = Literal["better", "on trust", "worse", "no gain", "unproven"]


class Seen(BaseModel):
    """Episodes with an edit and without: on the tasks that it changed, or else where only it differed."""

    tasks: int
    on: int
    off: int
    reward_on: float
    reward_off: float
    faults: list[str] = Field(default_factory=list)
    """Lines of feedback, and failed checks, that went away."""

    def __str__(self) -> str:
        text = f"{self.reward_on:.2f} in {counted(self.on, 'episode')} with it"
        text += f", {self.reward_off:.2f} in {self.off:,} without"
        return text + "".join(f'; "{one_line(fault, 60)}" went away' for fault in self.faults)


class Verdict(BaseModel):
    finding: Finding
    episodes: int
    """The episodes that were run with the change."""
    wins: int
    losses: int
    """The tasks that it fixed, and those that it broke."""
    gain: float | None = None
    """The mean change in reward on the tasks run both ways. `low` and `high` bound its 95% interval."""
    low: float | None = None
    high: float | None = None
    mended: list[str] = Field(default_factory=list)
    broke: list[str] = Field(default_factory=list)
    """The ids of those tasks."""
    seen: Seen | None = None
    errors: int = 0
    """The episodes that errored twice with the change, and not without."""

    @property
    def kept(self) -> bool:
        return self.finding in ("better", "on trust")

    def __str__(self) -> str:
        return f"{self.finding}: {self.details}"

    @property
    def details(self) -> str:
        if self.errors:
            return f"{counted(self.errors, 'episode')} errored twice with it, and not without"
        if seen := self.seen:
            changes = [(verb, ids) for verb, ids in (("fixed", self.mended), ("broke", self.broke)) if ids]
            tasks = " and ".join(f"{verb} {counted(len(ids), 'task')}{_named(ids)}" for verb, ids in changes)
            tasks = f"{tasks}, which" if tasks else f"the {counted(seen.tasks, 'task')} run both ways"
            return f"{tasks} scored {seen}"
        if self.gain is None and not (self.wins or self.losses):
            return f"it was on in {counted(self.episodes, 'episode')}, and no task was seen to need it"
        size = "" if self.gain is None else f"{self.gain:+z.2f}"
        if self.low is not None:
            size += f", 95% interval {self.low:+z.2f} to {self.high:+z.2f}"
        fixed = f"{counted(self.wins, 'task')}{_named(self.mended)}"
        tasks = f"fixed {fixed} and broke {self.losses:,}{_named(self.broke)}"
        return f"{size + '; ' if size else ''}{tasks} in {counted(self.episodes, 'episode')}"


def _named(ids: list[str]) -> str:
    names = [one_line(id, 24) for id in ids[:MAX_NAMED]] + ["…"] * (len(ids) > MAX_NAMED)
    return f" ({', '.join(names)})" if ids else ""


CLEAR_ODDS = 12
"""The odds, for or against the candidate, at which the comparison ends."""
WIN_RATES = (0.65, 0.8, 0.93)
"""How often a better agent wins the tasks on which the two differ."""
FIRST_SAMPLE = 10**6
"""The first draw. It is past any of learning's, so the luck that chose a candidate cannot confirm it."""
MAX_PASSES = 4
LARGEST_BATCH = 64
MAX_TIES = 32
"""If fewer than one pair in this many differs, a gain is too rare to find."""
AGREEING = 8
"""If this many tasks are repeated and none comes out differently, as at temperature 0, the rest are not."""


class Pair(NamedTuple):
    job: Job
    """The candidate's job."""
    current: float
    candidate: float | None
    """The candidate's reward. None if only the candidate errored."""

    @property
    def difference(self) -> float:
        """The candidate's lead. An error is a full loss, or a change could win by failing on hard tasks."""
        if self.candidate is None:
            return -max(FULL_REWARD, abs(self.current))
        return self.candidate - self.current


async def compare(
    experience: Experience,
    current: Policy,
    candidate: Policy,
    tasks: Sequence[Task],
    *,
    max_episodes: int,
    prior_odds: float,
    first_batch: int,
    first_sample: int = FIRST_SAMPLE,
) -> tuple[Verdict, BudgetExhausted | None]:
    """Run both agents in fixed batches, and return a verdict of better if the odds favour the candidate.

    If the budget cuts the comparison short, the verdict so far comes with that error.
    """
    draws = range(min(max_episodes // 2, MAX_PASSES * len(tasks)))
    jobs = [
        Job(tasks[n % len(tasks)], candidate, first_sample + n // len(tasks), purpose="comparison")
        for n in draws
    ]
    runner, odds, done, stop = experience.runner, prior_odds, 0, None
    pairs: list[Pair] = []
    while done < len(jobs) and not (done and (_is_clear(odds) or _are_enough(pairs))):
        batch = jobs[done : done + min(max(first_batch, done), LARGEST_BATCH)]
        if done < (checked := max(first_batch, len(tasks) + AGREEING)):
            batch = batch[: checked - done]
        both = [each for job in batch for each in (job, job._replace(policy=current))]
        try:
            batch = batch[: max(1, len(experience.budget.affordable(both)) // 2)]
            pairs += await paired(runner, current, batch)
        except BudgetExhausted as error:
            stop = error
            break
        done += len(batch)
        odds = prior_odds * bayes_factor(_by_task(pairs).values())
    if done >= first_batch and not pairs:
        raise runner.failure("every episode of the comparison errored")
    return verdict_of(pairs, odds), stop


async def paired(runner: Runner, current: Policy, jobs: Sequence[Job]) -> list[Pair]:
    """Run the jobs under both agents, and return the pairs in which the current one did not error.

    Where only the candidate errors, both run once more. That tells a bad change from an outage.
    """
    rewards = await runner.rewards([*(job._replace(policy=current) for job in jobs), *jobs], trusted=current)
    pairs = [
        Pair(job, before, after)
        for job, before, after in zip(jobs, rewards, rewards[len(jobs) :], strict=False)
        if before is not None
    ]
    if again := [job._replace(attempt=1) for job, _, reward in pairs if reward is None and not job.attempt]:
        with suppress(BudgetExhausted):  # then the errors stand, as losses
            return [each for each in pairs if each.candidate is not None] + await paired(
                runner, current, again
            )
    return pairs


def bayes_factor(differences: Collection[float]) -> float:
    """Return how much likelier these differences are from a better agent than from an equal one.

    A difference of the typical size or more counts as one win or loss, and a smaller one as a part of one.
    """
    if not (decided := [each for each in differences if abs(each) > 1e-9]):
        return 1.0
    typical = math.sqrt(fmean(each**2 for each in decided))
    scores = [max(-1.0, min(1.0, each / typical)) for each in decided]
    logs = (math.fsum(math.log1p((2 * rate - 1) * score) for score in scores) for rate in WIN_RATES)
    return fmean(math.exp(min(log, 100)) for log in logs)


def _is_clear(odds: float) -> bool:
    return not 1 / CLEAR_ODDS < odds < CLEAR_ODDS


def _are_enough(pairs: Sequence[Pair]) -> bool:
    """Return whether more would add little: nearly all tie, or repeats agree."""
    if sum(bool(pair.difference) for pair in pairs) < len(pairs) // MAX_TIES:
        return True
    outcomes = grouped((pair.job.task.id, pair.difference) for pair in pairs).values()
    repeated = [set(each) for each in outcomes if len(each) > 1]
    return bool(pairs) and len(repeated) >= min(AGREEING, len(outcomes)) and max(map(len, repeated)) == 1


def _by_task(pairs: Sequence[Pair]) -> dict[str, float]:
    """Return the mean difference of each task, so that repeats cannot inflate the evidence."""
    return means_by((pair.job.task.id, pair.difference) for pair in pairs)


def verdict_of(pairs: Sequence[Pair], odds: float) -> Verdict:
    differences = _by_task(pairs)
    fixed, broke = ([task for task, each in differences.items() if sign * each > 0] for sign in (1, -1))
    finding: Finding = "unproven" if sum(differences.values()) > 0 else "no gain"
    if odds > 1:
        finding = "better"
    elif bayes_factor([-each for each in differences.values()]) > CLEAR_ODDS / 2:
        finding = "worse"
    verdict = Verdict(
        finding=finding, episodes=len(pairs), wins=len(fixed), losses=len(broke), mended=fixed, broke=broke
    )
    if pairs:
        verdict.gain, verdict.low, verdict.high = paired_interval([[each] for each in differences.values()])
    return verdict
