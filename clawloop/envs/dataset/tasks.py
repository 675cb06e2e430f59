"""Turning the user's rows into tasks, and a teacher's reply into a missing answer."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.messages import Message, counted, shorten, storable
from clawloop.core.task import FULL_REWARD, MODEL_LABELLED, Outcome, Split, Task
from clawloop.data.rows import SPLIT_NAMES, Row, as_text, fold_name
from clawloop.data.sources import read_tasks
from clawloop.data.values import InlineImage, image_url
from clawloop.envs.dataset.chats import (
    EXPECTS_CALL,
    TOOLS_KEY,
    Calls,
    answer_of,
    reply_in,
    tools_of,
    transcript_in,
)
from clawloop.envs.dataset.config import TEMPLATE_FIELD, DatasetConfig, EmptyCell
from clawloop.envs.dataset.options import options_of
from clawloop.envs.dataset.ratings import Rated, bad_ratings
from clawloop.grading.answers import NoAnswer, without_calculator_notes
from clawloop.grading.base import CORRECT, Grader, fold
from clawloop.grading.judge import BAD_ANSWER
from clawloop.grading.metrics import TEACHER_ANSWER
from clawloop.llm.protocol import Reply

_IF_MEANT = "if rows may lack it, set env_config.defaults or env_config.skip_empty"
_OR_TEACHER = ", or add llm_clients.teacher to answer them"
_RATED, _WORKING = "clawloop.ratings", "clawloop.working"
_READS_PAST_WORKING = ("number", "choice", "label")
NO_CELL, WITHHELD = "with no usable input or answer", "whose class is withheld (-1)"
IF_RATED = "to learn from bad answers too, use grader: judge, or env_type: traces"
IF_NO_RATING = "If that is no rating, set rating_key: false"

log = logging.getLogger(__name__)


def load_tasks(config: DatasetConfig, grader: Grader, *, has_teacher: bool = False) -> Iterator[Task]:
    """Yield a task for each row. Reads nothing until the first is asked for."""
    maker = TaskMaker(config, grader, may_lack_answer=has_teacher and not config.skip_empty)
    tasks = maker.tasks()
    for why, count in maker.left_out.items():
        if why != WITHHELD:  # `read_tasks` says that itself
            advice = "" if why == NO_CELL else f"; {IF_RATED}. {IF_NO_RATING}"
            log.warning(
                "Left out %s %s, such as %s%s.", counted(count, "row"), why, maker.examples[why], advice
            )
    yield from tasks


@dataclass
class Span:
    """The rows that were read from one file or sheet."""

    first: str
    last: str = ""
    rows: int = 0


@dataclass
class TaskMaker:
    config: DatasetConfig
    grader: Grader
    may_lack_answer: bool = False
    """Whether a row may have no answer, and take the teacher's."""
    sources: dict[str, Span] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    """The number of rows that gave no task, by the reason."""
    examples: dict[str, str] = field(default_factory=dict)
    """The first row that was left out for each reason."""
    _seen: set[str] = field(default_factory=set)
    """The named columns that some row has. One that no row has is misspelt, not empty."""
    _first_empty: EmptyCell | None = None
    _first_row: Row | None = None

    def tasks(self) -> list[Task]:
        config = self.config
        tasks = read_tasks(config.source(config.columns), config, config.columns, self._task, self._count)
        self._check_columns(tasks)
        tasks = list(self._without_bad_answers(tasks))
        if not tasks and self.left_out:
            raise ConfigError(f"env_config: every row is one {next(iter(self.left_out))}; {IF_RATED}")
        graded = {
            task.id: task
            for task in self.grader.prepare([t for t in tasks if EXPECTS_CALL not in t.metadata])
        }
        return [self._with_reply(graded[task.id]) if task.id in graded else task for task in tasks]

    def _with_reply(self, task: Task) -> Task:
        """Return the task with the reply that it shows as an example, which keeps any worked solution."""
        if working := task.metadata.pop(_WORKING, None):
            return replace(task, reply=f"{working}\nAnswer: {self.grader.right_reply(task)}")
        return task if task.awaits_answer else self.grader.with_reply(task)

    def _count(self, row: Row) -> None:
        source, _, place = row.where.rpartition(", ")
        span = self.sources.get(source) or self.sources.setdefault(source, Span(place))
        span.last, span.rows = place, span.rows + 1
        self._first_row = self._first_row or row
        if row.unlabelled:
            self._leave_out(WITHHELD, row.where)

    def _leave_out(self, why: str, where: str) -> None:
        self.left_out[why] += 1
        self.examples.setdefault(why, where)

    def _task(self, row: Row) -> Task | None:
        named = (*self.config.defaults, *self.config.answer_columns, self.config.rating_key)
        self._seen.update(
            column for column in named if column and column not in self._seen and row.has(column)
        )
        try:
            return _task(
                self.config, self.grader, row.with_defaults(self.config.defaults), self.may_lack_answer
            )
        except EmptyCell as error:
            if not self.config.skip_empty:
                teacher = _OR_TEACHER * (error.key == "answer_key")
                raise ConfigError(f"{error} ({_IF_MEANT}{teacher})") from None
            self._first_empty = self._first_empty or error
            self._leave_out(NO_CELL, row.where)
            return None

    def _check_columns(self, tasks: list[Task]) -> None:
        if self._first_empty and not tasks:
            raise self._first_empty
        config, named = self.config, [(self.config.rating_key or "", "rating_key")]
        may_be_blank = isinstance(config.answer_key, list) or any(task.awaits_answer for task in tasks)
        if may_be_blank and config.answer_key != DatasetConfig.model_fields["answer_key"].default:
            named += [(column, "answer_key") for column in config.answer_columns]
        for column, key in named:
            if column and column not in self._seen and self._first_row:
                self._first_row.require(column, key)
        if unknown := [column for column in config.defaults if column not in self._seen]:
            raise ConfigError(f"env_config.defaults: no row has the column {unknown[0]!r}; check its name")

    def _without_bad_answers(self, tasks: list[Task]) -> Iterator[Task]:
        """Yield the tasks, none with a badly rated answer. A judge is shown that, as one to avoid."""
        noted = [task.metadata.pop(_RATED, ({}, "")) for task in tasks]
        answers = [Rated(task.answer, ratings) for task, (ratings, _) in zip(tasks, noted, strict=True)]
        verdicts = bad_ratings(answers, is_named=bool(self.config.rating_key))
        for task, (ratings, where), bad in zip(tasks, noted, verdicts, strict=True):
            if not bad:
                if ratings and self.config.needs_answer and EXPECTS_CALL not in task.metadata:
                    Row({}, where).check(self.grader.check_answer, task.answer)
                yield task
            elif self.config.grader == "judge" and EXPECTS_CALL not in task.metadata:
                yield replace(task, answer=None, metadata=task.metadata | {BAD_ANSWER: as_text(task.answer)})
            else:
                self._leave_out(f"whose {bad!r} marks its answer as bad", where)


