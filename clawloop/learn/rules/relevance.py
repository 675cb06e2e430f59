"""Which tasks are alike, and which an edit is about, judged by the words that they share."""

import json
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from clawloop.core.messages import SYSTEM_ROLES, UNSPACED, shorten, text_of
from clawloop.core.task import Task
from clawloop.learn.rules.arrays import Array, softmax, standardised

MAX_CHARS = 2000
MAX_WORDS = 2000
SOURCE_SHARPNESS = 1.2
SOURCE_DOUBT = 0.15
"""The chance that an edit's wording says nothing about the failure that it was written for."""

_WORD = re.compile(rf"[^\W_{UNSPACED}]+|[{UNSPACED}]")


class Relevance:
    def __init__(self, tasks: Sequence[Task]) -> None:
        documents = [_words(_text_of(task)) for task in tasks]
        counts = Counter(word for words in documents for word in words)
        vocabulary = dict(counts.most_common(MAX_WORDS))
        self._columns = {word: column for column, word in enumerate(vocabulary)}
        self._idf = np.log(len(tasks) / np.array([*vocabulary.values()], np.float32))
        self._tfidf = np.stack([self._vector(words) for words in documents])
        centred = self._tfidf - self._tfidf.mean(0)
        overlap_NN = centred @ centred.T
        np.fill_diagonal(overlap_NN, np.median(overlap_NN.diagonal()))
        # Two tasks are alike if they overlap with the same others, even where they share no word.
        self._profile_NN = overlap_NN / (np.linalg.norm(overlap_NN, axis=1, keepdims=True) + 1e-9)
        self.similarity_NN: Array = self._profile_NN @ self._profile_NN.T
        np.fill_diagonal(self.similarity_NN, 0)

    def affinity(self, text: str) -> Array:
        """How much each task is like the text, in standard deviations."""
        return standardised(self._profile_NN @ self._overlap(text))

    def sources(self, text: str, shown: Sequence[int]) -> Array:
        """For each task, the chance that it is the one among `shown` that the text was written for."""
        chances = np.zeros(len(self._tfidf), np.float32)
        if shown := list(shown):
            by_words = softmax(SOURCE_SHARPNESS * standardised(self._overlap(text))[shown])
            chances[shown] = (1 - SOURCE_DOUBT) * by_words + SOURCE_DOUBT / len(shown)
        return chances

    def _overlap(self, text: str) -> Array:
        overlap: Array = self._tfidf @ self._vector(_words(text))
        return overlap

    def _vector(self, words: Sequence[str]) -> Array:
        vector = np.zeros(len(self._columns), np.float32)
        columns = [self._columns[word] for word in words if word in self._columns]
        vector[columns] = self._idf[columns]
        return np.asarray(vector / (np.linalg.norm(vector) + 1e-9))


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(_WORD.findall(shorten(text, MAX_CHARS).casefold())))


def _text_of(task: Task) -> str:
    """With its answer: tasks that have the same label tend to need the same rule."""
    return f"{_plain(task.input)} {_plain(task.answer)} {task.category or ''}"


def _plain(value: object) -> str:
    match value:
        case None | str():
            return value or ""
        case [{"role": _}, *_]:
            turns = [
                each for each in value if isinstance(each, dict) and each.get("role") not in SYSTEM_ROLES
            ]
            return " ".join(map(text_of, turns))
        case object(messages=list(messages)):  # a recorded turn
            return _plain(messages)
    return json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
