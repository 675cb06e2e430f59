import pytest

from clawloop.grading.label import ChoiceGrader

QUESTION = "Which is it?\n(A) Paris\n(B) A train\n(C) Vitamin D\n(D) Both A and B\nAnswer with a letter."

CASES = [
    ("B", [
        "B", "b", "(B)", "(b)", "B.", "B)", "[B]", "**B**", "**(B)**", "`B`", "Ｂ", "Option B", "option b",
        "answer: b", r"\boxed{B}", r"$\boxed{\textbf{(B)}}$", "<answer>B</answer>", '{"answer": "B"}',
        "#### B", "答案是B。", "选B", "Ответ: B", "Die Antwort ist B.", "정답은 B입니다.", "I'd say B.",
        "I think it's B.", "I choose B", "B) 12/25/1937", "b) 12/25/1937",
        "B. A train moves faster.", "B: I checked the others.", "B - a train",
        "**B. A train** moves faster than C.", "B is correct.", "A good choice is B.",
        "The correct option is (B), as A is too slow.", "The answer is B because C and D are too slow.",
        "The answer is:\n\nB) A train", "**Answer:** B\n\nA is too slow, and C costs more.",
        "A) a bus\nB) a train\nC) a car\n\nB",
        "A) a bus\nB) a train\nC) a car\n\nThe answer is B.",
        "A) 12\nB) 13\nC) 14\n\nSo B.", "B, not A", "It's not A or C, so B.",
        "A is wrong, C is wrong, which leaves B.", "A and C are incorrect. B fits.",
        "A is too small and C is off by one, leaving B.",
        "A is tempting, but B is right.", "Among A, B, C and D, B is the best.", "A. Wait, no. B.",
        "The answer is A. Actually, it's B.", "Answer: A\nOops, I meant B.",
        "<think>A? The answer is C.</think>B", "Vitamin C is no help, so B",
        "If x were odd the answer would be A. It is even, so the answer is B.",
        "Let A = 3 and C = 4. Then f(a) is 7.\n\nB", "The answer is B. A is a common mistake.",
    ]),
    ("A", [
        "A", "a", "A.", "(a)", "A) a train", "A is correct.", "The answer is A because a train is fast.",
        "I would go with A", "Answer: A", "A because it is faster",
        "A\nA train is fast.", "The answer is a.",
    ]),
    ("C", [
        "Option A fails on cost and B on time.\nC", "The answer is C because I worked out the integral.",
        "Option A fails on cost and B on time. C.", "Answer: B\nWait, that misreads the table.\nAnswer: C",
        "C. I and II only", "After eliminating A, B, and D, we get C.",
        "(A) 1 (B) 2 (C) 3\nThe answer is (C)",
    ]),
    ("I", [
        "I", "(I)", "I.", "The answer is I.", "I think the answer is I", "Option I fits", "I is correct",
        "I) 42",
    ]),
    (None, [
        "", "I'd say none of them.", "A train moves faster, so none fits.", "I don't know.", "I cannot tell.",
        "That is a guess.", "Answer: A train moves faster.", "N/A", "As an A.I. I can't say.", "e.g. a bus",
        "C++", "A or B", "A/B", "A, B", "A and B", "(A) or (B)", "Answer: B or C", "Answer: A, B, C, D",
        "A\nB\nC\nD", "A) a bus\nB) a train\nC) a car", "Either B or C.", "B, or maybe C",
        "It could be B. It could also be C.", "The answer is B (a train) or C (a car).", "Not B.",
        "B is incorrect.", "The answer is not B.", "Answer: B\nAnswer: C",
        "B is close, but none of the options is right.", "<think>The answer is B", "Answer: Z",
        "A) 1 B) 2 C) 3 D) 4", "I, for one, cannot say.", "So do I.",
        "A是错误的。", "A ist falsch.", "A: falsch",
        "A - this is incorrect.", "(A) ist falsch", "A, 错误", "不选A", "B는 틀렸습니다.",
    ]),
]  # fmt: skip


@pytest.mark.parametrize("grader", ["choice", "contains"])
@pytest.mark.parametrize(("chosen", "replies"), CASES)
def test_the_option_that_a_reply_chooses(grade, grader, chosen, replies):
    found = {reply: "".join(a for a in "ABCDEI" if grade(grader, a, reply).reward) for reply in replies}
    assert {reply: letters for reply, letters in found.items() if letters != (chosen or "")} == {}


@pytest.mark.parametrize(
    ("reply", "chosen"),
    [
        ("Paris", "A"),
        ("The answer is **paris**.", "A"),
        ("A train", "B"),
        ("The answer is Vitamin D.", "C"),
        ("Both A and B", "D"),
        ("D) Both A and B", "D"),
        ("The answer is (B) A train.", "B"),
        ("Paris is far, so I'd say B.", "B"),
        ("Paris is far away.", ""),
        ("Paris or a train", ""),
        ("A. Paris\nB. A train\nC. Vitamin D", ""),
        ("B.15", "B"),
        ("A seems plausible. However, B is more accurate.", "B"),
        ("With a force F, option B is right.", "B"),
    ],
)
def test_the_questions_own_options_are_known(grade, reply, chosen):
    assert "".join(a for a in "ABCD" if grade("choice", a, reply, question=QUESTION).reward) == chosen


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("B", 1),
        ("B) A train mov", 1),
        ("The answer is B. It", 1),
        ("Let me see.\nB) A train mov", 0),
        ("If B holds", 0),
    ],
)
def test_a_cut_off_reply_must_have_stated_its_choice(grade, reply, reward):
    assert grade("choice", "B", reply, cut_off=True).reward == reward


@pytest.mark.parametrize("answer", ["B", "b", "(B)", "B)", " B. ", "B) A train", ["A", "B"]])
def test_an_answer_in_any_spelling(grade, answer):
    ChoiceGrader().check_answer(answer)
    assert [grade("choice", answer, reply).reward for reply in "BC"] == [1, 0]


@pytest.mark.parametrize("answer", [1, "Paris", "AB", "A train"])
def test_an_answer_must_be_a_letter(answer):
    with pytest.raises(ValueError, match="not a letter"):
        ChoiceGrader().check_answer(answer)
