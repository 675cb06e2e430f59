"""The graders of free text: `contains`, `exact` and `regex`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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
    final_number,
    still_offered,
    without_thinking,
)
from clawloop.grading.base import CORRECT, Grader, accepted, fold, verdict
from clawloop.grading.fields import FieldsGrader
from clawloop.grading.label import (
    LABELS_KEY,
    ChoiceGrader,
    LabelGrader,
    Names,
    as_letter,
    guess_labels,
    with_labels,
)
from clawloop.grading.metrics import PASSES_WITH
from clawloop.grading.number import NumberGrader
from clawloop.grading.numerals import as_number, find_numbers, strip_markup
from clawloop.grading.selection import Claim, normalised, only

_OPPOSITES = [("yes", "no"), ("true", "false")]


class ContainsGrader(Grader):
    """A grader that looks for the answer in the reply. Given known labels, the reply must choose it."""

    def prepare(self, tasks: list[Task]) -> list[Task]:
        return with_labels(tasks, guess_labels(tasks))

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        answers = accepted(task.answer)
        opposites = next((pair for pair in _OPPOSITES if fold(answers[0]) in pair), ())
        labels = task.metadata.get(LABELS_KEY) or opposites
        if all(re.fullmatch(r"-?[\d.,]+", answer.strip()) and as_number(answer) for answer in answers):
            right = _mentions_number(reply, answers, cut_off)
        elif all(map(as_letter, [*answers, *labels])):
            return ChoiceGrader().score(task, reply, cut_off)
        elif labels:
            outcome = LabelGrader(labels).score(task, reply, cut_off)
            return Outcome(outcome.reward, outcome.feedback)
        else:
            right = fold(reply) in map(fold, answers) or _mentions(reply, answers)
        return verdict(right, "The reply does not give the answer.")


def _mentions(reply: str, answers: Sequence[str]) -> bool:
    """Whether the reply states an answer. Raises `SeveralAnswers` if it only appears beside an "or"."""
    text, hedged = normalised(without_thinking(reply)), set()
    for mention in Names(answers).find(text):
        if not (claim := Claim.of(text, mention)).is_denied:
            hedged.add(mention.name)
            if not claim.is_beside_or or len(hedged) > 1:
                return True
    if hedged:
        raise SeveralAnswers
    return False


def _mentions_number(reply: str, answers: Sequence[str], cut_off: bool) -> bool:
    try:
        final_number(reply, cut_off=cut_off)
    except NoAnswer as reason:
        if cut_off or isinstance(reason, SeveralAnswers):
            raise
    expected = list(filter(None, map(as_number, answers)))
    return any(found.equals(number) for found in find_numbers(strip_markup(reply)) for number in expected)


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
            with _time_limit() as limits:
                right = any(compile_pattern(p).search(reply.strip(), **limits) for p in accepted(task.answer))
            return verdict(right, "The reply does not match the answer's regular expression.")
        answer = _captured(self.pattern, reply, cut_off)
        return verdict(answer in map(fold, accepted(task.answer)), f"{shorten(answer, 60)!r} is wrong.")


@contextmanager
def _time_limit() -> Iterator[dict[str, Any]]:
    try:
        yield {"timeout": REGEX_SECONDS, "concurrent": True}
    except TimeoutError:
        raise EpisodeError(f"the regular expression ran for {REGEX_SECONDS:g} s; simplify it") from None


def _captured(pattern: str, reply: str, cut_off: bool) -> str:
    # A pattern that names a tag may be meant for the thinking block itself.
    text = reply if THINKING_TAG.search(pattern) else without_thinking(reply)
    with _time_limit() as limits:
        found = list(_extracted(compile_pattern(pattern).finditer(text, **limits), text, cut_off))
    return only(still_offered(text, found), f"The reply must give its answer in the form {pattern}")


def _extracted(matches: Iterable[Any], text: str, cut_off: bool) -> Iterator[Mention]:
    """Yield what each match captures, unless a cut-off may have shortened it."""
    for match in matches:
        answer = fold(next(filter(None, match.groups()), match[0]))
        if answer and not (cut_off and match.end() == len(text)):
            yield Mention(answer, *match.span())


def _literal(pattern: str) -> str:
    """Return a guess at the plainest text that the pattern matches."""
    return _SYNTAX.sub(lambda syntax: " " if syntax[1] else syntax[2] or "", pattern)


def compile_pattern(pattern: str) -> Any:

    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{shorten(pattern, 60)!r} is not a regular expression ({error})") from None
