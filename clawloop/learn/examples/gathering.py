"""Gathering the tasks that examples are chosen from, and finding the likeness that suits them best."""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.embedder import Embedder
from clawloop.agent.examples import example_of
from clawloop.agent.nearest import KnownAnswer, NearestExamples, opening, question_of
from clawloop.agent.traits import TraitModel, traits_of
from clawloop.core.messages import Message, json_or
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.learn.examples.fitting import fit_traits
from clawloop.llm.vectors import Vector

MAX_INDEXED, MAX_ASKED = 3_000, 400
"""The examples that likenesses are compared on, and how many of them are looked up."""
MARGIN = 0.01
"""The lead in agreement that it takes to pass over a likeness that is usually the better."""


def nearest_examples(
    clusters: Iterable[Sequence[Task]],
    k: int,
    solved: Mapping[str, list[Message]] | None = None,
    inherited: NearestExamples | None = None,
) -> NearestExamples | None:
    """Return the `inherited` examples and those of these tasks, matched by n-grams.

    `solved` has the turns of tasks with no known answer, by id. A task replaces an inherited example that
    has the same question.
    """
    examples = [
        KnownAnswer(task_id=task.id, cluster=number, messages=turns)
        for number, cluster in enumerate(clusters)
        for task in cluster
        if (turns := example_of(task) or (solved or {}).get(task.id))
    ]
    # A row that ends in the middle of a conversation is about more than its opening.
    rows = [each.messages for each in examples if each.task_id not in (solved or {})]
    by_opening = 2 * sum(question_of(opening(turns)) != question_of(turns) for turns in rows) <= len(rows)
    if inherited:
        asked = {question_of(each.messages) for each in examples}
        first_free = examples[-1].cluster + 1 if examples else 0
        by_opening = by_opening if examples else inherited.by_opening
        kept = (each for each in inherited.examples if question_of(each.messages) not in asked)
        examples[:0] = [replace(each, cluster=first_free + each.cluster, vector="") for each in kept]
    return NearestExamples(k=k, by_opening=by_opening, examples=tuple(examples)) if examples else None


def fixed_examples(nearest: NearestExamples, k: int) -> NearestExamples:
    """Return `k` of the examples, to show to every request. They have different answers where they can."""
    shuffled = random.Random(0).sample(nearest.examples, len(nearest.examples))
    by_answer = grouped((each.answer, each) for each in shuffled).values()
    in_turn = (each for turn in zip_longest(*by_answer) for each in turn if each)
    examples = tuple(replace(each, vector="") for each in islice(in_turn, k))
    return NearestExamples(k=k, is_fixed=True, by_opening=nearest.by_opening, examples=examples)


def embedded(nearest: NearestExamples, embedder: Embedder | None) -> NearestExamples:
    """Return the examples with their vectors, which the embedder must already know."""

    def vector(example: KnownAnswer) -> Vector:
        return embedder.vector(nearest.question(example.messages)) if embedder else ""

    examples = tuple(replace(each, vector=vector(each)) for each in nearest.examples)
    return replace(nearest, embedder=embedder, examples=examples)


class Likeness(NamedTuple):
    """A way to find neighbours, and how well it does on the examples themselves."""

    embedder: Embedder | None
    by_answer: bool
    traits: TraitModel | None
    agreement: float
    """The mean overlap of an example's answer with its neighbour's. For labels, that is the accuracy."""
    chance: float
    """The same, with any other example in place of the neighbour."""

    def given_to(self, nearest: NearestExamples) -> NearestExamples:
        return replace(embedded(nearest, self.embedder), by_answer=self.by_answer, traits=self.traits)


def best_likeness(nearest: NearestExamples, embedder: Embedder | None) -> Likeness:
    """Return the likeness by which each example's nearest other one most often has its answer."""
    examples = random.Random(0).sample(nearest.examples, min(MAX_INDEXED, len(nearest.examples)))
    sample, asked = replace(nearest, k=1, examples=tuple(examples)), examples[:MAX_ASKED]
    models, questions = [embedder] * bool(embedder) + [None], [sample.question(e.messages) for e in examples]
    fitted = [(model, fit_traits(embedded(sample, model).examples, questions)) for model in models]
    common = {trait for _, traits in fitted if traits for trait in traits.traits}
    chance = fmean(_overlap(each, [examples[n - 1]], common) for n, each in enumerate(asked))
    has_groups = len({each.answer for each in examples}) < len(examples)
    ways = [(embedder, True), (embedder, False)] * bool(embedder) + [(None, False), (None, True)]
    found: list[Likeness] = []
    for model, by_answer, traits in [
        *((model, by_answer, None) for model, by_answer in ways if has_groups or not by_answer),
        *((model, False, traits) for model, traits in fitted if traits),
    ]:
        tried = (likeness := Likeness(model, by_answer, traits, 0.0, chance)).given_to(sample)
        overlaps = (_overlap(each, tried.choose(each.messages, each.task_id), common) for each in asked)
        found.append(likeness._replace(agreement=fmean(overlaps)))
    best = max(each.agreement for each in found)
    return next(each for each in found if each.agreement >= best - MARGIN)


def _overlap(example: KnownAnswer, neighbours: Sequence[KnownAnswer], common: set[str]) -> float:
    """Return the share of words that the example's answer has in common with the nearest one's.

    The question's own words do not count, since no neighbour is needed for those.
    Objects are compared by their `common` traits, since a neighbour seldom has their other values.
    """
    if not neighbours:
        return 0.0
    answers = example.answer, neighbours[-1].answer
    if common and isinstance(json_or(example.answer, None), dict):
        own, other = (traits_of(answer) & common for answer in answers)
        return len(own & other) / len(own | other) if own or other else 1.0
    asked = _words(question_of(example.messages))
    own, other = (_words(answer) - asked for answer in answers)
    return len(own & other) / len(own | other) if own or other else answers[0] == answers[1]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
