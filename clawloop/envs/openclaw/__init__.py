"""File and shell tasks, done by the OpenClaw agent."""

from clawloop.config.train import TrainConfig
from clawloop.envs.openclaw.config import OpenClawConfig
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


@register_env("openclaw", config_model=OpenClawConfig, needs=OpenClawConfig.needs)
async def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """File and shell tasks, done by the OpenClaw agent."""
    from clawloop.envs.command.tasks import load_tasks
    from clawloop.envs.openclaw.program import OpenClawAdapter, find_install

    settings = OpenClawConfig.model_validate(config.env_config or {}).settled()
    adapter = OpenClawAdapter(await find_install(settings), settings, llm_clients, config.playbook.files)
    return adapter, load_tasks(settings)
