"""Telling when an edit quotes one person's row. A rule is sent with everyone's requests, and exported."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from clawloop.agent.examples import texts_in
from clawloop.core.episode import Episode
from clawloop.core.messages import UNSPACED
from clawloop.core.sensitive import Detail, credential_spans, details_in
from clawloop.core.stats import grouped
from clawloop.core.task import Task

MAX_ROWS = 5000
"""This many tasks are enough to tell common words from one row's."""
COPIED_BYTES = 50
"""From this length on, about ten words, a phrase in common is a copy."""

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_CAPITALISED = r"[A-ZÀ-ÞĀ-ſΑ-ΩА-Я](?:['’][A-Z])?[^\W\d_]*[^\W\d_A-Z]\b"
_FULL_NAME = re.compile(
    rf"(?:\b(?:the|an?|my|your) (?:{_CAPITALISED} ?)+)"
    rf"|\b({_CAPITALISED}(?:[ -](?:[A-Z]\.? )?{_CAPITALISED})+)"
)
"""Capitalised words in a row are the group. After an article they name a thing."""
_INTRODUCED = re.compile(
    rf"""\b(?:(?i:my[ ]name(?:[ ]is|['’]s)|i[ ]am|i['’]m|this[ ]is|dear|(?:mr|mrs|ms|dr)\.?
            |my[ ](?:wife|husband|partner|son|daughter|mother|father|colleague|friend),?)[ ]
        |(?i:regards|sincerely|thanks|thank[ ]you|cheers|best),\s{{1,4}}
        |(?i:(?:first|last|full|sur|customer)[ _]?name|^name|^from|customer)[\\"]*:[ \\"]*
    )({_CAPITALISED}(?:[ -]{_CAPITALISED}){{0,2}})""",
    re.VERBOSE | re.MULTILINE,
)
_SAYS_NAME = re.compile(r"(?i)\bmy name is ([^\W\d_]{3,})")
_ID = re.compile(r"\b[^\W\d_]*\d{6,}\w*")


class Row(NamedTuple):
    typed: str
    """By the user."""
    looked_up: str
    """By the agent's tools."""
    taught: str
    """Its answer and feedback."""


