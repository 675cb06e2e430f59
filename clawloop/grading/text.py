"""The graders of free text: `contains`, `exact` and `regex`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import regex  # unlike `re`, it can time out

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import shorten
from clawloop.core.task import FULL_REWARD, Outcome, Task
from clawloop.grading.answers import (
    THINKING_TAG,
    Mention,
    NoAnswer,
    SeveralAnswers,
    Unclear,
    last_offered,
    without_thinking,
)
from clawloop.grading.base import CORRECT, LABELS_KEY, Grader, accepted, fold, verdict, with_metadata
from clawloop.grading.fields import FieldsGrader
from clawloop.grading.label import (
    ChoiceGrader,
    LabelGrader,
    Names,
    as_letter,
    guess_labels,
    names_of,
)
from clawloop.grading.metrics import PASSES_WITH
from clawloop.grading.number import NumberGrader, final_number
from clawloop.grading.numerals import as_number, decimal_mark, find_numbers, strip_markup
from clawloop.grading.selection import NEGATION, claims_in, normalised, readable

_OPPOSITES = [("yes", "no"), ("true", "false")]
_QUANTITY = re.compile(r"-?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)")  # 02100 and 3.10 are text


class ContainsGrader(Grader):
    """A grader that looks for the answer in the reply. If it names other labels too, it must choose."""

    def prepare(self, tasks: list[Task]) -> list[Task]:
        return with_metadata(tasks, LABELS_KEY, guess_labels(tasks))

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        answers = accepted(task.answer)
        opposites = next((pair for pair in _OPPOSITES if fold(answers[0]) in pair), ())
        labels = task.metadata.get(LABELS_KEY) or opposites
        if all(_QUANTITY.fullmatch(answer.strip()) for answer in answers):
            right = _mentions_number(reply, answers, cut_off)
        elif all(map(as_letter, [*answers, *labels])):
            return ChoiceGrader().score(task, reply, cut_off)
        elif opposites or _names_another(reply, answers, labels):
            return replace(LabelGrader(labels).score(task, reply, cut_off), metrics={})
        else:
            right = fold(reply) in map(fold, answers) or _mentions(reply, answers)
        return verdict(right, "The reply does not give the answer.")


def _names_another(reply: str, answers: Sequence[str], labels: Sequence[str]) -> bool:
    names = names_of(tuple(labels))
    return bool({each.name for each in names.find(readable(reply))} - set(map(names.canonical, answers)))


def _mentions(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply names an answer. Raises `Unclear` if it only does so beside an "or" or a "not"."""
    text = normalised(without_thinking(reply))
    claims = [each for each in claims_in(text, list(Names(answers).find(text)))[1] if not each.is_denied]
    if claims and all(each.is_hedged or NEGATION.search(each.clause) for each in claims):
        raise Unclear
    return bool(claims)


def _mentions_number(reply: str, answers: Sequence[str], cut_off: bool) -> bool:
    try:
        final_number(reply, cut_off=cut_off)
    except NoAnswer as reason:
        if cut_off or isinstance(reason, SeveralAnswers):
            raise
    plain, expected = strip_markup(reply), list(filter(None, map(as_number, answers)))
    found = [
        n for n in find_numbers(plain, decimal_mark(reply)) if not re.match(r"0\d", plain[n.start : n.end])
    ]
    return any(number.equals(answer) for number in found for answer in expected)


class ExactGrader(Grader):
    """A grader for which the whole reply is the answer. A failure notes which grader would pass it."""

    _labels: Sequence[str] = ()

    def prepare(self, tasks: list[Task]) -> list[Task]:
        self._labels = guess_labels(tasks)  # no grade depends on them, so they are not stored
        return tasks

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        if fold(reply) in map(fold, accepted(task.answer)):
            return Outcome(1, CORRECT)
        metrics = {}
        name, other = self._other_grader(accepted(task.answer))
        with suppress(NoAnswer, ValueError):
            other.check_answer(task.answer)
            if other.score(task, reply, cut_off).reward >= FULL_REWARD:
                metrics[PASSES_WITH] = name
        return Outcome(0, "The whole reply must be the answer, with nothing around it.", metrics)

    def _other_grader(self, answers: Sequence[str]) -> tuple[str, Grader]:
        if all(answer.lstrip().startswith("{") for answer in answers):
            return "fields", FieldsGrader()
        if all(map(as_letter, [*answers, *self._labels])):
            return "choice", ChoiceGrader()
        if all(map(as_number, answers)):
            return "number", NumberGrader()
        return ("label", LabelGrader(self._labels)) if self._labels else ("contains", ContainsGrader())


REGEX_SECONDS = 1.0

_FIRST_GROUP = re.compile(r"(?<!\\)\((?!\?[^P])(?:\\.|[^()\\]|\([^()]*\))*\)")
_SYNTAX = re.compile(r"\(\?[a-z]+\)|\\[AbZ]|(\\s[*+?]?)|\\(\W)|[$^?*+]")


@dataclass
class RegexGrader(Grader):
    always_in_thread = True
    pattern: str | None = None

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for pattern in [] if self.pattern else accepted(answer):
            compile_pattern(pattern)

    def right_reply(self, task: Task) -> str:
        """Return the answer, bare or in the text around the pattern's group, if the pattern accepts it."""
        answer = super().right_reply(task)
        if self.pattern is None:  # the answer is a pattern, and only a plain one is also a reply
            return "" if re.search(r"[][\\^$|?*+(){}]", answer) else answer
        around = map(_literal, _FIRST_GROUP.split(self.pattern, maxsplit=1))
        for reply in (answer, answer.join(around).strip()):
            with suppress(NoAnswer, EpisodeError):
                if self.score(task, reply, cut_off=False).reward:
                    return reply
        return ""

    def answer_in(self, task: Task, reply: str) -> str:
        if self.pattern is None:
            return re.escape(super().answer_in(task, reply))
        return _captured(self.pattern, reply, cut_off=False)

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        if self.pattern is None:
            right = any(_matches(pattern, reply.strip()) for pattern in accepted(task.answer))
            return verdict(right, "The reply does not match the answer's regular expression.")
        answer = _captured(self.pattern, reply, cut_off)
        return verdict(answer in map(fold, accepted(task.answer)), f"{shorten(answer, 60)!r} is wrong.")


def _matches(pattern: str, text: str) -> list[Any]:
    try:
        return list(compile_pattern(pattern).finditer(text, timeout=REGEX_SECONDS, concurrent=True))
    except TimeoutError:
        raise EpisodeError(f"the regular expression ran for {REGEX_SECONDS:g} s; simplify it") from None


def _captured(pattern: str, reply: str, cut_off: bool) -> str:
    # A pattern that names a tag may be meant for the thinking block itself.
    text = reply if THINKING_TAG.search(pattern) else without_thinking(reply)
    # A match at the end of a cut-off reply may have been shortened.
    whole = [match for match in _matches(pattern, text) if not (cut_off and match.end() == len(text))]
    found = [Mention(name, *m.span()) for m in whole if (name := fold(next(filter(None, m.groups()), m[0])))]
    return last_offered(text, found, f"The reply must give its answer in the form {pattern}")


def _literal(pattern: str) -> str:
    """Return a guess at the plainest text that the pattern matches."""
    return _SYNTAX.sub(lambda syntax: " " if syntax[1] else syntax[2] or "", pattern)


def compile_pattern(pattern: str) -> Any:
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{shorten(pattern, 60)!r} is not a regular expression ({error})") from None
