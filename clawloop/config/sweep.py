"""A search over configs."""

from clawloop.config.fields import Section


class SweepConfig(Section):
    """The search that `clawloop sweep` runs. Other commands ignore it."""
