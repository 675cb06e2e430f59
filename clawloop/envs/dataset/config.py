"""The `env_config` of the `dataset` environment."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from clawloop.config.fields import MAY_CHANGE, InputPath, Text
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Message
from clawloop.data.frames import HUB_NAME, Rows, hub_rows
from clawloop.data.rows import Column, Row, Wanted, as_text, fold_name
from clawloop.data.sources import FileOptions, surveyed_columns
from clawloop.envs.dataset.chats import Calls, answer_of, as_messages, reply_in, transcript_in, turns_in
from clawloop.envs.dataset.ratings import Rated, bad_ratings, rated
from clawloop.grading.config import Choice, GraderConfig, choose_grader

TEMPLATE_FIELD = re.compile(r"\{(\{\w[\w .\-/()?#]*\})\}|\{(\w[\w .\-/()?#]*)\}")
"""A field of `input_template`: `{name}` is a column, `{{name}}` a literal, and other braces are text."""
FLAGS_SET, FLAGS_UNSET = ("1", "1.0", "true", "yes", "x"), ("0", "0.0", "false", "no")


class EmptyCell(ConfigError):
    """A row has no usable input, or no answer. `skip_empty` leaves it out."""

    key = ""
    """The setting that names the cell's column."""


def columns_in(template: str) -> list[str]:
    return [column for _, column in TEMPLATE_FIELD.findall(template) if column]


def _position_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


ColumnName = Annotated[Text, BeforeValidator(_position_as_text, json_schema_input_type=Text | int)]
Columns = Annotated[
    list[ColumnName], BeforeValidator(_as_list, json_schema_input_type=ColumnName | list[ColumnName])
]


_CALLS = Choice("fields", "each answer is a tool call: a reply earns credit for the tool and each argument")


class Surveyed(NamedTuple):
    answers: Column
    """The answers that are text or data, and not known to be bad."""
    choice: Choice
    has_answers: bool


