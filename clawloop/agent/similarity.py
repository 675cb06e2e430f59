"""TF-IDF, and an index that finds similar texts by its cosine over character n-grams.

It uses the standard library alone, since exports carry it.
"""

import heapq
import math
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import add, mul

from clawloop.core.messages import shorten

NGRAM_SIZES = (2, 3, 4)
MAX_CHARS = 1_000
"""A longer text is matched on its start and its end."""
MAX_POSTINGS = 150_000
"""A search reads its rarest n-grams first and stops here, which bounds its time at any size."""
COMMON_SHARE = 1 / 16
"""An n-gram in this share of the texts is faster to add to all rows at once than row by row."""
_UNIT = 2**14
"""Fixed point. The common n-grams of `MAX_CHARS` characters sum to less than 2**18."""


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

    def __init__(self, texts: Sequence[str]) -> None:
        self._size = len(texts)
        self._packed: dict[tuple[str, int], int] = {}
        # The 1 and the log are kept apart: most counts are 1, and a search then only adds.
        self._rows: dict[str, list[int]] = defaultdict(list)
        self._repeats: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for row, text in enumerate(texts):
            postings: dict[int, tuple[int, float]] = {}
            for ngram, count in _ngrams(text).items():
                self._rows[ngram].append(row)
                if count > 1:
                    self._repeats[ngram].append(postings.setdefault(count, (row, math.log(count))))
        squares = [0.0] * self._size
        for ngram, rows in self._rows.items():
            square = self._idf(ngram) ** 2
            for row in rows:
                squares[row] += square
            for row, log in self._repeats.get(ngram, ()):
                squares[row] += square * log * (2 + log)
        # Rounded to 32 bits, so that texts of equal weight tie whatever the order of the sum.
        self._scales = array("f", (square**-0.5 for square in squares)).tolist()

    def search(self, text: str, count: int) -> list[int]:
        """Return the positions of the `count` texts most like `text`, nearest and then earliest first."""
        products, packed, read = [0.0] * self._size, 0, 0
        known = [each for each in _ngrams(text).items() if each[0] in self._rows]
        for ngram, times in sorted(known, key=lambda each: len(self._rows[each[0]])):
            holders = len(self._rows[ngram])
            if (read := read + holders) > MAX_POSTINGS:
                break
            if holders < COMMON_SHARE * self._size:
                self._add_products(products, ngram, times)
            else:
                packed += self._packed.get((ngram, times)) or self._pack(ngram, times)
        unpacked = array("I", packed.to_bytes(4 * self._size, sys.byteorder))
        scores = list(map(mul, map(add, products, unpacked), self._scales))
        return heapq.nlargest(count, range(self._size), key=scores.__getitem__)

    def _add_products(self, products: list[float], ngram: str, times: int) -> None:
        weight = _UNIT * _weight(times, self._idf(ngram)) * self._idf(ngram)
        for row in self._rows[ngram]:
            products[row] += weight
        for row, log in self._repeats.get(ngram, ()):
            products[row] += weight * log

    def _pack(self, ngram: str, times: int) -> int:
        """Return every row's product as 32 bits of one integer, so that one addition adds them all."""
        self._add_products(products := [0.0] * self._size, ngram, times)
        packed = self._packed[ngram, times] = int.from_bytes(array("I", map(int, products)), sys.byteorder)
        return packed

    def _idf(self, ngram: str) -> float:
        return idf(len(self._rows[ngram]), self._size)


def _ngrams(text: str) -> Counter[str]:
    padded = f" {' '.join(shorten(text, MAX_CHARS).casefold().split())} "
    return Counter([padded[n : n + size] for size in NGRAM_SIZES for n in range(len(padded) - size + 1)])
