"""Gathering the train tasks that a request's nearest examples are chosen from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from clawloop.agent.examples import example_of
from clawloop.agent.nearest import KnownAnswer, NearestExamples, question_of
from clawloop.core.messages import Message
from clawloop.core.task import Task


def nearest_examples(
    clusters: Iterable[Sequence[Task]],
    k: int,
    solved: Mapping[str, list[Message]] | None = None,
    inherited: NearestExamples | None = None,
) -> NearestExamples | None:
    """Return the `inherited` examples and those of these tasks, or only the former if `k` is 0.

    `solved` has the turns of tasks with no known answer, by id. A task replaces an inherited example that
    has the same question.
    """
    if not k:
        return inherited
    own = [
        KnownAnswer(task_id=task.id, cluster=number, messages=turns)
        for number, cluster in enumerate(clusters)
        for task in cluster
        if (turns := example_of(task) or (solved or {}).get(task.id))
    ]
    if inherited:
        asked, first_free = {question_of(each.messages) for each in own}, own[-1].cluster + 1 if own else 0
        kept = (each for each in inherited.examples if question_of(each.messages) not in asked)
        own[:0] = [replace(each, cluster=first_free + each.cluster) for each in kept]
    return NearestExamples(k=k, examples=tuple(own)) if own else None
