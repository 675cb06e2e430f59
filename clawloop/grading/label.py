"""The `label` and `choice` graders, and finding labels and option letters in a text."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

import regex  # unlike `re`, it knows scripts and combining marks

from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import shorten, text_of
from clawloop.core.stats import grouped
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text
from clawloop.grading.answers import Mention, only
from clawloop.grading.base import (
    LABELS_KEY,
    Grader,
    accepted,
    caseless,
    fold,
    messages_of,
    verdict,
    with_metadata,
)
from clawloop.grading.metrics import CHOSEN_LABEL, EXPECTED_LABEL
from clawloop.grading.numerals import as_number
from clawloop.grading.selection import MAX_CHARS, choose, normalised, readable

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ALPHANUMERIC = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# A word or number, or one other character. Spaces, Markdown and hyphens inside a name only separate tokens.
_TOKEN = regex.compile(
    rf"{_ALPHANUMERIC}+(?:(?<=\d)[.,]\d+)*|(?<!\w)-(?=\d)|(?<=\w)-(?![\w-])|[^\s_*`\-‐–\ufe0f]", regex.V1
)
_PUNCTUATION = frozenset("?!.,:;/&'\"()[]。")
_PART_BEFORE = re.compile(r"(?:[^\W_]_|\b(?:non|not|un|anti|no)-|\d ?/ ?|\bout of )\Z", re.IGNORECASE)
_PART_AFTER = re.compile(r"_[^\W_]")


class Names:
    """A set of labels. Those that differ only in case, separators and a closing full stop are one label."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = tuple(labels)
        self._by_key = {_key(_tokens(label)): label for label in reversed(self.labels)}
        # Punctuation may be left out, unless it is all that tells two labels apart.
        loose = grouped(
            (_key(token for token in _tokens(spelling) if token not in _PUNCTUATION), label)
            for label in self._by_key.values()
            for spelling in {label, label.replace("&", " and ")}
        )
        self._by_key = {key: own[0] for key, own in loose.items() if key and len(own) == 1} | self._by_key
        self._starts = {key[:n] for key in self._by_key for n in range(len(key))}

    def canonical(self, label: str) -> str | None:
        """Return the set's own spelling of a label."""
        return self._by_key.get(_key(_tokens(label)))

    def find(self, text: str, cut_off: bool = False) -> Iterator[Mention]:
        """Yield the longest label at each place in a `normalised` text, but no part of a longer name."""
        tokens, position = [(_key([caseless(each[0])]), *each.span()) for each in _TOKEN.finditer(text)], 0
        while position < len(tokens):
            key, found, start = "", None, tokens[position][1]
            for n in range(position, len(tokens)):
                key, end = key + tokens[n][0], tokens[n][2]
                if key in self._by_key and not _PART_AFTER.match(text, end):
                    found, position = Mention(self._by_key[key], start, end), n
                if key not in self._starts:
                    break
            else:
                found = None if cut_off else found  # it may go on as another label
            if found and not _PART_BEFORE.search(text[max(0, start - 8) : start]):
                yield found
            position += 1


@lru_cache(maxsize=16)
def names_of(labels: tuple[str, ...]) -> Names:
    return Names(labels)


def _tokens(label: str) -> list[str]:
    text = normalised(label).strip()
    return [caseless(token) for token in _TOKEN.findall(text.removesuffix(".") or text)]


def _key(tokens: Iterable[str]) -> str:
    """Join tokens, keeping a space after a digit: "1 2" is not "12". Drops the ".0" that pandas adds."""
    return "".join(token.removesuffix(".0") + " " if token[-1].isdigit() else token for token in tokens)


DEFAULT_LAST_LETTER = "J"
"""The last option letter of a question whose options cannot be read."""

