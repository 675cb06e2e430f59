"""What a learner learns from. An environment and live traffic both take this shape."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from clawloop.agent.playbook import Entry
from clawloop.agent.policy import Policy
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.task import Task
from clawloop.envs.protocol import History
from clawloop.learn.budget import Budget
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner


@dataclass(frozen=True)
class Experience:
    runner: Runner
    """Plays any policy on any of these tasks."""
    budget: Budget
    train: Sequence[Task]
    val: Sequence[Task]
    episodes_per_step: int
    recorded: Sequence[Episode] = ()
    """Episodes that have already happened, and so cost nothing. Only those of `readable` tasks are read."""
    unrated_prompts: Sequence[str] = ()
    """System prompts of requests that got no reward. No change can be tested on their stages."""
    protected: Sequence[Entry] = ()
    """Entries of the playbook that no edit may revise or remove."""
    is_live: bool = False
    """The tasks change from step to step, an adopted policy becomes a version, and nothing calls `finish`."""
    val_is_readable: bool = False
    """Val was only split off by chance, and nothing else relies on it."""
    answers_are_replies: bool = False
    """The agent is sent a task's input as it is, so a known answer is the right reply to that."""
    teacher: Policy | None = None
    """A stronger model, which may be asked to play."""

    @property
    def readable(self) -> Sequence[Task]:
        """The tasks that a reflector may be shown."""
        return [*self.train, *self.val] if self.val_is_readable else self.train

    def train_jobs(self, policy: Policy, step: int, seed: int, group_size: int = 1) -> list[Job]:
        """A step's share of the train tasks, each `group_size` times in a row. Every epoch is shuffled."""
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
    """The logged replies that users did not like, as episodes of an agent that is none of the run's."""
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
        )
        for task in tasks
        if not (logged := history.logged(task)).liked
    ]
