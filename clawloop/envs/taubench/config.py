"""Settings of the taubench environment."""

from typing import Annotated, Literal

from clawloop.config.fields import MAY_CHANGE, PositiveInt, Section, Text


class TauBenchConfig(Section):
    domain: Literal["airline", "retail", "telecom", "mock"] = "retail"
    """The business whose policy, tools and database the agent works with."""
    task_split: Text = "base"
    """The benchmark's own list of tasks to use; base is its train and test together."""
    task_ids: list[Text] | None = None
    """Only these tasks."""
    num_tasks: PositiveInt | None = None
    """At most this many tasks."""
    num_trials: PositiveInt = 1
    """How often each test task is played."""
    max_steps: PositiveInt = 200
    """Agent, user and tool turns in one episode."""
    max_concurrency: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """Episodes at a time, if fewer than the run's."""
