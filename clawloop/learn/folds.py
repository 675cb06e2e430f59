"""Cross-validation: learn once per fold without its test tasks, test on those, then learn on all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from operator import add

from clawloop.agent.policy import Policy
from clawloop.core.episode import Usage
from clawloop.core.events import Event, Notice
from clawloop.core.files import make_private_folder
from clawloop.data.splits import Splits, clusters_of
from clawloop.learn.budget import Budget
from clawloop.learn.examples.learner import nearest_examples
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Learner
from clawloop.learn.loop import improve
from clawloop.learn.plan import Plan
from clawloop.learn.state import RunState
from clawloop.llm.ledger import Cost
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import Measurement
from clawloop.runs.layout import RESULT, fold_path
from clawloop.runs.result import Result
from clawloop.runs.writer import RunWriter, claim

MakeLearners = Callable[[RunState], Sequence[Learner]]


async def cross_validate(
    plan: Plan,
    make_learners: MakeLearners,
    experience: Experience,
    state: RunState,
    folds: Sequence[Splits],
    result: Result,
) -> None:
    """Each fold has a run directory of its own, but all share the run's episodes and its ledger."""
    budget, tasks = experience.budget, [task for fold in folds for task in fold["test"]]
    test = HeldOutTest(tasks, plan, budget, state, result)
    baseline = await test.score_baseline()
    await test.score_teacher()
    share = _share_of_learning(budget, baseline, test.teacher, state.policy, len(folds) + 1)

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
        before, after = baseline.on(fold["test"]).score, (await test.score_final(policy, fold["test"])).score
        if before.reward is not None and after.reward is not None:
            state.emit(Notice(f"{name}: {before.reward:.2f} to {after.reward:.2f} on {after.n:,} test tasks"))
    test.record()

    state.emit(Notice(f"Learning on all {len(tasks):,} tasks."))
    await improve(plan, make_learners(state), experience, state, result)


def _share_of_learning(
    budget: Budget, baseline: Measurement, teacher: Measurement | None, policy: Policy, parts: int
) -> Cost:
    """Equal parts of what the tests leave. From those played first, so that a resumed run finds the same."""
    own = budget.cost_of_test(baseline, budget.checkpoint.start, margin=False)
    taught = Cost.of(sum((each.usage for each in teacher.episodes), Usage())) if teacher else Cost()
    first = Cost(*map(add, own, taught))
    amounts = zip(budget.ledger.budget, first, budget.cost_of_test(baseline, policy), strict=True)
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
    """A fold that has finished stays as it is, so its test tasks are paid for once."""
    if run.result():
        return run.policy()

    def emit(event: Event) -> None:
        whole.emit(Notice(f"{name}: {str(event).strip()}") if str(event) else event)

    start, k = whole.checkpoint.start, plan.config.playbook.nearest_examples
    is_taught = k and plan.config.teacher
    nearest = None if is_taught else nearest_examples(clusters_of(fold["train"]), k, inherited=start.nearest)
    checkpoint = run.begin(plan.config, chain(*fold.values()), start, nearest)
    state, result = RunState(run, checkpoint, emit), Result()
    experience.budget.checkpoint = checkpoint
    policy = await improve(plan, make_learners(state), experience, state, result)
    run.write(RESULT, result)
    return policy
