"""The `label` and `choice` graders, and finding labels and option letters in a text."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

import regex  # unlike `re`, it knows scripts and combining marks

from clawloop.core.errors import ConfigError, did_you_mean
from clawloop.core.messages import shorten, text_of
from clawloop.core.task import Outcome, Task
from clawloop.grading.answers import Mention, NoAnswer
from clawloop.grading.base import Grader, accepted, fold, messages_of, verdict
from clawloop.grading.metrics import CHOSEN_LABEL, EXPECTED_LABEL
from clawloop.grading.numerals import as_number
from clawloop.grading.selection import MAX_CHARS, choose, normalised, only, readable

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ALPHANUMERIC = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
# A word or number, or one other character. Spaces, Markdown and hyphens inside a name only separate tokens.
_TOKEN = regex.compile(
    rf"{_ALPHANUMERIC}+(?:(?<=\d)[.,]\d+)*|(?<!\w)-(?=\d)|(?<=\w)-(?![\w-])|[^\s_*`\-‐–\ufe0f]", regex.V1
)
_PUNCTUATION = frozenset("?!.,:;/&'\"()[]。")
_PREFIX = re.compile(r"\b(?:non|not|un|anti|no)-\Z", re.IGNORECASE)
_ALSO_WORDS = frozenset(["no", "none", "other", "a", "i", "on", "in", "so", "not"])
_RUNS_ON = re.compile(
    r" (?!(?:because|since|as|is|or|and|but|it|he|she|they|there|the|that|this|i|we|you|in|at|for|here|given"
    r"|category|label)\b)\w",
    re.IGNORECASE,
)
_SCALE_BEFORE = re.compile(r"(?:\d ?/ ?|\bout of )\Z")
_VALUE_START = re.compile(r"(?:\A|[\n:])[ *`\"]*\Z")
_ONE_MORE_WORD = re.compile(
    r" (?!(?:fits|applies|matches|\w+ly|maybe|perhaps|here|then|category|label|intent|issue|query)\b)"
    r"[a-z]+[.*`\"]*(?:\n|\Z)",
    re.IGNORECASE,
)
_END = ""


class Names:
    """A set of labels. Those that differ only in case, separators and a closing full stop are one label."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._trie: dict[str, Any] = {}
        tokens = {label: _tokens(label) for label in labels}
        self._canonical = {label: self._add(_key(each), label) for label, each in tokens.items()}
        # Punctuation may be left out, unless it is all that tells two labels apart.
        loose: dict[str, set[str]] = {}
        for label, each in tokens.items():
            for spelling in (each, ["and" if token == "&" else token for token in each]):
                key = _key(token for token in spelling if token not in _PUNCTUATION)
                loose.setdefault(key, set()).add(self._canonical[label])
        for key, owners in loose.items():
            if len(owners) == 1:
                self._add(key, min(owners))

    def canonical(self, label: str) -> str | None:
        """Return the set's own spelling of a label."""
        return self._canonical.get(label) or self._node(_key(_tokens(label)), self._trie).get(_END)

    def find(self, text: str, cut_off: bool = False) -> Iterator[Mention]:
        """Yield the longest label at each place in a `normalised` text, but no part of a longer name."""
        tokens = [(match[0].casefold(), *match.span()) for match in _TOKEN.finditer(text)]
        position = 0
        while position < len(tokens):
            node, found, start = self._trie, None, tokens[position][1]
            for n in range(position, len(tokens)):
                token, _, end = tokens[n]
                if not (node := self._node(_key([token]), node)):
                    break
                if _END in node and _stands_alone(text, Mention(node[_END], start, end)):
                    found, position = Mention(node[_END], start, end), n
            else:
                if cut_off and _leads_to_another(node, found):
                    return
            if found:
                yield found
            position += 1

    def _add(self, key: str, label: str) -> str:
        if not key:
            return label
        node = self._trie
        for char in key:
            node = node.setdefault(char, {})
        return str(node.setdefault(_END, label))

    @staticmethod
    def _node(key: str, node: dict[str, Any]) -> dict[str, Any]:
        for char in key:
            if not (node := node.get(char, {})):
                break
        return node


