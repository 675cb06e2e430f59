"""What runs one episode, wherever that happens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode
from clawloop.core.task import Task


class Job(NamedTuple):
    task: Task
    policy: Policy
    sample: int = 0
    """The draw. With the seed and the task it fixes a local model's, so two policies meet the same luck."""
    attempt: int = 0
    keep_turns: bool = False
    """Whether to keep the token ids, to train weights on."""
    purpose: str = "trial"
    """Why it is run. The runner stamps this on the episode."""


class ScoreContext(NamedTuple):
    """What an environment offers to read a score against."""

    do_nothing: Mapping[str, float] = {}
    """The reward for no attempt, by task id: for every task that was asked about, or for none."""
    benchmark: str | None = None


class Engine(Protocol):
    max_concurrency: int

    @property
    def tasks(self) -> Iterable[Task | str]:
        """The tasks as the builder gave them, so possibly lazy and good for one reading."""

    @property
    def account(self) -> str | None:
        """The adapter's account of its tasks, once they have been read."""

    async def run(self, job: Job) -> Episode:
        """Run one episode. A failure of it is recorded on it; only `RunStopped` is raised."""

    async def check(self) -> None:
        """Raise `RunFailed` if no episode could succeed now."""

    async def score_context(self, tasks: Sequence[Task]) -> ScoreContext:
        """Return the context of a score. Calls no model and raises nothing: the score is already paid for."""
