"""Settings of the openclaw environment."""

from clawloop.config.fields import InputPath, Section


class OpenClawConfig(Section):
    path: InputPath | None = None
    """A file of tasks."""
