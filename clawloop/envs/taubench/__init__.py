"""The `taubench` environment. Its modules that import tau2 load only when it is built."""

from clawloop.config.train import TrainConfig
from clawloop.envs.protocol import Built, Needs
from clawloop.envs.registry import register_env
from clawloop.envs.taubench.config import TauBenchConfig, import_tau2
from clawloop.llm.factory import Clients

# Estimates for the plan only; a real run counts its tasks and calls.
_BASE_TASKS = {"airline": 50, "retail": 114, "telecom": 114, "mock": 9}
_TYPICAL_CALLS = {"airline": 18, "retail": 20, "telecom": 40, "mock": 4}


def _needs(settings: TauBenchConfig) -> Needs:
    listed = _BASE_TASKS[settings.domain] if settings.task_split == "base" else None
    limits = (listed, settings.task_ids and len(settings.task_ids), settings.num_tasks)
    return Needs(
        roles=["user"],
        optional_roles=["judge"],
        calls_per_episode=min(_TYPICAL_CALLS[settings.domain], settings.max_steps),
        tasks=min((limit for limit in limits if limit), default=None),
        trials=settings.num_trials,
        examples=False,
    )


@register_env("taubench", config_model=TauBenchConfig, requires_config=True, needs=_needs)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Customer service with tools and a simulated user, scored by tau-bench."""
    settings = TauBenchConfig.model_validate(config.env_config or {})
    version = import_tau2(settings.domain)
    from clawloop.envs.taubench.adapter import TauBenchAdapter
    from clawloop.envs.taubench.domain import choose_tasks, load_domain

    domain = load_domain(settings.domain)
    chosen = choose_tasks(domain, settings)
    scenarios = {task.id: scenario for task, scenario in chosen}
    return TauBenchAdapter(domain, scenarios, settings, llm_clients, version), [task for task, _ in chosen]