class Rows:
    """The rows that a reflection read, beside the others, which show what is common knowledge."""

    def __init__(self, read: Sequence[Episode], tasks: Sequence[Task], own_texts: Iterable[str]) -> None:
        self._episodes, self._tasks, self._own = read, tasks, "\n".join(own_texts)

    def quoted_in(self, text: str) -> str | None:
        """Return the kind of thing that `text` takes from one row, or None if it takes nothing."""
        typed = "\n".join(f"{row.typed}\n{row.looked_up}" for row in self._read)
        endings = (each.key[-4:] for each in details_in(typed) if each.kind in ("card", "iban", "account"))
        has_ending = any(self._is_one_rows(f" {each} ", _plain(text)) for each in endings)
        if has_ending or any(map(self._is_private, details_in(text))):
            return "an address, or a phone, card or account number"
        keys = (text[start:end] for start, end in credential_spans(text))
        if any(key in typed and key not in self._own for key in keys):
            return "a key or password"
        if any(self._quotes_name(text, name) for name in self._names):
            return "a name"
        ids = (_plain(each) for each in _ID.findall(text) if len(set(each)) > 3)  # not 1000000
        if any(self._is_one_rows(each, _plain(typed)) for each in ids):
            return "an id"
        return "a sentence" if any(self._is_one_rows(each, self._typed) for each in _phrases(text)) else None

    def _is_private(self, detail: Detail) -> bool:
        """The operator's own details are in their texts, or in the answers of rows that did not give them."""

        def holds(text: str) -> bool:
            return _plain(detail.key).replace(" ", "") in _plain(text).replace(" ", "")

        if holds(self._own) or detail.is_role_address:
            return False
        taught = sum(holds(row.taught) and not holds(row.typed + row.looked_up) for row in self._all)
        return taught < 2 and any(holds("\n".join(row)) for row in self._read)

    def _quotes_name(self, text: str, name: str) -> bool:
        """Whether `text` has the name or a part of it, and it is a person's: no label's or product's."""
        words, is_introduced = _plain(name).split(), self._names[name]
        is_whole = _plain(name) in _plain(text)
        capitalised = {word.casefold() for word in _WORD.findall(text) if word[0].isupper()}
        parts = capitalised.intersection(words if is_introduced else words[1:])  # the first may be any word
        if not (is_whole or (parts and not self._ordinary.issuperset(parts))):
            return False
        if all(f" {word} " in self._public for word in (words if is_whole else parts)):
            return False
        is_odd = self._ordinary.isdisjoint(words)
        if is_introduced:  # one person may write often, and a name may be a word
            return (is_odd and len(words) > 1) or self._count(_plain(name)) < 3
        return is_odd and self._count(_plain(name)) < 2

    def _is_one_rows(self, phrase: str, among: str) -> bool:
        return phrase in among and phrase not in self._public and self._count(phrase) < 2

    def _count(self, phrase: str) -> int:
        return sum(phrase in text for text in self._plain_rows)

    @cached_property
    def _names(self) -> dict[str, bool]:
        """Each possible name in the rows that were read, and whether it is introduced as one."""
        typed, whole = "\n".join(row.typed for row in self._read), "\n".join(map("\n".join, self._read))
        names: dict[str, bool] = {}
        for run in filter(None, _FULL_NAME.findall(typed)):  # it may start with a sentence's first word
            words = run.split()
            names |= dict.fromkeys([run, *map(" ".join, pairwise(words))], False)
        return names | dict.fromkeys([*_SAYS_NAME.findall(whole), *_INTRODUCED.findall(whole)], True)

    @cached_property
    def _typed(self) -> str:
        return "\n".join(_plain(row.typed) for row in self._read)

    @cached_property
    def _public(self) -> str:
        """The operator's texts, and the labels: short answers that recur, or share no word with their row."""
        tasks = grouped((_plain(_text(task.answer)), task) for task in self._tasks[:MAX_ROWS])
        labels = (
            answer
            for answer, (first, *others) in tasks.items()
            if len(answer) < COPIED_BYTES
            and (
                any(each.input != first.input for each in others)
                or set(answer.split()).isdisjoint(_plain(_text(first.input)).split())
            )
        )
        return "\n".join([_plain(self._own), *labels])

    @cached_property
    def _ordinary(self) -> set[str]:
        """The words that the operator, or several users, wrote without a capital."""
        counts = Counter(word for row in self._all for word in {*_words_outside_addresses(row.typed)})
        return {word for word, count in counts.items() if count > 1} | {*_words_outside_addresses(self._own)}

    @cached_property
    def _plain_rows(self) -> list[str]:
        return [_plain(f"{row.typed}\n{row.looked_up}") for row in self._all]

    @cached_property
    def _read(self) -> list[Row]:
        return [*map(_row_of, self._episodes)]

    @cached_property
    def _all(self) -> list[Row]:
        """One for each group, since the turns of a conversation are one person's, and none twice."""
        read = {episode.task_id: row for episode, row in zip(self._episodes, self._read, strict=True)}
        groups: dict[str, list[Row]] = {}
        for task in self._tasks[:MAX_ROWS]:
            row = read.pop(task.id, None) or Row(_text(task.input), "", "")
            taught = f"{row.taught}\n{_text(task.answer)}"
            groups.setdefault(task.group or task.id, []).append(row._replace(taught=taught))
        joined = (Row(*map("\n".join, zip(*rows, strict=True))) for rows in groups.values())
        return [*{row.typed: row for row in (*read.values(), *joined)}.values()]


def _row_of(episode: Episode) -> Row:
    def said_by(role: str) -> str:
        return _text([message for message in episode.messages if message.get("role") == role])

    return Row(said_by("user"), said_by("tool"), episode.feedback)


def _text(value: Any) -> str:
    return "\n".join(texts_in(value))


def _plain(text: str) -> str:
    """Return the words in lower case, each between spaces, so that `in` matches whole words."""
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _words_outside_addresses(text: str) -> Iterator[str]:
    return (word for piece in text.split() if "@" not in piece for word in _WORD.findall(piece))


def _phrases(text: str) -> Iterator[str]:
    """Yield the shortest run of words from each word on that is long enough to be a copy."""
    words = _plain(text).split()
    for start in range(len(words)):
        lengths = accumulate(len(word.encode()) + 1 for word in words[start:])
        if end := next((n for n, length in enumerate(lengths, start + 1) if length > COPIED_BYTES), None):
            yield f" {' '.join(words[start:end])} "