def _task(config: DatasetConfig, grader: Grader, row: Row, may_lack_answer: bool) -> Task:
    images, chat = _images(config, row), config.chat_in(row)
    prompt = _text(config, row, may_be_blank=bool(images)) if chat is None else _asked(config, row, chat)
    answer, ratings = config.answer_in(row, chat)
    lacks_answer = answer is None and config.needs_answer
    if lacks_answer and not may_lack_answer:
        _required(row, config.answer_columns[0], "answer_key")
        raise EmptyCell(f"{row.where}: its answer is empty; fill it in or delete the row")
    if config.options_key:
        options = options_of(row, config.options_key)
        prompt = _extended(prompt, str(options))
        answer = None if answer is None else options.letters_of(answer, config.first_index, row)
    if images:
        prompt = _with_images(prompt, images)
    is_call = isinstance(answer, Calls)
    if config.needs_answer and not lacks_answer:
        _refuse_leak(config, row)
        if not (is_call or ratings):  # a rated answer is checked once it is known to be good
            row.check(grader.check_answer, answer)
    marks = {
        MODEL_LABELLED: lacks_answer,
        EXPECTS_CALL: is_call,
        TOOLS_KEY: chat and tools_of(row),
        BAD_ANSWER: config.grader == "judge" and _rejected(row),
        _RATED: ratings and (ratings, row.where),
        _WORKING: not (lacks_answer or is_call) and _working(config, row, chat),
    }
    return Task(
        id="",
        input=prompt,
        answer=dict(answer) if is_call else answer,
        metadata=_other_columns(config, row) | {key: mark for key, mark in marks.items() if mark},
        split=_split(row, config.split_key),
        group=_label(row, config.group_by, "group_by"),
        category=_label(row, config.stratify_by, "stratify_by"),
    )


def _working(config: DatasetConfig, row: Row, chat: list[Message] | None) -> str:
    """Return what comes before `answer_after`, if the grader can read an answer that follows it."""
    if not (config.answer_after and config.grader in _READS_PAST_WORKING):
        return ""
    whole = config.model_copy(update={"answer_after": None}).answer_in(row, chat).answer
    return without_calculator_notes(as_text(whole).rpartition(config.answer_after)[0]).strip()


def _asked(config: DatasetConfig, row: Row, chat: list[Message]) -> list[Message]:
    """Return a chat without its closing reply, which the agent must not see."""
    asked = chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat
    if not any(message["role"] == "user" for message in asked):
        raise EmptyCell(
            f"{row.where}: {config.input_key!r} must be chat messages, at least one of them the user's"
        )
    return list(asked)


def _rejected(row: Row) -> str:
    """Return the answer that lost, in a row of preferences."""
    cell = row.get("rejected") or row.get("rejected_response") or row.get("non_preferred_output")
    reply = reply_in(transcript_in(cell) or cell)
    return as_text(answer_of(reply) if reply else cell)


