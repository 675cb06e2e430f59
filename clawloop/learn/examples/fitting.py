"""Fitting a `TraitModel` by ridge regression."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from clawloop.agent.nearest import KnownAnswer
from clawloop.agent.similarity import idf, unit_rows
from clawloop.agent.traits import UNIT, TraitModel, terms_of, traits_of
from clawloop.core.stats import grouped
from clawloop.llm.vectors import unpacked

MAX_TERMS, MAX_TRAITS = 4_000, 32
FEWEST_HOLDERS, LEAST_SHARE = 3, 0.02
"""A trait is predicted if at least so many answers, and such a share of them, have it and lack it."""
PENALTY = 0.3


def fit_traits(examples: Sequence[KnownAnswer], questions: Sequence[str]) -> TraitModel | None:
    """Return a model of the answers' common traits, or None if they have none. Takes cubic time."""
    import numpy as np

    size, answers = len(examples), [traits_of(each.answer) for each in examples]
    fewest = max(FEWEST_HOLDERS, LEAST_SHARE * size)
    holders = Counter(trait for each in answers for trait in sorted(each)).most_common()
    if not (traits := [trait for trait, count in holders if fewest <= count <= size - fewest][:MAX_TRAITS]):
        return None
    texts = [*map(terms_of, questions)]
    common = Counter(term for text in texts for term in text).most_common(MAX_TERMS)
    sizes = {term: round(10 * idf(count, size)) for term, count in common if count > 1}
    columns, features_NF = {term: n for n, term in enumerate(sizes)}, np.zeros((size, len(sizes)), np.float32)
    for row, text in zip(features_NF, texts, strict=True):
        known = [term for term in text if term in sizes]
        row[[columns[term] for term in known]] = [sizes[term] for term in known]
    features_NF = unit_rows(features_NF)
    if examples[0].vector:
        features_NF = np.hstack([features_NF, unit_rows(unpacked([each.vector for each in examples]))])

    targets_NT = np.array([[trait in each for trait in traits] for each in answers], np.float32)
    inverse_NN = np.linalg.inv(features_NF @ features_NF.T + PENALTY * np.eye(size, dtype=np.float32))
    duals_NT = inverse_NN @ (targets_NT - (bias_T := targets_NT.mean(0)))
    weights_FT = features_NF.T @ duals_NT
    held_out: dict[str, list[int]] = {}
    for rows in grouped((each.cluster, n) for n, each in enumerate(examples)).values():
        errors = np.linalg.solve(inverse_NN[np.ix_(rows, rows)], duals_NT[rows])  # of a fit without them
        held_out |= zip((examples[n].task_id for n in rows), _whole(targets_NT[rows] - errors), strict=True)
    by_term = zip(sizes.items(), _whole(weights_FT[: len(sizes)]), strict=True)
    return TraitModel(
        traits=traits,
        bias=_whole(bias_T),
        terms={term: [own, *weights] for (term, own), weights in by_term},
        directions=_whole(weights_FT[len(sizes) :].T) if examples[0].vector else [],
        held_out=held_out,
    )


def _whole(numbers: Any) -> Any:
    return (UNIT * numbers).round().astype(int).tolist()
