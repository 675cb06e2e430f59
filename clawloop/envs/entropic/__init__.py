"""The `entropic` environment. The assessor is the "green" agent, and the one that it calls the "purple"."""

from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.task import Task
from clawloop.envs.entropic.config import EntropicConfig, choose_tasks
from clawloop.envs.protocol import Built, Needs
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


def _tasks(settings: EntropicConfig) -> list[Task]:
    return choose_tasks(settings.task_ids, settings.task_categories, settings.num_tasks)


def _needs(settings: EntropicConfig) -> Needs:
    return Needs(
        tasks=len(_tasks(settings)),
        examples=False,
        one_process="its assessor calls an agent that this process serves",
    )


@register_env("entropic", config_model=EntropicConfig, needs=_needs)
async def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """CRM questions, scored by the Entropic CRMArena assessor."""
    from clawloop.envs.entropic.adapter import EntropicAdapter  # imports aiohttp

    settings = EntropicConfig.model_validate(config.env_config or {})
    if not (tasks := _tasks(settings)):
        raise ConfigError("env_config.task_ids: none of them is in task_categories; remove one of the two")
    return await EntropicAdapter.open(settings), tasks
