"""The `function` environment: a Python function in this process is the agent. `optimize` runs it."""

from clawloop.config.llm import Role
from clawloop.config.train import TrainConfig
from clawloop.envs.function.config import USE_LLM, FunctionConfig
from clawloop.envs.function.rows import load_tasks
from clawloop.envs.protocol import Built, Needs
from clawloop.envs.registry import register_env
from clawloop.envs.stub import _StubAdapter
from clawloop.llm.factory import Clients

TYPICAL_CALLS = 2


def _needs(settings: FunctionConfig) -> Needs:
    roles: list[Role] = ["judge"] if settings.criteria else []
    calls = min(settings.max_calls, TYPICAL_CALLS) + len(roles)
    return Needs(roles, calls_per_episode=calls, if_no_call=USE_LLM)


@register_env("function", config_model=FunctionConfig, dry_run_safe=True, requires_config=True, needs=_needs)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Your own agent as a Python function, with any SDK, and a metric of yours."""
    settings = FunctionConfig.model_validate(config.env_config or {})
    program, metric = settings.functions()
    if llm_clients["task"].config.is_mock:  # the program's tools may act on the world
        return _StubAdapter(), load_tasks(settings)
    from clawloop.envs.function.adapter import FunctionAdapter

    return FunctionAdapter(program, metric, settings, llm_clients), load_tasks(settings)
