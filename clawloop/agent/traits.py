"""Predicting the traits of an answer, so that a request is shown examples whose answers have them.

A trait is a label, an item of a list, or a field of an object, with or without its value. Texts that read
alike often need other fields: "at 6" and "for 6" are neighbours by any likeness.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import mul

from clawloop.core.messages import UNSPACED, json_or, shorten
from clawloop.llm.vectors import MAX_CHARS, Vector, unpacked

TOKEN = re.compile(rf"[^\W{UNSPACED}]+|\S")
UNIT = 1000
"""Weights are stored as whole thousandths."""
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True, kw_only=True)
class TraitModel:
    """A linear model of each trait, on a text's terms and any embedding. A list has a number per trait."""

    traits: list[str]
    bias: list[int]
    terms: dict[str, list[int]]
    """Each term's size in a text's vector, followed by its weights."""
    directions: list[list[int]]
    """The weights of the embedding, for each trait. Empty without an embedder."""
    held_out: dict[str, list[int]]
    """The predictions for the tasks that it was fitted to, by id, as if their cluster had been left out."""

    def predict(self, text: str, vector: Vector, task_id: str | None = None) -> list[float]:
        """Return roughly the probability that the answer has each trait."""
        if task_id in self.held_out:
            return [each / UNIT for each in self.held_out[task_id]]
        rows = [self.terms[term] for term in terms_of(text) if term in self.terms]
        length = math.hypot(*(row[0] for row in rows)) or 1
        sums = [b + sum(row[0] * row[n] for row in rows) / length for n, b in enumerate(self.bias, 1)]
        if vector and self.directions:
            length = math.hypot(*(numbers := unpacked([vector])[0].tolist())) or 1
            for n, direction in enumerate(self.directions):
                sums[n] += sum(map(mul, numbers, direction)) / length
        return [each / UNIT for each in sums]

    def positions(self, answer: str) -> tuple[int, ...]:
        """Return the positions of the traits that an answer has."""
        own = traits_of(answer)
        return tuple(n for n, trait in enumerate(self.traits) if trait in own)


def closeness(predicted: Sequence[float], positions: Sequence[int]) -> float:
    """Return minus the squared distance from a prediction to an answer's traits, up to a constant."""
    return sum(2 * predicted[n] - 1 for n in positions)


def traits_of(answer: str) -> set[str]:
    match json_or(answer, None):
        case dict(fields):
            filled = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
            return {*filled, *(json.dumps(field) for field in filled.items())}
        case list(items):
            return {*map(json.dumps, items)}
    return {answer.strip()}


def plain(token: str) -> str:
    """Return a token in lower case, with every digit as 0."""
    return _DIGIT.sub("0", token.casefold())


def terms_of(text: str) -> list[str]:
    """Return a text's distinct tokens, pairs of tokens, and pairs of shapes, like "Aa 0" for "May 12"."""
    tokens = TOKEN.findall(shorten(text, MAX_CHARS))
    words, shapes = (["", *map(form, tokens), ""] for form in (plain, _shape))
    pairs = [*map(" ".join, pairwise(words)), *map("\t".join, pairwise(shapes))]
    return [*dict.fromkeys([*words[1:-1], *pairs])]


def _shape(token: str) -> str:
    kinds = ("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in token)
    return "".join(kind for kind, _ in groupby(kinds))
