"""How LoRA weights are learned."""

from typing import Annotated, Literal

from pydantic import Field

from clawloop.config.fields import MAY_CHANGE, NonNegativeFloat, PositiveFloat, PositiveInt, Section

LossType = Literal["dapo", "dr_grpo", "grpo"]


class WeightsConfig(Section):
    """GRPO with LoRA, for modes weight and full."""

    group_size: PositiveInt = 8
    """Episodes of one task that are compared with each other."""
    learning_rate: PositiveFloat = 3e-4
    """AdamW's, constant. The default suits short runs of small models; try 3e-5 for long ones."""
    rank: PositiveInt = 16
    """LoRA's rank, on every linear layer but the output head."""
    alpha: PositiveFloat = 32.0
    """LoRA's output is scaled by alpha / rank."""
    loss: LossType = "dapo"
    """The divisor: dapo, the step's tokens; dr_grpo, episodes times max_tokens; grpo, each one's length."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """A token stops being pushed down once its probability has fallen by this share."""
    clip_high: PositiveFloat = 0.28
    """A token stops being pushed up once its probability has risen by this share."""
    kl: NonNegativeFloat = 0.0
    """Weight of the penalty for leaving the base model. Above 0, it costs another forward pass."""
    updates: PositiveInt = 1
    """Optimiser updates on each batch of episodes. Clipping acts from the second on."""
    val_every: PositiveInt = 5
    """Steps between checkpoints that are scored on val and kept. The last is always scored."""
    micro_batch_tokens: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """Tokens in one backward pass; halved when memory runs out. Unset, up to 1024 on a CPU, else 4096."""
