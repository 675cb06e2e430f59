"""What the playbook learner remembers from step to step. It is stored with the checkpoint."""

import re
from typing import NamedTuple

from pydantic import BaseModel, Field

from clawloop.agent.playbook import Playbook
from clawloop.learn.rules.candidates import Candidate
from clawloop.learn.rules.edits import Edit
from clawloop.learn.rules.schedule import StepPlan
from clawloop.runs.episodes import episode_key


class Observation(NamedTuple):
    """An episode, as the evidence sees it."""

    task_id: str
    edits: int
    """A bit for each candidate that was in force."""
    reward: float | None = None
    """None if it errored."""
    is_loss: bool = False
    """It errored twice where the agent without those edits did not, so it counts as the worst reward."""
    weights: str | None = None
    policy: str = ""
    """Its version, which with the next two finds the episode in the log."""
    sample: int = 0
    attempt: int = 0

    @property
    def key(self) -> int:
        return episode_key(self.policy, self.task_id, self.sample, self.attempt)


class Reflection(BaseModel):
    edits: list[Edit] = Field(default_factory=list)
    problem: str | None = None
    """Why the reply could not be used."""


class ReflectorRecord(BaseModel):
    """How the reflector has been doing. Another reflector starts with a clean one."""

    settings: str = ""
    calls: int = 0
    unusable_in_a_row: int = 0
    last_problem: str | None = None
    nothing_new_in_a_row: int = 0
    calls_at_last_gain: int = 0


class PlaybookMemory(BaseModel):
    base: Playbook | None = None
    """The playbook that the candidates edit."""
    candidates: list[Candidate] = Field(default_factory=list)
    observations: list[Observation] = Field(default_factory=list)
    times_shown: dict[str, int] = Field(default_factory=dict)
    barred: dict[str, Edit] = Field(default_factory=dict)
    """Edits that an operator rolled back, by key."""
    entries_made: int = 0
    reflector: ReflectorRecord = Field(default_factory=ReflectorRecord)
    rounds: int = 0
    episodes_at_last_failure: int = 0
    highest_gain: float = 0.0
    round_of_last_gain: int = 0
    comparison_episodes: int | None = None
    """Set aside for the last comparison with the baseline."""
    plan: StepPlan | None = None
    """Of the step in progress, with the reflections that it has already paid for."""
    reflections: dict[int, Reflection] = Field(default_factory=dict)
    inherited: list[Edit] = Field(default_factory=list)
    """Proposed, and not yet tried, when a run of an earlier release stopped."""

    def reserve_ids(self, playbook: Playbook) -> None:
        """It may have been written elsewhere, and no new entry must take the id of one of its own."""
        numbers = [int(n) for entry in playbook.entries for n in re.findall(r"\d+", entry.id)]
        self.entries_made = max([self.entries_made, *numbers])

    def start_over(self, base: Playbook) -> None:
        """Forget the evidence, which was about edits to another playbook."""
        self.reserve_ids(base)
        kept = {name: getattr(self, name) for name in ("barred", "entries_made", "inherited")}
        for name, value in PlaybookMemory(base=base, **kept):
            setattr(self, name, value)
