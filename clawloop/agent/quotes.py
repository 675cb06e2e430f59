"""The passages of a request that a field may quote, where its values always stand in the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from clawloop.agent.traits import TOKEN, plain

_UNQUOTABLE = frozenset('\n\r\t"\\')
"""Strict mode refuses these in an `enum`."""


@dataclass(frozen=True, kw_only=True)
class Quote:
    """What the values of one field look like."""

    max_tokens: int
    never_first: list[str]
    """The tokens that are common in the inputs, and yet begin no value."""
    never_last: list[str]
    joined: list[str]
    """The pairs of tokens that values run through, and hardly ever begin or end between."""
    may_be_empty: bool = False

    def passages(self, text: str) -> list[str]:
        """Return the distinct passages of a text that may be the value."""
        tokens, (never_first, never_last, joined) = [*TOKEN.finditer(text)], self._barred
        words = [plain(token[0]) for token in tokens]
        is_gap = [pair not in joined for pair in gaps(words)]
        ends = [(is_gap[n + 1] and words[n] not in never_last) * each.end() for n, each in enumerate(tokens)]
        found = (
            text[token.start() : end]
            for n, token in enumerate(tokens)
            if is_gap[n] and words[n] not in never_first
            for end in filter(None, ends[n : n + self.max_tokens])
        )
        return [*dict.fromkeys(filter(_UNQUOTABLE.isdisjoint, found))]

    @cached_property
    def _barred(self) -> tuple[set[str], ...]:
        return set(self.never_first), set(self.never_last), set(self.joined)


def gaps(words: Sequence[str]) -> list[str]:
    """Return the pair around the gap before each word, and then the one after the last."""
    return [*map(" ".join, pairwise(["", *words, ""]))]
