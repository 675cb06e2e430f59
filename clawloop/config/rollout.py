"""Where episodes are played."""

from typing import Literal

from clawloop.config.fields import Section


class RolloutConfig(Section):
    """Where episodes are played."""

    engine: Literal["local"] = "local"
    """local plays them in this process."""
