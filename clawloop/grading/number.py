"""The `number` grader, which the math environment builds on."""

from dataclasses import dataclass
from typing import Any

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import shorten, text_of
from clawloop.core.task import Outcome, Task
from clawloop.grading.answers import final_number
from clawloop.grading.base import Grader, accepted, messages_of, verdict
from clawloop.grading.numerals import as_number


@dataclass
class NumberGrader(Grader):
    tolerance: float = 0.0

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for option in accepted(answer):
            if as_number(option) is None:
                raise ValueError(f"the answer {shorten(option, 60)!r} is not a number like 1234.5")

    def answer_in(self, task: Task, reply: str) -> str:
        return final_number(reply, text_of(messages_of(task)[-1]))[1]

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        expected = [number for answer in accepted(task.answer) if (number := as_number(answer))]
        if not expected:
            raise EpisodeError(f"the answer {task.answer!r} is not a number")
        found, spelling = final_number(reply, text_of(messages_of(task)[-1]), cut_off)
        right = any(found.equals(number, self.tolerance) for number in expected)
        return verdict(right, f"The reply's final answer, {shorten(spelling, 60)}, is wrong.")
