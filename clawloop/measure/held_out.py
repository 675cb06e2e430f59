"""The test that a run's claim comes from: the baseline, the final agent, and the gain."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Literal

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import Notice, PhaseStarted, Scored
from clawloop.core.task import Task
from clawloop.learn.budget import Budget
from clawloop.learn.plan import Plan
from clawloop.learn.routing.measuring import measure_routed
from clawloop.learn.state import RunState
from clawloop.learn.teacher.score import teacher_score
from clawloop.llm.ledger import Cost
from clawloop.measure.scores import Measurement, measure
from clawloop.rollout.engine import Job
from clawloop.runs.result import Gain, Result, Score

FOLDS_WIDENING = 1.25
"""Folds share train tasks, so their gains are not independent. Set with benchmarks/folds.py."""


class HeldOutTest:
    """The final agent plays all of `tasks`, or in a cross-validation, each fold's agent its own."""

    def __init__(
        self, tasks: Sequence[Task], plan: Plan, budget: Budget, state: RunState, result: Result
    ) -> None:
        self._tasks, self._trials, self._config = tasks, plan.needs.trials, plan.config
        self._budget, self._runner, self._state, self._result = budget, budget.runner, state, result
        self._plan = plan
        self._start = state.checkpoint.start
        self._baseline = self._final = Measurement([], [])
        self._has_changed = False
        self.teacher: Measurement | None = None

    async def score_baseline(self) -> Measurement:
        self._state.emit(PhaseStarted("Baseline", len(self._tasks) * self._trials))
        try:
            self._baseline = await measure(self._runner, self._start, self._tasks, self._trials)
        except BudgetExhausted as stop:
            self._result.partial = True
            raise BudgetExhausted(f"{stop} before the baseline was measured") from None
        self._result.baseline = self._announce("baseline", self._baseline.score, step=0)
        if hint := self._result.grader_hint:
            self._state.emit(Notice(f"Warning: {hint}"))
        self._correct_plan()
        return self._baseline

    async def score_teacher(self) -> None:
        """If there is one. It plays before learning, so that learning cannot spend what this needs."""
        if not self._config.teacher:
            return
        policy = self._state.checkpoint.teacher
        self._state.emit(PhaseStarted("Teacher", len(self._tasks) * self._trials))
        try:
            self.teacher = await measure(self._runner, policy, self._tasks, self._trials)
        except BudgetExhausted as stop:
            raise BudgetExhausted(f"{stop} before the teacher was measured") from None
        except RunFailed as failure:
            raise RunFailed(f"the teacher could not be measured: {failure}") from None
        self._result.teacher = score = teacher_score(self._config, self.teacher, self._baseline)
        if score.model_labelled < score.n:
            self._state.emit(Notice(f"Teacher: {score.reward:.2f} on {score.n:,} {self._result.split} tasks"))

    async def score_final(self, policy: Policy, tasks: Sequence[Task]) -> Measurement:
        """If the budget ends first, record the tasks played so far, and raise `BudgetExhausted`."""
        if policy.version == self._start.version:
            self._final += (same := self._baseline.on(tasks))
            return same
        self._has_changed = True
        self._budget.ledger.reserve = Cost()
        self._state.emit(PhaseStarted("Final", len(tasks) * self._trials))
        try:
            part = await self._measure_final(policy, tasks)
        except BudgetExhausted as stop:
            await self._record_partial(policy, tasks)
            raise BudgetExhausted(f"{stop} {self._how_to_finish(policy)}") from None
        self._final += part
        return part

    def record(self) -> None:
        result = self._result
        if self._has_changed:
            result.final = self._announce("final", self._final.score, self._state.steps)
            result.gain = self._final.gain_over(self._baseline, FOLDS_WIDENING if result.folds else 1.0)
        else:
            result.final, result.gain = result.baseline, Gain(mean=0.0, low=0.0, high=0.0)
        if self.teacher:
            result.teacher = teacher_score(self._config, self.teacher, self._baseline, self._final)

    def _correct_plan(self) -> None:
        """Say so if episodes take far more calls than the environment declared, as one's own often do."""
        each, needs = fmean(played.usage.calls for played in self._baseline.episodes), self._plan.needs
        if each >= 2 * needs.calls_per_episode:
            plan = replace(self._plan, needs=replace(needs, calls_per_episode=each))
            self._state.emit(Notice(f"Episodes are longer than planned. Expect {plan.calls_in_words}."))

    async def _measure_final(self, policy: Policy, tasks: Sequence[Task]) -> Measurement:
        if not (router := policy.router):
            return await measure(self._runner, policy, tasks, self._trials)
        routed, self._result.routing = await measure_routed(self._runner, policy, router, tasks, self._trials)
        return routed

    async def _record_partial(self, policy: Policy, tasks: Sequence[Task]) -> None:
        self._result.partial = True
        trials = range(self._trials)
        played = [
            task for task in tasks if all(self._runner.has_run(Job(task, policy.student, n)) for n in trials)
        ]
        with suppress(RunFailed):  # none of them has a reward
            self._final += await self._measure_final(policy, played)
        if self._final.rewards:
            self.record()

    def _how_to_finish(self, policy: Policy) -> str:
        ledger, done, total = self._budget.ledger, len(self._final.tasks), len(self._tasks)
        remedy = f"a higher budget and n_iterations={self._result.iterations}"
        if self._result.folds:
            remedy = "a higher budget"
        elif ledger.usage.calls >= (ledger.budget.max_calls or math.inf):
            played = {task.id for task in self._final.tasks}
            rest = self._baseline.on([task for task in self._tasks if task.id not in played])
            calls = ledger.usage.calls + self._budget.cost_of_test(rest, policy).calls
            remedy = f"budget.max_calls={math.ceil(calls)}"
        return (
            f"before the end of the final test, which has played {done:,} of {total:,} tasks; "
            f"to finish it, resume with {remedy}"
        )

    def _announce(self, agent: Literal["baseline", "final"], score: Score, step: int) -> Score:
        split = self._result.split
        on = f"on {score.n:,}"
        if score.model_labelled == score.n:
            on = f"agreement with the teacher, {on} model-labelled"
        line = f"{agent.title()}: {score.reward:.2f} {on} {split} tasks"
        self._state.emit(Scored(line, agent, step, split, score.reward, score.n, score.errors))
        return score
