"""How LoRA weights are learned."""

from clawloop.config.fields import PositiveInt, Section


class WeightsConfig(Section):
    """GRPO with LoRA, for modes weight and full."""

    group_size: PositiveInt = 8
    """Episodes of one task that are compared with each other."""
