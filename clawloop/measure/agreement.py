"""How often the judge agrees with the users whose ratings it stands in for."""

import math
from collections.abc import Sequence
from contextlib import closing
from statistics import NormalDist, fmean

from clawloop.config.stored import fixed_settings
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import gather
from clawloop.core.digest import digest, seed_from
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.events import Listener, Notice, PhaseStarted
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.envs.protocol import History
from clawloop.llm.client import EpisodeUsage, LLMClient
from clawloop.llm.protocol import TransientError
from clawloop.measure.intervals import Interval
from clawloop.runs.journal import Journal, read_as
from clawloop.runs.layout import JUDGE_CHECKS
from clawloop.runs.result import Agreement, Result, Stored
from clawloop.runs.writer import RunWriter

CHANCE, NEAR_CHANCE = 0.5, 0.6


class JudgeCheck(Stored):
    """A line of judge_checks.jsonl."""

    task_id: str
    conditions: str
    """A hash of the judge's settings, which may change until a run has its first reward."""
    liked: bool
    score: float | None = None
    reason: str = ""


async def check_judge(
    history: History,
    tasks: Sequence[Task],
    judge: LLMClient,
    config: TrainConfig,
    run: RunWriter,
    emit: Listener,
    result: Result,
) -> None:
    """Record how the judge agrees with the users. Near chance, stop before any episode is paid for."""
    result.judge_agreement = agreement = await measure_agreement(history, tasks, judge, config, run, emit)
    emit(Notice(f"The judge {agreement}."))
    if not agreement.warning or judge.config.is_mock:
        return
    if agreement.mean is not None and agreement.mean < NEAR_CHANCE and not run.has_rewards:
        raise RunFailed(f"nothing was learned: {agreement.warning}")
    emit(Notice(f"Warning: {agreement.warning}."))


async def measure_agreement(
    history: History,
    tasks: Sequence[Task],
    judge: LLMClient,
    config: TrainConfig,
    run: RunWriter,
    emit: Listener,
) -> Agreement:
    """Have the judge rate logged replies. Each verdict is stored, so a resumed run pays for none again."""
    chosen = _balanced(history, tasks, config.seed)
    conditions = digest(fixed_settings(judge.config), history.rubric)
    path = run.path / JUDGE_CHECKS
    stored = (check for _, check in read_as(path, JudgeCheck.model_validate))
    scores = {check.task_id: check.score for check in stored if check.conditions == conditions}
    queue = iter([(task, liked) for task, liked in chosen if task.id not in scores])
    emit(PhaseStarted("Comparing the judge with the users"))

    async def work(journal: Journal) -> None:
        for task, liked in queue:
            check = JudgeCheck(task_id=task.id, conditions=conditions, liked=liked)
            try:
                with EpisodeUsage(seed_from(config.seed, task.id)).open():
                    verdict = await history.judge_blind(task, judge)
                check.score, check.reason = verdict.reward, verdict.feedback
            except TransientError:  # a resumed run tries it again
                continue
            except EpisodeError as error:
                check.reason = str(error)
            journal.append(check.model_dump())
            scores[task.id] = check.score

    with closing(Journal(path)) as journal:
        await gather(work(journal) for _ in range(config.max_concurrency))
    return agreement_of([(liked, scores.get(task.id)) for task, liked in chosen])


def agreement_of(checks: Sequence[tuple[bool, float | None]]) -> Agreement:
    """Return the agreement, given pairs of a user's liking and the judge's score. 0.5 is half right."""
    hits = grouped(
        (liked, 0.5 if score == CHANCE else float((score > CHANCE) == liked))
        for liked, score in checks
        if score is not None
    )
    n = sum(map(len, hits.values()))
    agreement = Agreement(n=n, errors=len(checks) - n)
    agreement.on_liked, agreement.on_disliked = (fmean(hits[k]) if k in hits else None for k in (True, False))
    if len(hits) < 2:
        agreement.warning = (
            "the judge's verdicts do not cover both a liked and a disliked reply, so it cannot be told "
            "from chance, and no gain is claimed; log ratings of both kinds"
        )
        return agreement
    agreement.mean, agreement.low, agreement.high = mean, low, _ = _mean_of_shares([*hits.values()])
    if mean < NEAR_CHANCE or low <= CHANCE:
        remedy = (
            "log more ratings"
            if mean >= NEAR_CHANCE
            else "name a stronger llm_clients.judge, or add env_config.rubric"
        )
        agreement.warning = (
            f"the judge's agreement with users is near chance, so no gain is claimed; {remedy}"
        )
    return agreement


def _mean_of_shares(groups: Sequence[Sequence[float]]) -> Interval:
    """Return the mean share with Agresti and Caffo's 95% interval, which adds a hit and a miss to each."""
    mean = fmean(map(fmean, groups))
    shares = [((sum(hits) + 1) / (len(hits) + 2), len(hits) + 2) for hits in groups]
    centre = fmean(share for share, _ in shares)
    spread = math.sqrt(sum(share * (1 - share) / n for share, n in shares)) / len(groups)
    margin = NormalDist().inv_cdf(0.975) * spread
    return Interval(mean, max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


def _balanced(history: History, tasks: Sequence[Task], seed: int) -> list[tuple[Task, bool]]:
    """Return as many liked as disliked turns, where there are enough, one of each kind a conversation."""
    kinds: dict[bool, dict[str, Task]] = {True: {}, False: {}}
    for task in sorted(tasks, key=lambda task: digest(seed, "judge", task.id)):
        if (liked := history.logged(task).liked) is not None:
            kinds[liked].setdefault(task.group or task.id, task)
    ranked = [(rank, liked, task) for liked, kind in kinds.items() for rank, task in enumerate(kind.values())]
    ranked.sort(key=lambda each: each[:2])
    return [(task, liked) for _, liked, task in ranked[: history.judge_checks]]
