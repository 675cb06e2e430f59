"""Which requests go to the teacher."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal

from clawloop.agent.playbook import Playbook
from clawloop.core.digest import digest
from clawloop.core.messages import UNSPACED, Message, shorten, text_of

MAX_CHARS = 4_000
"""The words of a longer text are taken from its start and its end, which bounds the time of a choice."""

_WORD = re.compile(rf"[^\W{UNSPACED}]+|[{UNSPACED}]")

Threshold = float | Literal["always", "never"]


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """How much more reward the teacher is expected to get: linear in a text's TF-IDF and its log length."""

    bias: float = 0.0
    length_weight: float = 0.0
    words: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    """Each word's inverse document frequency, and its weight."""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, chain([self.bias, self.length_weight], *self.words.values()))):
            raise ValueError("a router's weights must be finite")

    def score(self, text: str) -> float:
        total = squares = 0.0
        for word, count in Counter(words_of(text)).items():
            if known := self.words.get(word):
                value = (1 + math.log(count)) * known[0]
                total += value * known[1]
                squares += value * value
        # With no ties, a threshold can divide even texts that the weights cannot tell apart.
        tie_break = 1e-9 * zlib.crc32(text[:MAX_CHARS].encode(errors="replace")) / 2**32
        return self.bias + self.length_weight * log_length(text) + total / math.sqrt(squares or 1) + tie_break


@dataclass(frozen=True, kw_only=True)
class Router:
    task_model: str
    teacher_model: str
    teacher_playbook: Playbook = field(default_factory=Playbook)
    """The baseline's, which the teacher was measured with."""
    threshold: Threshold
    """A conversation that scores above this goes to the teacher."""
    scorer: Scorer

    @cached_property
    def version(self) -> str:
        return digest(self.teacher_playbook.version, self.threshold, vars(self.scorer))

    @property
    def uses_teacher(self) -> bool:
        return self.threshold != "never"

    def picks_teacher(self, messages: Sequence[Message]) -> bool:
        """The same for every turn of a conversation, since only its opening is read."""
        return is_above(self.scorer.score(opening_of(messages)), self.threshold)


def is_above(score: float, threshold: Threshold) -> bool:
    return threshold == "always" if isinstance(threshold, str) else score > threshold


def opening_of(messages: Sequence[Message]) -> str:
    """What the user said before the first reply to it."""
    said = []
    for message in messages:
        if message.get("role") == "user":
            said.append(text_of(message))
        elif said and message.get("role") == "assistant":
            break
    return "\n".join(said)


def words_of(text: str) -> list[str]:
    return _WORD.findall(shorten(text, MAX_CHARS).casefold())


def log_length(text: str) -> float:
    return math.log1p(len(text))
