"""Having the teacher play the train tasks that the agent fails."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job

BUDGET_SHARE = 1 / 3
"""Of what is left, the most that one call on the teacher may spend. The rest is for learning from it."""


async def call_teacher(experience: Experience, failed: Iterable[Task]) -> None:
    """It plays each once, as far as the budget allows. Its errors are no outage: learning needs none."""
    if experience.teacher:
        budget, jobs = experience.budget, [Job(task, experience.teacher) for task in failed]
        with suppress(BudgetExhausted):
            jobs = [*budget.affordable(jobs, BUDGET_SHARE)]
            await experience.runner.rewards(jobs, trusted=budget.checkpoint.start.student)


def teacher_successes(experience: Experience, tasks: Iterable[Task]) -> Iterator[Episode]:
    """Of those that it has played. Calls no model."""
    if experience.teacher:
        episodes = (experience.runner.stored(Job(task, experience.teacher)) for task in tasks)
        yield from (episode for episode in episodes if episode and episode.is_success)


async def successes(
    experience: Experience, jobs: Sequence[Job], *, may_call: bool = True
) -> dict[str, Episode]:
    """By task: the agent's own at these jobs, or else the teacher's."""
    own = await experience.runner.run(jobs, lambda episode: episode if episode.is_success else None)
    failed = [job.task for job, episode in zip(jobs, own, strict=True) if episode is None]
    if may_call:
        await call_teacher(experience, failed)
    return {each.task_id: each for each in [*own, *teacher_successes(experience, failed)] if each}