@lru_cache(maxsize=16)
def names_of(labels: tuple[str, ...]) -> Names:
    return Names(labels)


def _tokens(label: str) -> list[str]:
    text = normalised(label).strip()
    return [token.casefold() for token in _TOKEN.findall(text.removesuffix(".") or text)]


def _key(tokens: Iterable[str]) -> str:
    """Join tokens, keeping a space after a digit: "1 2" is not "12". Drops the ".0" that pandas adds."""
    return "".join(token.removesuffix(".0") + " " if token[-1].isdigit() else token for token in tokens)


def _stands_alone(text: str, mention: Mention) -> bool:
    label, start, end = mention
    name, before, after = text[start:end], text[max(0, start - 8) : start], text[end : end + 40]
    joiner = "[_-]" if "_" in name or "-" in name else "_"  # "Paris-based" still names Paris
    if (
        re.search(rf"[^\W_]{joiner}\Z", before)
        or re.match(rf"{joiner}[^\W_]", after)
        or _PREFIX.search(before)
    ):
        return False
    if (len(name) == 1 and re.search(r"\w'\Z", before)) or (name.isdigit() and _SCALE_BEFORE.search(before)):
        return False
    if "_" in label and " " in name and _VALUE_START.search(before) and _ONE_MORE_WORD.match(after):
        return False  # "Card arrival estimate" spells card_arrival_estimate
    return not (name.lower() in _ALSO_WORDS and (_RUNS_ON.match(after) or re.match(r"['-]\w", after)))


def _leads_to_another(node: dict[str, Any], found: Mention | None) -> bool:
    """Whether the text may have been cut off inside a different label."""
    nodes = [node]
    while nodes and found:
        node = nodes.pop()
        if node.get(_END, found.name) != found.name:
            return True
        nodes += [child for char, child in node.items() if char != _END]
    return False


DEFAULT_LAST_LETTER = "J"
"""The last option letter of a question whose options cannot be read."""

_NO_OPTION = "The reply chooses no option."
_ANSWER = re.compile(r"(?:option )?[(\[]?([a-z])(?:[)\].:]{1,2}(?P<text> .+)?)?", re.IGNORECASE | re.DOTALL)
_OPTION = re.compile(r"(?<!\S)[(\[]?([A-Za-z])[)\].:] +")
_MARKER_BEFORE = re.compile(r"\b[A-Z][).:] \Z")
_WORD_CHAR = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"  # excludes scripts written without spaces
# Not part of a word, a contraction, an abbreviation, a formula or a unit: I'd, U.S., N/A, C++, f(a), 5 °C.
_LETTER = re.compile(
    rf"""(?<!{_WORD_CHAR})(?<!{_WORD_CHAR}[-'._(^])(?<![°\\])(?<!N/)[A-Za-z]
    (?!{_WORD_CHAR}|[-'_&]{_WORD_CHAR}|\.[A-Za-z]|[+#^]|\(\w\)|\ ?=|(?<=N)/A)""",
    re.VERBOSE,
)
_THING_BEFORE = re.compile(
    r"\b(?:vitamin|hepatitis|type|plan|point|figure|table|appendix|phase|group|grade|factor|series)s? \Z",
    re.IGNORECASE,
)
_OPTION_BEFORE = re.compile(r"\b(?:option|choice|letter)s? \W{0,3}\Z", re.IGNORECASE)
_STARTS_CLAUSE = re.compile(r"(?:\A|[\n.!?:)—–\"“]|[\n ]-)[ *_#>]*\Z")
_LEAD_IN = re.compile(
    r"(?:\A|[\n:(\[{>,/]|\b(?:is|be|it's|say|with|choose|pick|or|and|not|answer))[ *_`\"']*\Z", re.IGNORECASE
)
_WORD_AFTER = re.compile(r" +[*_`\"“$]*\w")
_VERB_AFTER = re.compile(
    r" (?:is|isn't|seems|looks|fits|fails|matches|works|gives|says|describes"
    r"|because|since|or|and|nor|but|I)\b"
)
_ARTICLE_CANNOT_PRECEDE = re.compile(
    r" (?:was|has|does|doesn't|would|should|must|can|can't|cannot|could|as)\b"
)


