"""The passages of a request that a field may quote, where its values always stand in the input."""

from dataclasses import dataclass
from functools import cached_property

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
    may_be_empty: bool = False

    def passages(self, text: str) -> list[str]:
        """Return the distinct passages of a text that may be the value."""
        tokens, (never_first, never_last) = [*TOKEN.finditer(text)], self._barred
        ends = [0 if plain(token[0]) in never_last else token.end() for token in tokens]
        found = (
            text[token.start() : end]
            for n, token in enumerate(tokens)
            if plain(token[0]) not in never_first
            for end in filter(None, ends[n : n + self.max_tokens])
        )
        return [*dict.fromkeys(filter(_UNQUOTABLE.isdisjoint, found))]

    @cached_property
    def _barred(self) -> tuple[set[str], set[str]]:
        return set(self.never_first), set(self.never_last)
