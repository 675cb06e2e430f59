"""The learning loop: baseline, steps, final test."""

from dataclasses import asdict
from typing import Literal

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import PhaseStarted, Scored, StepFinished
from clawloop.core.task import Task
from clawloop.learn.measure import Measurement, measure
from clawloop.learn.playbook.learner import PlaybookLearner
from clawloop.learn.workbench import Learner, Workbench
from clawloop.llm.ledger import Cost
from clawloop.runs.result import Gain, Result


async def learn(bench: Workbench, test: list[Task], trials: int, n_iterations: int, result: Result) -> None:
    """Fill in `result` as its parts are measured, so that it is true wherever the run is cut off."""
    learners = learners_for(bench)
    result.iterations, result.edits = bench.state.steps // len(learners), bench.state.edits

    async def take_test(agent: Literal["baseline", "final"], policy: Policy) -> Measurement:
        bench.emit(PhaseStarted(agent.title(), len(test) * trials))
        measurement = await measure(bench.runner, policy, test, trials)
        score, step = measurement.score, bench.state.steps if agent == "final" else 0
        line = f"{agent.title()}: {score.reward:.2f} on {score.n:,} {result.split} tasks"
        bench.emit(Scored(line, agent, step, result.split, score.reward, score.n, score.errors))
        return measurement

    start = Policy(bench.config.system_prompt, bench.state.start)
    bench.baseline = baseline = await take_test("baseline", start)
    result.baseline = baseline.score

    try:
        while result.iterations < n_iterations:
            bench.emit(PhaseStarted(f"Iteration {result.iterations + 1} of {n_iterations}"))
            await take_step(bench, learners[bench.state.steps % len(learners)], result.iterations + 1)
            result.iterations = bench.state.steps // len(learners)
    except BudgetExhausted as stop:
        result.status, result.message = "budget_exhausted", str(stop)

    policy = bench.policy
    for learner in learners:
        policy = await learner.finish(policy)
    result.weights = policy.weights
    if policy.version == start.version:
        result.final, result.gain = result.baseline, Gain(mean=0.0, low=0.0, high=0.0)
        return
    bench.ledger.reserve = Cost()
    final = await take_test("final", policy)
    result.final, result.gain = final.score, final.gain_over(baseline)


def learners_for(bench: Workbench) -> list[Learner]:
    learners: list[Learner] = [PlaybookLearner(bench)] if bench.config.learns_playbook else []
    if bench.config.learns_weights:
        from clawloop.learn.weights.learner import WeightsLearner

        learners.append(WeightsLearner(bench))
    return learners


async def take_step(bench: Workbench, learner: Learner, iteration: int) -> None:
    bench.reserve_final_test(bench.policy)
    metrics = await learner.step()
    bench.state.steps += 1
    position = {"iteration": iteration, "step": bench.state.steps, "policy": bench.policy.version}
    bench.run.metrics.append(position | metrics | asdict(bench.ledger.usage))
    bench.save()
    reward = metrics.get("train_reward")
    outcome = "every episode errored" if reward is None else f"train reward {reward:.2f}"
    note = f"; {metrics['note']}" if metrics.get("note") else ""
    part = "" if bench.config.mode != "full" else " (playbook)" if bench.state.steps % 2 else " (weights)"
    line = f"Iteration {iteration}{part}: {outcome}{note}; {bench.ledger.usage.calls:,} calls so far"
    bench.emit(StepFinished(line, iteration, bench.state.steps, dict(metrics), bench.ledger.usage))
