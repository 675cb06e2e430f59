"""Looking at a dataset to tell what each column is for. `clawloop init dataset --from` uses it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from clawloop.core.errors import ConfigError
from clawloop.data.columns import SAMPLE_ROWS, Column
from clawloop.data.images import InlineImage
from clawloop.data.rows import SPLIT_NAMES, Row, flattened
from clawloop.envs.dataset.options import options_of

INPUT_NAMES = (
    *("messages", "question", "prompt", "input", "instruction", "problem", "query", "text", "sentence"),
    *("utterance", "message", "review", "content", "body", "stem"),
)
CONTEXT_NAMES = (
    *("title", "subject", "context", "passage", "article", "document", "premise", "hypothesis"),
    *("sentence1", "sentence2", "question1", "question2", "instruction", "input"),
)
ANSWER_NAMES = (
    *("answer", "answerkey", "correctanswer", "finalanswer", "labeltext", "labelname", "label", "target"),
    *("expected", "expectedoutput", "groundtruth", "gold", "correct", "output", "completion", "response"),
    *("answers", "labels", "intent", "category", "class", "sentiment", "solution"),
)

_IMAGE = re.compile(r"data:image/|[^\n]{1,1000}\.(png|jpe?g|gif|webp)(\?\S*)?$", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|idx|index|uuid|unnamed: \d+)", re.IGNORECASE)
_OPTION = re.compile(r"(?:option|choice|answer|ending|op|sol)?([a-j]|\d)")


class Survey:
    """Each guess is made in turn, from the columns that the earlier ones left."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self._free = _columns(rows)
        self.split = self._take(
            c for c in self._free if c.key in ("split", "set", "partition") and _names_splits(c)
        )
        self.images = [column for column in self._free if _holds_images(column) and "." not in column.name]
        self._drop(self.images)
        self.options = self._options()
        self._drop(self.options)
        self.answer = self._named(ANSWER_NAMES)
        self.input = self._named(INPUT_NAMES) or (None if self.images else self._longest())
        if self.input is None and not self.images:
            names = ", ".join(map(repr, rows[0].values))
            raise ConfigError(f"{rows[0].where}: none of {names} looks like an input; call one `question`")
        self.context = self._context()
        if self.answer is None and not (self.input and self.input.is_chat):
            self.answer = self._likeliest_answer()

    @property
    def unused(self) -> list[str]:
        return [column.name for column in self._free if "." not in column.name]

    def _take(self, candidates: Iterable[Column]) -> Column | None:
        if column := next(iter(candidates), None):
            self._drop([column])
        return column

    def _drop(self, columns: list[Column]) -> None:
        """With each goes what holds it, and what it holds."""
        for gone in (f"{column.name}." for column in columns):
            self._free = [
                c for c in self._free if not (gone.startswith(f"{c.name}.") or f"{c.name}.".startswith(gone))
            ]

    def _named(self, names: tuple[str, ...]) -> Column | None:
        known = [column for column in self._free if column.key in names]
        known.sort(key=lambda c: ("." in c.name, names.index(c.key)))
        if known and (text := next((c for c in self._free if c.name == f"{known[0].name}.text"), None)):
            return self._take([text])  # SQuAD's answers.text
        return self._take(known)

    def _longest(self) -> Column | None:
        texts = [
            c for c in self._free if not isinstance(c.values[0], dict) and not _IDENTIFIER.fullmatch(c.name)
        ]
        return self._take(sorted(texts, key=lambda column: -column.length))

    def _context(self) -> list[Column]:
        """Other texts that belong in the prompt. A subject with few values is a category instead."""
        if self.input and self.input.is_chat:
            return []
        found = [c for c in self._free if c.key in CONTEXT_NAMES and c.all_are(str) and not c.is_labels]
        found = [column for column in found if "." not in column.name]
        self._drop(found)
        return found

    def _likeliest_answer(self) -> Column | None:
        """An answer most often stands last; a table's labels are likelier than its other columns."""
        rest = [c for c in self._free[::-1] if "." not in c.name and not _IDENTIFIER.fullmatch(c.name)]
        return self._take(sorted(rest, key=lambda c: (not c.is_labels, isinstance(c.values[0], bool))))

    def _options(self) -> list[Column]:
        for column in self._free:
            if column.key in ("choices", "options", "endings", "candidates") and self._lists_options(column):
                return [column]
        marked = {
            found[1]: c
            for c in self._free
            if "." not in c.name and not c.name.isdecimal() and (found := _OPTION.fullmatch(c.key))
        }
        marks = "".join(sorted(marked))
        if len(marks) >= 2 and marks in (
            "abcdefghij"[: len(marks)],
            "0123456789"[: len(marks)],
            "123456789"[: len(marks)],
        ):
            rest = [column for column in self._free if column not in marked.values()]
            return [marked[mark] for mark in marks] if len(rest) >= 2 else []
        return []

    def _lists_options(self, column: Column) -> bool:
        try:
            options_of(self.rows[0], [column.name])
        except ConfigError:
            return False
        return True


def _columns(rows: list[Row]) -> list[Column]:
    """Those that the first rows have, and their nested fields."""
    step = max(1, len(rows) // SAMPLE_ROWS)
    sample = [row.values for row in rows[::step]]
    names = dict.fromkeys(name for values in sample for name in values)
    shared = Counter(name for values in sample for name in flattened(values) if name not in names)
    names |= dict.fromkeys(name for name, count in shared.items() if 2 * count > len(sample))
    columns = (
        Column(name, [v for row in rows if (v := row.get(name)) is not None]) for name in names if name
    )
    return [column for column in columns if column.values]


def _names_splits(column: Column) -> bool:
    return all(text.lower() in SPLIT_NAMES for text in column.counts)


def _holds_images(column: Column) -> bool:
    values = column.values[:SAMPLE_ROWS]
    cells = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return bool(cells) and all(_is_image(cell, column.key) for cell in cells)


def _is_image(cell: Any, key: str) -> bool:
    if isinstance(cell, dict):
        cell = cell.get("path")
    if not isinstance(cell, str):
        return False
    is_named = bool(re.search("image|img|photo|picture", key))
    is_file = _IMAGE.match(cell) and (is_named or " " not in cell)
    return bool(isinstance(cell, InlineImage) or is_file or (is_named and cell.startswith("http")))
