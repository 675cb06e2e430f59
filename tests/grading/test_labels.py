import pytest

from clawloop.grading.labels import LabelsGrader

TAGS = ["billing", "shipping", "card_arrival", "Food & Drink"]


@pytest.mark.parametrize(
    "reply",
    [
        '["shipping", "billing"]',
        'Here you go:\n```json\n{"tags": ["Billing", "shipping", "billing"]}\n```',
        "['billing', 'shipping']",
        "Shipping, billing.",
        "billing and shipping",
        "billing; shipping",
        "- **billing**\n- **shipping**",
        "1. billing\n2. shipping",
        "It is not about card_arrival.\n\nLabels: billing, shipping\n\nThat is all.",
        '<think>["card_arrival"]</think>billing, shipping',
    ],
)
@pytest.mark.parametrize("answer", [["billing", "shipping"], "shipping|billing", "['billing', 'shipping']"])
def test_a_set_in_any_order_and_dress(grade, answer, reply):
    assert grade("labels", answer, reply, known=TAGS).reward == 1


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        (["billing", "shipping"], "billing", 2 / 3),
        (["billing", "shipping"], "billing, card arrival", 1 / 2),
        (["billing"], "billing, refunds", 2 / 3),
        (["billing"], ", ".join(TAGS), 2 / 5),
        (["billing"], "[]", 0),
        (["Food & Drink"], "food and drink", 1),
        ([], "[]", 1),
        ([], "None.", 1),
        ([], "billing", 0),
        ([], "", 0),
        (["A", "C"], "Answer: AC", 1),
    ],
)
def test_the_reward_is_the_f1(grade, answer, reply, reward):
    outcome = grade("labels", answer, reply, known=TAGS)
    assert (outcome.reward, "ungraded" in outcome.metrics) == (reward, False)


@pytest.mark.parametrize(
    "reply",
    ["billing, not shipping", "billing or shipping", "It may be billing.", '["billing"] or ["shipping"]'],
)
def test_prose_is_ungraded(grade, reply):
    outcome = grade("labels", ["billing"], reply, known=TAGS)
    assert (outcome.reward, "ungraded" in outcome.metrics) == (0, True)


def test_feedback_and_metrics_name_the_labels(grade):
    outcome = grade("labels", "billing, shipping", "Billing, card arrival, made up", known=TAGS)
    assert outcome.feedback.startswith("Missing: shipping. Wrong: card_arrival, made up. Expected")
    assert outcome.metrics == {
        "expected_labels": ["billing", "shipping"],
        "chosen_labels": ["billing", "card_arrival"],
        "all_labels_right": 0,
    }


def test_an_answer_must_be_among_the_listed_labels():
    with pytest.raises(ValueError, match="did you mean 'billing'"):
        LabelsGrader(TAGS).check_answer("shipping, biling")
