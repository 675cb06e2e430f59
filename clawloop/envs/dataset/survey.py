"""Guessing what each column of a dataset is for."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from clawloop.core.errors import ConfigError
from clawloop.data.rows import SAMPLE_ROWS, SPLIT_NAMES, Column, Row, as_text, flattened, fold_name
from clawloop.data.values import InlineImage
from clawloop.envs.dataset.chats import as_messages, reply_in, transcript_in, turns_in
from clawloop.envs.dataset.config import FLAGS_SET, FLAGS_UNSET, columns_in
from clawloop.envs.dataset.hints import is_hint
from clawloop.envs.dataset.options import options_of
from clawloop.grading.base import fold

INPUT_NAMES = (
    *(
        "messages",
        "conversations",
        "conversation",
        "contents",
        "question",
        "prompt",
        "input",
        "instruction",
        "problem",
        "query",
        "text",
        "sentence",
    ),
    *("utterance", "message", "review", "content", "body", "stem"),
)
CONTEXT_NAMES = (
    *("title", "subject", "context", "passage", "article", "document", "premise", "hypothesis"),
    *("sentence1", "sentence2", "question1", "question2", "instruction", "input", "system"),
)
ANSWER_NAMES = (
    *("answer", "answerkey", "correctanswer", "finalanswer", "labeltext", "labelname", "label", "target"),
    *("expected", "expectedoutput", "groundtruth", "gold", "correct", "output", "completion", "response"),
    *("chosen", "chosenresponse", "preferredoutput", "reply"),
    *("answers", "labels", "tags", "intent", "category", "class", "sentiment", "solution"),
)

_IMAGE = re.compile(r"data:image/|[^\n]{1,1000}\.(png|jpe?g|gif|webp)(\?\S*)?$", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|idx|index|uuid|unnamed: \d+)", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(created|updated|modified).*|timestamp|source|url|annotator|author|notes?|comments?"
)
_NEVER_SENT = (
    "rejected",
    "rejectedresponse",
    "nonpreferredoutput",
    *ANSWER_NAMES[: ANSWER_NAMES.index("chosen")],
)
_AFTER_THE_FACT = re.compile(
    "|".join([*ANSWER_NAMES, "rating|score|stars|predict|confidence|resol|assign|status|outcome|split|fold"])
)
"""Columns that are likely filled in with the answer or after it, and so unknown to a live request."""
_HINT_ROWS = 3_000
_DATE = r"^\d{1,4}([-./])\d\d?\1\d{1,4}\b"
_IN_TEXT = re.compile(r"[\d?.!。？]$")
_NUMBER = r"^-?[\d.,]+$"
_OPTION = re.compile(r"(?:option|choice|answer|ending|op|sol)?([a-j]|\d)")


class Survey:
    """A guess at each column's role. Each is made in turn, from the columns that earlier guesses left."""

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
        self.rivals: list[Column] = []
        """Other columns that may be the answer."""
        self.answer = self._answer_by_name()
        self.input = self._chat() or self._named(INPUT_NAMES) or (None if self.images else self._longest())
        if self.input is None and not self.images:
            names = ", ".join(map(repr, rows[0].values))
            raise ConfigError(f"{rows[0].where}: none of {names} looks like an input; call one `question`")
        self.is_chat = bool(self.input and _is_chat(self.input))
        self.context = [] if self.is_chat else self._context()
        rest = [c for c in self._free if "." not in c.name or c.name in rows[0].values]
        self.flags = [c for c in rest if all(text.lower() in (*FLAGS_SET, *FLAGS_UNSET) for text in c.counts)]
        """Columns of 0 and 1, which together may be a set of labels."""
        self.fields = [c for c in rest if self._is_in_input(c) or not _is_bookkeeping(c)]
        """Columns that together may be the answer, each a field to extract."""
        self.answers = [self.answer] if self.answer else [] if self.is_chat else self._answers_by_content()
        self.answer = self.answers[0] if len(self.answers) == 1 else None
        self.hints = self._hints() if self.answers and self.input and not self.is_chat else []
        """Short columns that say something of the answer, and so belong in the prompt."""
        self._drop(self.hints)

    @property
    def unused(self) -> list[str]:
        return [column.name for column in self._free if "." not in column.name]

    @property
    def other_inputs(self) -> list[Column]:
        """Unused columns of text that is as long as a task's."""
        texts = [c for c in self._free if c.all_are(str) and not c.is_labels and c.key not in _NEVER_SENT]
        return [c for c in texts if c.length > 40 and "." not in c.name and not _is_bookkeeping(c)]

    def _answer_by_name(self) -> Column | None:
        """Return the answer's column, unless a chat holds the answers. In KTO, `label` is a rating."""
        has_reply = any(c.key in ("completion", "response") or _ends_in_reply(c) for c in self._free)
        names = tuple(
            name
            for name in ANSWER_NAMES
            if not (has_reply and any(c.key == name and _is_boolean(c) for c in self._free))
        )
        if whole := [c for c in self._free if c.key in INPUT_NAMES and _ends_in_reply(c)]:
            names = names[: names.index("chosen")]  # beside a whole chat, `category` only describes it
        elif whole := [c for c in self._free if c.key == "chosen" and _ends_in_reply(c)]:
            self._free = [c for c in self._free if c in whole or c.key not in INPUT_NAMES]
            names = ()
        answer = self._named(names)
        self.rivals = [
            c for c in self._free if c.key in ANSWER_NAMES and "." not in c.name and c not in whole
        ]
        return answer

    def _chat(self) -> Column | None:
        chats = [c for c in self._free if _is_chat(c) and c.key not in _NEVER_SENT]
        return self._take(sorted(chats, key=lambda c: (c.key not in INPUT_NAMES, c.key != "chosen")))

    def _answers_by_content(self) -> list[Column]:
        is_sparse = [len(column.values) < 0.8 * len(self.rows) for column in self.fields]
        if len(self.flags) > 1 and len(self.flags) == len(self.fields):
            found = self.flags
        elif sum(map(self._is_in_input, self.fields)) > 1 or (len(self.fields) > 1 and all(is_sparse)):
            found = self.fields
        else:
            found = [column] if (column := self._likeliest_answer()) else []
            self.rivals += [c for c in self.fields if c not in found]
        self._drop(found)
        return found

    def _is_in_input(self, column: Column) -> bool:
        """Whether most of a column's values stand in their rows' inputs, as extracted fields do."""
        if self.input is None or (_IDENTIFIER.fullmatch(column.name) and column.length < 4):
            return False
        pairs = ((row.get(column.name), row.get(self.input.name)) for row in self.rows)
        filled = list(islice(((as_text(a), as_text(b)) for a, b in pairs if a is not None), SAMPLE_ROWS))
        return 2 * sum(cell.casefold() in text.casefold() for cell, text in filled) > len(filled)

    def _take(self, candidates: Iterable[Column]) -> Column | None:
        if column := next(iter(candidates), None):
            self._drop([column])
        return column

    def _drop(self, columns: list[Column]) -> None:
        """Remove these columns from the unused ones, with their parents and nested fields."""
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
        """Return other text columns that belong in the prompt. A subject that recurs is a category."""
        found = [c for c in self._free if c.key in CONTEXT_NAMES and c.all_are(str)]
        found = [c for c in found if not c.is_labels or c.key not in ("title", "subject")]
        found = [column for column in found if "." not in column.name]
        self._drop(found)
        return found

    def _hints(self) -> list[Column]:
        rows = self.rows[:: max(1, len(self.rows) // _HINT_ROWS)]
        cells = [
            {c.name: cell for c in self.answers if (cell := row.get(c.name)) is not None} for row in rows
        ]
        answers = [each.get(self.answer.name) for each in cells] if self.answer else cells
        return [
            c
            for c in self._free
            if "." not in c.name
            and columns_in(f"{{{c.name}}}") == [c.name]
            and not (_is_bookkeeping(c) or _AFTER_THE_FACT.search(c.key))
            and is_hint([row.get(c.name) for row in rows], answers)
        ]

    def _likeliest_answer(self) -> Column | None:
        """Return the likeliest answer column: labels first, and otherwise the last column."""
        rest = [c for c in self._free[::-1] if "." not in c.name and not _IDENTIFIER.fullmatch(c.name)]
        return self._take(
            sorted(
                rest,
                key=lambda c: (
                    _is_bookkeeping(c) or c.all_match(_DATE),
                    not c.is_labels,
                    isinstance(c.values[0], bool),
                ),
            )
        )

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
    """Return the columns of a sample of the rows, and their common nested fields."""
    step = max(1, len(rows) // SAMPLE_ROWS)
    sample = [row.values for row in rows[::step]]
    names = dict.fromkeys(name for values in sample for name in values)
    shared = Counter(name for values in sample for name in flattened(values) if name not in names)
    names |= dict.fromkeys(name for name, count in shared.items() if 2 * count > len(sample))
    columns = (
        Column(name, [v for row in rows if (v := row.get(name)) is not None]) for name in names if name
    )
    return [column for column in columns if column.values]


def _is_bookkeeping(column: Column) -> bool:
    return bool(_IDENTIFIER.fullmatch(column.name) or _BOOKKEEPING.fullmatch(column.key))


def _is_boolean(column: Column) -> bool:
    return column.all_match("(?i)^(true|false)$")


def _is_chat(column: Column) -> bool:
    """Whether it holds conversations in which the user speaks. A lone reply is an answer."""
    for cell in column.values[:5]:
        with suppress(ValueError):
            if any(
                each["role"] == "user" for each in as_messages(turns_in(cell) or transcript_in(cell) or [])
            ):
                return True
    return False


def _ends_in_reply(column: Column) -> bool:
    cells = column.values[:SAMPLE_ROWS]
    return _is_chat(column) and any(reply_in(transcript_in(cell) or cell) for cell in cells)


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


def header_odds(rows: list[Row]) -> int:
    """Return how much more the columns' names look like a header than like a row. Below 0, they are a row."""
    names = list(rows[0].values)
    is_known = any(fold_name(name) in (*INPUT_NAMES, *CONTEXT_NAMES, *ANSWER_NAMES, "id") for name in names)
    odds = 0
    for column in _columns(rows):
        if fold(column.name) in map(fold, column.counts):
            odds -= 2
        elif column.all_match(_NUMBER):
            odds += -1 if re.search(_NUMBER, column.name) else 2
        elif len(column.name.split()) > 3 or (
            _IN_TEXT.search(column.name) and any(map(_IN_TEXT.search, column.counts))
        ):
            odds -= 1 + (len(column.name) > max(20, column.length / 3))
        else:
            odds += column.is_labels or column.length > 4 * len(column.name)
    return max(odds, 0) + 2 if is_known or names == list(map(str, range(len(names)))) else odds
