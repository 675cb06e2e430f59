"""Giving the rows that have no answer the teacher's."""

from dataclasses import replace
from itertools import chain

from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted, text_of
from clawloop.core.task import Task
from clawloop.data.splits import Splits, by_split
from clawloop.grading.answers import without_thinking
from clawloop.grading.metrics import TEACHER_ANSWER
from clawloop.learn.state import RunState
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner


async def label(splits: Splits, runner: Runner, state: RunState) -> Splits:
    """Store the answers with the run's tasks. A row that gets none is left out of the splits.

    The episode that labels a row is also the teacher's success on it, so that is never paid for again.
    """
    tasks = [*chain(*splits.values())]
    if not (waiting := [task for task in tasks if task.awaits_answer]):
        return splits
    state.emit(PhaseStarted("Labelling", len(waiting)))
    jobs = [Job(task, state.checkpoint.teacher) for task in waiting]
    try:
        found = await runner.run(jobs, _answer_and_reply)
    except BudgetExhausted as stop:
        raise BudgetExhausted(f"{stop} before the teacher had labelled every row") from None
    except RunFailed as failure:
        raise RunFailed(f"the teacher could not label the rows: {failure}") from None
    labelled = {
        task.id: replace(task, answer=each[0], reply=each[1])
        for task, each in zip(waiting, found, strict=True)
        if each
    }
    tasks = [labelled.get(task.id, task) for task in tasks]
    state.run.write_tasks(tasks)
    return _without_unlabelled(tasks, runner, state)


def _answer_and_reply(episode: Episode) -> tuple[str, str] | None:
    if episode.reward is None:
        return None
    return episode.metrics[TEACHER_ANSWER], without_thinking(text_of(episode.messages[-1])).strip()


def _without_unlabelled(tasks: list[Task], runner: Runner, state: RunState) -> Splits:
    splits = by_split([task for task in tasks if not task.awaits_answer])
    if empty := next((task.split for task in tasks if task.split and not splits[task.split]), None):
        raise runner.failure(f"the teacher labelled no {empty} row")
    left_out = sum(task.awaits_answer for task in tasks)
    labelled = sum(task.is_model_labelled for task in tasks) - left_out
    rest = f"; {left_out:,} got no usable answer, and are left out" if left_out else ""
    state.emit(Notice(f"The teacher labelled {counted(labelled, 'row')}{rest}."))
    return splits
