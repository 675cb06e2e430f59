"""Scoring an agent on a split, and the gain of one agent over another."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from types import MappingProxyType
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode, Usage
from clawloop.core.stats import grouped, means_by
from clawloop.core.task import FULL_REWARD, Task
from clawloop.data.splits import clusters_of
from clawloop.grading.metrics import UNGRADED
from clawloop.measure.intervals import paired_interval
from clawloop.measure.metrics import (
    Metrics,
    field_scores,
    grader_hint,
    label_scores,
    metric_means,
    plainer_reply,
    summarisable,
)
from clawloop.rollout.engine import Job, ScoreContext
from clawloop.rollout.runner import Runner
from clawloop.runs.result import CategoryScore, EpisodeCost, Gain, Score

SUCCESS_TOLERANCE = 1e-6


class EpisodeSummary(NamedTuple):
    """An episode without its transcript."""

    task_id: str
    reward: float | None
    usage: Usage
    seconds: float
    metrics: Metrics = MappingProxyType({})
    cost: Usage = Usage()
    """The agent's own part of `usage`."""

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeSummary":
        metrics = summarisable(episode.metrics)
        return cls(episode.task_id, episode.reward, episode.usage, episode.seconds, metrics, episode.cost)


@dataclass(frozen=True)
class Measurement:
    tasks: Sequence[Task]
    episodes: list[EpisodeSummary]
    score_context: ScoreContext = field(default_factory=ScoreContext)

    @property
    def rewards(self) -> dict[str, float]:
        """The mean reward of each task that has one."""
        return means_by(self._scored())

    @property
    def score(self) -> Score:
        rewards, scored = self.rewards, [each for each in self.episodes if each.reward is not None]
        return Score(
            reward=fmean(rewards.values()) if rewards else None,
            n=len(rewards),
            errors=sum(each.reward is None for each in self.episodes),
            ungraded=sum(isinstance(each.metrics.get(UNGRADED), str) for each in scored),
            plainer_reply=plainer_reply([each.metrics for each in scored]),
            model_labelled=sum(task.is_model_labelled and task.id in rewards for task in self.tasks),
            pass_hat_k=pass_hat_k(grouped(self._scored()).values()),
            do_nothing=self._do_nothing_on(rewards),
            by_category=self._by_category(rewards),
            benchmark=self.score_context.benchmark,
            metrics=metric_means((each.task_id, each.metrics) for each in scored),
            labels=label_scores(each.metrics for each in scored),
            fields=field_scores(each.metrics for each in scored),
            grader_hint=grader_hint([each.metrics for each in scored if each.reward == 0]),
        )

    @property
    def cost(self) -> EpisodeCost:
        costs = [each.cost for each in self.episodes if each.reward is not None]
        total, count = sum(costs, Usage()), len(costs) or 1
        return EpisodeCost(
            calls=total.calls / count,
            input_tokens=total.input_tokens / count,
            output_tokens=total.output_tokens / count,
            usd=total.usd and total.usd / count,
        )

    def on(self, tasks: Sequence[Task]) -> "Measurement":
        ids = {task.id for task in tasks}
        return Measurement(tasks, [each for each in self.episodes if each.task_id in ids], self.score_context)

    def __add__(self, other: "Measurement") -> "Measurement":
        """Join the measurements of two sets of tasks."""
        ours, theirs = self.score_context, other.score_context
        context = ScoreContext({**ours.do_nothing, **theirs.do_nothing}, theirs.benchmark)
        return Measurement([*self.tasks, *other.tasks], self.episodes + other.episodes, context)

    def gain_over(self, baseline: "Measurement", widening: float = 1.0) -> Gain | None:
        differences = self.differences_from(baseline)
        return Gain(**paired_interval(differences, widening)._asdict()) if differences else None

    def differences_from(self, baseline: "Measurement") -> list[list[float]]:
        """Return the differences in reward, in clusters, on the tasks that both have a reward for."""
        before, after = baseline.rewards, self.rewards
        paired = [task for task in self.tasks if task.id in before and task.id in after]
        return [[after[task.id] - before[task.id] for task in group] for group in clusters_of(paired)]

    def _scored(self) -> Iterable[tuple[str, float]]:
        return ((each.task_id, each.reward) for each in self.episodes if each.reward is not None)

    def _do_nothing_on(self, task_ids: Collection[str]) -> float | None:
        free = self.score_context.do_nothing
        return (
            fmean(free[task_id] for task_id in task_ids) if task_ids and free.keys() >= {*task_ids} else None
        )

    def _by_category(self, rewards: Mapping[str, float]) -> dict[str, CategoryScore] | None:
        members: dict[str, list[str]] = {}
        for task in self.tasks:
            if task.category is not None and task.id in rewards:
                members.setdefault(str(task.category), []).append(task.id)
        return {
            category: CategoryScore(
                reward=fmean(rewards[task_id] for task_id in ids),
                n=len(ids),
                do_nothing=self._do_nothing_on(ids),
            )
            for category, ids in sorted(members.items())
        } or None


def pass_hat_k(trials_by_task: Collection[Sequence[float]]) -> dict[int, float] | None:
    """Return, for each k, the mean of C(successes, k) / C(trials, k) over tasks with k scored trials."""
    if not all(0 <= reward <= FULL_REWARD for trials in trials_by_task for reward in trials):
        return None
    counts = [
        (sum(reward >= FULL_REWARD - SUCCESS_TOLERANCE for reward in trials), len(trials))
        for trials in trials_by_task
    ]
    return {
        k: fmean(math.comb(successes, k) / math.comb(n, k) for successes, n in counts if n >= k)
        for k in range(1, max((n for _, n in counts), default=0) + 1)
    } or None


async def measure(
    runner: Runner, policy: Policy, tasks: Sequence[Task], trials: int = 1, purpose: str = "evaluation"
) -> Measurement:
    """Run the policy `trials` times on each task. Raises `RunFailed` if every episode errors."""
    jobs = [Job(task, policy, trial, purpose=purpose) for trial in range(trials) for task in tasks]
    episodes = await runner.run(jobs, EpisodeSummary.of)
    scored = {each.task_id for each in episodes if each.reward is not None}
    if not scored:
        raise runner.failure(f"all {len(jobs)} episodes errored")
    runner.require_a_call()
    score_context = await runner.engine.score_context([task for task in tasks if task.id in scored])
    return Measurement(tasks, episodes, score_context)
