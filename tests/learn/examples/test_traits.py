"""Predicting the traits of an answer."""

import json
import random
from dataclasses import replace

import pytest

from clawloop import Task
from clawloop.agent.nearest import Layout
from clawloop.agent.traits import traits_of
from clawloop.learn.examples.fitting import fit_traits
from clawloop.learn.examples.gathering import nearest_examples
from tests.learn.examples.desk import ticket


def fitted(clusters):
    nearest = nearest_examples(clusters, 1)
    return fit_traits(nearest.examples, [nearest.question(each.messages) for each in nearest.examples])


@pytest.mark.parametrize(
    ("answer", "traits"),
    [
        ("card ", {"card"}),
        ('["a", 1]', {'"a"', "1"}),
        ('{"a": 1, "b": null}', {"a", '["a", 1]'}),
        ("{}", set()),
    ],
)
def test_traits_are_labels_items_and_filled_fields(answer, traits):
    assert traits_of(answer) == traits


def test_a_task_is_predicted_as_if_its_cluster_had_not_been_seen():
    """The answers are random, so only a leak could predict them."""
    answers = random.Random(0).choices(["yes", "no"], k=60)
    clusters = [[Task(f"{n}{copy}", ticket(n), answer) for copy in "ab"] for n, answer in enumerate(answers)]
    model = fitted(clusters)

    def accuracy(is_known):
        guesses = (model.predict(task.input, "", task.id if is_known else None) for task, _ in clusters)
        return (
            sum(model.traits[each[1] > each[0]] == a for each, a in zip(guesses, answers, strict=True)) / 60
        )

    assert (accuracy(is_known=False), accuracy(is_known=True) < 0.7) == (1, True)


def test_answers_that_never_recur_have_no_model():
    assert fitted([[Task(str(n), ticket(n), json.dumps([n]))] for n in range(20)]) is None


def test_only_near_ties_are_shown_beside_the_nearest():
    texts = ["lost card", "card lost", "card fees abroad", "euro"]
    nearest = nearest_examples([[Task(text, text, text)] for text in texts], 4)
    close = nearest.with_layout(Layout(4, within=0.3))
    assert [each.answer for each in close.choose([{"role": "user", "content": "lost card"}])] == texts[1::-1]
    assert len({nearest.version, close.version, replace(nearest, within=0).version}) == 3
