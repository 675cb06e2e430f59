"""Turning the user's rows into tasks, and a teacher's reply into a missing answer."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any

from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.messages import Message, counted, shorten, storable
from clawloop.core.stats import grouped
from clawloop.core.task import FULL_REWARD, MODEL_LABELLED, Outcome, Split, Task
from clawloop.data.rows import SPLIT_NAMES, Row, as_text, fold_name, parsed
from clawloop.data.sources import read_tasks
from clawloop.data.values import InlineImage, image_url
from clawloop.envs.dataset.config import TEMPLATE_FIELD, DatasetConfig
from clawloop.grading.answers import NoAnswer
from clawloop.grading.base import CORRECT, Grader, fold
from clawloop.grading.metrics import TEACHER_ANSWER
from clawloop.llm.protocol import Reply


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: list[str]
    """The name of each option in the row's answer: the file's own label, or else its letter."""

    def __str__(self) -> str:
        return "\n".join(
            f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False) if text
        )

    def letter_of(self, answer: Any, first_index: int | None, row: Row) -> str:
        if (index := self.index_of(answer, first_index)) is None:
            raise row.error(
                f"the answer {shorten(as_text(answer), 60)!r} is none of the {len(self.texts)} options; give "
                "its letter or its text, or set env_config.first_index to the first one's number, 0 or 1"
            )
        return LETTERS[index]

    def index_of(self, answer: Any, first_index: int | None) -> int | None:
        text = fold(as_text(answer))
        if first_index is not None and (number := re.fullmatch(r"(\d{1,2})(\.0)?", text)):
            index = int(number[1]) - first_index
            return index if 0 <= index < len(self.texts) and self.texts[index] else None
        for spelling, names in ((text.strip("()."), self.labels), (text, self.texts)):
            if spelling and spelling in (folded := list(map(fold, names))):
                return index if self.texts[index := folded.index(spelling)] else None
        return None


def options_of(row: Row, columns: list[str]) -> Options:
    cells = [row.require(column, "options_key", allow_blank=True) for column in columns]
    values, labels = (cells, None) if len(columns) > 1 else _listed(cells[0])
    texts = [as_text(value).strip() for value in values]
    if sum(map(bool, texts)) < 2 or len(texts) > len(LETTERS):
        raise row.error(f'options_key must give 2 to {len(LETTERS)} options, like ["red", "blue"]')
    if all(re.match(rf"\(?{letter}[.):]\s*\S", text) for letter, text in zip(LETTERS, texts, strict=False)):
        texts = [re.sub(r"\(?[A-Z][.):]\s*", "", text, count=1) for text in texts]
    return Options(texts, [as_text(label) for label in labels or LETTERS][: len(texts)])


def _listed(cell: Any) -> tuple[list[Any], list[Any] | None]:
    """Return the options in one cell, and their labels if it has any."""
    match parsed(cell):
        case {"text": [*texts], "label": [*labels]}:  # ARC, CommonsenseQA
            return texts, labels
        case dict(by_label):
            return list(by_label.values()), list(by_label)
        case [*items] if items and all(isinstance(item, dict) and "text" in item for item in items):
            labels = [item.get("label", letter) for item, letter in zip(items, LETTERS, strict=False)]
            return [item["text"] for item in items], labels
        case [*texts]:
            return texts, None
    return [], None


_ROLES = ("system", "developer", "user", "assistant", "tool")
_IF_MEANT = "if rows may lack it, set env_config.defaults or env_config.skip_empty"
_OR_TEACHER = ", or add llm_clients.teacher to answer them"
_IF_RATED = "to learn from rated conversations use env_type: traces, or else keep only the good ones"

log = logging.getLogger(__name__)


class EmptyCell(ConfigError):
    """A row has no input, or no answer."""

    key = ""
    """The setting that names the cell's column."""


def load_tasks(config: DatasetConfig, grader: Grader, *, has_teacher: bool = False) -> Iterator[Task]:
    """Yield a task for each row. Reads nothing until the first is asked for."""
    maker = _TaskMaker(config, grader, may_lack_answer=has_teacher and not config.skip_empty)
    tasks = read_tasks(config.source(config.columns), config, config.columns, maker.task)
    maker.report(len(tasks))
    yield from (task if task.awaits_answer else grader.with_reply(task) for task in grader.prepare(tasks))


