"""The list of learners. No other module outside a learner's folder names it."""

from collections.abc import Sequence
from itertools import chain

from clawloop.agent.policy import Policy
from clawloop.config.llm import Role
from clawloop.config.train import TrainConfig
from clawloop.core.task import Task
from clawloop.envs.protocol import Needs
from clawloop.learn.examples.learner import ExamplesLearner
from clawloop.learn.experience import Expert
from clawloop.learn.files.learner import FilesLearner
from clawloop.learn.form.learner import FormLearner
from clawloop.learn.learner import AddOn, Learner
from clawloop.learn.limits.learner import LimitsLearner
from clawloop.learn.routing.learner import InheritedRouter, RouterLearner
from clawloop.learn.rules.learner import PlaybookLearner
from clawloop.learn.sources.learner import SourcesLearner
from clawloop.learn.teacher.learner import TeacherLearner
from clawloop.learn.weights.learner import WeightsLearner

LEARNERS: dict[str, list[type[Learner]]] = {
    "harness_learning": [PlaybookLearner],
    "weight": [WeightsLearner],
    "full": [PlaybookLearner, WeightsLearner],
}
"""The learners of each mode, in the order in which they take turns."""
ADD_ONS: list[type[AddOn]] = [
    LimitsLearner,
    FilesLearner,
    TeacherLearner,
    ExamplesLearner,
    FormLearner,
    InheritedRouter,
    RouterLearner,
    SourcesLearner,
]
"""These prepare before the mode's learners and finish after them, in reverse order."""


def all_learners() -> list[type[Learner]]:
    return [*ADD_ONS, *dict.fromkeys(chain(*LEARNERS.values()))]


def learners_of(config: TrainConfig) -> list[type[Learner]]:
    """Return the learners of a training run."""
    return [*(add_on for add_on in ADD_ONS if add_on.is_on(config)), *LEARNERS[config.mode]]


def continual_learners(mode: str) -> list[type[Learner]]:
    """Return the learners of a server."""
    return [learner.continual() for learner in LEARNERS[mode]]


def learner_roles(mode: str) -> list[Role]:
    return [role for learner in LEARNERS[mode] for role in learner.roles]


def training_roles(config: TrainConfig, needs: Needs) -> list[Role]:
    """Return the roles that a training run calls, besides the task's."""
    learners = sorted(learners_of(config), key=lambda learner: not learner.takes_steps)
    return [*dict.fromkeys(chain(needs.roles, *(learner.roles for learner in learners)))]


def has_expert(config: TrainConfig) -> bool:
    return any(issubclass(learner, Expert) for learner in learners_of(config))


def first_policy(config: TrainConfig, train: Sequence[Task], start: Policy) -> Policy:
    """Return the policy that learning begins with: the baseline, and what learners add to it for free."""
    policy = start.student
    for learner in learners_of(config):
        policy = learner.first_policy(config, train, policy, has_expert(config))
    return policy
