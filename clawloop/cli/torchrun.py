"""For the commands that torchrun cannot spread: each of its processes would start the same work."""

import os

from clawloop.core.errors import ConfigError


def refuse_torchrun(command: str, remedy: str) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError(f"`clawloop {command}` does not run under torchrun; {remedy}")
