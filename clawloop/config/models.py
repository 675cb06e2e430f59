"""The hosted models of starter configs. Shipped configs name them like ${clawloop.model:default}."""

import re

DEFAULT_MODEL = "gpt-6-luna"
STRONG_MODEL = "gpt-6.2-sol"
MODELS = {"default": DEFAULT_MODEL, "strong": STRONG_MODEL}


def with_model_names(config_text: str) -> str:
    """Replace each quoted reference with its name, so that an upgrade never changes a user's model."""
    return re.sub(r'"\$\{clawloop\.model:(\w+)\}"', lambda reference: MODELS[reference[1]], config_text)
