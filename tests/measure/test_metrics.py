import math

import pytest

from clawloop.core.episode import Episode
from clawloop.measure.metrics import (
    describe_mistakes,
    field_scores,
    grader_hint,
    label_scores,
    metric_means,
    summarisable,
)

PAIRS = [("a", "a"), ("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), ("b", None), ("b", "c")]
LABELLED = [{"expected_label": expected, "chosen_label": chosen} for expected, chosen in PAIRS]
FIELDS = [{"field_scores": {"date": 1, "time": 0}}, {"field_scores": {"time": 1, "name": 0}}]


def test_label_scores_worked_by_hand():
    scores = label_scores(LABELLED)
    assert {label: tuple(dict(each).values()) for label, each in scores.by_label.items()} == {
        "a": (1, 1 / 2, 2 / 3, 4),
        "b": (1 / 3, 1 / 3, 1 / 3, 3),
        "c": (0, 0, 0, 0),
    }
    assert (scores.precision, scores.recall, scores.macro_f1) == pytest.approx((4 / 9, 5 / 18, 1 / 3))
    assert [tuple(dict(each).values()) for each in scores.confusions] == [
        ("a", "b", 2),
        ("b", None, 1),
        ("b", "c", 1),
    ]


def test_a_field_is_scored_where_it_occurs():
    assert {name: (f.score, f.n) for name, f in field_scores(FIELDS).items()} == {
        "time": (0.5, 2),
        "date": (1, 1),
        "name": (0, 1),
    }


def test_means_are_over_tasks_and_leave_out_what_is_no_number():
    odd = {"nan": math.nan, "inf": math.inf, "huge": 10**400, "text": "1", "list": [1], "none": None}
    episodes = [("t", {"steps": 1}), ("t", {"steps": 3}), ("u", {"steps": 6, "done": True} | odd)]
    assert metric_means(episodes) == {"steps": 4, "done": 1}
    assert metric_means([("t", {"x": 1e308}), ("u", {"x": 1e308})]) == {"x": 1e308}
    assert metric_means([("t", odd)]) is label_scores([odd]) is field_scores([odd]) is None


def test_no_long_text_is_kept():
    kept = summarisable(
        {"log": "x" * 10**5, "chosen_label": "y" * 10**5, "field_scores": "z" * 10**5, "n": 2}
    )
    assert kept.keys() == {"chosen_label", "n"}
    assert len(kept["chosen_label"]) <= 200


@pytest.mark.parametrize(
    ("passes", "others", "is_given"), [(3, 0, True), (2, 0, False), (4, 30, True), (4, 40, False)]
)
def test_a_hint_takes_many_failures(passes, others, is_given):
    assert bool(grader_hint([{"passes_with": "label"}] * passes + [{}] * others)) == is_given


def test_mistakes_in_words():
    def episodes(metrics):
        return [
            Episode(task_id="t", split="train", policy="", playbook="", reward=0, metrics=m) for m in metrics
        ]

    assert describe_mistakes(episodes(LABELLED + FIELDS), limit=2).splitlines() == [
        "Commonest confusions:",
        "- expected a, chose b: 2 of 4",
        "- expected b, chose no single label: 1 of 3",
        "Weakest fields:",
        "- time: right in 1 of 2",
        "- name: right in 0 of 1",
    ]
    assert describe_mistakes(episodes([*LABELLED[:2], {"steps": 3}])) == ""
