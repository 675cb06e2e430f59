"""Grading a final answer: by number or spelling where possible, else by computer algebra."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path
from subprocess import DEVNULL

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import shorten
from clawloop.core.processes import Subprocess
from clawloop.core.task import Outcome, Task
from clawloop.grading.answers import TAIL_CHARS, NoAnswer, SeveralAnswers, marked_answers
from clawloop.grading.base import verdict
from clawloop.grading.number import NumberGrader
from clawloop.grading.numerals import DECIMAL_COMMA, as_number, strip_markup
from clawloop.llm.factory import Clients

CHECK_SECONDS = 5.0
START_SECONDS = 120.0


class SymbolicChecker:
    """A client of the math-verify worker. Starts it at the first comparison, and again after a time-out."""

    def __init__(self) -> None:
        self._worker: Subprocess | None = None
        self._lock = asyncio.Lock()
        self._verdicts: dict[tuple[str, str], bool | None] = {}

    async def equal(self, expected: str, found: str) -> bool:
        pair = (expected, found)
        if pair not in self._verdicts:
            async with self._lock:
                if pair not in self._verdicts:
                    self._verdicts[pair] = await self._compare(pair)
        if (verdict := self._verdicts[pair]) is None:
            raise NoAnswer("The reply's final answer is too large or intricate to check; simplify it.")
        return verdict

    async def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await worker.stop()

    async def _compare(self, pair: tuple[str, str]) -> bool | None:
        """Return whether two formulas are equal, or None on a time-out, which counts as wrong."""
        try:
            worker = self._worker or await self._start()
            return await _ask(worker, json.dumps(pair), CHECK_SECONDS) == "true"
        except BaseException as error:  # also when cancelled, or a late verdict would answer the next pair
            await self.close()
            if isinstance(error, TimeoutError):
                return None
            raise

    async def _start(self) -> Subprocess:
        # As a script it does not import clawloop, and -P keeps this folder off its import path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self._worker = Subprocess(command, env=os.environ, stderr=DEVNULL)
        try:
            await _ask(self._worker, None, START_SECONDS)
        except TimeoutError:
            raise EpisodeError(f"math-verify did not start in {START_SECONDS:g} s") from None
        return self._worker


async def _ask(worker: Subprocess, line: str | None, seconds: float) -> str:
    if reply := await asyncio.wait_for(worker.exchange(line), seconds):
        return reply.strip()
    raise EpisodeError('the math-verify process ended; check that python -c "import math_verify" works')


MAX_EXPRESSION_CHARS = 1_000

_FORMULA = re.compile(r"\$\$?([^$]+)\$|\\[(\[](.{1,1000}?)\\[)\]]", re.DOTALL)
_TYPESETTING = re.compile(
    r"\\(?:left|right|displaystyle|text(?:bf|rm)?|mathrm|mbox)\b|\\[,;:! ()\[\]]|\*\*|[$\s]"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|exp)[a-zA-Z]{4,}")
_TEXT_OR_NAME = re.compile(r"\\(?:text|mbox|begin|end)[a-z]* ?\{[^{}]*\}")
_UNWORKED = re.compile(r"[\w)}] ?[-+*]|\\(?:sum|prod|int|lim)")


class MathGrader(NumberGrader):
    def __init__(self, clients: Clients | None = None) -> None:
        super().__init__(clients=clients or {})
        self.checker = SymbolicChecker()

    def right_reply(self, task: Task) -> str:
        return rf"\boxed{{{task.answer}}}"

    async def ascore(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        if as_number(task.answer) is None or DECIMAL_COMMA.search(task.answer):  # 1,2 is two roots
            return await self._grade_expression(task.answer, _final_expression(reply, cut_off))
        try:
            return await super().ascore(task, reply, cut_off)
        except SeveralAnswers:
            raise
        except NoAnswer:
            # 2^{10} is a way to write 1024, but 12 + 30 only repeats the question.
            marked = marked_answers(reply, cut_off)
            if len(marked) != 1 or not re.search(r"[\\^]", marked[0]) or _is_unworked(marked[0], task.input):
                raise
            return await self._grade_expression(task.answer, _unwrapped(marked[0]))

    async def _grade_expression(self, expected: str, found: str) -> Outcome:
        right = _spelling(found) == _spelling(expected)
        if not right and len(found) <= MAX_EXPRESSION_CHARS and not _is_prose(found):
            right = await self.checker.equal(expected, re.sub(r"√(\w+|\([^()]*\))", r"\\sqrt{\1}", found))
        return verdict(right, f"The reply's final answer, {shorten(found, 100)}, is wrong.")


def _final_expression(reply: str, cut_off: bool) -> str:
    """Return the reply's final expression.

    Several marked answers make one list, which is right only where the expected answer is that list.
    """
    if marked := marked_answers(reply, cut_off):
        return ", ".join({_spelling(answer): answer for answer in map(_unwrapped, marked)}.values())
    if not cut_off and (text := reply[-TAIL_CHARS:].strip()):
        ending = text if text.endswith((r"\]", "$$")) else text.rpartition("\n")[2]
        bold = re.findall(r"\*\*([^*]+)\*\*", ending)
        return _unwrapped(
            bold[0] if len(bold) == 1 and " or " not in ending and "\n" not in ending else ending
        )
    raise NoAnswer("It had not stated a final answer." if cut_off else "The reply is empty.")


def _unwrapped(statement: str) -> str:
    """Return the formula in a sentence, or the closing run of them that commas, "and" or "or" join."""
    statement = statement[-2 * MAX_EXPRESSION_CHARS :]
    parts: list[str] = []
    end = 0
    for formula in _FORMULA.finditer(statement):
        gap = statement[end : formula.start()]
        if not (re.fullmatch(r"\W*(?:and)?\W*", gap) or re.search(r"\b(?:or|maybe|perhaps)\b", gap)):
            parts.clear()
        parts.append((formula[1] or formula[2]).strip())
        end = formula.end() + statement.startswith("$", formula.end())
    return ", ".join(parts) or re.sub(r"\\[)\]]|\$+$|\*\*", "", statement).strip(" .")


def _spelling(answer: str) -> str:
    text = re.sub(r"\\[dt]frac", r"\\frac", _TYPESETTING.sub("", answer)).rstrip(".")
    word = re.fullmatch(r"\{?\(?([a-zA-Z]+)\)?\}?", text)  # a name, or a choice like \text{(B)}
    return word[1].casefold() if word else text


def _is_prose(answer: str) -> bool:
    return bool(_WORD.search(_TEXT_OR_NAME.sub("", answer)))


def _is_unworked(answer: str, question: str) -> bool:
    return bool(_UNWORKED.search(strip_markup(answer))) or _spelling(_unwrapped(answer)) in _spelling(
        question
    )
