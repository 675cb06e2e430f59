"""Indexes that find similar texts: by TF-IDF over character n-grams or words, or by embeddings.

Both can group their texts, as by label. A text then also scores by its group's mean, so that a typical member
of a similar group beats an odd member of another. Exports carry this module: only embeddings need numpy.
"""

import heapq
import math
import re
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import add, mul
from typing import Any

from clawloop.core.messages import UNSPACED, shorten
from clawloop.llm.vectors import Vector, unpacked

NGRAM_SIZES = (2, 3, 4)
MAX_CHARS, MAX_CHARS_FOR_WORDS = 1_000, 4_000
"""A longer text is matched on its start and its end, which bounds the time of a search."""
MAX_POSTINGS = 150_000
"""A search reads its rarest terms first and stops here, which bounds its time at any size."""
COMMON_SHARE = 1 / 16
"""A term in this share of the texts is faster to add to all rows at once than row by row."""
_UNIT = 2**14
"""Fixed point. The common n-grams of `MAX_CHARS` characters sum to less than 2**18."""
_LENGTH = 2**11
"""The length of an indexed vector. Its products are then whole numbers, which float32 adds up exactly."""
_WORD = re.compile(rf"[^\W{UNSPACED}]+|[{UNSPACED}]")


def ngrams_of(text: str) -> list[str]:
    padded = f" {' '.join(shorten(text, MAX_CHARS).casefold().split())} "
    return [padded[n : n + size] for size in NGRAM_SIZES for n in range(len(padded) - size + 1)]


def words_of(text: str) -> list[str]:
    return _WORD.findall(shorten(text, MAX_CHARS_FOR_WORDS).casefold())


def idf(holders: int, texts: int) -> float:
    """Return the smoothed inverse document frequency of a term that `holders` of the texts have."""
    return 1 + math.log((1 + texts) / (1 + holders))


def tf_idf(terms: Iterable[str], idf_of: Callable[[str], float | None]) -> tuple[dict[str, float], float]:
    """Return a text's vector over the terms that have an IDF, and the length to divide it by."""
    counts = Counter(terms).items()
    weights = {term: _weight(count, known) for term, count in counts if (known := idf_of(term))}
    return weights, math.sqrt(sum(weight * weight for weight in weights.values()) or 1)


def _weight(count: int, idf: float) -> float:
    return (1 + math.log(count)) * idf


class TextIndex:
    """An inverted index of the texts' TF-IDF vectors."""

    def __init__(
        self,
        texts: Sequence[str],
        groups: Sequence[Hashable] = (),
        terms_of: Callable[[str], list[str]] = ngrams_of,
    ) -> None:
        self._size, self._terms_of = len(texts), terms_of
        self._group_of, self._members = numbered(groups)
        self._packed: dict[tuple[str, int], int] = {}
        # The 1 and the log are kept apart: most counts are 1, and a search then only adds.
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._repeats: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for row, text in enumerate(texts):
            postings: dict[int, tuple[int, float]] = {}
            for term, count in Counter(self._terms_of(text)).items():
                self._rows[term].append(row)
                if count > 1:
                    self._repeats[term].append(postings.setdefault(count, (row, math.log(count))))
        squares = [0.0] * self._size
        for term, rows in self._rows.items():
            square = self._idf(term) ** 2
            for row in rows:
                squares[row] += square
            for row, log in self._repeats.get(term, ()):
                squares[row] += square * log * (2 + log)
        # Rounded to 32 bits, so that texts of equal weight tie whatever the order of the sum.
        self._scales = array("f", ((square or 1) ** -0.5 for square in squares)).tolist()

    def search(
        self, text: str, count: int, without: Collection[int] = (), boosts: Sequence[float] = ()
    ) -> dict[int, float]:
        """Return the scores of the `count` nearest texts by position, best and then earliest first.

        A score is a cosine, plus the text's entry in `boosts`. The positions in `without` are left out, of
        their groups too.
        """
        scores = self.cosines(text)
        for row in without:
            scores[row] = 0.0
        if self._members:
            absent = Counter(self._group_of[row] for row in without)
            means = [
                sum(map(scores.__getitem__, rows)) / (len(rows) - absent[group] or 1)
                for group, rows in enumerate(self._members)
            ]
            scores = list(map(add, scores, map(means.__getitem__, self._group_of)))
        if boosts:
            scores = list(map(add, scores, boosts))
        found = heapq.nlargest(count + len(without), range(self._size), key=scores.__getitem__)
        return {row: scores[row] for row in [row for row in found if row not in without][:count]}

    def holders(self, term: str) -> list[int]:
        """Return the positions of the texts that have this term."""
        return self._rows.get(term, [])

    def cosines(self, text: str) -> list[float]:
        products, packed, read = [0.0] * self._size, 0, 0
        known = [each for each in Counter(self._terms_of(text)).items() if each[0] in self._rows]
        for term, times in sorted(known, key=lambda each: len(self._rows[each[0]])):
            holders = len(self._rows[term])
            if (read := read + holders) > MAX_POSTINGS:
                break
            if holders < COMMON_SHARE * self._size:
                self._add_products(products, term, times)
            else:
                packed += self._packed.get((term, times)) or self._pack(term, times)
        common = array("I", packed.to_bytes(4 * self._size, sys.byteorder))
        length = _UNIT * (math.hypot(*(_weight(times, self._idf(term)) for term, times in known)) or 1)
        return [score / length for score in map(mul, map(add, products, common), self._scales)]

    def _add_products(self, products: list[float], term: str, times: int) -> None:
        weight = _UNIT * _weight(times, self._idf(term)) * self._idf(term)
        for row in self._rows[term]:
            products[row] += weight
        for row, log in self._repeats.get(term, ()):
            products[row] += weight * log

    def _pack(self, term: str, times: int) -> int:
        """Return every row's product as 32 bits of one integer, so that one addition adds them all."""
        self._add_products(products := [0.0] * self._size, term, times)
        packed = self._packed[term, times] = int.from_bytes(array("I", map(int, products)), sys.byteorder)
        return packed

    def _idf(self, term: str) -> float:
        return idf(len(self._rows[term]), self._size)


