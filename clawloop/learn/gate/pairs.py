"""Playing candidates beside the current agent, on the same draws of val."""

from collections.abc import Sequence
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.core.errors import RunFailed
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.gate.looks import Looks
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner


class Pair(NamedTuple):
    job: Job
    """The candidate's."""
    current: float
    candidate: float | None
    """None if only the candidate errored, twice."""

    @property
    def difference(self) -> float:
        """An error is a full loss, or a change could win by failing to finish the hard tasks."""
        return (
            -max(FULL_REWARD, abs(self.current)) if self.candidate is None else self.candidate - self.current
        )

    @property
    def best(self) -> float:
        return self.current if self.candidate is None else max(self.current, self.candidate)


class Arena:
    """Val, and the agent to beat on it. Each method plays all its episodes at once."""

    def __init__(self, runner: Runner, val: Sequence[Task], looks: Looks, current: Policy) -> None:
        self.runner, self.val, self.looks, self.current = runner, val, looks, current

    def draws(self, policy: Policy, count: int) -> list[Job]:
        return [Job(self.val[n % len(self.val)], policy, n // len(self.val)) for n in range(count)]

    async def failures(self, count: int) -> list[Task]:
        """The tasks on which the current agent falls short, in its first `count` draws."""
        jobs = self.draws(self.current, count)
        rewards = await self.runner.rewards(jobs)
        if count >= self.looks.panel and all(each is None for each in rewards):
            raise self.all_errored()
        return [job.task for job, each in zip(jobs, rewards, strict=True) if each not in (None, FULL_REWARD)]

    async def pairs(self, jobs: Sequence[Job]) -> list[Pair]:
        """If a candidate errors, both play again, which tells a bad change from an outage."""
        pairs = await self._play(jobs)
        again = await self._play([pair.job._replace(attempt=1) for pair in pairs if pair.candidate is None])
        return [pair for pair in pairs if pair.candidate is not None] + again

    async def standing(self, pairs: Sequence[Pair], sample: int = 1) -> list[Pair]:
        """The wins and losses that stand when the loser has another try: its first may have been luck."""
        decided = [pair for pair in pairs if pair.difference]
        losers = [
            Job(p.job.task, self.current if p.difference > 0 else p.job.policy, sample) for p in decided
        ]
        rewards = await self.runner.rewards(losers, trusted=self.current)
        return [
            pair
            for pair, reward in zip(decided, rewards, strict=True)
            if reward is None or reward < pair.best
        ]

    async def standing_losses(self, pairs: Sequence[Pair]) -> list[Pair]:
        return await self.standing([pair for pair in pairs if pair.difference < 0])

    def all_errored(self) -> RunFailed:
        return self.runner.failure("every val episode errored")

    async def _play(self, jobs: Sequence[Job]) -> list[Pair]:
        """A draw on which the current agent errors says nothing, and is left out."""
        own = [job._replace(policy=self.current) for job in jobs]
        rewards = await self.runner.rewards([*own, *jobs], trusted=self.current)
        return [
            Pair(job, current, candidate)
            for job, current, candidate in zip(jobs, rewards, rewards[len(jobs) :], strict=False)
            if current is not None
        ]
