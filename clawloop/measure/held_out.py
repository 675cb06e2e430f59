"""The test that a run's claim comes from: the baseline, the final agent, and the gain."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from clawloop.agent.policy import Policy
from clawloop.core.episode import BASELINE, FINAL
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import Listener, Notice, PhaseStarted, Scored
from clawloop.core.task import Task
from clawloop.measure.scores import Measurement, measure
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.result import Gain, Result, Score

FOLDS_WIDENING = 1.25
"""The factor on a cross-validated interval, as folds share train tasks. Set with benchmarks/folds.py."""


class TestParticipant:
    """The points at which a learner may take part in the test. By default it takes none."""

    async def before_baseline(self, test: "HeldOutTest") -> None:
        """Get ready whatever the baseline needs for all the tasks."""

    async def after_baseline(self, test: "HeldOutTest") -> None:
        """Score any other agent to compare with, through `test.score_reference`."""

    async def measure_final(
        self, test: "HeldOutTest", policy: Policy, tasks: Sequence[Task]
    ) -> Measurement | None:
        """Return the final agent's measurement, or None to have the policy run as it is."""
        return None

    def after_final(self, test: "HeldOutTest") -> None:
        """Add its own figures to `test.result`."""


@dataclass
class HeldOutTest:
    """Scores the baseline on `tasks`, and then the final agent, or each fold's agent on its own share."""

    tasks: Sequence[Task]
    trials: int
    runner: Runner
    checkpoint: Checkpoint
    emit: Listener
    result: Result
    participants: Sequence[TestParticipant]

    def __post_init__(self) -> None:
        self.baseline = self.final = Measurement([], [])
        self.references: list[Measurement] = []
        self._has_changed = False

    async def score_baseline(self) -> None:
        try:
            for participant in self.participants:
                await participant.before_baseline(self)
            self.baseline = await self._score(BASELINE, self.checkpoint.start)
        except BudgetExhausted:
            self.result.partial = True
            raise
        self.result.baseline = self._announce("baseline", self.baseline.score, step=0)
        if hint := self.result.hint:
            self.emit(Notice(f"Warning: {hint}"))

    async def score_reference(self, name: str, policy: Policy) -> Measurement:
        """Score another agent on all the tasks. `name` is the purpose of its episodes."""
        self.references.append(measured := await self._score(name, policy))
        return measured

    async def score_final(self, policy: Policy, tasks: Sequence[Task]) -> Measurement:
        """Score the final agent. If the budget ends first, record the tasks so far before raising."""
        if policy.version == self.checkpoint.start.version:
            self.final += (same := self.baseline.on(tasks))
            return same
        self._has_changed = True
        self.emit(PhaseStarted("Final", len(tasks) * self.trials))
        try:
            part = await self._measure_final(policy, tasks)
        except BudgetExhausted:
            await self._record_partial(policy, tasks)
            raise
        self.final += part
        return part

    def announce_fold(self, name: str, final: Measurement) -> None:
        before, after = self.baseline.on(final.tasks).score, final.score
        if before.reward is not None and after.reward is not None:
            self.emit(Notice(f"{name}: {before.reward:.2f} to {after.reward:.2f} on {after.n:,} test tasks"))

    def record(self) -> None:
        """Put the final score and the gain in the result."""
        result = self.result
        if self._has_changed:
            result.final = self._announce("final", self.final.score, self.checkpoint.steps)
            result.gain = self.final.gain_over(self.baseline, FOLDS_WIDENING if result.folds else 1.0)
        else:
            result.final, result.gain = result.baseline, Gain(mean=0.0, low=0.0, high=0.0)
        if result.is_judge_doubted:
            result.gain = None
        for participant in self.participants:
            participant.after_final(self)

    async def _score(self, name: str, policy: Policy) -> Measurement:
        self.emit(PhaseStarted(name.title(), len(self.tasks) * self.trials))
        try:
            return await measure(self.runner, policy, self.tasks, self.trials, name)
        except BudgetExhausted as stop:
            raise BudgetExhausted(f"{stop} before the {name} was measured") from None

    async def _measure_final(self, policy: Policy, tasks: Sequence[Task]) -> Measurement:
        for participant in self.participants:
            if measured := await participant.measure_final(self, policy, tasks):
                return measured
        return await measure(self.runner, policy, tasks, self.trials, FINAL)

    async def _record_partial(self, policy: Policy, tasks: Sequence[Task]) -> None:
        self.result.partial = True
        trials = range(self.trials)
        done = [
            task for task in tasks if all(self.runner.has_run(Job(task, policy.student, n)) for n in trials)
        ]
        with suppress(RunFailed):  # none of them has a reward
            self.final += await self._measure_final(policy, done)
        if self.final.rewards:
            self.record()

    def _announce(self, agent: Literal["baseline", "final"], score: Score, step: int) -> Score:
        split = self.result.split
        on = f"on {score.n:,}"
        if score.model_labelled == score.n:
            on = f"agreement with the teacher, {on} model-labelled"
        line = f"{agent.title()}: {score.reward:.2f} {on} {split} tasks"
        self.emit(Scored(line, agent, step, split, score.reward, score.n, score.errors))
        return score