_NO_OPTION = "The reply chooses no option."
_ANSWER = re.compile(r"(?:option )?[(\[]?([a-z])(?:[)\].:]{1,2}(?P<text> .+)?)?", re.IGNORECASE | re.DOTALL)
_MARKER = r"[(\[]?([A-Za-z])[)\].:] +"
_OPTION_LISTS = (rf"(?m)^ *{_MARKER}(.*)", rf"(?<!\S){_MARKER}(.*?)(?= \(?[A-Z][).] |\n|\Z)")
_WORD_CHAR = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"  # excludes scripts written without spaces
# Not part of a word, a contraction, an abbreviation, a formula or a unit: I'd, U.S., N/A, C++, f(a), 5 °C.
_LETTER = re.compile(
    rf"""(?<!{_WORD_CHAR})(?<!{_WORD_CHAR}[-'._(^])(?<![°\\])(?<!N/)[A-Za-z]
    (?!{_WORD_CHAR}|[-'_&]{_WORD_CHAR}|\.[A-Za-z]|[+#^]|\(\w\)|\ ?=|(?<=N)/A)""",
    re.VERBOSE,
)
_IS_A_WORD = re.compile(r"(?:[a-z]|[AI]|I,) +(?!(?:is|because|since|or|and|fits)\b)[*`\"]*\w")


class ChoiceGrader(Grader):
    form = "End your reply with `Answer: ` and the option's letter."

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for option in accepted(answer):
            if not _ANSWER.fullmatch(normalised(option)):
                raise ValueError(
                    f"the answer {shorten(option, 60)!r} is not a letter like B or (B); "
                    "give the option's letter, or use grader: label"
                )

    def answer_in(self, task: Task, reply: str) -> str:
        return only(_chosen_for(task, reply, (), cut_off=False), _NO_OPTION)

    def mock_reply(self, task: Task) -> str:
        return "A"

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        answers = (_ANSWER.fullmatch(normalised(answer)) for answer in accepted(task.answer))
        expected = {answer[1].upper() for answer in answers if answer}
        chosen = _chosen_for(task, reply, expected, cut_off)
        letter = min(chosen) if chosen and chosen <= expected else only(chosen, _NO_OPTION)
        return verdict(letter in expected, f"The reply chose {letter}.")


def as_letter(answer: str) -> str | None:
    """Return the capital letter, if the answer is nothing more."""
    match = _ANSWER.fullmatch(normalised(answer))
    return match[1].upper() if match and match["text"] is None and match[1].isascii() else None


def _chosen_for(task: Task, reply: str, expected: Collection[str], cut_off: bool) -> frozenset[str]:
    """Return the options chosen by letter, or else by text. Letters within "Both A and B" do not count."""
    options, text = _options(text_of(messages_of(task)[-1])), readable(reply)
    letters = ascii_uppercase[: ascii_uppercase.find(max([*(options or DEFAULT_LAST_LETTER), *expected])) + 1]
    by_text = {option: letter for letter, option in options.items() if option and not as_letter(option)}
    quoted = [Mention(by_text[name], start, end) for name, start, end in Names(by_text).find(text, cut_off)]
    inside = {position for _, start, end in quoted for position in range(start, end)}
    lettered = [mention for mention in find_letters(text, letters) if mention.start not in inside]
    ends = {(name, start - gap): end for name, start, end in quoted for gap in (1, 2)}  # "B) Paris" is one
    lettered = [each._replace(end=ends.get((each.name, each.end), each.end)) for each in lettered]
    return choose(text, lettered or quoted, cut_off)


def _options(question: str) -> dict[str, str]:
    """Return the first line of each option's text, by its letter."""
    for pattern in _OPTION_LISTS:
        texts = {a.upper(): text for a, text in re.findall(pattern, normalised(question[-MAX_CHARS:]))}
        if len(letters := list(takewhile(texts.__contains__, ascii_uppercase))) > 1:
            return {letter: texts[letter].strip(" ,;") for letter in letters}
    return {}


def find_letters(text: str, letters: Collection[str]) -> list[Mention]:
    """Return the option letters in a text. The A of "A seems right" is one only if there is no other."""
    found = [Mention(m[0].upper(), *m.span()) for m in _LETTER.finditer(text) if m[0].upper() in letters]
    certain = [each for each in found if not _IS_A_WORD.match(text, each.start)]
    return certain or [each for each in found if text[each.start] == "A"]


