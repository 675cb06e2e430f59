import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.core.task import Task
from clawloop.grading.label import MAX_LABELS, LabelGrader
from tests.commands import REPO

DESK = ["billing", "shipping", "returns", "card_arrival", "card_arrival_estimate", "other"]
MOOD = ["positive", "negative", "neutral"]

# For each set of labels: the one that a person would say that the replies choose, or None.
CASES = [
    (DESK, "billing", [
        "Billing", " BILLING. ", "**billing**", "`billing`", '"billing"', "[billing]", "# Billing",
        "- billing", "```\nbilling\n```", "ｂｉｌｌｉｎｇ", "__billing__", "1. billing",
        r"\boxed{\text{billing}}", "Label: billing", "**Category:** Billing", "Kategorie: billing",
        "Ответ: billing", "答案是billing。", "Sure! The category is **billing**.",
        "I'd classify this as billing.", "This is a billing issue.",
        "billing (the customer mentions shipping only in passing)",
        "billing - shipping is only mentioned in passing", "Billing. The shipping was fine.",
        "billing\n\nThe customer mentions shipping and returns, but the charge is the problem.",
        "The customer mentions shipping and returns, but the charge is the problem.\n\nbilling",
        "The customer mentions shipping. However, the charge is the problem, so this is billing.",
        "Reasoning: shipping is mentioned.\nAnswer: billing",
        "Answer: billing\nReasoning: shipping is mentioned.",
        "### Answer\nbilling\n\n### Why\nThe shipping went well.", "<answer>billing</answer> not shipping",
        "billing, not shipping", "Not shipping, billing.", "It is billing rather than shipping.",
        "This isn't about shipping or returns; it's billing.", "Neither shipping nor returns: billing.",
        "I don't think it's shipping. Billing fits.",
        "Answer: billing. It does not mention shipping or returns.",
        "It could be shipping or billing. I'll go with billing.", "Is it shipping? No. It is billing.",
        "shipping. Wait, no, billing.", "Answer: shipping\nActually, this is about billing.",
        "shipping\n\nCorrection: billing",
        "At first I thought the answer is shipping, but the answer is billing.",
        "Answer: billing\nIf the parcel were lost, the answer would be shipping.",
        "Initial answer: shipping. Final answer: billing",
        "Options: billing, shipping, returns.\nAnswer: billing",
        "Out of billing, shipping and returns, billing is the best fit.",
        "Between billing and shipping, I would pick billing.",
        '{"label": "billing"}',
        '```json\n{"reason": "not about a parcel, shipping is fine", "label": "billing"}\n```',
        '{"department": "billing", "why": "shipping was ok"}', "<think>shipping? returns?</think>billing",
        "<thinking>Answer: shipping</thinking>\nBilling", "It may be shipping.</think>billing",
        "On the other hand, billing fits.", 'The word "shipping" appears, but this is billing.',
        "billing\r\n\r\nNot shipping.",
    ]),
    (DESK, "card_arrival", [
        "Card arrival", r"card\_arrival", "card-arrival", "CardArrival", "CARD  ARRIVAL",
        "Label: Card arrival", "The card has not arrived, so card_arrival.",
        "card_arrival, not card_arrival_estimate",
        "While shipping is close, card_arrival fits better.",
        "| Label | card_arrival |",
        "Card arrival issue",
    ]),
    (DESK, "card_arrival_estimate", [
        "card_arrival_estimate", "It is Card arrival estimate.", r"card\_arrival\_estimate",
    ]),
    (DESK, "other", ["Other", "Category: other", "I'd say other, since no other label fits."]),
    (DESK, None, [
        "", "I cannot tell.", "rebilling", "billing_dispute", "card_arrival_time", "card-arrival-time",
        "non-billing", "Not billing.", "This is not a billing issue.", "I wouldn't classify this as billing.",
        "billing or shipping", "billing/shipping", "billing, shipping", "billing\nshipping",
        "billing. shipping.", "Either billing or shipping.", "Answer: billing or shipping",
        "Answer: billing and shipping", "Answer: billing (or possibly shipping)",
        "**billing** or **shipping**", "billing or refunds", "It could be billing. It could be shipping.",
        "Answer: billing. Alternatively, shipping.", "It's billing, but it could also be shipping.",
        "Label: billing\nLabel: shipping", "billing, shipping, returns, other",
        "- billing\n- shipping\n- returns", '["billing", "shipping"]', '{"label": ["billing", "shipping"]}',
        "<think>It is billing", "There is no other way.",
        "The ticket mentions billing.\nLabel: account_access", "Billing is close, but none of these fit.",
        "Answer: billing. Wait, that's wrong.", "Label: Card arrival time",
        "I'm torn between billing and returns.",
    ]),
    (MOOD, "positive", [
        "Sentiment: Positive 😊",
        "The review has negative points but is overall positive.",
        "positive\n\nThe sentiment is negative at first.",
        "The sentiment of this review is positive, despite one negative remark.",
    ]),
    (["Yes", "No"], "Yes", [
        "Yes. There is no other way to read the story.", "Yes or no? Yes.",
        "There is no doubt: yes.", "No one objected, so the answer is yes.",
    ]),
    (["Yes", "No"], "No", [
        "No.", "No, although she said yes.", "I would say no in this case.",
        "She said yes, but the answer is no.",
    ]),
    (["Yes", "No"], None, ["Yes and no.", "I have no idea.", "yes/no", "No-one knows.", "Eyes closed."]),
    (["Yes", "No"], "No", []),
    (DESK, None, ["Category: Politics. It affects shipping.", "Billing, but shipping works too."]),
    (["spam", "not spam"], "not spam", ["Not spam", "This is not spam.", "not_spam", "NOT-SPAM"]),
    (["spam", "not spam"], None, ["spam or not spam"]),
    (["C", "C++", "C#"], "C++", ["c++"]),
    (["A", "A-", "A+"], "A-", ["A-", "Grade: A-"]),
    (["<=50K", ">50K"], ">50K", [">50K", "Income: > 50k"]),
    (["-1", "0", "1"], "-1", ["-1", "Label: -1."]),
    (["1", "2", "12"], None, ["1.2", "1 2", "21", "1-2"]),
    (["1.0", "4.0", "5.0"], "4.0", ["4", "4/5"]),
    (["A", "B", "D"], "B", ["I'd say B.", "B. A train moves faster."]),
    (["A", "B", "D"], None, ["I'd say none of them.", "A train moves faster."]),
    (["Sci/Tech", "Food & Drink"], "Sci/Tech", ["sci-tech", "Sci / Tech"]),
    (["Sci/Tech", "Food & Drink"], "Food & Drink", ["food and drink"]),
    (["正面", "负面"], "正面", ["这条评论是正面的。", "不是负面，是正面。", r'{"label": "\u6b63\u9762"}']),
    (["正面", "负面"], None, ["正面或负面", "不是正面"]),
    (["긍정", "부정"], "긍정", ["긍정입니다."]),
    (["긍정", "부정"], "부정", ["긍정이 아니라 부정입니다."]),
    (["配送", "返品"], "返品", ["配送ではなく返品です。", "返品です。", "答え:返品"]),
    (["İade", "Kırık"], "İade", ["iade", "İADE", "Cevap: iade"]),
    (["İade", "Kırık"], "Kırık", ["KIRIK"]),
    (["Жалоба", "Вопрос"], "Жалоба", ["ЖАЛОБА", "Это не вопрос, это жалоба."]),
    (["खुश", "खुशी"], "खुशी", ["उत्तर: खुशी"]),
    (["Größe", "Farbe"], "Größe", ["GRÖSSE", "Nicht Farbe, sondern Größe."]),
    (["👍", "👎"], "👍", ["👍", "I'd say 👍"]),
]  # fmt: skip


