"""The learning loop: baseline, steps, final test."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from math import inf

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted, StepFinished
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Learner
from clawloop.learn.plan import Plan
from clawloop.learn.state import RunState
from clawloop.learn.teacher.nearest import find_nearest_examples
from clawloop.measure.held_out import HeldOutTest
from clawloop.runs.result import Result


async def learn(
    plan: Plan,
    learners: Sequence[Learner],
    experience: Experience,
    state: RunState,
    tasks: list[Task],
    result: Result,
) -> None:
    """Fill in `result` as its parts are measured, so that it is true wherever the run is cut off."""
    result.iterations, result.edits = state.steps // len(_stepping(learners)), state.checkpoint.edits
    if not tasks:
        await improve(plan, learners, experience, state, result)
        return
    test = HeldOutTest(tasks, plan, experience.budget, state, result)
    experience.budget.baseline = await test.score_baseline()
    await test.score_teacher()
    policy = await improve(plan, learners, experience, state, result)
    await test.score_final(policy, tasks)
    test.record()


async def improve(
    plan: Plan, learners: Sequence[Learner], experience: Experience, state: RunState, result: Result
) -> Policy:
    """Take steps until the learners are done or a limit is reached, and return the agent to hand back."""
    budget, limit, stepping = experience.budget, plan.config.max_iterations, _stepping(learners)
    result.iterations, result.edits = state.steps // len(stepping), state.checkpoint.edits
    budget.closing_episodes = plan.estimate.closing_episodes
    try:
        await find_nearest_examples(experience, state, plan.config.playbook.nearest_examples)
        for learner in learners:
            await learner.prepare(experience)
        while result.iterations < limit:
            if all(learner.is_done(experience) for learner in stepping):
                state.emit(Notice("Learning ends here, since more calls are unlikely to help."))
                break
            state.emit(PhaseStarted(f"Iteration {result.iterations + 1}" + f" of {limit}" * (limit < inf)))
            await _take_step(stepping, experience, state)
            result.iterations = state.steps // len(stepping)
            if budget.ledger.unplanned_stop:
                raise budget.ledger.unplanned_stop
    except BudgetExhausted as stop:
        if limit == inf and state.steps and not budget.ledger.unplanned_stop:
            state.emit(Notice("Learning ends here, as it was planned to for this budget."))
        else:
            result.status, result.message = "budget_exhausted", str(stop)
            if budget.baseline and not state.steps:
                result.message += " before the first step, counting what is held back for the final test"

    policy, budget.closing_episodes = state.policy, 0
    budget.reserve_for(policy)
    for learner in reversed(learners):  # so a playbook is weighed with the weights that are handed back
        policy = await learner.finish(experience, policy)
    if cut := budget.ledger.unplanned_stop:
        result.status, result.message = "budget_exhausted", result.message or str(cut)
    policy = replace(policy, router=policy.router or state.checkpoint.start.router)
    state.run.ship(policy)
    result.weights, result.nearest_examples = policy.weights, policy.nearest.k if policy.nearest else 0
    result.obstacle = next(filter(None, (learner.obstacle for learner in learners)), None)
    result.message = result.message or result.obstacle
    return policy


def _stepping(learners: Sequence[Learner]) -> list[Learner]:
    return [learner for learner in learners if learner.takes_steps]


async def _take_step(learners: Sequence[Learner], experience: Experience, state: RunState) -> None:
    iteration, learner = state.steps // len(learners) + 1, learners[state.steps % len(learners)]
    experience.budget.reserve_for(state.policy)
    metrics = await learner.step(experience)
    state.checkpoint.steps += 1
    usage = experience.budget.ledger.usage
    position = {"iteration": iteration, "step": state.steps, "policy": state.policy.version}
    state.run.metrics.append(position | metrics | asdict(usage))
    state.save()
    reward = metrics.get("train_reward")
    outcome = "every episode errored" if metrics.get("errors") else "no episode"
    if reward is not None:
        outcome = f"train reward {reward:.2f}"
    elif trials := metrics.get("trials"):
        outcome = f"tried edits in {counted(trials, 'episode')}"
    if count := metrics.get("edits_in_force"):
        outcome += f"; a playbook of {counted(count, 'edit')} should gain {metrics['expected_gain']:+z.2f}"
    note = f"; {metrics['note']}" if metrics.get("note") else ""
    part = f" ({learner.name})" if len(learners) > 1 else ""
    line = f"Iteration {iteration}{part}: {outcome}{note}; {usage.calls:,} calls so far"
    state.emit(StepFinished(line, iteration, state.steps, dict(metrics), usage))