MAX_LABELS = 1_000
"""The most labels taken from a file, since each task stores them. `labels` may list any number."""
MAX_GUESSED_LABELS = 100
_NO_LABEL = "The reply chooses none of the labels."


@dataclass
class LabelGrader(Grader):
    form = "End your reply with `Answer: ` and the label."
    labels: Sequence[str] = ()

    def labels_in(self, answer: Any) -> list[str]:
        return accepted(answer)

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for label in accepted(answer) if self.labels else ():
            if label not in self.labels and names_of(tuple(self.labels)).canonical(label) is None:
                hint = did_you_mean(label, self.labels)
                raise ValueError(f"the answer {shorten(label, 60)!r} is not in env_config.labels; {hint}")

    def prepare(self, tasks: list[Task]) -> list[Task]:
        if self.labels:
            return tasks
        answers = (task.answer for task in tasks if not task.awaits_answer)
        labels = sorted({label.strip() for answer in answers for label in self.labels_in(answer)})
        if len(labels) < 2 and any(task.awaits_answer for task in tasks):
            raise ConfigError("env_config.labels: too few rows have an answer to tell the labels; list them")
        if len(labels) > MAX_LABELS:
            raise ConfigError(
                f"env_config.grader: label takes up to {MAX_LABELS:,} labels from a file, and this one has "
                f"{len(labels):,}; list them in env_config.labels, or use grader: contains for free text"
            )
        return with_metadata(tasks, LABELS_KEY, labels)

    def names_for(self, task: Task) -> Names:
        """Return the labels, with any of the task's answers that they lack."""
        names = names_of(tuple(self.labels or task.metadata.get(LABELS_KEY, ())))
        own = [] if task.answer is None else self.labels_in(task.answer)
        return names_of((*names.labels, *(label for label in own if names.canonical(label) is None)))

    def expected(self, task: Task) -> list[str]:
        """Return the task's answers in the labels' spelling."""
        names = self.names_for(task)
        return [names.canonical(label) or label for label in self.labels_in(task.answer)]

    def answer_in(self, task: Task, reply: str) -> str:
        return only(_chosen_labels(reply, self.names_for(task), cut_off=False), _NO_LABEL)

    def mock_reply(self, task: Task) -> str:
        return self.names_for(task).labels[0]

    def metrics_for_no_answer(self, task: Task) -> dict[str, Any]:
        return {EXPECTED_LABEL: self.expected(task)[0], CHOSEN_LABEL: None}

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        expected, chosen = self.expected(task), _chosen_labels(reply, self.names_for(task), cut_off)
        label = min(chosen) if chosen and chosen <= set(expected) else only(chosen, _NO_LABEL)
        metrics = {EXPECTED_LABEL: label if label in expected else expected[0], CHOSEN_LABEL: label}
        return replace(verdict(label in expected, f"The reply chose {shorten(label, 100)}."), metrics=metrics)


def _chosen_labels(reply: str, names: Names, cut_off: bool) -> frozenset[str]:
    text = readable(reply)
    if not cut_off and (whole := names.canonical(text)):
        return frozenset([whole])
    mentions = names.find(text, cut_off)
    if all(map(as_letter, names.labels)):
        by_letter = {as_letter(label) or "": names.canonical(label) or label for label in names.labels}
        mentions = (each._replace(name=by_letter[each.name]) for each in find_letters(text, by_letter))
    return choose(text, mentions, cut_off)


def guess_labels(tasks: Sequence[Task]) -> list[str]:
    """Return the distinct answers if a few recur, as labels do. Skips numbers, which reasoning is full of."""
    labels = sorted({as_text(task.answer).strip() for task in tasks if isinstance(task.answer, str | bool)})
    labels = list({fold(label): label for label in labels}.values())
    if len(labels) > min(MAX_GUESSED_LABELS, len(tasks) / 2):
        return []
    labels = [label for label in labels if as_number(label) is None]
    return labels if len(labels) > 1 else []
