"""Scoring an agent on a split, and the gain of one agent over another."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode, Usage
from clawloop.core.stats import means_by, paired_interval
from clawloop.core.task import Task
from clawloop.envs.splits import clusters_of
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.result import Gain, Score


class Played(NamedTuple):
    """An episode without its transcript."""

    task_id: str
    reward: float | None
    usage: Usage
    seconds: float

    @classmethod
    def of(cls, episode: Episode) -> "Played":
        return cls(episode.task_id, episode.reward, episode.usage, episode.seconds)


@dataclass(frozen=True)
class Measurement:
    tasks: Sequence[Task]
    played: list[Played]

    @property
    def rewards(self) -> dict[str, float]:
        """The mean of each task that has one."""
        return means_by((each.task_id, each.reward) for each in self.played if each.reward is not None)

    @property
    def score(self) -> Score:
        rewards = self.rewards
        errors = sum(each.reward is None for each in self.played)
        return Score(reward=fmean(rewards.values()) if rewards else None, n=len(rewards), errors=errors)

    def gain_over(self, baseline: "Measurement") -> Gain | None:
        before, after = baseline.rewards, self.rewards
        paired = [task for task in self.tasks if task.id in before and task.id in after]
        differences = [[after[task.id] - before[task.id] for task in group] for group in clusters_of(paired)]
        return Gain(**paired_interval(differences)._asdict()) if paired else None


async def measure(runner: Runner, policy: Policy, tasks: Sequence[Task], trials: int = 1) -> Measurement:
    jobs = [Job(task, policy, trial) for trial in range(trials) for task in tasks]
    measurement = Measurement(tasks, await runner.play(jobs, Played.of))
    if not measurement.rewards:
        raise runner.failure(f"all {len(jobs)} episodes errored")
    return measurement
