"""The `number` grader, which the math environment builds on, and finding a reply's final number."""

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import shorten, text_of
from clawloop.core.task import Outcome, Task
from clawloop.grading.answers import (
    DENIAL_AFTER,
    DENIAL_BEFORE,
    HEDGE,
    SENTENCE_END,
    NoAnswer,
    SeveralAnswers,
    Unclear,
    marked_answers,
    tail,
    without_thinking,
)
from clawloop.grading.base import Grader, accepted, messages_of, verdict, with_metadata
from clawloop.grading.numerals import (
    DECIMAL_COMMA,
    Number,
    as_number,
    decimal_mark,
    find_numbers,
    in_digits,
    strip_markup,
)

MAX_STATEMENT_CHARS = 2_000
MARK_KEY = "clawloop.decimal_mark"
"""The metadata key of the decimal mark of a file's answers, if that is not a point."""

_DIGIT = re.compile(r"[\d¼-¾⅐-⅞]")
_BOLD = re.compile(r"(?<!\d)\*\*([^*\n]+)\*\*")
_CONCLUDES = re.compile(r"\*\*|\b(?:so|therefore|thus|hence|total|finally)\b", re.IGNORECASE)
_LIST_ITEM = re.compile(r"(?:[-*•] |\w[.)] )?(-?[\d.,/]+)(?: ?[a-z%]+)?[.,;]?")
_ASIDE = re.compile(r"(?<=[\w%]) \((?!or\b|[\d., ]+\))[^()]*\)(?=[ a-z]*[.!]?$)", re.IGNORECASE)
_OPERATOR_BEFORE = re.compile(r"(?:[\w)] ?[+*/<>]|[\d)] ?-|\d x|\d:(?! )|[{^√±≤≥]|\\[a-z]+|sqrt) ?\(?-?$")
_OPERATOR_AFTER = re.compile(r" ?(?:[-+*/x] ?[\d(]|\^|\*\*|\\[a-z]|[π√²³]|pi\b)|[xyzink]\b|:\d|\?")
_RESULT_BEFORE = re.compile(r"(?:=|equals|\d makes?) ?$")
_LISTS = re.compile(
    r"(?: ?[a-z]+)?(?:[,;]| ?[|/]|,? and) ?| | to | \(|.*\b(?:or|answer is)\b.{0,20}", re.IGNORECASE
)


@dataclass
class NumberGrader(Grader):
    form = "End your reply with `Answer: ` and the number, in digits with no thousands separator."
    tolerance: float = 0.0

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for option in accepted(answer):
            if as_number(option) is None:
                raise ValueError(f"the answer {shorten(option, 60)!r} is not a number like 1234.5")

    def prepare(self, tasks: list[Task]) -> list[Task]:
        has_commas = any(DECIMAL_COMMA.search(answer) for task in tasks for answer in accepted(task.answer))
        return with_metadata(tasks, MARK_KEY, "," * has_commas)

    def answer_in(self, task: Task, reply: str) -> str:
        return final_number(reply, text_of(messages_of(task)[-1]))[1]

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        answers = accepted(task.answer)
        expected = [
            number for text in answers if (number := as_number(text, task.metadata.get(MARK_KEY, ".")))
        ]
        if not expected:
            raise EpisodeError(f"the answer {task.answer!r} is not a number")
        found, spelling = final_number(reply, text_of(messages_of(task)[-1]), cut_off)
        right = any(found.equals(number, self.tolerance) for number in expected)
        right |= isinstance(task.answer, str) and spelling == task.answer.strip()
        if not right and any(found.may_equal(number, self.tolerance) for number in expected):
            raise Unclear
        return verdict(right, f"The reply's final answer, {shorten(spelling, 60)}, is wrong.")


def final_number(reply: str, question: str = "", cut_off: bool = False) -> tuple[Number, str]:
    """Return the reply's final number, and how it was written. Raises `NoAnswer`."""
    text, question = tail(without_thinking(reply)), tail(question)
    if not _DIGIT.search(text):
        text = in_digits(text)
    marked = [strip_markup(answer) for answer in marked_answers(text, cut_off) if _DIGIT.search(answer)]
    if cut_off and not marked:
        raise NoAnswer("It had not stated a final answer.")
    mark = decimal_mark(text) or ("," if decimal_mark(question) == "," else None)
    found = [_pick(statement, question, mark, bool(marked)) for statement in marked or [_conclusion(text)]]
    if not all(number.equals(found[-1][0]) for number, _ in found[:-1]):
        raise SeveralAnswers
    return found[-1]