class DatasetConfig(GraderConfig, FileOptions):
    """Where the rows are, which columns matter, and how a reply is graded."""

    path: InputPath | None = None
    """A JSONL, JSON, CSV, Parquet or Excel file, or a folder of them. Or else set hf_dataset or rows."""
    hf_dataset: Text | None = None
    """A dataset on the Hugging Face Hub: owner/name, or owner/name@revision."""
    hf_subset: Text | None = None
    """Which of that dataset's subsets (configurations), if it has several."""
    rows: Annotated[
        Rows | None,
        PlainValidator(Rows.validate),
        WithJsonSchema({"anyOf": [{"type": kind} for kind in ("array", "string", "null")]}),
    ] = None
    """The rows themselves: a list of mappings, or from Python also a DataFrame or a Dataset."""
    input_key: ColumnName = "question"
    """The column that the agent is sent: a text, or a list of chat messages. `a.b` is a nested field."""
    input_template: Text | None = None
    """Replaces input_key with a text over several columns, like "{subject}: {body}"."""
    image_key: Columns = Field(default_factory=list)
    """A column, or several, of images to send with the input: paths, URLs or bytes."""
    options_key: Columns = Field(default_factory=list)
    """For multiple choice: a column that lists the options, or a column for each. They are sent lettered."""
    first_index: Literal[0, 1] | None = None
    """The number of the first option, if answers are given as numbers. Needs options_key."""
    answer_key: ColumnName | Annotated[list[ColumnName], Field(min_length=1)] = "answer"
    """The column with the expected answer. Several are one JSON object, or with `labels` a 0 or 1 each."""
    rating_key: Annotated[Literal[False] | ColumnName | None, MAY_CHANGE] = None
    """A column that rates the answers, or false. Unset, it is found by name. A bad answer is never right."""
    answer_after: Text | None = None
    """A marker, like GSM8K's "####". The answer is what follows its last occurrence in the cell."""
    defaults: dict[ColumnName, JsonValue] = Field(default_factory=dict)
    """The value of a column in rows that leave it out or blank, like {labels: []}."""
    skip_empty: bool = False
    """Leave out rows with no input or no answer, instead of refusing them."""
    split_key: ColumnName | None = None
    """A column that puts each row in train, val or test."""
    group_by: ColumnName | None = None
    """Rows with the same value in this column stay in one split."""
    stratify_by: ColumnName | None = None
    """Stratify the splits by this column: each gets the same mix of its values."""

    @field_validator("input_template")
    @classmethod
    def _names_a_column(cls, template: str | None) -> str | None:
        if template is not None and not columns_in(template):
            raise ValueError('names no column; write each in single braces, like "{subject}: {body}"')
        return template

    @field_validator("hf_dataset")
    @classmethod
    def _is_a_hub_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(HUB_NAME, name):
            raise ValueError("must be owner/name, like openai/gsm8k; for a folder on disk, use path")
        return name

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.rows and self.rows.is_label_only and (self.path or self.hf_dataset):
            self.rows = None  # a stored run, pointed at other data
        if len([source for source in (self.path, self.hf_dataset, self.rows) if source]) != 1:
            raise ValueError("needs one source of rows; set path, hf_dataset or rows, and only that one")
        if self.hf_subset and not self.hf_dataset:
            raise ValueError("hf_subset is only used with hf_dataset; set that, or remove hf_subset")
        if self.first_index is not None and not self.options_key:
            raise ValueError("first_index is only used with options_key; set that, or remove first_index")
        return self

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if self.input_template and self.input_key != type(self).model_fields["input_key"].default:
            raise ValueError("input_key and input_template are both set; keep one")
        sent = set(map(str.casefold, (*self.input_columns, *self.options_key)))
        if self.needs_answer and (
            leaked := [name for name in self.answer_columns if name.casefold() in sent]
        ):
            raise ValueError(f"the input holds the answer column {leaked[0]!r}; take it out")
        return self

    @property
    def input_columns(self) -> list[str]:
        return columns_in(self.input_template) if self.input_template else [self.input_key]

    @property
    def answer_columns(self) -> list[str]:
        return self.answer_key if isinstance(self.answer_key, list) else [self.answer_key]

    @property
    def columns(self) -> list[str]:
        others = filter(None, [self.split_key, self.group_by, self.stratify_by])
        return [*self.input_columns, *self.answer_columns, *self.image_key, *self.options_key, *others]

    def chat_in(self, row: Row) -> list[Message] | None:
        """Return a row's input as messages, with any closing reply, or None if it is no conversation."""
        if self.input_template:
            return None
        cell = row.get(self.input_key)
        try:
            if turns := turns_in(cell) or (
                cell if isinstance(cell, list) and fold_name(self.input_key) == "messages" else None
            ):
                return as_messages(turns, row.get("system"))
        except ValueError as error:
            raise EmptyCell(f"{row.where}: {self.input_key!r} {error}") from None
        return None if any(map(row.has, self.answer_columns)) else transcript_in(cell)

    def answer_in(self, row: Row, chat: list[Message] | None) -> Rated:
        """Return a row's answer, or None, with its ratings. In a fine-tuning file it ends the `chat`."""
        if isinstance(column := self.answer_key, list):
            cells = {name: cell for name in column if (cell := row.get(name)) is not None}
            flagged = [name for name, cell in cells.items() if as_text(cell).lower() in FLAGS_SET]
            return Rated(flagged if self.grader == "labels" else cells, {})
        closing = chat[-1] if chat and chat[-1]["role"] == "assistant" else None
        answer = row.get(column)
        if reply := closing if answer is None else reply_in(answer):
            answer = answer_of(reply)
        if self.answer_after and isinstance(answer, str):
            answer = answer.rpartition(self.answer_after)[2].strip()
        if answer is None or self.rating_key is False or (closing and not reply and not self.rating_key):
            return Rated(answer, {})
        return rated(answer, row, None if reply is closing is not None else column, reply, self.rating_key)

    def survey(self, source: str | Iterable[Row]) -> Surveyed:
        """Read the answers and the inputs, to choose a grader by."""

        def answer(row: Row) -> Rated | None:
            with suppress(EmptyCell):
                return self.answer_in(row.with_defaults(self.defaults), self.chat_in(row))
            return None

        def question(row: Row) -> str:
            return "\n".join(as_text(row.get(column)) for column in self.input_columns)

        found, inputs = surveyed_columns(source, self, self.columns, answer, question)
        answers = [each for each in found if not isinstance(each.answer, Calls | None)]
        verdicts = bad_ratings(answers, is_named=bool(self.rating_key))
        good = [each.answer for each, bad in zip(answers, verdicts, strict=True) if not bad]
        columns = Column(self.answer_columns[0], good), Column(self.input_key, inputs)
        if good or all(each.answer is None for each in found):
            return Surveyed(
                columns[0], choose_grader(*columns, has_options=bool(self.options_key)), bool(good)
            )
        choice = Choice("judge", "no answer is known to be right") if answers else _CALLS
        return Surveyed(columns[0], choice, has_answers=True)

    def choose_grader(self) -> Choice:
        return self.survey(self.source(self.columns)).choice

    def source(self, columns: list[str]) -> str | Iterator[Row]:
        """Return the path of the data, or else the rows themselves."""
        if self.hf_dataset:
            return hub_rows(self.hf_dataset, self.hf_subset, Wanted(columns))
        return self.rows.read(Wanted(columns)) if self.rows else str(self.path)
