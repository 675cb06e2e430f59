"""File and shell tasks, done by the OpenClaw agent."""

from pathlib import Path

from clawloop.config.train import TrainConfig
from clawloop.envs.openclaw.config import OpenClawConfig
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients

TASKS = Path(__file__).with_name("tasks.jsonl")


@register_env("openclaw", config_model=OpenClawConfig, needs=OpenClawConfig.needs)
async def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """File and shell tasks, done by the OpenClaw agent."""
    from clawloop.envs.command.tasks import load_tasks
    from clawloop.envs.openclaw.install import find_install
    from clawloop.envs.openclaw.program import OpenClawAdapter

    settings = OpenClawConfig.model_validate(config.env_config or {})
    adapter = OpenClawAdapter(await find_install(settings), settings, llm_clients)
    return adapter, load_tasks(settings.path or str(TASKS), settings)
