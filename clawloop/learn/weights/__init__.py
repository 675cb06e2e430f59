"""Learning LoRA weights by GRPO."""