class VectorIndex:
    """An exact search by cosine. In a group, each vector is moved halfway to the group's mean."""

    def __init__(self, vectors: Sequence[Vector], groups: Sequence[Hashable] = ()) -> None:
        self._bytes_ND = unpacked(vectors)
        self._group_of, self._members = numbered(groups)
        self._rows_ND = (_LENGTH * unit_rows(self._bytes_ND)).round()
        for rows in self._members:
            if len(rows) > 1:
                self._rows_ND[rows] = self._as_group(rows)

    def search(
        self, vector: Vector, count: int, without: Collection[int] = (), boosts: Sequence[float] = ()
    ) -> dict[int, float]:
        """Search as `TextIndex` does. An empty vector, which is a mock's, is like no row."""
        import numpy as np

        size, width = self._rows_ND.shape
        query_D = unpacked([vector])[0].astype(np.float32) if vector else np.zeros(width, np.float32)
        if len(query_D) != width:
            raise ValueError(f"the embedder gave {len(query_D)} dimensions, and its examples have {width}")
        scores_N = np.einsum("nd,d->n", self._rows_ND, query_D)  # BLAS would leave its threads spinning
        for group in {self._group_of[row] for row in without} if self._members else ():
            if rows := [row for row in self._members[group] if row not in without]:
                scores_N[rows] = np.einsum("nd,d->n", self._as_group(rows), query_D)
        scores_N = scores_N.astype(float) / (_LENGTH * (math.hypot(*query_D.tolist()) or 1)) + (boosts or 0)
        scores_N[[*without]] = -np.inf
        if (count := min(count, size - len(without))) < 1:
            return {}
        best = np.flatnonzero(scores_N >= np.partition(scores_N, -count)[-count])
        found = best[np.argsort(-scores_N[best], kind="stable")[:count]]
        return dict(zip(found.tolist(), scores_N[found].tolist(), strict=True))

    def _as_group(self, rows: list[int]) -> Any:
        units_ND = unit_rows(self._bytes_ND[rows])
        return (_LENGTH * unit_rows(units_ND + units_ND.mean(0))).round()


def unit_rows(rows_ND: Any) -> Any:
    """Return the rows of an array at length 1, as float32."""
    rows_ND = rows_ND.astype("float32")
    rows_ND /= ((rows_ND * rows_ND).sum(1, keepdims=True) ** 0.5).clip(1e-9)
    return rows_ND


def numbered(groups: Sequence[Hashable]) -> tuple[list[int], list[list[int]]]:
    """Return the number of each position's group, and the positions in each group."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    numbers = {group: number for number, group in enumerate(members)}
    return [numbers[group] for group in groups], [*members.values()]
