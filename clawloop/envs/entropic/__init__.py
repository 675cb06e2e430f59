"""CRM questions, scored by the Entropic CRMArena assessor."""

from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.envs.entropic.config import EntropicConfig
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


@register_env("entropic", config_model=EntropicConfig)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """CRM questions, scored by the Entropic CRMArena assessor."""
    raise ConfigError("env_type: entropic has no adapter yet; only --dry-run works")