@dataclass
class _TaskMaker:
    config: DatasetConfig
    grader: Grader
    may_lack_answer: bool
    """Whether a row may have no answer, and take the teacher's."""
    seen: set[str] = field(default_factory=set)
    """The columns of `defaults` that some row has. One that no row has is misspelt, not empty."""
    first_empty: EmptyCell | None = None
    skipped: int = 0
    has_answer_column: bool = False
    unanswered: Row | None = None
    """The first row that takes the teacher's answer."""
    scores: set[tuple[str, float]] = field(default_factory=set)
    """The (name, value) of each rating on the chats' last replies."""

    def task(self, row: Row) -> Task | None:
        self.seen.update(c for c in self.config.defaults if row.has(c))
        try:
            row = row.with_defaults(self.config.defaults)
            task = _task(self.config, self.grader, row, self.scores, self.may_lack_answer)
        except EmptyCell as error:
            if not self.config.skip_empty:
                teacher = _OR_TEACHER * (error.key == "answer_key")
                raise ConfigError(f"{error} ({_IF_MEANT}{teacher})") from None
            self.first_empty, self.skipped = self.first_empty or error, self.skipped + 1
            return None
        self.has_answer_column |= row.has(self.config.answer_key)
        self.unanswered = self.unanswered or (row if task.awaits_answer else None)
        return task

    def report(self, tasks: int) -> None:
        if self.first_empty and not tasks:
            raise self.first_empty
        is_named = self.config.answer_key != DatasetConfig.model_fields["answer_key"].default
        if self.unanswered and is_named and not self.has_answer_column:  # misspelt, not empty
            self.unanswered.require(self.config.answer_key, "answer_key")
        if unknown := [column for column in self.config.defaults if column not in self.seen]:
            raise ConfigError(f"env_config.defaults: no row has the column {unknown[0]!r}; check its name")
        for name, values in grouped(sorted(self.scores)).items():
            if values[0] <= values[-1] / 2:
                raise ConfigError(
                    f"env_config: every chat's last reply would be the right answer, but its {name!r} runs "
                    f"from {values[0]:g} to {values[-1]:g}; {_IF_RATED}"
                )
            if len(values) > 1:
                log.warning(
                    "Every chat's last reply is taken as right, though its %r runs from %g to %g; %s.",
                    *(name, values[0], values[-1], _IF_RATED),
                )
        if self.first_empty:
            first = str(self.first_empty).partition(";")[0]
            log.warning(
                "Left out %s with no input or answer, such as %s.", counted(self.skipped, "row"), first
            )


def _task(
    config: DatasetConfig, grader: Grader, row: Row, scores: set[tuple[str, float]], may_lack_answer: bool
) -> Task:
    images = _images(config, row)
    prompt = _input(config, row, may_be_blank=bool(images))
    answer = config.answer_in(row, prompt)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        # A fine-tuning file ends each chat with the reply to learn, which the agent must not see.
        *prompt, last = prompt
        if row.get(config.answer_key) is None:
            scores.update(_scores_of(row, last))
    lacks_answer = answer is None and config.needs_answer
    if lacks_answer and not may_lack_answer:
        _required(row, config.answer_key, "answer_key")
    if config.options_key:
        options = options_of(row, config.options_key)
        prompt = _extended(prompt, str(options))
        answer = None if answer is None else options.letter_of(answer, config.first_index, row)
    if images:
        prompt = _with_images(prompt, images)
    if config.needs_answer and not lacks_answer:
        _refuse_leak(config, row)
        row.check(grader.check_answer, answer)
    return Task(
        id="",
        input=prompt,
        answer=answer,
        metadata=_other_columns(config, row) | ({MODEL_LABELLED: True} if lacks_answer else {}),
        split=_split(row, config.split_key),
        group=_label(row, config.group_by, "group_by"),
        category=_label(row, config.stratify_by, "stratify_by"),
    )


def _required(row: Row, column: str, key: str) -> Any:
    try:
        return row.require(column, key)
    except ConfigError as error:
        empty = EmptyCell(*error.problems)
        empty.key = key
        raise empty from None


def _scores_of(row: Row, reply: Message) -> Iterator[tuple[str, float]]:
    """Yield the ratings of a reply that serves as the answer. Raises if any of them is negative."""
    # Slow to import, and only chats need them.
    from clawloop.traces.importers.entries import fields_of
    from clawloop.traces.importers.scores import ratings_on
    from clawloop.traces.scales import number_of, thumb_of

    for rating in (each for rated in (row.values, reply) for each in ratings_on(fields_of(rated), None)):
        number = number_of(rating.value)
        if rating.correction or thumb_of(rating.value) == 0 or (number is not None and number <= 0):
            why = f"its {rating.name!r} is {rating.value!r}" if rating.name else "it has a correction"
            raise row.error(f"the chat's last reply would be the right answer, but {why}; {_IF_RATED}")
        if number is not None:
            yield rating.name, number


def _refuse_leak(config: DatasetConfig, row: Row) -> None:
    """Raise if an input column contains the nested answer field."""
    if "." in config.answer_key and row.find(config.answer_key) is None:
        for column in config.input_columns:
            if fold_name(config.answer_key).startswith(f"{fold_name(column)}."):
                raise row.error(
                    f"the input {column!r} holds the answer {config.answer_key!r}; name a field of it"
                )


def _other_columns(config: DatasetConfig, row: Row) -> dict[str, Any]:
    inputs = [] if config.input_template else [config.input_key]
    kept_elsewhere = set(map(row.find, [config.answer_key, *inputs, *config.image_key]))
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


def _input(config: DatasetConfig, row: Row, *, may_be_blank: bool) -> str | list[Message]:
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
    value = _required(row, config.input_key, "input_key")
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(?:role|content)"', value):  # a chat in a CSV cell
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise row.error(f"{config.input_key!r} starts like a chat, but is not valid JSON") from None
    is_chat = isinstance(value, list) and (
        fold(config.input_key) == "messages" or any(isinstance(m, dict) and "role" in m for m in value)
    )
    if not is_chat:
        return as_text(value)
    if not all(map(_is_message, value)) or not any(message["role"] == "user" for message in value):
        raise row.error(
            f'{config.input_key!r} must be chat messages like {{"role": "user", "content": "Hi"}}, '
            "at least one of them the user's"
        )
    return list(value)


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in content)
    return isinstance(content, str) or bool(message.get("tool_calls"))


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
