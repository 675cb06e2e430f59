"""A training run around the loop: the baseline, learning and the final test, once or in folds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import chain
from operator import add
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Event, Notice, PhaseStarted, StepFinished
from clawloop.core.files import make_private_folder
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.data.splits import Splits
from clawloop.learn.budget import Budget
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Learner, Metrics, Tested
from clawloop.learn.loop import learn
from clawloop.learn.plan import Plan
from clawloop.learn.registry import first_policy
from clawloop.learn.state import RunState
from clawloop.llm.ledger import Cost
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import Measurement
from clawloop.runs.layout import RESULT, fold_path
from clawloop.runs.result import Result
from clawloop.runs.writer import RunWriter, claim

MakeLearners = Callable[[RunState], Sequence[Learner]]


async def learn_and_test(
    plan: Plan,
    learners: Sequence[Learner],
    experience: Experience,
    state: RunState,
    tasks: list[Task],
    result: Result,
) -> None:
    """Learn, and test on `tasks`. `result` is filled in as it goes, so it is true wherever the run stops."""
    _RunProgress(learners, experience, state, result).update_result()
    if not tasks:
        await _improve(plan, learners, experience, state, result)
        return
    test = await _begin_test(plan, learners, experience, state, tasks, result)
    experience.budget.baseline = test.baseline
    policy = await _improve(plan, learners, experience, state, result)
    await _score_final(test, experience.budget, policy, tasks)
    await _record(test, learners, [Tested(experience, policy, tasks)])


async def cross_validate(
    plan: Plan,
    learners: Sequence[Learner],
    make_learners: MakeLearners,
    experience: Experience,
    state: RunState,
    folds: Sequence[Splits],
    result: Result,
) -> None:
    """Learn once per fold without its test tasks, test on those, and then learn on all tasks.

    Each fold has its own run directory and learners, but all share the run's episodes and its ledger.
    """
    budget, tasks = experience.budget, [task for fold in folds for task in fold["test"]]
    test = await _begin_test(plan, learners, experience, state, tasks, result)
    baseline, share = test.baseline, _share_of_learning(budget, test, state.policy, len(folds) + 1)

    parts = []
    for number, fold in enumerate(folds, 1):
        later = baseline.on([task for each in folds[number:] for task in each["test"]])
        amounts = zip(share, budget.cost_of_test(later, state.policy, margin=False), strict=True)
        held_back = Cost(*(each * (len(folds) + 1 - number) + tests for each, tests in amounts))
        own_budget = replace(budget, baseline=baseline.on(fold["test"]), held_back=held_back)
        own = replace(experience, budget=own_budget, train=fold["train"], val=fold["val"])
        name = f"Fold {number} of {len(folds)}"
        make_private_folder((path := fold_path(state.run.path, number)).parent)
        with claim(path, resume=True) as run:
            policy = await _learn_fold(plan, make_learners, own, state, run, fold, name)
        test.announce_fold(name, await _score_final(test, budget, policy, fold["test"]))
        parts.append(Tested(own, policy, fold["test"]))
    await _record(test, learners, parts)

    state.emit(Notice(f"Learning on all {len(tasks):,} tasks."))
    await _improve(plan, learners, experience, state, result)


async def _improve(
    plan: Plan, learners: Sequence[Learner], experience: Experience, state: RunState, result: Result
) -> Policy:
    """Run the loop, ship the policy that it returns, and describe that in `result`."""
    progress = _RunProgress(learners, experience, state, result)
    progress.update_result()
    experience.budget.closing_episodes = plan.estimate.closing_episodes
    policy = await learn(learners, experience, state, progress)
    if cut := experience.budget.ledger.unplanned_stop:
        result.status, result.message = "budget_exhausted", result.message or str(cut)
    state.run.ship(policy)
    result.weights = policy.weights
    for learner in learners:
        learner.describe(policy, result)
        learner.after_learning(result)
    result.obstacle = next(filter(None, (learner.obstacle for learner in learners)), None)
    result.message = result.message or result.obstacle
    return policy


class _RunProgress:
    """Stores each step in the checkpoint and in metrics.jsonl, and announces it."""

    def __init__(
        self, learners: Sequence[Learner], experience: Experience, state: RunState, result: Result
    ) -> None:
        self._turns = sum(learner.takes_steps for learner in learners)
        self._budget, self._limit = experience.budget, experience.max_iterations
        self._state, self._result = state, result

    @property
    def steps(self) -> int:
        return self._state.steps

    def update_result(self) -> None:
        self._result.iterations, self._result.edits = self.steps // self._turns, self._state.checkpoint.edits

    def on_iteration(self, number: int) -> None:
        self._state.emit(
            PhaseStarted(f"Iteration {number}" + f" of {self._limit}" * (self._limit < math.inf))
        )

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        state, ledger, iteration = self._state, self._budget.ledger, self.steps // self._turns + 1
        state.checkpoint.steps += 1
        usage = ledger.usage
        position = {"iteration": iteration, "step": state.steps, "policy": state.policy.version}
        state.run.metrics.append(position | metrics | asdict(usage))
        state.save()
        part = f" ({learner.name})" if self._turns > 1 else ""
        line = f"Iteration {iteration}{part}: {_outcome_of(metrics)}; {usage.calls:,} calls so far"
        state.emit(StepFinished(line, iteration, state.steps, dict(metrics), usage))
        self.update_result()
        if ledger.unplanned_stop:
            raise ledger.unplanned_stop

    def on_done(self) -> None:
        self._state.emit(Notice("Learning ends here, since more calls are unlikely to help."))

    def on_budget_stop(self, stop: BudgetExhausted) -> None:
        if self._limit == math.inf and self.steps and not self._budget.ledger.unplanned_stop:
            self._state.emit(Notice("Learning ends here, as it was planned to for this budget."))
            return
        self._result.status, self._result.message = "budget_exhausted", str(stop)
        if self._budget.baseline and not self.steps:
            self._result.message += " before the first step, counting what is held back for the final test"


def _outcome_of(metrics: Metrics) -> str:
    outcome = "every episode errored" if metrics.get("errors") else "no episode"
    if (reward := metrics.get("train_reward")) is not None:
        outcome = f"train reward {reward:.2f}"
    elif trials := metrics.get("trials"):
        outcome = f"tried edits in {counted(trials, 'episode')}"
    if count := metrics.get("edits_in_force"):
        outcome += f"; {counted(count, 'edit')} active"
        outcome += f", {unproven:,} on trust" if (unproven := metrics.get("edits_undecided")) else ""
    return outcome + (f"; {metrics['note']}" if metrics.get("note") else "")


async def _begin_test(
    plan: Plan,
    learners: Sequence[Learner],
    experience: Experience,
    state: RunState,
    tasks: Sequence[Task],
    result: Result,
) -> HeldOutTest:
    """Score the baseline, and any agent that a learner compares with, before learning can spend on them."""
    trials = plan.needs.trials
    test = HeldOutTest(tasks, trials, experience.runner, state.checkpoint, state.emit, result, learners)
    await test.score_baseline()
    if correction := plan.correction(fmean(each.usage.calls for each in test.baseline.episodes)):
        state.emit(Notice(correction))
    for learner in learners:
        await learner.after_baseline(test)
    return test


async def _score_final(
    test: HeldOutTest, budget: Budget, policy: Policy, tasks: Sequence[Task]
) -> Measurement:
    """Release the reserve and test the policy. If the budget ends first, say what would finish the test."""
    budget.ledger.reserve = Cost()
    try:
        return await test.score_final(policy, tasks)
    except BudgetExhausted as stop:
        ledger, done = budget.ledger, {task.id for task in test.final.tasks}
        remedy = f"a higher budget and n_iterations={test.result.iterations}"
        if test.result.folds:
            remedy = "a higher budget"
        elif ledger.usage.calls >= (ledger.budget.max_calls or math.inf):
            rest = test.baseline.on([task for task in test.tasks if task.id not in done])
            calls = ledger.usage.calls + budget.cost_of_test(rest, policy).calls
            remedy = f"budget.max_calls={math.ceil(calls)}"
        raise BudgetExhausted(
            f"{stop} before the end of the final test, which has run {len(done):,} of {len(test.tasks):,} "
            f"tasks; to finish it, resume with {remedy}"
        ) from None


async def _record(test: HeldOutTest, learners: Sequence[Learner], parts: Sequence[Tested]) -> None:
    test.record()
    for learner in learners:
        await learner.explain(test, parts)


def _share_of_learning(budget: Budget, test: HeldOutTest, policy: Policy, parts: int) -> Cost:
    """Return an equal part of what the tests leave, from the first tests, so a resume finds the same."""
    own = budget.cost_of_test(test.baseline, budget.checkpoint.start, margin=False)
    others = sum((each.usage for other in test.references for each in other.episodes), Usage())
    first = Cost(*map(add, own, Cost.of(others)))
    amounts = zip(budget.ledger.budget, first, budget.cost_of_test(test.baseline, policy), strict=True)
    return Cost(*(max(0.0, (cap or 0) - before - after) / parts for (_, cap), before, after in amounts))


async def _learn_fold(
    plan: Plan,
    make_learners: MakeLearners,
    experience: Experience,
    whole: RunState,
    run: RunWriter,
    fold: Splits,
    name: str,
) -> Policy:
    """Return the fold's policy. A fold that has finished stays as it is, so its test is paid for once."""
    if run.result():
        return run.policy()

    def emit(event: Event) -> None:
        whole.emit(Notice(f"{name}: {str(event).strip()}") if str(event) else event)

    start = whole.checkpoint.start
    first = first_policy(plan.config, fold["train"], start)
    checkpoint = run.begin(plan.config, chain(*fold.values()), start, first)
    state, result = RunState(run, checkpoint, emit), Result()
    experience.budget.checkpoint = checkpoint
    policy = await _improve(plan, make_learners(state), experience, state, result)
    run.write(RESULT, result)
    return policy
