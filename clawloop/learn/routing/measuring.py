"""Running both models on the same tasks, and what each threshold of a router makes of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.embedding import embed_with
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer, Threshold, is_above, opening_of
from clawloop.core.episode import FINAL
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.llm.client import LLMClient
from clawloop.measure.intervals import Interval, paired_interval
from clawloop.measure.scores import EpisodeSummary, Measurement, measure
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.result import CurvePoint, Gain, Routing

Z = 2.33
"""A one-sided 99% bound. The best of many thresholds is picked, so at 97.5% one split in seven broke it."""


class Case(NamedTuple):
    """A request, as the router scored it and as both models answered it."""

    score: float
    student: float
    teacher: float
    cluster: int
    """A number shared by the cases that count as one observation."""

    @property
    def lead(self) -> float:
        return self.teacher - self.student


def choose_threshold(cases: Sequence[Case], max_loss: float) -> Threshold:
    """Return the threshold that uses the teacher least, of those unlikely to lose more than `max_loss`."""
    safe = [threshold for threshold, bound in _loss_bounds(cases) if bound <= max_loss]
    return safe[-1] if safe else "always"


def fewest_cases(max_loss: float) -> int:
    """Return the fewest cases that can show a loss within `max_loss`, if the student wins on none."""
    return math.ceil(Z / max_loss)


def _loss_bounds(cases: Sequence[Case]) -> Iterator[tuple[Threshold, float]]:
    """Yield an upper bound on the mean loss at each threshold, as more cases stay with the student."""
    by_score = [(score, [*tied]) for score, tied in groupby(sorted(cases), attrgetter("score"))]
    losses: dict[int, float] = defaultdict(float)
    rewards = [reward for case in cases for reward in (case.student, case.teacher)]
    whole_loss = max(1.0, max(rewards) - min(rewards)) * len(cases) / len({case.cluster for case in cases})
    total, squares = 0.0, whole_loss**2  # one more loss, so that seeing none is not taken for proof
    for position, (score, tied) in enumerate(by_score, 1):
        for case in tied:
            squares += (losses[case.cluster] + case.lead) ** 2 - losses[case.cluster] ** 2
            losses[case.cluster] += case.lead
            total += case.lead
        threshold: Threshold = (score + by_score[position][0]) / 2 if position < len(by_score) else "never"
        yield threshold, (total + Z * math.sqrt(squares)) / len(cases)


def curve(scores: Sequence[float], pairs: Sequence[tuple[float, float]], points: int) -> list[float]:
    """Return the mean of each (student, teacher) pair, at even shares of the teacher from none to all."""
    leads = [pairs[n][1] - pairs[n][0] for n in sorted(range(len(scores)), key=lambda n: -scores[n])]
    totals = [*accumulate(leads, initial=math.fsum(student for student, _ in pairs))]
    places = (divmod(point * len(leads), points - 1) for point in range(points))
    return [(totals[n] + (part and leads[n] * part / (points - 1))) / len(leads) for n, part in places]


def lead_over_random(cases: Sequence[Case]) -> Interval:
    """Return the reward above that of a random split with the same share, as a mean over all shares."""
    ranks = grouped((case.score, rank) for rank, case in enumerate(sorted(cases)))
    # The part of all shares at which a score goes to the teacher, less a random split's half.
    above = {score: (fmean(tied) + 0.5) / len(cases) - 0.5 for score, tied in ranks.items()}
    typical = fmean(case.lead for case in cases)
    clusters = grouped((case.cluster, above[case.score] * (case.lead - typical)) for case in cases)
    return paired_interval([*clusters.values()])


CURVE_POINTS = 21


class ModelPair(NamedTuple):
    """One request, answered by each model."""

    opening: str
    student: EpisodeSummary
    teacher: EpisodeSummary

    @property
    def lead(self) -> float | None:
        """The teacher's lead. None if either episode errored."""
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
    """Return a case for each pair in which neither episode errored."""
    clusters = {task.id: number for number, cluster in enumerate(clusters_of(tasks)) for task in cluster}
    return [
        Case(scorer.score(opening), student.reward, teacher.reward, clusters[student.task_id])
        for opening, student, teacher in pairs
        if student.reward is not None and teacher.reward is not None
    ]


async def measure_routed(
    runner: Runner,
    policy: Policy,
    router: Router,
    tasks: Sequence[Task],
    trials: int,
    embedder: LLMClient | None,
) -> tuple[Measurement, Routing | None]:
    """Measure the routed agent from the episodes of the model that it picks, so it is not paid for too."""
    alone = await measure(runner, policy.student, tasks, trials, FINAL)
    pairs = await run_pairs(runner, policy.student, policy.teacher, tasks, trials)
    if router.scorer.embedder:
        await embed_with(embedder, router.scorer.embedder, [pair.opening for pair in pairs], keep=True)
    picks = [is_above(router.scorer.score(pair.opening), router.threshold) for pair in pairs]
    episodes = [pair.teacher if pick else pair.student for pair, pick in zip(pairs, picks, strict=True)]
    routed = replace(alone, episodes=episodes)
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
