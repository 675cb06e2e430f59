"""The options of a multiple-choice row, and the letter of its answer."""

import re
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from clawloop.core.messages import shorten
from clawloop.data.rows import Row, as_text, parsed
from clawloop.grading.base import fold


@dataclass(frozen=True)
class Options:
    texts: list[str]
    labels: list[str]
    """The name of each option in the row's answer: the file's own label, or else its letter."""

    def __str__(self) -> str:
        return "\n".join(
            f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False) if text
        )

    def letters_of(self, answer: Any, first_index: int | None, row: Row) -> str | list[str]:
        """Return the answer's letter, or its letters if it lists several options."""
        several = parsed(answer) if self.index_of(answer, first_index) is None else answer
        if not (isinstance(several, list) and several):
            return self.letter_of(answer, first_index, row)
        letters = [self.letter_of(each, first_index, row) for each in several]
        return letters if len(letters) > 1 else letters[0]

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