class ChoiceGrader(Grader):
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


def _chosen_for(task: Task, reply: str, expected: Collection[str], cut_off: bool) -> set[str]:
    options = _options(text_of(messages_of(task)[-1]))
    last = max([*(options or DEFAULT_LAST_LETTER), *expected])
    return _chosen(readable(reply), ascii_uppercase[: ascii_uppercase.find(last) + 1], options, cut_off)


def _chosen(text: str, letters: str, options: dict[str, str], cut_off: bool) -> set[str]:
    """Return the options chosen by letter, or else by text. Letters within "Both A and B" do not count."""
    if len(echoed := [match for match in _lettered_run(text) if ")" in match[0]]) > 2:
        starts = {match.start() - 1 for match in echoed[1:]}  # read as if each were on a line of its own
        text = "".join("\n" if n in starts else char for n, char in enumerate(text))
    by_text = {option: letter for letter, option in options.items() if option and not as_letter(option)}
    quoted = [Mention(by_text[name], start, end) for name, start, end in Names(by_text).find(text, cut_off)]
    inside = {position for _, start, end in quoted for position in range(start, end)}
    lettered = [mention for mention in find_letters(text, letters) if mention.start not in inside]
    quoted = [each for each in quoted if not _MARKER_BEFORE.search(text[max(0, each.start - 4) : each.start])]
    return (
        choose(text, lettered, explicit=True)
        or choose(text, quoted, explicit=True)
        or choose(text, lettered, explicit=cut_off)
    )


def _options(question: str) -> dict[str, str]:
    """Return the first line of each option's text, by its letter."""
    run = _lettered_run(question := normalised(question[-MAX_CHARS:]))
    ends = [*(match.start() for match in run[1:]), len(question)]
    return {
        match[1].upper(): question[match.end() : end].partition("\n")[0].strip(" ,;")
        for match, end in zip(run, ends, strict=False)
    }


def _lettered_run(text: str) -> list[re.Match[str]]:
    """Return the markers of the last list that is lettered from A on."""
    runs: list[list[re.Match[str]]] = [[]]
    for match in _OPTION.finditer(text):
        index = ascii_uppercase.index(match[1].upper())
        if runs[-1] and _starts_line(runs[-1][-1]) and len(runs[-1]) > 1 and not _starts_line(match):
            continue  # a letter within an option's text
        if index == len(runs[-1]):
            runs[-1].append(match)
        elif index == 0:
            runs.append([match])
    return next((run for run in reversed(runs) if len(run) > 1), [])


def _starts_line(match: re.Match[str]) -> bool:
    return match.string[match.start() - 1 : match.start()] in ("", "\n")


def find_letters(text: str, letters: Collection[str]) -> Iterator[Mention]:
    for match in _LETTER.finditer(text):
        start, end = match.span()
        if match[0].upper() in letters and _is_option(
            match[0], text[max(0, start - 20) : start], text[end : end + 20]
        ):
            yield Mention(match[0].upper(), start, end)


def _is_option(letter: str, before: str, after: str) -> bool:
    """Whether a letter is an option, and not the article "a", the pronoun "I" or part of "vitamin C"."""
    if _OPTION_BEFORE.search(before):
        return not (
            letter == "I" and re.match(r" (?:think|believe|would|will|choose|chose|pick|can)\b", after)
        )
    if _THING_BEFORE.search(before):
        return False
    runs_on = _WORD_AFTER.match(after) and not _VERB_AFTER.match(after)
    if letter.islower():
        return bool(_LEAD_IN.search(before)) and not runs_on
    if letter == "A":
        return not (runs_on and _STARTS_CLAUSE.search(before) and not _ARTICLE_CANNOT_PRECEDE.match(after))
    is_pronoun = runs_on or re.search(r"\b(?:do|did|am|can|was) \Z", before) or re.match(r", [a-z ]+,", after)
    return not (letter == "I" and is_pronoun)


