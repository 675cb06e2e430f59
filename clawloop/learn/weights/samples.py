"""From rewards to what each sampled token is worth."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from clawloop.agent.policy import Policy
from clawloop.config.weights import LossType
from clawloop.core.episode import Episode, Turn

_SPREAD_FLOOR = 1e-4


@dataclass(frozen=True, slots=True)
class Sample:
    """The turns of one episode, and how much better it went than expected."""

    turns: Sequence[Turn]
    advantage: float

    @property
    def tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


@dataclass(frozen=True, slots=True)
class WeightedTurn:
    turn: Turn
    advantage: float
    weight: float
    """Each sampled token's share of the step's loss, so that micro-batches simply add up."""


def advantages(rewards: Sequence[float], loss: LossType) -> list[float]:
    """Each reward against its group's. dr_grpo does not divide by the spread, as in its paper."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    spread = 1.0 if loss == "dr_grpo" else statistics.stdev(rewards) + _SPREAD_FLOOR
    return [(reward - mean) / spread for reward in rewards]


def samples_of(group: Sequence[Episode], policy: Policy, loss: LossType) -> list[Sample]:
    """Episodes that errored, or were played with another playbook or other weights, are left out whole."""
    scored = [
        (episode.turns, episode.reward)
        for episode in group
        if episode.reward is not None
        and (episode.playbook, episode.weights) == (policy.playbook_version, policy.weights)
    ]
    worth = advantages([reward for _, reward in scored], loss)
    return [Sample(turns, advantage) for (turns, _), advantage in zip(scored, worth, strict=True)]


def weigh(samples: Sequence[Sample], loss: LossType, max_tokens: int) -> list[WeightedTurn]:
    """Samples with no advantage count in the divisor like any other."""
    samples = [sample for sample in samples if sample.tokens]
    total = sum(sample.tokens for sample in samples)
    weighted = []
    for sample in samples:
        divisors = {"dapo": total, "dr_grpo": len(samples) * max_tokens, "grpo": len(samples) * sample.tokens}
        weighted += [WeightedTurn(turn, sample.advantage, 1 / divisors[loss]) for turn in sample.turns]
    return weighted
