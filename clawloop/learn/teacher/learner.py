"""A stronger model that labels rows, shows how to solve failed tasks, and is scored beside the agent."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from clawloop.agent.policy import Policy
from clawloop.config.train import TrainConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted, text_of
from clawloop.core.task import Task
from clawloop.data.splits import Splits, by_split
from clawloop.grading.answers import without_thinking
from clawloop.grading.metrics import TEACHER_ANSWER
from clawloop.learn.experience import Experience, Expert
from clawloop.learn.learner import FAILING_SHARE, AddOn, Estimate, Extras, Workload
from clawloop.learn.state import RunState
from clawloop.learn.teacher.score import block_of, summary_of, teacher_score
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import Measurement
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.writer import RunWriter

BUDGET_SHARE = 1 / 3
"""The most of the remaining budget that one request to the teacher may spend. The rest is for learning."""


class TeacherLearner(AddOn, Expert):
    name = "teacher"
    roles = ("teacher",)

    _measured: Measurement

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return config.teacher is not None

    @staticmethod
    def may_change(run: RunWriter) -> list[str]:
        """Allow the teacher to be added or changed until one of its episodes has been scored."""
        count = run.episodes.count
        has_rewards = count.total - count.errors > run.episodes.own_rewards
        return [] if has_rewards else ["llm_clients.teacher"]

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        config, labels = workload.config, sum(workload.unlabelled.values())
        # The episode that labels a row is also the teacher's first on it.
        reused = labels if config.splits.folds else workload.unlabelled["test"]
        test = workload.tested * workload.needs.trials - reused if workload.tested else 0
        asked = math.ceil(min(learning.expert_tasks, FAILING_SHARE * workload.labelled("train")))
        if math.isinf(learning.expert_tasks):
            asked = workload.labelled("train") + workload.labelled("val")
        elif config.splits.folds:  # its test covers every train task
            asked = 0
        calls = labels + workload.calls(test + asked)
        lines = [f"Up to about {calls:,} of them are the teacher's, {config.llm_clients['teacher'].model}."]
        if labels:
            lines.append(
                f"There is no answer in {counted(labels, 'row')}, so the teacher labels them. "
                "If the answers are in another column, set env_config.answer_key."
            )
        least = labels + workload.calls(test)
        return Extras("the teacher's calls", "teacher", calls, least, fixed_calls=labels, lines=lines)

    async def prepare_tasks(self, splits: Splits, runner: Runner) -> Splits:
        """Label the rows that have no answer, and store them. A row that gets no label is left out."""
        state, tasks = self.state, [*chain(*splits.values())]
        if not (waiting := [task for task in tasks if task.awaits_answer]):
            return splits
        state.emit(PhaseStarted("Labelling", len(waiting)))
        jobs = [Job(task, self._policy, purpose="label") for task in waiting]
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

    async def attempt(self, experience: Experience, tasks: Iterable[Task]) -> None:
        """Run each task once, as far as the budget allows. Its errors are no outage: learning goes on."""
        budget, jobs = experience.budget, [Job(task, self._policy, purpose="demonstration") for task in tasks]
        with suppress(BudgetExhausted):
            jobs = [*budget.affordable(jobs, BUDGET_SHARE)]
            await experience.runner.rewards(jobs, trusted=budget.checkpoint.start.student)

    def successes(self, experience: Experience, tasks: Iterable[Task]) -> Iterator[Episode]:
        episodes = (experience.runner.stored(Job(task, self._policy)) for task in tasks)
        return (episode for episode in episodes if episode and experience.runner.log.is_success(episode))

    async def after_baseline(self, test: HeldOutTest) -> None:
        try:
            self._measured = await test.score_reference(self.name, self._policy)
        except RunFailed as failure:
            raise RunFailed(f"the teacher could not be measured: {failure}") from None
        test.result.teacher = score = teacher_score(self.config, self._measured, test.baseline)
        if score.model_labelled < score.n:
            test.emit(Notice(f"Teacher: {score.reward:.2f} on {score.n:,} {test.result.split} tasks"))

    def after_final(self, test: HeldOutTest) -> None:
        test.result.teacher = score = teacher_score(self.config, self._measured, test.baseline, test.final)
        if test.result.is_judge_doubted:
            score.difference = score.answer = None

    summary = staticmethod(summary_of)
    report = staticmethod(block_of)

    @property
    def _policy(self) -> Policy:
        return self.state.checkpoint.teacher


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