@pytest.mark.parametrize(("labels", "chosen", "replies"), CASES)
def test_the_label_that_a_reply_chooses(grade, labels, chosen, replies):
    found = {
        reply: grade("label", labels[0], reply, labels=labels).metrics["chosen_label"] for reply in replies
    }
    assert {reply: label for reply, label in found.items() if label != chosen} == {}


@pytest.mark.parametrize(
    ("labels", "reply"),
    [
        (DESK, "Shipping doesn't apply here. Billing does."),
        (DESK, "Billing would be a poor fit."),
        (DESK, "Anything but billing."),
        (DESK, "Answer: billing. On reflection, it is not billing."),
        (DESK, "Answer: billing. It could be shipping, but no parcel is mentioned."),
        (DESK, "- shipping: no parcel\n- billing: a charge ✓\n- returns: no"),
        (DESK, "Answer: billing\nNein, eigentlich shipping."),
        (DESK, "Billing passt hier überhaupt nicht."),
        (DESK, "Tämä ei ole billing."),
        (DESK, "Bu billing olamaz, shipping olmalı."),
        (DESK, "यह billing नहीं है"),
        (MOOD, "Positive. The ending is negative, though."),
        (DESK, "Nunca es billing."),
        (DESK, "Ich glaube kaum, es ist billing"),
        (DESK, "billing, no."),
        (["配送", "返品"], "返品。いや、配送です。"),
        (["正面", "负面"], "未必是正面。"),
        (["配送", "返品"], "返品とは言えません。"),
        (["긍정", "부정"], "긍정적이지 않습니다."),
        (["正面", "负面"], "很难说是正面评价"),
    ],
)
def test_wording_that_no_form_covers_is_ungraded_and_earns_nothing(grade, labels, reply):
    for answer in labels:
        outcome = grade("label", answer, reply, labels=labels)
        assert (outcome.reward, outcome.metrics["chosen_label"]) == (0, None)
        assert outcome.metrics["ungraded"] in outcome.feedback


