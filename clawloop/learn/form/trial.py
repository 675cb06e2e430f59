"""Finding out on val whether a hold helps.

A hold leaves a reply that fits it as it was. So only the tasks whose reply does not fit are run again,
and an agent that keeps the form by itself costs one look.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from clawloop.agent.form import AnswerForm
from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode
from clawloop.core.errors import RunFailed
from clawloop.core.messages import text_of
from clawloop.core.task import FULL_REWARD, Task
from clawloop.grading.base import messages_of
from clawloop.learn.form.inference import right_reply
from clawloop.measure.intervals import sign_flip_z
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner

FIRST_LOOK, MOST_TASKS = 24, 64
CLEAR_Z = 1.25
"""The lead that a hold needs, since it rules out the plainer exports. Two wins and no loss are enough."""


class NotEnforced(Exception):
    """The model's server refuses the hold, or ignores it."""


class Answered(NamedTuple):
    task: Task
    text: str
    reward: float | None
    was_cut: bool

    @classmethod
    def of(cls, task: Task, episode: Episode) -> "Answered":
        text = text_of(episode.messages[-1]) if episode.messages else ""
        return cls(task, text, episode.reward, episode.finish_reason == "length")


class Choice(NamedTuple):
    form: AnswerForm | None = None
    gain: float = 0.0
    tasks: int = 0


@dataclass
class Trial:
    runner: Runner
    free: Policy
    forms: Sequence[AnswerForm]
    """Each is narrower than the one before."""
    is_enforced: bool = False

    async def choose(self, tasks: Sequence[Task]) -> Choice:
        """Return the form that scores most, if it clearly beats none. Raises `NotEnforced`."""
        # An agent that copies examples fails seldom, so a first look would often miss what a hold fixes.
        first = tasks if self.free.nearest else tasks[:FIRST_LOOK]
        if not await self._helpful(await self._free_replies(first)):
            return Choice()
        free = await self._free_replies(tasks)
        if not (helpful := await self._helpful(free)):
            return Choice()
        form, held = helpful[-1]
        # An API shows the schema to the model, and JSON gets a fixed order, so any reply may change.
        if not (form.is_bare and form.labels):
            held = await self._held_replies(form, [each.task for each in free])
        leads = _leads(held, free)
        return (
            Choice(form, sum(leads) / len(leads), len(leads)) if sign_flip_z(leads) >= CLEAR_Z else Choice()
        )

    def paid_for(self, tasks: Sequence[Task]) -> int:
        """Return how many of the first tasks the free agent has run already."""
        return len([*takewhile(lambda task: self.runner.has_run(Job(task, self.free)), tasks)])

    async def _helpful(self, replies: list[Answered]) -> list[tuple[AnswerForm, list[Answered]]]:
        """Return each form that beats the best before it, with the replies that it leads to."""
        found = []
        for form in self.forms:
            misfits = [each for each in replies if not self._allows(form, each.task, each.text)]
            if sum(self._at_most(form, each) for each in misfits) <= 0:
                continue
            again = {e.task.id: e for e in await self._held_replies(form, [each.task for each in misfits])}
            if sum(_leads(held := [again.get(each.task.id, each) for each in replies], replies)) > 0:
                found.append((form, replies := held))
        return found

    def _at_most(self, form: AnswerForm, misfit: Answered) -> float:
        """Return the most that the hold can gain on a task: no more than 0 if it rules out the answer."""
        can_be_right = self._allows(form, misfit.task, right_reply(misfit.task))
        return FULL_REWARD * can_be_right - (misfit.reward or 0.0)

    def _allows(self, form: AnswerForm, task: Task, text: str) -> bool:
        own = replace(self.free, form=form).form_for(messages_of(task), task.id)
        return own is not None and own.allows(text)

    async def _free_replies(self, tasks: Sequence[Task]) -> list[Answered]:
        return [each for each in await self._run(self.free, tasks) if each.reward is not None]

    async def probe(self, form: AnswerForm, task: Task) -> bool:
        """Return whether the server enforces holds. One task goes alone, so a refusal is paid for once."""
        if not self.is_enforced:
            with suppress(RunFailed):  # some gateways refuse with a 404; a real outage will show again
                self.is_enforced = self._keeps(form, *await self._run(replace(self.free, form=form), [task]))
        return self.is_enforced

    async def _held_replies(self, form: AnswerForm, tasks: Sequence[Task]) -> list[Answered]:
        is_enforced = await self.probe(form, tasks[0])
        held = await self._run(replace(self.free, form=form), tasks) if is_enforced else []
        if 2 * sum(self._keeps(form, each) for each in held) <= len(tasks):
            raise NotEnforced
        return held

    def _keeps(self, form: AnswerForm, reply: Answered) -> bool:
        return reply.reward is not None and (reply.was_cut or self._allows(form, reply.task, reply.text))

    async def _run(self, policy: Policy, tasks: Sequence[Task]) -> list[Answered]:
        by_id, jobs = {task.id: task for task in tasks}, [Job(task, policy) for task in tasks]
        return await self.runner.run(jobs, lambda e: Answered.of(by_id[e.task_id], e), trusted=self.free)


def _leads(held: Sequence[Answered], free: Sequence[Answered]) -> list[float]:
    """Return the hold's lead on each task. An error under it counts as a wrong answer."""
    return [(a.reward or 0.0) - (b.reward or 0.0) for a, b in zip(held, free, strict=True)]
