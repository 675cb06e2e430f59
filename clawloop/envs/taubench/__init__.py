"""Customer service with tools and a simulated user, scored by tau2."""

from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.envs.taubench.config import TauBenchConfig
from clawloop.llm.factory import Clients


@register_env("taubench", config_model=TauBenchConfig, roles=["user"], requires_config=True)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Customer service with tools and a simulated user, scored by tau2."""
    raise ConfigError("env_type: taubench has no adapter yet; only --dry-run works")
