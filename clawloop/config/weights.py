"""How LoRA weights are learned."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from clawloop.config.fields import MAY_CHANGE, PositiveInt, Section

LossType = Literal["dapo", "dr_grpo", "grpo"]


class WeightsConfig(Section):
    """GRPO with LoRA, for modes weight and full."""

    warm_start: bool = False
    """First train on the train tasks' known answers, and on successful episodes. Then GRPO follows."""
    warm_start_epochs: PositiveInt = 3
    """Passes over the warm start's conversations."""
    warm_start_batch_size: PositiveInt = 16
    """Conversations in each of the warm start's updates."""
    warm_start_learning_rate: PositiveFloat = 1.5e-3
    """The warm start's peak learning rate. The default suits small models; from 1B parameters, try 2e-4."""
    group_size: PositiveInt = 8
    """GRPO's group size: episodes sampled for each task and compared with each other."""
    learning_rate: PositiveFloat = 3e-4
    """AdamW's constant learning rate. The default suits short runs of small models; for long, try 3e-5."""
    rank: PositiveInt = 16
    """LoRA's rank, on every linear layer but the output head."""
    alpha: PositiveFloat = 32.0
    """LoRA's output is scaled by alpha / rank."""
    loss: LossType = "dapo"
    """Divide the loss by the step's tokens (dapo), episodes × max_tokens (dr_grpo) or each length (grpo)."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Lower clip: a token's probability ratio is clipped at 1 minus this."""
    clip_high: PositiveFloat = 0.28
    """Upper clip: a token's probability ratio is clipped at 1 plus this."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty against the base model. Above 0, it costs another forward pass."""
    updates: PositiveInt = 1
    """Optimiser updates on each batch of episodes. Clipping mostly affects those after the first."""
    val_every: PositiveInt = 5
    """Steps between checkpoints that are scored on val and kept. The last is always scored."""
    micro_batch_tokens: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """Tokens whose activations are kept; halved if memory runs out. Unset, up to 1024 on a CPU, else 4096."""
