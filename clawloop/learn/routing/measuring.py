"""Both models on the same tasks, and what a routed agent would have made of them."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer, is_above, opening_of
from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.learn.measure import EpisodeSummary, Measurement, measure
from clawloop.learn.routing.tradeoff import Case, curve, lead_over_random
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.result import CurvePoint, Gain, Routing

CURVE_POINTS = 21


class ModelPair(NamedTuple):
    """One request, answered by each model."""

    opening: str
    student: EpisodeSummary
    teacher: EpisodeSummary

    @property
    def lead(self) -> float | None:
        """The teacher's. None if either episode errored."""
        ours, theirs = self.student.reward, self.teacher.reward
        return None if ours is None or theirs is None else theirs - ours


async def run_pairs(
    runner: Runner, student: Policy, teacher: Policy, tasks: Sequence[Task], trials: int = 1
) -> list[ModelPair]:
    def jobs(policy: Policy) -> list[Job]:
        return [Job(task, policy, trial) for trial in range(trials) for task in tasks]

    ours = await runner.run(jobs(student), lambda each: (opening_of(each.messages), EpisodeSummary.of(each)))
    theirs = await runner.run(jobs(teacher), EpisodeSummary.of)
    return [ModelPair(*own, other) for own, other in zip(ours, theirs, strict=True)]


def cases_of(pairs: Sequence[ModelPair], scorer: Scorer, tasks: Sequence[Task]) -> list[Case]:
    """Of the pairs in which neither episode errored."""
    clusters = {task.id: number for number, cluster in enumerate(clusters_of(tasks)) for task in cluster}
    return [
        Case(scorer.score(opening), student.reward, teacher.reward, clusters[student.task_id])
        for opening, student, teacher in pairs
        if student.reward is not None and teacher.reward is not None
    ]


async def measure_routed(
    runner: Runner, policy: Policy, router: Router, tasks: Sequence[Task], trials: int
) -> tuple[Measurement, Routing | None]:
    """Each episode is that of the model which the router picks, so the routed agent is not paid for too."""
    alone = await measure(runner, policy.student, tasks, trials)
    pairs = await run_pairs(runner, policy.student, policy.teacher, tasks, trials)
    picks = [is_above(router.scorer.score(pair.opening), router.threshold) for pair in pairs]
    played = [pair.teacher if pick else pair.student for pair, pick in zip(pairs, picks, strict=True)]
    routed = replace(alone, episodes=played)
    if not (cases := cases_of(pairs, router.scorer, tasks)):
        return routed, None

    scores, scored = [case.score for case in cases], [pair for pair in pairs if pair.lead is not None]
    rewards = curve(scores, [(case.student, case.teacher) for case in cases], CURVE_POINTS)
    prices = [(pair.student.cost.usd, pair.teacher.cost.usd) for pair in scored]
    known = [(ours, theirs) for ours, theirs in prices if ours is not None and theirs]
    dollars = curve(scores, known, CURVE_POINTS) if len(known) == len(prices) else [None] * CURVE_POINTS
    chosen = [is_above(score, router.threshold) for score in scores]
    return routed, Routing(
        teacher_share=fmean(chosen),
        reward=fmean(
            case.teacher if pick else case.student for case, pick in zip(cases, chosen, strict=True)
        ),
        teacher_reward=fmean(case.teacher for case in cases),
        student_reward=fmean(case.student for case in cases),
        usd=fmean(pair[pick] for pair, pick in zip(known, chosen, strict=True)) if dollars[-1] else None,
        lead_over_random=Gain(**lead_over_random(cases)._asdict()),
        curve=[
            CurvePoint(teacher_share=point / (CURVE_POINTS - 1), reward=reward, usd=usd)
            for point, (reward, usd) in enumerate(zip(rewards, dollars, strict=True))
        ],
    )
