"""File and shell tasks, done by the OpenClaw agent."""

from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.envs.openclaw.config import OpenClawConfig
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


@register_env("openclaw", config_model=OpenClawConfig)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """File and shell tasks, done by the OpenClaw agent."""
    raise ConfigError("env_type: openclaw has no adapter yet; only --dry-run works")
