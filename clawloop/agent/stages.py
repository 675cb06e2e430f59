"""Telling the stages of an agent apart by their system prompts, which may hold a date or a user's name."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise, permutations, takewhile

from clawloop.core.messages import SYSTEM_ROLES, UNSPACED, Message, shorten, text_of

MAX_STAGES = 12
MAX_MARKS = 24
OWN_WORDS = 3
"""Two prompts are of different stages if each has this many standing words, names aside, of its own."""

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:@[\w.]+)?")


@dataclass(frozen=True)
class Stage:
    prompts: list[str]
    """The stage's prompts as they were sent, in order of appearance."""
    marks: tuple[str, ...]
    """Pairs of words that all of them hold, and no other stage does."""
    title: str
    """A sentence that people can find it by."""


def leading_system(messages: Iterable[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.get("role") in SYSTEM_ROLES, messages))


def prompt_of(messages: Iterable[Message]) -> str:
    return "\n\n".join(text_of(message, markers=False) for message in leading_system(messages))


def has_marks(prompt: str, marks: Sequence[str]) -> bool:
    """Whether the prompt has at least half of the marks, so that an edited stage is still known."""
    return 2 * len(_pairs(prompt).keys() & marks) >= len(marks) > 0


def find_stages(episodes: Sequence[Sequence[str]]) -> list[Stage]:
    """Return the commonest stages in order of appearance, given the prompts that each episode sent."""
    episodes = [[prompt for prompt in episode if _WORD.search(prompt)] for episode in episodes]
    sent = Counter(prompt for episode in episodes for prompt in episode)
    if len(sent) < 2:
        return [_stage([prompt], []) for prompt in sent]
    forms = {prompt: {_form(each): each for each in _sentences(prompt)} for prompt in sent}
    seen = Counter(form for episode in episodes for form in {f for prompt in episode for f in forms[prompt]})
    words = {prompt: _folded(_WORD.findall(prompt)) for prompt in sent}

    together = {pair for episode in episodes for pair in permutations(set(episode), 2)}

    @cache
    def standing(prompt: str, *, names: bool) -> set[str]:
        """Return the words of the sentences that recur. The others are one request's data."""
        kept = [text for form, text in forms[prompt].items() if seen[form] > 1] or forms[prompt].values()
        return _folded(word for text in kept for word in _words(text, names=names) if word)

    def own(a: str, b: str, *, names: bool) -> int:
        return min(len(standing(a, names=names) - words[b]), len(standing(b, names=names) - words[a]))

    def are_alike(a: str, b: str) -> bool:
        return own(a, b, names=False) <= len(standing(a, names=False) & standing(b, names=False))

    def are_one(a: str, b: str) -> bool:
        if (a, b) in together:  # then the user is the same
            return not own(a, b, names=True)
        return are_alike(a, b) and own(a, b, names=False) < OWN_WORDS

    def distance(a: str, b: str) -> tuple[int, int]:
        return own(a, b, names=False), own(a, b, names=True)

    groups = _grouped(sent, are_one, distance)
    if len(groups) > MAX_STAGES:  # what sets them apart is data that recurs, like retrieved documents
        groups = _grouped(sent, are_alike, distance)
    if len(episodes) > 1:  # a prompt that comes once is one task's data
        groups = [group for group in groups if sum(map(sent.__getitem__, group)) > 1]
    common = sorted(groups, key=lambda group: -sum(map(sent.__getitem__, group)))[:MAX_STAGES]
    return [_stage(group, [g[0] for g in common if g is not group]) for group in groups if group in common]


def _grouped(
    prompts: Iterable[str],
    belong: Callable[[str, str], bool],
    distance: Callable[[str, str], tuple[int, int]],
) -> list[list[str]]:
    groups: list[list[str]] = []
    for prompt in prompts:
        if fitting := [group for group in groups if belong(group[0], prompt)]:
            min(fitting, key=lambda group: distance(group[0], prompt)).append(prompt)
        else:
            groups.append([prompt])
    return groups


def _stage(prompts: list[str], others: list[str]) -> Stage:
    pairs, all_pairs, other_pairs = _pairs(prompts[0]), [*map(_pairs, prompts)], [*map(_pairs, others)]
    fixed = [pair for pair in pairs if all(pair in each for each in all_pairs)] or [*pairs]
    own = [pair for pair in fixed if not any(pair in each for each in other_pairs)] or fixed
    marks = [pair for pair in own if pairs[pair]] or own
    title = min(
        _sentences(prompts[0]),
        key=lambda text: (
            not all(text in prompt for prompt in prompts),
            any(text in other for other in others),
            any(map(str.isdigit, text)),
        ),
    )
    return Stage(prompts, tuple(marks[:: len(marks) // MAX_MARKS + 1]), shorten(title, 80))


@lru_cache(maxsize=64)
def _pairs(prompt: str) -> dict[str, bool]:
    """Return each two words in a row, and whether both are plain: no name, month or number."""
    pairs = {}
    for sentence in _sentences(prompt):
        words = zip(["", *_WORD.findall(sentence)], [True, *_words(sentence, names=False)], strict=True)
        for (first, is_plain), (second, is_plain_too) in pairwise(words):
            pairs[f"{first} {second}".strip().casefold()] = bool(is_plain and is_plain_too)
    return pairs


def _sentences(prompt: str) -> list[str]:
    return [text for each in _SENTENCE_END.split(prompt) if (text := each.strip())]


def _words(sentence: str, *, names: bool) -> list[str]:
    """Return the words, with "" for each number or address, and for each name unless `names`."""
    return [
        word if word.isalpha() and (names or not (position and word.istitle())) else ""
        for position, word in enumerate(_WORD.findall(sentence))
    ]


def _form(sentence: str) -> str:
    return " ".join(filter(None, _words(sentence, names=False)))


def _folded(words: Iterable[str]) -> set[str]:
    return set(map(str.casefold, words))
