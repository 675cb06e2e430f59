"""Fitting a `Scorer`: ridge regression of the teacher's lead on a text's words, topics and length."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.utils.extmath import randomized_svd

from clawloop.agent.embedder import Embedder
from clawloop.agent.router import Scorer, log_length
from clawloop.agent.similarity import idf, tf_idf, unit_rows, words_of
from clawloop.llm.vectors import unpacked

MAX_WORDS = 20_000
TOPICS = 100
"""The main directions of the words. They let a word borrow the evidence of those that it occurs with."""
TOPIC_SCALE, LENGTH_SCALE = 0.7, 0.25
"""The typical size of these features beside the words', which is 1. A larger one is penalised less."""
PENALTIES = (0.25, 1, 4, 16, 64)
EMBEDDER_ERROR = 0.98
"""The share of the words' error that is worth embedding every request for."""
FOLDS = 5
DIGITS = 6


def fit_scorer(texts: Sequence[str], leads: Sequence[float], embedder: Embedder | None = None) -> Scorer:
    """Fit a scorer to at least `FOLDS` texts. The same ones in the same order give the same weights.

    It uses the embedder, which must know the texts, only if that predicts clearly better than words alone.
    """
    counts = Counter(word for text in texts for word in dict.fromkeys(words_of(text)))
    vocabulary = [word for word, count in counts.most_common(MAX_WORDS) if count > 1] or [""]
    idfs = {word: idf(counts[word], len(texts)) for word in vocabulary}
    vectors = [tf_idf(words_of(text), idfs.get) for text in texts]
    rows = [{word: value / length for word, value in vector.items()} for vector, length in vectors]
    words = DictVectorizer(sort=False).fit([idfs]).transform(rows)

    _, strengths, topics = randomized_svd(words, min(TOPICS, *words.shape), random_state=0)
    topics *= TOPIC_SCALE * np.sqrt(len(texts)) / (np.linalg.norm(strengths) or 1)
    lengths = np.array([[log_length(text)] for text in texts])
    per_length = LENGTH_SCALE / max(lengths.std(), 0.1)
    features = sparse.hstack([words, words @ topics.T, (lengths - lengths.mean()) * per_length], format="csr")

    ridge, error = _fitted(features, leads)
    if embedder:
        vectors_ND = unit_rows(unpacked([*map(embedder.vector, texts)]))
        wider, its_error = _fitted(sparse.hstack([features, vectors_ND], format="csr"), leads)
        ridge, embedder = (wider, embedder) if its_error < EMBEDDER_ERROR * error else (ridge, None)
    ends = [len(vocabulary), features.shape[1] - 1, features.shape[1]]
    own, by_topic, (by_length,), direction = np.split(ridge.coef_, ends)
    weights = own + by_topic @ topics  # a topic is a sum of words, so choosing needs no topics
    return Scorer(
        bias=float(round(ridge.intercept_ - by_length * per_length * lengths.mean(), DIGITS)),
        length_weight=float(round(by_length * per_length, DIGITS)),
        words=dict(
            zip(vocabulary, map(tuple, np.c_[[*idfs.values()], weights].round(DIGITS).tolist()), strict=True)
        ),
        embedder=embedder,
        direction=tuple(direction.round(DIGITS).tolist()),
    )


def _fitted(features: sparse.csr_matrix, leads: Sequence[float]) -> tuple[Ridge, float]:
    """Return the ridge with the best penalty, and its cross-validated squared error."""
    search = GridSearchCV(Ridge(), {"alpha": PENALTIES}, scoring="neg_mean_squared_error", cv=FOLDS)
    return search.fit(features, leads).best_estimator_, -search.best_score_
