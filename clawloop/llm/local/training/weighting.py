"""Each sampled token's share of a step's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from clawloop.config.weights import LossType
from clawloop.core.episode import Turn
from clawloop.llm.trainer import Sample


@dataclass(frozen=True, slots=True)
class WeightedTurn:
    turn: Turn
    advantage: float
    weight: float
    """The loss weight of each sampled token, chosen so that micro-batches simply add up."""


def weigh(samples: Sequence[Sample], loss: LossType, max_tokens: int) -> list[WeightedTurn]:
    """Return each turn with its loss weight. Samples with no advantage still count in the divisor."""
    samples = [sample for sample in samples if sample.tokens]
    total = sum(sample.tokens for sample in samples)
    weighted = []
    for sample in samples:
        divisors = {"dapo": total, "dr_grpo": len(samples) * max_tokens, "grpo": len(samples) * sample.tokens}
        weighted += [WeightedTurn(turn, sample.advantage, 1 / divisors[loss]) for turn in sample.turns]
    return weighted
