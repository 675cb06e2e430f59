"""The interface that an environment implements, the needs that it declares, and shared field types."""

import shlex
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import AfterValidator, BaseModel, BeforeValidator

from clawloop.agent.agent import Agent
from clawloop.config.fields import Text
from clawloop.config.llm import ROLES, Role
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Message, Tool
from clawloop.core.task import Outcome, Task
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients


class Adapter(Protocol):
    """An environment that runs many episodes at once. Each method may be plain (run in a thread) or async.

    Optional members:
    - `run_batch(tasks, agents)`: used instead of `run_episode`; gives an outcome or an exception per task.
    - `health_check()`: raises if no episode could succeed; runs before each group of episodes.
    - `close()`: runs once, however the run ends.
    - `max_concurrency`: lowers the run's own.
    - `do_nothing(tasks)`: the reward of an agent that makes no attempt, for each task. It calls no model.
    - `benchmark`: its name and version, read once tasks have been run. Both are shown beside a score.
    - `account`: a text on where its tasks came from, read after the tasks. It is shown before the plan.
    """

    def run_episode(self, task: Task, agent: Agent) -> Outcome | Awaitable[Outcome]:
        """Run one episode, and raise if it cannot be scored. The agent's own failures are low rewards."""


Built = tuple[Adapter, Iterable[Task | str]]
Builder = Callable[[TrainConfig, Clients], Built | Awaitable[Built]]


class Logged(NamedTuple):
    """How a task went when a user first asked it."""

    messages: list[Message]
    tools: list[Tool] | None
    outcome: Outcome
    """The user's rating and words."""
    liked: bool | None
    """Whether the user liked the reply. None for a rating in the middle of its scale."""


class History(Protocol):
    """The rated logs of an environment whose tasks have all been run before, and which a judge now grades."""

    @property
    def judge_checks(self) -> int:
        """The most held-out tasks on which the judge is compared with the users."""

    @property
    def rubric(self) -> str | None: ...

    def logged(self, task: Task) -> Logged: ...

    async def judge_blind(self, task: Task, client: LLMClient) -> Outcome:
        """Return the judge's verdict on the logged reply, without the user's rating, words or correction."""


@dataclass(frozen=True)
class Needs:
    """What an environment needs under one `env_config`, known without building it."""

    roles: Sequence[Role] = ()
    """Clients that its builder is given besides `task`."""
    calls_per_episode: float = 1.0
    """Model calls by all roles in a typical episode."""
    tasks: int | None = None
    """How many tasks there are, for the plan of a dry run that does not build it."""
    trials: int = 1
    """How many times each task is run for a score."""
    images: bool = False
    """Whether the agent is shown images, so that `clawloop probe` sends its model one."""
    examples: bool = True
    """Whether a train task may be a worked example. False if the agent is not sent its `input` as is."""
    one_process: str | None = None
    """Why its episodes cannot be spread over a cluster, if they cannot."""
    history: History | None = None
    """The rated logs that its tasks come from, if any."""
    optional_roles: Sequence[Role] = ()
    """Clients that its builder is given only if the config names them."""
    if_no_call: str | None = None
    """How a program should reach the model. If it is set, a run whose episodes never call the model fails."""

    def __post_init__(self) -> None:
        for roles in (self.roles, self.optional_roles):
            if not set(roles) <= set(ROLES):
                raise ConfigError(f'roles must be a list like ["user", "judge"], not {roles!r}')


@dataclass(frozen=True)
class EnvSpec:
    config_model: type[BaseModel] | None = None
    needs: Callable[[Any], Needs] = lambda env_config: Needs()
    requires_config: bool = False
    dry_run_safe: bool = False
    """Whether the real adapter opens no connection, starts no process and imports no optional package."""


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _distinct(ids: list[str]) -> list[str]:
    if not ids:
        raise ValueError("names no task; list some, or leave it out")
    return list(dict.fromkeys(ids))


def _as_words(command: object) -> object:
    if isinstance(command, list):
        return list(map(_as_text, command))
    return shlex.split(command) if isinstance(command, str) else command


TaskIds = Annotated[
    list[Annotated[Text, BeforeValidator(_as_text, json_schema_input_type=str | int)]],
    AfterValidator(_distinct),
]
"""A benchmark's ids, which are text even where they look like numbers."""

SPLIT_INTO_WORDS = BeforeValidator(_as_words, json_schema_input_type=str | list[str])
"""Marks a list of a command's words, which may also be written as one line."""
