"""What the playbook learner remembers from step to step. It is stored with the checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel, Field

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.learn.comparison import Verdict
from clawloop.learn.rules.candidates import Candidate, playbook_with
from clawloop.learn.rules.edits import Edit
from clawloop.runs.episodes import episode_key

# The reflector is asked no more after this many replies in a row that are unreadable, or hold nothing new,
# or after this many that have not added to the expected gain.
MAX_UNUSABLE, MAX_NOTHING_NEW, MAX_WITHOUT_GAIN = 3, 4, 16
STALLED_AT = 6


class Observation(NamedTuple):
    """An episode, as the evidence sees it."""

    task_id: str
    edits: int
    """A bit for each candidate that was on."""
    reward: float | None = None
    """None if it errored."""
    is_loss: bool = False
    """It errored twice where the agent without those edits did not, so it counts as the worst reward."""
    weights: str | None = None
    policy: str = ""
    """Its version, which with the next two finds the episode in the log."""
    sample: int = 0
    attempt: int = 0
    faults: int = 0
    is_practice: bool = False
    checks: int | None = None
    """The one active candidate that was left out, to see whether it is missed."""

    @property
    def key(self) -> int:
        return episode_key(self.policy, self.task_id, self.sample, self.attempt)


class Step(NamedTuple):
    start: int
    """The count of episodes when it began."""
    size: int


class Round(BaseModel):
    """Episodes and reflections that run at once. It is stored first, so a resumed run repeats it."""

    active: int
    """A bit for each candidate of the playbook that is practised with."""
    episodes: list[Observation] = Field(default_factory=list)
    groups: list[dict[str, Observation | None]] = Field(default_factory=list)
    """For each reflection, the failed tasks with the episode to show. None stands for a recorded one."""
    promise: float = 1.0
    """How many of the agent's failures are still open, from 0 to 1."""
    settles: bool = False
    """Whether it runs nothing, and makes the kept edits part of the base."""


class Rates(NamedTuple):
    sound: float
    """How often an episode passes with all that its task needs."""
    luck: float
    """How often it passes without."""
    hard: float
    """The share of tasks that have a cause of failure."""
    another: float
    """How often one cause hides another."""


class Beliefs(BaseModel):
    """The model's last fit, which the next one starts from."""

    rates: Rates
    kinds: list[list[float]]
    breaking: list[float]


class Ending(BaseModel):
    """What a run of an earlier release returned. That stands until learning goes on."""

    playbook: Playbook
    budget: BudgetConfig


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

    @property
    def calls_without_gain(self) -> int:
        return self.calls - self.calls_at_last_gain


class PlaybookMemory(BaseModel):
    start: Playbook | None = None
    """The playbook that learning began with, once that differs from `base`."""
    settled: list[tuple[Candidate, Verdict]] = Field(default_factory=list)
    """Earlier candidates, which are no longer weighed. Those that were kept are in `base`."""
    base: Playbook | None = None
    """The playbook that the candidates edit."""
    candidates: list[Candidate] = Field(default_factory=list)
    observations: list[Observation] = Field(default_factory=list)
    beliefs: Beliefs | None = None
    settled_episodes: int = 0
    times_shown: dict[str, int] = Field(default_factory=dict)
    barred: dict[str, Edit] = Field(default_factory=dict)
    """Edits that an operator rolled back, by key."""
    entries_made: int = 0
    reflector: ReflectorRecord = Field(default_factory=ReflectorRecord)
    rounds: int = 0
    steps: int = 0
    step: Step | None = None
    """The step in progress."""
    episodes_at_last_failure: int = 0
    episodes_at_last_reflection: int = 0
    highest_gain: float = 0.0
    round_of_last_gain: int = 0
    race_episodes: int = 0
    """What is left for comparing whole playbooks."""
    rewritten: tuple[str, list[str]] | None = None
    """The version of a playbook, and its rules as the reflector has merged them."""
    round: Round | None = None
    """The round in progress. `reflections` are those of it that have been paid for."""
    reflections: dict[int, Reflection] = Field(default_factory=dict)
    ended: Ending | None = None
    budget: BudgetConfig | None = None
    """The budget that the next two fields were found under."""
    is_out_of_budget: bool = False
    """Whether the steps have ended for want of budget. What is left belongs to the last comparisons."""
    is_reflector_too_dear: bool = False
    fine_if_false: list[str] = Field(default_factory=list)
    """The metrics that were false or 0.0 in a success, and so name no fault."""
    inherited: list[Edit] = Field(default_factory=list)
    """Proposed, and not yet tried, when a run of an earlier release stopped."""

    @property
    def episodes(self) -> int:
        return self.settled_episodes + len(self.observations)

    @property
    def is_stalled(self) -> bool:
        """Whether advice has stopped helping. Then the failures that are left may be an edit's doing."""
        return self.reflector.calls_without_gain >= STALLED_AT or not self.may_reflect

    @property
    def may_reflect(self) -> bool:
        record = self.reflector
        is_spent = record.calls_without_gain >= MAX_WITHOUT_GAIN
        return (
            not self.is_reflector_too_dear
            and record.unusable_in_a_row < MAX_UNUSABLE
            and record.nothing_new_in_a_row < MAX_NOTHING_NEW
            and not (is_spent and self.rounds - self.round_of_last_gain >= MAX_WITHOUT_GAIN // 2)
        )

    def policy_with(self, policy: Policy, positions: Iterable[int]) -> Policy:
        """Return the policy with these candidates' edits to `base` as its playbook."""
        base = self.base or policy.playbook
        return replace(
            policy, playbook=playbook_with(base, [self.candidates[n] for n in sorted(positions)]) or base
        )

    def note_round(self, runs: list[Observation], beliefs: Beliefs | None, expected_gain: float) -> None:
        self.observations, self.beliefs, self.rounds = self.observations + runs, beliefs, self.rounds + 1
        self.ended = None
        if expected_gain > self.highest_gain + 0.005:
            self.highest_gain, self.round_of_last_gain = expected_gain, self.rounds
            self.reflector.calls_at_last_gain = self.reflector.calls

    def note_budget(self, budget: BudgetConfig) -> None:
        """Forget what the last budget could not afford."""
        self.budget, self.is_out_of_budget, self.is_reflector_too_dear = budget, False, False

    def reserve_ids(self, playbook: Playbook) -> None:
        """Keep new entries from taking the ids of a playbook that was written elsewhere."""
        numbers = [int(n) for entry in playbook.entries for n in re.findall(r"\d+", entry.id)]
        self.entries_made = max([self.entries_made, *numbers])

    def start_over(self, base: Playbook) -> None:
        """Forget the evidence, which was about edits to another playbook."""
        self.reserve_ids(base)
        kept = {
            name: getattr(self, name)
            for name in ("barred", "budget", "entries_made", "fine_if_false", "inherited")
        }
        for name, value in PlaybookMemory(base=base, **kept):
            setattr(self, name, value)
