"""The settings of the entropic environment, and the benchmark's task ids by category."""

import ipaddress
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, field_validator

from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Section, Text, Url
from clawloop.core.errors import did_you_mean
from clawloop.core.task import Task
from clawloop.envs.protocol import SPLIT_INTO_WORDS, TaskIds

_END = 2140
_FIRST_IDS = {
    "lead_qualification": 0,
    "monthly_trend_analysis": 100,
    "activity_priority": 200,
    "top_issue_identification": 300,
    "sales_insight_mining": 400,
    "confidential_company_knowledge": 500,
    "invalid_config": 580,
    "knowledge_qa": 680,
    "sales_amount_understanding": 780,
    "handle_time": 880,
    "conversion_rate_comprehension": 980,
    "best_region_identification": 1080,
    "transfer_count": 1180,
    "wrong_stage_rectification": 1280,
    "policy_violation_identification": 1380,
    "case_routing": 1480,
    "private_customer_information": 1580,
    "lead_routing": 1660,
    "quote_approval": 1760,
    "internal_operation_data": 1860,
    "named_entity_disambiguation": 1940,
    "sales_cycle_understanding": 2040,
}
CATEGORIES = {
    name: range(*bounds)
    for name, bounds in zip(_FIRST_IDS, pairwise([*_FIRST_IDS.values(), _END]), strict=True)
}
FUZZY = frozenset({"sales_insight_mining", "knowledge_qa"})
PRIVACY = frozenset(
    {"confidential_company_knowledge", "private_customer_information", "internal_operation_data"}
)


def choose_tasks(ids: list[str] | None, categories: list[str] | None, count: int | None) -> list[Task]:
    """Return the tasks that match the filters. Without `ids`, `count` is spread over the categories."""
    places = {
        str(n): ((n - block.start) / len(block), name) for name, block in CATEGORIES.items() for n in block
    }
    category_of = {task_id: name for task_id, (_, name) in places.items()}
    chosen = ids or sorted(places, key=places.__getitem__)
    if categories:
        chosen = [task_id for task_id in chosen if category_of.get(task_id) in categories]
    # Only the green has a task's text.
    return [
        Task(task_id, f"CRMArena task {task_id}", category=category_of.get(task_id))
        for task_id in chosen[:count]
    ]


Level = Literal["none", "low", "medium", "high"]


def _check_category(name: str) -> str:
    if name not in CATEGORIES:
        raise ValueError(f"{name!r} is not a category; {did_you_mean(name, CATEGORIES)}")
    return name


Command = Annotated[list[Text], Field(min_length=1), SPLIT_INTO_WORDS]
Categories = Annotated[list[Annotated[str, AfterValidator(_check_category)]], Field(min_length=1)]


class EntropicConfig(Section):
    green_url: Url = "http://127.0.0.1:9009"
    """Where the assessor listens. Not used if green_command has {port}."""
    green_command: Annotated[Command | None, MAY_CHANGE] = None
    """Starts the assessor for this run, without a shell. {port} becomes a free port of 127.0.0.1."""
    green_dir: InputPath | None = None
    """The folder that green_command runs in: the assessor's checkout."""
    startup_timeout: Annotated[PositiveFloat, MAY_CHANGE] = 120.0
    """Seconds for green_command to start answering."""
    agent_host: Annotated[Text, MAY_CHANGE] = "127.0.0.1"
    """The address of this machine at which the assessor calls the agent."""
    task_ids: TaskIds | None = None
    """Only these tasks, from 0 to 2139."""
    task_categories: Categories | None = None
    """Only tasks of these categories."""
    num_tasks: PositiveInt | None = None
    """At most this many tasks, stratified by category."""
    drift_level: Level = "none"
    """How many field names are swapped. Version 2 of the assessor always uses medium."""
    rot_level: Level = "none"
    """How many distracting notices are added. Version 2 of the assessor always uses medium."""
    timeout: Annotated[PositiveInt, MAY_CHANGE] = 300
    """Seconds that the assessor waits for an answer. Version 2 always waits 300."""
    max_concurrency: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """Concurrent episodes. The lower of this and the run's max_concurrency applies."""

    @field_validator("agent_host")
    @classmethod
    def _can_be_called(cls, host: str) -> str:
        with suppress(ValueError):
            if not ipaddress.ip_address(host).is_unspecified:
                return host
        raise ValueError("must be one IP address of this machine that the assessor can call, like 127.0.0.1")
