"""The interface of a learner: all that the plan, the loop, the summary and the report know of a feature."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from clawloop.agent.examples import answered_chat
from clawloop.agent.policy import Policy
from clawloop.config.llm import Role
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.core.episode import Episode
from clawloop.core.task import Split, Task
from clawloop.data.splits import Splits
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.protocol import Needs
from clawloop.learn.experience import Experience
from clawloop.learn.state import RunState
from clawloop.llm.factory import Clients
from clawloop.measure.held_out import HeldOutTest, TestParticipant
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.directory import RunDir
from clawloop.runs.result import Result
from clawloop.runs.writer import RunWriter

Metrics = dict[str, Any]

FAILING_SHARE = 0.5
"""The share of train tasks that a plan assumes the agent fails."""


class Estimate(NamedTuple):
    """What a learner expects to spend each time that learning runs."""

    episodes: int = 0
    least_episodes: int = 0
    """The episodes of one step that keeps a change, and of `finish`."""
    closing_episodes: int = 0
    """The episodes of `finish`. The budget holds them back until then."""
    close_call_episodes: int = 0
    """Further episodes, if every decision is a close call."""
    calls_per_step: int = 0
    """Calls outside episodes, like the reflector's."""
    expert_tasks: float = 0
    """The tasks on which it needs the expert's episode. Infinite for every train and val task."""
    learns_without_steps: bool = False
    """Whether it trains even with `n_iterations: 0`."""

    @classmethod
    def total(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """Add them up. An expert's episode serves every learner, so those overlap."""
        return cls._make(map(sum, zip(*estimates, strict=True)))._replace(
            expert_tasks=max(each.expert_tasks for each in estimates),
            learns_without_steps=any(each.learns_without_steps for each in estimates),
        )


class Extras(NamedTuple):
    """What a learner adds to the plan once for the whole run, beside its `Estimate`."""

    name: str = ""
    """How a refusal of the budget names these calls, like "a router"."""
    role: Role = "task"
    """The client that answers them."""
    calls: int = 0
    least_calls: int = 0
    fixed_calls: int = 0
    """The part of `calls` that is made whatever is learned, like those that label rows."""
    close_calls: int = 0
    """Further calls that it may make, for the top of the plan's range."""
    prompt_tokens: int = 0
    """The tokens that it adds to each call after the baseline's."""
    lines: Sequence[str] = ()
    """Its lines of the printed plan."""


@dataclass(frozen=True)
class Workload:
    """The facts about a training run that its estimates are made from."""

    config: TrainConfig
    needs: Needs
    sizes: dict[Split, int]
    has_expert: bool = False
    """Whether one of its learners is an `Expert`."""
    splits: Splits | None = None
    """The tasks. None in a dry run that does not build the environment."""
    policy: Policy = field(default_factory=Policy)
    """The policy that learning goes on from."""

    @property
    def tested(self) -> int:
        """The number of tasks that the gain is measured on."""
        splits = self.config.splits
        return sum(self.sizes.values()) if splits.folds else self.sizes["test"] if splits.test else 0

    @cached_property
    def known_answers(self) -> int:
        """The number of train tasks whose right reply is known."""
        train = self.splits["train"] if self.splits and self.needs.examples else []
        return sum(map(bool, map(answered_chat, train)))

    @cached_property
    def unlabelled(self) -> dict[Split, int]:
        """The number of rows in each split that wait for a model to answer them."""
        splits = self.splits or {}
        return {name: sum(task.awaits_answer for task in splits.get(name, ())) for name in self.sizes}

    def labelled(self, split: Split) -> int:
        return self.sizes[split] - self.unlabelled[split]

    def rounds(self, learning: Estimate) -> int:
        """Return how often learning runs: once for each fold, and once on all tasks."""
        learns = self.config.n_iterations or learning.learns_without_steps
        return (self.config.splits.folds or 0) + 1 if learns else 0

    def calls(self, episodes: float) -> int:
        return math.ceil(episodes * self.needs.calls_per_episode)


class Tested(NamedTuple):
    """An agent that was tested: the run's, or one fold's."""

    experience: Experience
    policy: Policy
    tasks: Sequence[Task]


class Summary(NamedTuple):
    """A learner's part of the summary that `clawloop run` prints. A row without a value is left out.

    A list has a line for each item.
    """

    scores: Mapping[str, object] = {}
    """The rows that follow the gain."""
    learned: Mapping[str, object] = {}
    """The rows that say what the agent now has."""
    costs: Mapping[str, dict[str, str]] = {}
    """Columns of the table of costs per episode."""
    changes_agent: bool = False
    """Whether the final agent may differ from the baseline though no edit was kept."""


class Block(NamedTuple):
    """A learner's part of report.html."""

    title: str = ""
    """Its entry in the contents. The section's id is this in lower case."""
    template: Path | None = None
    """The section's Jinja template, which sees `data` as `part.data`."""
    data: Any = None
    bars: Mapping[str, float | None] = {}
    """Rewards to draw under the baseline's and the final agent's."""
    stats: Mapping[str, str] = {}
    """Figures for the row under the headline."""
    source: str | None = None
    """What it adds to the agent, as in "Any gain comes from …"."""


class Learner(TestParticipant):
    """One way of improving the agent. Every method has a default that does nothing.

    `loop.learn` calls `prepare`, then `step` until `is_done`, then `finish`. A training run does that once.
    A server does it for each batch of traffic, between `on_new_experience` and `on_adopted`. All that
    differs between the two is in the `Experience`, so a learner never asks where it runs.

    A learner may be cut off at any `await` and made anew, so it keeps its memory in `state.memory`.
    """

    name: ClassVar[str]
    roles: ClassVar[tuple[Role, ...]] = ()
    """The clients that it calls, besides the task's."""
    takes_steps: ClassVar[bool] = True
    """Whether it has a turn in each iteration. If not, it learns in `prepare` or `finish`."""
    plans_own_steps: ClassVar[bool] = False
    """Whether it can size its steps for a budget and tell when it is done, and so needs no `n_iterations`."""
    needs_unseen_val: ClassVar[bool] = False
    """Whether it decides on val, so that no reflector may read those tasks."""

    def __init__(self, config: AgentConfig, clients: Clients, state: RunState) -> None:
        self.config, self.clients, self.state = config, clients, state

    @property
    def is_dry_run(self) -> bool:
        """Whether the agent's model is a mock, so that its episodes mean nothing."""
        return self.clients["task"].config.is_mock

    # Checking a config

    @staticmethod
    def problems(config: AgentConfig) -> Iterable[str]:
        """Return the settings that it cannot work with, each with its remedy."""
        return ()

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterable[str]:
        """Return its further problems with the settings and the environment of a training run."""
        return ()

    @staticmethod
    def fold_problems(config: TrainConfig) -> Iterable[str]:
        """Return the reasons why it cannot be cross-validated."""
        return ()

    @staticmethod
    def unused_settings(config: AgentConfig) -> Iterable[str]:
        """Return a problem for each of its settings that is given though the mode leaves it out."""
        return ()

    @staticmethod
    def check_installed() -> None:
        """Raise `ConfigError` if a package that it needs is missing."""

    @staticmethod
    def check_tasks(workload: Workload) -> None:
        """Raise `ConfigError` if the tasks of a new run give it nothing to work with."""

    @staticmethod
    def may_change(run: RunWriter) -> Iterable[str]:
        """Return the prefixes of config keys that may still change when this run is resumed."""
        return ()

    # Planning

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        return Estimate()

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        """Return what it adds to the plan, given the total of all learners' estimates."""
        return Extras()

    # Learning

    @staticmethod
    def first_policy(config: TrainConfig, train: Sequence[Task], policy: Policy, has_expert: bool) -> Policy:
        """Return `policy` with whatever it can add from the train tasks without a model call."""
        return policy

    async def prepare_tasks(self, splits: Splits, runner: Runner) -> Splits:
        """Return the splits that a training run should use. This comes before the baseline."""
        return splits

    async def prepare(self, experience: Experience) -> None:
        """Do whatever comes before the steps. It is called again when a run is resumed."""

    def is_done(self, experience: Experience) -> bool:
        """Return whether more steps are unlikely to help. The steps end once all learners say so."""
        return False

    async def step(self, experience: Experience) -> Metrics:
        """Learn, and `state.adopt` the policy to go on from. The caller saves the state and the metrics."""
        return {}

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        """Return the policy to ship, given the active one. A run may still be resumed afterwards."""
        return policy

    @property
    def obstacle(self) -> str | None:
        """A fault that kept it from learning, with its remedy. It becomes the run's headline."""
        return None

    async def practise(
        self, experience: Experience, jobs: Sequence[Job], group_size: int | None = None
    ) -> list[Episode]:
        """Run train jobs, and count the groups in which no episode finished."""
        episodes = await experience.runner.episodes(jobs, group_size)
        self.state.checkpoint.skipped_groups = experience.runner.skipped_groups
        return episodes

    # Learning again and again, as a server does

    @classmethod
    def continual(cls) -> type["Learner"]:
        """Return the learner that a server uses in its place."""
        return cls

    def can_learn_from(self, experience: Experience) -> bool:
        """Return whether it has a use for this experience. A server skips one that nobody can use."""
        return bool(experience.train)

    def on_new_experience(self) -> None:
        """Forget what belonged to the last experience. `state.policy` may have changed since, too."""

    @property
    def has_candidates(self) -> bool:
        """Whether `finish` has changes to decide on, even if the budget has cut the steps short."""
        return False

    def on_adopted(self, experience: Experience, metrics: Metrics) -> Metrics:
        """Take note that the policy from `finish` is now `state.policy`. Return the metrics to log."""
        return metrics

    @staticmethod
    def on_rollback(state: RunState, target: Policy) -> None:
        """Prepare for the operator's replacing `state.policy` with `target`. Called whatever the mode."""

    # Reporting

    async def explain(self, test: HeldOutTest, parts: Sequence[Tested]) -> None:
        """Add to `test.result` what explains the gain, which is known by now. Decides nothing."""

    def after_learning(self, result: Result) -> None:
        """Record in `result` what `finish` found."""

    @staticmethod
    def describe(policy: Policy, result: Result) -> None:
        """Record in `result` its part of the policy."""

    @staticmethod
    def advice(workload: Workload, train: Sequence[Task], run: RunDir) -> Iterable[str]:
        """Return the settings that would serve a finished run better. Calls no model."""
        return ()

    @staticmethod
    def summary(result: Result) -> Summary:
        return Summary()

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        """Return its part of the report. `result` is None until the run has ended."""
        return Block()


class AddOn(Learner):
    """A learner that a training run has beside those of its mode. It takes no steps."""

    config: TrainConfig
    takes_steps = False

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return True


def dataset_settings(config: TrainConfig) -> DatasetConfig | None:
    """Return the settings of a run on rows, whose episodes are each one reply and its grade."""
    return DatasetConfig.model_validate(config.env_config or {}) if config.env_type == "dataset" else None


def train_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {"train_reward": fmean(rewards) if rewards else None, "errors": len(episodes) - len(rewards)}
