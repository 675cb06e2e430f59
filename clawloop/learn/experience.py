"""What a learner learns from. An environment and live traffic both take this shape."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from clawloop.agent.playbook import Entry
from clawloop.agent.policy import Policy
from clawloop.agent.schemas import output_of
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.task import Task
from clawloop.envs.protocol import History
from clawloop.learn.budget import Budget
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner


class Expert(ABC):
    """A source of successful episodes on tasks that the agent fails, like a stronger model."""

    @abstractmethod
    async def attempt(self, experience: "Experience", tasks: Iterable[Task]) -> None:
        """Run each task once, as far as the budget allows."""

    @abstractmethod
    def successes(self, experience: "Experience", tasks: Iterable[Task]) -> Iterator[Episode]:
        """Yield its stored successes on these tasks. Calls no model."""


@dataclass(frozen=True)
class Experience:
    """Tasks to try changes on, episodes to learn from, and the limits on doing so.

    Rollouts, old logs and live traffic differ only in the values here. A learner reads those, and never asks
    which of the three it has. A training run has one experience, and a server makes one for each step.
    """

    runner: Runner
    """Runs any policy on any of these tasks."""
    budget: Budget
    train: Sequence[Task]
    val: Sequence[Task]
    episodes_per_step: int
    is_step_size_fixed: bool = False
    """Whether the user chose `episodes_per_step`, so that a learner may not plan its own."""
    max_iterations: float = math.inf
    """The most steps that each learner gets."""
    max_episodes: float = math.inf
    """The most episodes that a learner which plans its own steps should spend on these tasks."""
    recorded: Sequence[Episode] = ()
    """Episodes that have already happened, and so cost nothing. Only those of `readable` tasks are read."""
    stores_prompts: bool = True
    """Whether the runner's episodes hold the whole conversation. If not, only the `recorded` ones do."""
    unrated_prompts: Sequence[str] = ()
    """System prompts of requests that got no reward. No change can be tested on their stages."""
    protected: Sequence[Entry] = ()
    """Entries of the playbook that no edit may revise or remove."""
    val_is_readable: bool = False
    """Whether val was only split off by chance, so that nothing else relies on it."""
    answers_are_replies: bool = False
    """Whether the agent is sent a task's input as it is, so that a known answer is the right reply."""
    expert: Expert | None = None

    @property
    def readable(self) -> Sequence[Task]:
        """The tasks that a reflector may be shown."""
        return [*self.train, *self.val] if self.val_is_readable else self.train

    @cached_property
    def shuffled_val(self) -> Sequence[Task]:
        """Val in one random order. Any first part is a fair sample, and learners share its episodes."""
        return random.Random(0).sample(self.val, len(self.val))

    async def ask_expert(self, tasks: Iterable[Task]) -> None:
        """Have the expert, if there is one, attempt these tasks."""
        if self.expert:
            await self.expert.attempt(self, tasks)

    def expert_successes(self, tasks: Iterable[Task]) -> Iterator[Episode]:
        """Yield the expert's stored successes on these tasks. Calls no model."""
        if self.expert:
            yield from self.expert.successes(self, tasks)

    async def successes(self, jobs: Sequence[Job], *, may_ask: bool = True) -> dict[str, Episode]:
        """Run the jobs, and return a success for each task that has one: the agent's, or the expert's."""
        jobs = [job._replace(purpose="demonstration") for job in jobs]
        await self.runner.rewards(jobs)  # all of them first, since the best tells what full marks are
        own = await self.runner.run(jobs, lambda each: each if self.runner.log.is_success(each) else None)
        failed = [job.task for job, episode in zip(jobs, own, strict=True) if episode is None]
        if may_ask:
            await self.ask_expert(failed)
        return {each.task_id: each for each in [*own, *self.expert_successes(failed)] if each}

    def train_jobs(self, policy: Policy, step: int, seed: int, group_size: int = 1) -> list[Job]:
        """Return a step's share of the shuffled train tasks, each `group_size` times in a row."""
        count, size = self.episodes_per_step // group_size, len(self.train)
        orders: dict[int, list[Task]] = {}
        tasks: list[Task] = []
        for position in range(step * count, (step + 1) * count):
            epoch, index = divmod(position, size)
            if epoch not in orders:
                orders[epoch] = random.Random(seed_from(seed, epoch)).sample(self.train, size)
            tasks += [orders[epoch][index]] * group_size
        return [Job(task, policy, step * self.episodes_per_step + n) for n, task in enumerate(tasks)]


def logged_failures(history: History, tasks: Sequence[Task]) -> list[Episode]:
    """Return the logged replies that users did not like, as episodes of a policy named "logged"."""
    return [
        Episode(
            task_id=task.id,
            split=task.split or "train",
            policy="logged",
            playbook="logged",
            reward=logged.outcome.reward,
            feedback=logged.outcome.feedback,
            messages=logged.messages,
            tools=logged.tools,
            outputs=[*filter(None, [output_of(task.metadata.get("options") or {})])],
        )
        for task in tasks
        if not (logged := history.logged(task)).liked
    ]