def _conclusion(text: str) -> str:
    """Return the last sentence that has a number, or its bold part, if that is how the reply concludes."""
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and all(_LIST_ITEM.fullmatch(strip_markup(line)) for line in lines[-2:]):
        raise SeveralAnswers
    if not (sentences := [each for each in SENTENCE_END.split(text) if _DIGIT.search(each)]):
        if any(unicodedata.numeric(char, None) for char in set(text)):  # like 七万
            raise Unclear
        raise NoAnswer("The reply gives no number as its answer.")
    *earlier, last = sentences
    plain = strip_markup(last).removeprefix("- ")
    if len(bold := [part for part in _BOLD.findall(last) if _DIGIT.search(part)]) == 1:
        return plain if HEDGE.search(last) else strip_markup(bold[0])
    if earlier and not (_CONCLUDES.search(last) or "=" in plain or as_number(plain)):
        is_new = not set(re.findall(r"\d+", last)) & set(re.findall(r"\d+", earlier[-1]))
        if is_new and (_CONCLUDES.search(earlier[-1]) or HEDGE.search(last)):  # it may be an afterthought
            raise Unclear
    return plain


def _pick(statement: str, question: str, mark: str | None, is_marked: bool) -> tuple[Number, str]:
    """Return the number that one statement asserts."""
    if len(statement) > MAX_STATEMENT_CHARS:
        statement = statement[-MAX_STATEMENT_CHARS:].partition(" ")[2]
    if _DIGIT.search(shorter := _ASIDE.sub("", statement)):
        statement = shorter

    def before(number: Number) -> str:
        return statement[max(0, number.start - 16) : number.start]

    numbers = [
        number
        for number in find_numbers(statement, mark, question)
        if not (DENIAL_BEFORE.search(before(number)) or DENIAL_AFTER.match(statement, number.end))
    ]
    asserted = [
        number
        for number in numbers
        if not (_OPERATOR_BEFORE.search(before(number)) or _OPERATOR_AFTER.match(statement, number.end))
    ]
    if any(re.match(r"[kKMB]\b| ?bn\b", statement[number.end :]) for number in numbers[-1:]):  # or a unit
        raise Unclear
    if not asserted:
        raise NoAnswer("The reply does not end on a worked-out number.")
    results = [number for number in asserted if _RESULT_BEFORE.search(before(number))]
    if is_marked and asserted[0].start == 0:
        candidates = asserted[:1]
    elif results and not re.search(r"[,;.] | (?:is|are|so|and|or) ", statement[results[-1].end :]):
        candidates = results[-1:]  # the rest of its clause is context: "= 18 eggs in 3 days"
    else:
        candidates = [n for n in asserted if not results or n.start >= results[-1].start]
    listed = [
        number
        for left, right in pairwise(numbers)
        if _LISTS.fullmatch(statement, left.end, right.start) and not left.equals(right)
        for number in (left, right)
    ]
    if set(listed) & set(candidates) and (
        " or " in statement.lower() or not re.search(r"[^\W\d]{4}", statement)
    ):
        raise SeveralAnswers
    stated = [number for number in candidates if before(number).endswith((" is ", " are ", " be "))]
    if (choice := _only_new(candidates, question, mark)) in listed or not all(map(choice.equals, stated)):
        raise Unclear
    return choice, statement[choice.start : choice.end]


def _only_new(numbers: list[Number], question: str, mark: str | None) -> Number:
    """Return the one number, or the one that the question does not have, like the 18 in "$18 for 9 eggs"."""
    if all(number.equals(numbers[-1]) for number in numbers[:-1]):
        return numbers[-1]
    given = find_numbers(strip_markup(question), mark)
    new = [number for number in numbers if not any(map(number.equals, given))]
    if not new or not all(number.equals(new[-1]) for number in new):
        raise Unclear
    return replace(
        new[-1], doubtful=tuple(value for each in numbers for value in each.readings + each.doubtful)
    )
