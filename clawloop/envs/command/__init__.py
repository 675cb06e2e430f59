"""The `command` environment: any program that reads OPENAI_BASE_URL or ANTHROPIC_BASE_URL is the agent."""

from clawloop.config.train import TrainConfig
from clawloop.envs.command.config import CommandConfig
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


@register_env("command", config_model=CommandConfig, requires_config=True, needs=CommandConfig.needs)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Your own agent, unchanged: any program that reads OPENAI_BASE_URL or ANTHROPIC_BASE_URL."""
    from clawloop.envs.command.adapter import CommandAdapter
    from clawloop.envs.command.tasks import load_tasks

    settings = CommandConfig.model_validate(config.env_config or {}).settled()
    return CommandAdapter(settings, llm_clients, config.playbook.files), load_tasks(settings)