def test_contains_needs_a_choice_only_where_other_labels_are_named(grade):
    for labels, chosen, replies in CASES[:4]:
        assert {grade("contains", chosen, reply, known=labels).reward for reply in replies} == {1}
    replies = ["Our billing team has it.", "Our billing and shipping teams have it.", "Not billing."]
    assert [grade("contains", "billing", reply, known=DESK).reward for reply in replies] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("billing", "billing"),
        ("Answer: billing. The reason is th", "billing"),
        ("billing\n\nThe customer was char", "billing"),
        ("card_arrival", None),
        ("Label: card_arrival_est", None),
        ("Label: card arrival est", None),
        ("The customer mentions billing and then", None),
        ("Let me go through them.\n1. billing: this would", None),
    ],
)
def test_a_cut_off_reply_must_have_stated_its_choice(grade, reply, chosen):
    assert grade("label", "billing", reply, labels=DESK, cut_off=True).metrics["chosen_label"] == chosen


def test_any_of_several_answers_is_right(grade):
    replies = ["returns", "billing or returns", "billing or shipping"]
    assert [grade("label", ["billing", "returns"], r, labels=DESK).reward for r in replies] == [1, 1, 0]


def test_feedback_and_metrics_name_both_labels(grade):
    outcome = grade("label", "Card Arrival", "Shipping.", labels=DESK)
    assert outcome.feedback == "The reply chose shipping. Expected answer: Card Arrival"
    assert outcome.metrics == {"expected_label": "card_arrival", "chosen_label": "shipping"}


def test_labels_may_be_numbers_or_booleans(grade):
    assert grade("label", 2, "Rating: 2", labels=[1, 2, 3]).reward == 1
    assert grade("label", True, "True.", labels=[True, False]).reward == 1


def test_bad_data_is_refused():
    with pytest.raises(ValueError, match="did you mean 'billing'"):
        LabelGrader(DESK).check_answer("biling")
    with pytest.raises(ValueError, match="grader: contains"):
        LabelGrader().prepare([Task(str(n), "", f"text {n}") for n in range(MAX_LABELS + 1)])


@pytest.mark.slow
def test_each_banking77_label_chooses_itself(grade):
    if not (file := REPO.parent / "shared/data/banking77/test.csv").exists():
        pytest.skip("Banking77 is not in ../shared/data")
    with file.open(encoding="utf-8", newline="") as rows:
        labels = sorted({row["category"] for row in csv.DictReader(rows)})
    assert len(labels) == 77
    grader = LabelGrader(labels)
    for label, other in zip(labels, [*labels[1:], labels[0]], strict=True):
        words = label.strip("?").replace("_", " ")
        spellings = [label, label.upper(), words, words.title().replace(" ", ""), label.replace("_", r"\_")]
        forms = ["{}", "Intent: **{}**", "This looks like {} to me.", f"It is not {other}. It is {{}}."]
        for reply in (form.format(spelling) for form in forms for spelling in spellings):
            assert grader.score(Task("t", "", other), reply, False).metrics["chosen_label"] == label, reply
        for reply in (f"{label} or {other}", f"{label.strip('?')}_again", f"Not {label}"):
            assert grade("label", label, reply, labels=labels).reward == 0, reply


PIECES = [
    *'AIab \n.,:()*_-?"{}\\',
    "billing",
    "other",
    " or ",
    "not ",
    "Answer: ",
    "Wait, ",
    r"\ud83d",
    "</think>",
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.booleans())
def test_no_reply_is_right_for_two_answers(grade, reply, cut_off):
    assert sum(grade("label", a, reply, labels=DESK, cut_off=cut_off).reward for a in DESK) <= 1
    assert sum(grade("choice", a, reply, cut_off=cut_off).reward for a in "ABI") <= 1


@pytest.mark.parametrize("answer", ["billing", "billing."])
@pytest.mark.parametrize("reply", ["billing", "It is billing."])
def test_a_full_stop_in_some_rows_makes_no_second_label(grade, answer, reply):
    assert grade("label", answer, reply, known=["billing", "billing.", "shipping"]).reward == 1