LABELS_KEY = "clawloop.labels"
"""The metadata key that lists all of a classification dataset's labels."""
MAX_LABELS = 1_000
"""The most labels taken from a file, since each task stores them. `labels` may list any number."""
MAX_GUESSED_LABELS = 100


@dataclass
class LabelGrader(Grader):
    labels: Sequence[str] = ()

    def check_answer(self, answer: Any) -> None:
        super().check_answer(answer)
        for label in accepted(answer) if self.labels else ():
            if names_of(tuple(self.labels)).canonical(label) is None:
                hint = did_you_mean(label, self.labels)
                raise ValueError(f"the answer {shorten(label, 60)!r} is not in env_config.labels; {hint}")

    def prepare(self, tasks: list[Task]) -> list[Task]:
        if self.labels:
            return tasks
        labels = _distinct_answers(task for task in tasks if not task.awaits_answer)
        if len(labels) < 2 and any(task.awaits_answer for task in tasks):
            raise ConfigError("env_config.labels: too few rows have an answer to tell the labels; list them")
        if len(labels) > MAX_LABELS:
            raise ConfigError(
                f"env_config.grader: label takes up to {MAX_LABELS:,} labels from a file, and this one has "
                f"{len(labels):,}; list them in env_config.labels, or use grader: contains for free text"
            )
        return with_labels(tasks, labels)

    def answer_in(self, task: Task, reply: str) -> str:
        return _chosen_label(reply, tuple(self.labels or task.metadata[LABELS_KEY]), (), cut_off=False)

    def mock_reply(self, task: Task) -> str:
        return str((self.labels or task.metadata[LABELS_KEY])[0])

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        labels, expected = _with_answers(
            self.labels or task.metadata.get(LABELS_KEY, ()), accepted(task.answer)
        )
        chosen = None
        try:
            chosen = _chosen_label(reply, labels, expected, cut_off)
            outcome = verdict(chosen in expected, f"The reply chose {shorten(chosen, 100)}.")
        except NoAnswer as reason:
            outcome = Outcome(0, str(reason))
        metrics = {EXPECTED_LABEL: chosen if chosen in expected else expected[0], CHOSEN_LABEL: chosen}
        return replace(outcome, metrics=metrics)


def _chosen_label(reply: str, labels: tuple[str, ...], expected: Sequence[str], cut_off: bool) -> str:
    """Return the chosen label, or raise `NoAnswer`. Several are allowed if all of them are `expected`."""
    names, text = names_of(labels), readable(reply)
    if not cut_off and (whole := names.canonical(text)):
        return whole
    mentions = names.find(text, cut_off)
    if all(map(as_letter, labels)):
        by_letter = {as_letter(label) or "": names.canonical(label) or label for label in labels}
        mentions = (each._replace(name=by_letter[each.name]) for each in find_letters(text, by_letter))
    chosen = choose(text, mentions, explicit=cut_off)
    if chosen and chosen <= set(expected):
        return min(chosen)
    return only(chosen, "The reply chooses none of the labels.")


def guess_labels(tasks: Sequence[Task]) -> list[str]:
    """Return the distinct answers if a few recur, as in classification.

    Skips numbers, which reasoning is full of.
    """
    labels = _distinct_answers(task for task in tasks if isinstance(task.answer, str | bool))
    labels = list({fold(label): label for label in labels}.values())
    if len(labels) > min(MAX_GUESSED_LABELS, len(tasks) / 2):
        return []
    labels = [label for label in labels if as_number(label) is None]
    return labels if len(labels) > 1 else []


def with_labels(tasks: list[Task], labels: list[str]) -> list[Task]:
    return (
        [replace(task, metadata=task.metadata | {LABELS_KEY: labels}) for task in tasks] if labels else tasks
    )


def _distinct_answers(tasks: Iterable[Task]) -> list[str]:
    return sorted({label.strip() for task in tasks for label in accepted(task.answer)})


def _with_answers(labels: Sequence[str], answers: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Return the labels with any answer that they lack, and the answers in the labels' spelling."""
    names = names_of(tuple(labels))
    complete = (*labels, *(answer for answer in answers if names.canonical(answer) is None))
    return complete, [names_of(complete).canonical(answer) or answer for answer in answers]