def _required(row: Row, column: str, key: str) -> Any:
    try:
        return row.require(column, key)
    except ConfigError as error:
        empty = EmptyCell(*error.problems)
        empty.key = key
        raise empty from None


def _refuse_leak(config: DatasetConfig, row: Row) -> None:
    """Raise if an input column contains a nested answer field."""
    for answer, column in product(config.answer_columns, config.input_columns):
        if (
            "." in answer
            and row.find(answer) is None
            and fold_name(answer).startswith(f"{fold_name(column)}.")
        ):
            raise row.error(f"the input {column!r} holds the answer {answer!r}; name a field of it")


def _other_columns(config: DatasetConfig, row: Row) -> dict[str, Any]:
    inputs = [] if config.input_template else [config.input_key]
    kept_elsewhere = set(map(row.find, [*config.answer_columns, *inputs, *config.image_key]))
    return {
        name: value
        for name, value in row.values.items()
        if name not in kept_elsewhere and not isinstance(value, InlineImage)
    }


def _images(config: DatasetConfig, row: Row) -> list[str]:
    urls = []
    for column in config.image_key:
        cell = row.require(column, "image_key", allow_blank=True)
        try:
            urls += [
                image_url(each, row.folder) for each in (cell if isinstance(cell, list) else [cell]) if each
            ]
        except ConfigError as error:
            raise row.error(f"{column!r}: {error}") from None
    return urls


def _extended(prompt: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}".strip()
    return _with_parts(prompt, [{"type": "text", "text": text}])


def _with_images(prompt: str | list[Message], urls: list[str]) -> list[Message]:
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return _with_parts(chat, [{"type": "image_url", "image_url": {"url": url}} for url in urls])


def _with_parts(chat: list[Message], parts: list[dict[str, Any]]) -> list[Message]:
    """Return the chat with `parts` added to the user's last message."""
    last = max(n for n, message in enumerate(chat) if message["role"] == "user")
    content = chat[last].get("content") or []
    own = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*chat[:last], chat[last] | {"content": own + parts}, *chat[last + 1 :]]


def _text(config: DatasetConfig, row: Row, *, may_be_blank: bool) -> str:
    for column in config.input_columns:
        if isinstance(row.get(column), InlineImage):
            raise row.error(f"{column!r} holds an image; name it in env_config.image_key instead")
    if config.input_template:
        cells = {c: as_text(row.require(c, "input_template", allow_blank=True)) for c in config.input_columns}
        if not (any(cells.values()) or may_be_blank):
            raise EmptyCell(
                f"{row.where}: every column of input_template is empty; fill one in or delete the row"
            )
        # One pass, so braces in a row's own text are never read as fields.
        return TEMPLATE_FIELD.sub(lambda field: field[1] or cells[field[2]], config.input_template)
    if may_be_blank and row.get(config.input_key) is None:
        is_default = config.input_key == DatasetConfig.model_fields["input_key"].default
        return "" if is_default else as_text(row.require(config.input_key, "input_key", allow_blank=True))
    return as_text(_required(row, config.input_key, "input_key"))


def _split(row: Row, column: str | None) -> Split | None:
    if (name := _label(row, column, "split_key")) and name not in SPLIT_NAMES:
        raise row.error(f"{column!r} is {name!r}; write train, val or test, or leave it blank")
    return SPLIT_NAMES.get(name or "")


def _label(row: Row, column: str | None, key: str) -> str | None:
    """Return a row's group, category or split name, or None for a blank cell."""
    return column and (fold(as_text(row.require(column, key, allow_blank=True))) or None)


async def as_label(grader: Grader, task: Task, reply: Reply, *, is_mock: bool) -> Outcome:
    """Return a success that holds the teacher's answer. Raises unless the reply gives one whole answer."""
    if reply.finish_reason == "length":
        raise EpisodeError("the teacher's answer was cut off; raise llm_clients.teacher.max_tokens")
    if reply.finish_reason == "content_filter":
        raise EpisodeError("the teacher refused to answer")
    text = grader.mock_reply(task) if is_mock else reply.content
    try:
        read = partial(grader.answer_in, task, text)
        answer = storable(await in_thread(read) if grader.is_slow_on(text) else read())
        grader.check_answer(answer)
    except (NoAnswer, ValueError, RecursionError) as reason:
        if not is_mock:
            said = repr(shorten(text, 80))
            why = f" ({reason})" if isinstance(reason, NoAnswer) else ""
            raise EpisodeError(
                f"the teacher's reply {said} gives no answer that the grader takes{why}"
            ) from None
        answer = text  # no mock can match every pattern
    # Graded for its metrics, like the label that it chose; a judge would only be paid to agree.
    metrics = {} if grader.roles else (await grader.grade(replace(task, answer=answer), text, False)).metrics
    return Outcome(FULL_REWARD, CORRECT, metrics | {TEACHER_ANSWER: answer})
