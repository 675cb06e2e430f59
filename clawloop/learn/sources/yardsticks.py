"""What the test rows score with no model, and how much of a gain is only form. Neither calls a model."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from clawloop.core.episode import Episode, Usage
from clawloop.core.messages import text_of
from clawloop.core.task import Task
from clawloop.grading.answers import NoAnswer
from clawloop.grading.base import Grader
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.runs.result import FormGain


async def graded(grader: Grader, tasks: Sequence[Task], replies: Mapping[str, str]) -> Measurement:
    """Return the measurement of an agent that gives these replies, by task id. A task with none earns 0."""
    episodes = []
    for task in tasks:
        reward = (await grader.grade(task, replies[task.id], False)).reward if task.id in replies else 0.0
        episodes.append(EpisodeSummary(task.id, reward, Usage(), 0.0))
    return Measurement(tasks, episodes)


async def gives_answer(grader: Grader, task: Task, episode: Episode | None) -> bool:
    """Whether the grader found an answer in the episode's reply, right or wrong."""
    if episode is None or episode.reward or not episode.messages:
        return True
    try:
        await grader.ascore(task, text_of(episode.messages[-1]), episode.finish_reason == "length")
    except NoAnswer:
        return False
    return True


class Pair(NamedTuple):
    """One test task under the baseline and the final agent."""

    before: float
    after: float
    answered_before: bool
    answered_after: bool
    commonest: float
    """What the commonest train answer earns on it."""


def form_gain(pairs: Sequence[Pair]) -> FormGain | None:
    """Return the gain that the baseline would have had from only giving an answer where it gave none.

    Such an answer is taken to be as good as its other answers, or as the commonest if that is better,
    and no better than the final agent's.
    """
    if not (silent := [each for each in pairs if not each.answered_before]):
        return None
    own = fmean([each.before for each in pairs if each.answered_before] or [0.0])
    new = [each for each in silent if each.answered_after]
    unskilled = max(own * len(new), sum(each.commonest for each in new))
    gain = min(unskilled, sum(each.after for each in new), sum(each.after - each.before for each in pairs))
    return FormGain(
        gain=max(0.0, gain) / len(pairs),
        baseline_unanswered=len(silent) / len(pairs),
        final_unanswered=fmean(not each.answered_after for each in pairs),
    )
