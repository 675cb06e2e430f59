"""Which requests go to the teacher."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal

from clawloop.agent.embedder import Embedder
from clawloop.agent.nearest import opening
from clawloop.agent.playbook import Playbook
from clawloop.agent.similarity import MAX_CHARS_FOR_WORDS, tf_idf, words_of
from clawloop.core.digest import digest
from clawloop.core.messages import Message, text_of
from clawloop.llm.vectors import unpacked

Threshold = float | Literal["always", "never"]


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A linear model of the teacher's lead in reward, on a text's TF-IDF, log length and any embedding."""

    bias: float = 0.0
    length_weight: float = 0.0
    words: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    """Each word's inverse document frequency, and its weight."""
    embedder: Embedder | None = None
    direction: tuple[float, ...] = field(default=(), repr=False)
    """The weight of each dimension of the embedding."""

    def __post_init__(self) -> None:
        if not all(
            map(math.isfinite, chain([self.bias, self.length_weight], self.direction, *self.words.values()))
        ):
            raise ValueError("a router's weights must be finite")

    def score(self, text: str) -> float:
        vector, length = tf_idf(
            words_of(text), lambda word: self.words[word][0] if word in self.words else None
        )
        by_words = sum(value * self.words[word][1] for word, value in vector.items()) / length
        # With no ties, a threshold can divide even texts that the weights cannot tell apart.
        tie_break = 1e-9 * zlib.crc32(text[:MAX_CHARS_FOR_WORDS].encode(errors="replace")) / 2**32
        return (
            self.bias + self.length_weight * log_length(text) + by_words + self._by_meaning(text) + tie_break
        )

    def _by_meaning(self, text: str) -> float:
        if not (self.embedder and (vector := self.embedder.vector(text))):
            return 0.0
        numbers = unpacked([vector])[0].tolist()
        products = (number * weight for number, weight in zip(numbers, self.direction, strict=True))
        return math.fsum(products) / (math.hypot(*numbers) or 1)


@dataclass(frozen=True, kw_only=True)
class Router:
    task_model: str
    teacher_model: str
    teacher_playbook: Playbook = field(default_factory=Playbook)
    """The baseline's playbook, which the teacher was measured with."""
    threshold: Threshold
    """A conversation that scores above this goes to the teacher."""
    scorer: Scorer

    @cached_property
    def version(self) -> str:
        scorer = {name: each for name, each in vars(self.scorer).items() if name != "embedder" and each != ()}
        return digest(self.teacher_playbook.version, self.threshold, scorer)

    @property
    def uses_teacher(self) -> bool:
        return self.threshold != "never"

    def picks_teacher(self, messages: Sequence[Message]) -> bool:
        """Whether the teacher answers. Only the opening is read, so every turn gets the same choice."""
        return is_above(self.scorer.score(opening_of(messages)), self.threshold)


def is_above(score: float, threshold: Threshold) -> bool:
    return threshold == "always" if isinstance(threshold, str) else score > threshold


def opening_of(messages: Sequence[Message]) -> str:
    """Return what the user said before the first reply."""
    return "\n".join(map(text_of, opening(messages)))


def log_length(text: str) -> float:
    return math.log1p(len(text))
