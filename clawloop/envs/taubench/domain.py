"""One of the benchmark's domains, read once, that makes a fresh environment in under a millisecond.

tau2 reads and hashes megabytes of database several times an episode. Here its own tools and evaluator
work on `Table`s, and two databases are compared by what has changed in them.
"""

import pickle
import re
import threading
from functools import cache, partial
from typing import Any

from pydantic import BaseModel
from tau2.agent import llm_agent
from tau2.registry import registry
from tau2.user.user_simulator import UserSimulator

from clawloop.core.digest import digest
from clawloop.core.messages import Tool
from clawloop.envs.taubench.table import Table, only_reading

_SMALL_POWER = re.compile(r"\*\* *-?\d{1,3}(?!\d)")
_loading = threading.Lock()


class Domain:
    def __init__(self, name: str) -> None:
        self.name = name
        self.registered_name = f"clawloop-{name}"
        """The evaluator makes its own environments, and finds `environment` under this name."""
        template = registry.get_env_constructor(name)()
        self.agent_prompt: str = llm_agent.SYSTEM_PROMPT.format(
            agent_instruction=llm_agent.AGENT_INSTRUCTION, domain_policy=template.get_policy()
        )
        # Describing tools takes longer than all the rest of an episode, so it is done once.
        self._tools = {side: toolkit.get_tools() for side, toolkit in _toolkits(template).items()}
        self._schemas = {
            side: {name: tool.openai_schema for name, tool in tools.items()}
            for side, tools in self._tools.items()
        }
        self.agent_tools: list[Tool] = list(self._schemas["assistant"].values())
        self._kinds = {
            (side, name): toolkit.tool_type(name).value
            for side, toolkit in _toolkits(template).items()
            for name in toolkit.tools
        }
        database = template.tools.db
        self._tables = {field: value for field, value in database if _is_table(value)}
        for field in self._tables:
            setattr(database, field, {})
        self._template = pickle.dumps(template)
        registry.register_domain(self.environment, self.registered_name)

    def writes(self, call: Any) -> bool:
        """Whether a tool call, or an action that a task expects, is one that changes something."""
        return self._kinds.get((call.requestor, call.name)) == "write"

    def user_brief(self, scenario: Any) -> tuple[str, list[Tool]]:
        """The simulated user's system prompt and tools. In tau2 1.x, a task may allow it only some."""
        offered, allowed = self._tools.get("user", {}), getattr(scenario, "user_tools", None)
        names = [name for name in offered if allowed is None or name in allowed]
        simulator = UserSimulator(
            llm="unused", instructions=str(scenario.user_scenario), tools=[offered[n] for n in names] or None
        )
        return simulator.system_prompt, [self._schemas["user"][name] for name in names]

    def environment(self, solo_mode: bool = False) -> Any:
        environment = pickle.loads(self._template)
        for side, toolkit in _toolkits(environment).items():
            toolkit.get_tools = self._tools[side].copy
        toolkit = environment.tools
        for field, original in self._tables.items():
            setattr(toolkit.db, field, Table(original))
        toolkit.use_tool = partial(self._use_tool, toolkit)
        toolkit.get_db_hash = partial(_hash_changes, toolkit)
        return environment

    def _use_tool(self, toolkit: Any, /, tool_name: str, **arguments: Any) -> Any:
        use = partial(type(toolkit).use_tool, toolkit, tool_name, **arguments)
        if tool_name == "calculate":
            _refuse_huge_powers(str(arguments.get("expression")))
        if self._kinds.get(("assistant", tool_name)) != "read":
            return use()
        with only_reading():
            return use()


def load_domain(name: str) -> Domain:
    """One for the process, as tau2's registry takes each name once. It never changes."""
    with _loading:
        return _load(name)


_load = cache(Domain)


def _toolkits(environment: Any) -> dict[str, Any]:
    both = {"assistant": environment.tools, "user": environment.user_tools}
    return {side: toolkit for side, toolkit in both.items() if toolkit is not None}


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(record, BaseModel) for record in value.values())


def _hash_changes(toolkit: Any) -> str:
    changes = {field: value.changes() for field, value in toolkit.db if isinstance(value, Table)}
    return digest(changes, toolkit.db.model_dump(exclude=set(changes)))


def _refuse_huge_powers(expression: str) -> None:
    """The tool hands its text to `eval`, where 9**9**9 would freeze every episode of the run."""
    if "**" in expression and (expression.count("**") > 1 or not _SMALL_POWER.search(expression)):
        raise ValueError("Only one power is allowed, with a plain exponent below 1000")
