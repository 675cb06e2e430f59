"""The learners of each mode, in the order in which they take turns."""

from clawloop.config.llm import Role
from clawloop.config.train import TrainConfig
from clawloop.learn.learner import Learner
from clawloop.learn.routing.learner import RouterLearner
from clawloop.learn.rules.learner import PlaybookLearner
from clawloop.learn.weights.learner import WeightsLearner

LEARNERS: dict[str, list[type[Learner]]] = {
    "harness_learning": [PlaybookLearner],
    "weight": [WeightsLearner],
    "full": [PlaybookLearner, WeightsLearner],
}


def learners_of(config: TrainConfig) -> list[type[Learner]]:
    """They finish in reverse order, so the router is fitted to the agent that the others hand back."""
    return [RouterLearner, *LEARNERS[config.mode]] if config.routing else LEARNERS[config.mode]


def learner_roles(mode: str) -> list[Role]:
    return [role for learner in LEARNERS[mode] for role in learner.roles]
