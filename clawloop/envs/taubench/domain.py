"""A tau-bench domain and its tasks. It is read once, and makes an environment in under a millisecond.

tau2 reads and hashes megabytes of database several times an episode. Here its own tools and evaluator
work on copy-on-write tables, and two databases are compared by their changes.
"""

import logging
import pickle
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from pydantic import BaseModel
from tau2.agent import llm_agent
from tau2.registry import registry
from tau2.user.user_simulator import UserSimulator

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import Tool, shorten
from clawloop.core.task import Task
from clawloop.envs.taubench.config import TauBenchConfig
from clawloop.envs.taubench.table import CopyOnWriteTable, read_only

_SMALL_POWER = re.compile(r"\*\* *-?\d{1,3}(?!\d)")
_loading = threading.Lock()


class _FastToolkit:
    """A mixin for tau2's toolkits that caches tool descriptions and hashes only changed records."""

    db: Any
    described: ClassVar[dict[str, Any]]
    """The tool descriptions, made once since that takes longer than the rest of an episode."""
    kinds: ClassVar[dict[str, str]]

    @classmethod
    def get_tools(cls, include: list[str] | None = None) -> dict[str, Any]:
        return {name: tool for name, tool in cls.described.items() if include is None or name in include}

    def use_tool(self, tool_name: str, **arguments: Any) -> Any:
        base: Any = super()
        if tool_name == "calculate":
            _refuse_huge_powers(str(arguments.get("expression")))
        with read_only(self.kinds.get(tool_name) == "read"):
            return base.use_tool(tool_name, **arguments)

    def get_db_hash(self) -> str:
        changes = {field: value.changes() for field, value in self.db if isinstance(value, CopyOnWriteTable)}
        return digest(changes, self.db.model_dump(exclude=set(changes)))


class _TolerantEnvironment:
    """A mixin for tau2's environment that fails a check where tau2 would raise."""

    def run_env_assertion(self, assertion: Any, raise_assertion_error: bool = True) -> bool:
        """Fail a check of a record that the agent never made; tau2 raises, leaving it unscored."""
        base: Any = super()
        try:
            return bool(base.run_env_assertion(assertion, raise_assertion_error))
        except ValueError:
            if raise_assertion_error:
                raise
            return False


class Domain:
    def __init__(self, name: str) -> None:
        self.name = name
        self.registered_name = f"clawloop-{name}"
        """The name under which tau2's evaluator finds `environment`, to make its own."""
        template = registry.get_env_constructor(name)()
        self._environment_class = type(type(template).__name__, (_TolerantEnvironment, type(template)), {})
        self._classes = {side: _fast_class(toolkit) for side, toolkit in _toolkits(template).items()}
        self._schemas = {
            side: {name: tool.openai_schema for name, tool in fast.described.items()}
            for side, fast in self._classes.items()
        }
        self.agent_tools: list[Tool] = list(self._schemas["assistant"].values())
        self.agent_prompt: str = llm_agent.SYSTEM_PROMPT.format(
            agent_instruction=llm_agent.AGENT_INSTRUCTION, domain_policy=template.get_policy()
        )
        self._tables = {field: value for field, value in template.tools.db if _is_table(value)}
        for field in self._tables:
            setattr(template.tools.db, field, {})
        self._template = pickle.dumps(template)
        registry.register_domain(self.environment, self.registered_name)

    def environment(self, solo_mode: bool = False) -> Any:
        environment = pickle.loads(self._template)
        environment.__class__ = self._environment_class
        for field, original in self._tables.items():
            setattr(environment.tools.db, field, CopyOnWriteTable(original))
        for side, toolkit in _toolkits(environment).items():
            toolkit.__class__ = self._classes[side]
        return environment

    def user_prompt_and_tools(self, scenario: Any) -> tuple[str, list[Tool]]:
        """Return the simulated user's system prompt and tools. In tau2 1.x, a task may allow it only some."""
        allowed = getattr(scenario, "user_tools", None)
        tools = self._classes["user"].get_tools(allowed) if "user" in self._classes else {}
        simulator = UserSimulator(
            llm="unused", instructions=str(scenario.user_scenario), tools=list(tools.values()) or None
        )
        return simulator.system_prompt, [self._schemas["user"][name] for name in tools]

    def writes(self, call: Any) -> bool:
        """Whether a tool call, or an action that a task expects, is one that changes something."""
        fast = self._classes.get(call.requestor)
        return fast is not None and fast.kinds.get(call.name) == "write"


def load_domain(name: str) -> Domain:
    """Return a domain, cached for the process since tau2's registry accepts each name only once."""
    with _loading:
        return _load(name)


_load = cache(Domain)


def _toolkits(environment: Any) -> dict[str, Any]:
    both = {"assistant": environment.tools, "user": environment.user_tools}
    return {side: toolkit for side, toolkit in both.items() if toolkit is not None}


def _fast_class(toolkit: Any) -> type[_FastToolkit]:
    kinds = {name: toolkit.tool_type(name).value for name in toolkit.tools}
    base = type(toolkit)
    return type(base.__name__, (_FastToolkit, base), {"described": toolkit.get_tools(), "kinds": kinds})


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(record, BaseModel) for record in value.values())


def _refuse_huge_powers(expression: str) -> None:
    """Raise on a huge power. The tool passes its text to `eval`, where 9**9**9 would freeze the run."""
    if "**" in expression and (expression.count("**") > 1 or not _SMALL_POWER.search(expression)):
        raise ValueError("Only one power is allowed, with a plain exponent below 1000")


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
    """Return the benchmark's test tasks, unless holding them out would leave no train task or no val task."""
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
    """Return a task's category: the kind of fault in telecom, and elsewhere the change that it needs."""
    if issue := _TELECOM_ISSUE.match(scenario.id):
        return issue[1]
    actions = getattr(scenario.evaluation_criteria, "actions", None) or []
    tools = {action.name for action in actions if domain.writes(action)}
    return "several changes" if len(tools) > 1 else next(iter(tools), "no change")
