"""Choosing the benchmark's tasks, and keeping its own train and test split."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from tau2.registry import registry

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import shorten
from clawloop.core.task import Task
from clawloop.envs.taubench.config import TauBenchConfig
from clawloop.envs.taubench.domain import Domain

Scenario = Any
"""tau2's task. It holds the user's instructions and the gold actions, so the agent is never handed one."""

_TELECOM_ISSUE = re.compile(r"\[(\w+)\]")

log = logging.getLogger(__name__)


def choose_tasks(domain: Domain, settings: TauBenchConfig) -> list[tuple[Task, Scenario]]:
    load_lists = registry.get_task_splits_loader(domain.name)
    lists = (load_lists and load_lists()) or {"base": []}
    if settings.task_split not in lists:
        raise ConfigError(
            f"env_config.task_split: {domain.name} has no list {settings.task_split!r}; "
            + did_you_mean(settings.task_split, lists)
        )
    scenarios = registry.get_tasks_loader(domain.name)(task_split_name=settings.task_split)
    if settings.task_ids:
        scenarios = _named(scenarios, settings.task_ids, settings)
    scenarios = scenarios[: settings.num_tasks]
    test = _held_out(scenarios, set(lists.get("test", [])))
    return [(_as_task(domain, scenario, scenario.id in test), scenario) for scenario in scenarios]


def _named(scenarios: Sequence[Scenario], ids: Sequence[str], settings: TauBenchConfig) -> list[Scenario]:
    by_id = {scenario.id: scenario for scenario in scenarios}
    wanted = dict.fromkeys(name.removeprefix(f"{settings.domain}/") for name in ids)
    if unknown := [name for name in wanted if name not in by_id]:
        raise ConfigError(
            f"env_config.task_ids: the {settings.task_split} list of {settings.domain} has no task "
            f"{shorten(', '.join(map(repr, unknown)), 200)}; its ids are like {scenarios[0].id!r}, "
            "and task_split names another list"
        )
    return [by_id[name] for name in wanted]


def _held_out(scenarios: Sequence[Scenario], test: set[str]) -> set[str]:
    """The benchmark's test tasks, unless holding them out would leave no train task or no val task."""
    chosen = {scenario.id for scenario in scenarios} & test
    if chosen and len(scenarios) - len(chosen) < 2:
        log.warning(
            "These are tau-bench's test tasks: `clawloop eval --split all` scores them whole, but a run "
            "would train on some. To train on its train tasks only, use task_split: base."
        )
        return set()
    return chosen


def _as_task(domain: Domain, scenario: Scenario, held_out: bool) -> Task:
    criteria = scenario.evaluation_criteria
    # Releases differ in their tasks, so a run must not be resumed under another.
    fingerprint = digest(str(scenario.user_scenario), criteria and criteria.model_dump(exclude_none=True))
    return Task(
        f"{domain.name}/{scenario.id}",
        {"domain": domain.name, "id": scenario.id, "fingerprint": fingerprint},
        split="test" if held_out else None,
        category=_category(domain, scenario),
    )


def _category(domain: Domain, scenario: Scenario) -> str:
    """Telecom names the kind of fault. Elsewhere it is the change that the task calls for."""
    if issue := _TELECOM_ISSUE.match(scenario.id):
        return issue[1]
    actions = getattr(scenario.evaluation_criteria, "actions", None) or []
    tools = {action.name for action in actions if domain.writes(action)}
    return "several changes" if len(tools) > 1 else next(iter(tools), "no change")
