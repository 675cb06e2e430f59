from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.grading.answers import NoAnswer, SeveralAnswers, Unclear
from clawloop.grading.number import final_number
from clawloop.grading.numerals import as_number

QUESTION = "Ann sells 9 eggs at $2 each over 3 days. What is 84 / 2?"


def value_of(reply, cut_off=False):
    return final_number(reply, QUESTION, cut_off)[0].readings[-1]


@pytest.mark.parametrize(
    "reply",
    [
        "18",
        "18.00",
        "**18**",
        "It is *18*.",
        "$18",
        "€18.",
        "18kg",
        "USD18",
        "Eighteen.",
        "36/2",
        "1.8e1",
        r"\boxed{18}",
        r"$\boxed 18$",
        r"\[ \boxed{\$18} \]",
        r"\boxed{\textbf{18}\text{ dollars}}",
        r"\boxed{18 \text{ cm}^2}",
        r"\boxed{18^\circ}",
        r"\boxed{x = 18}",
        r"\boxed{\dfrac{36}{2}}",
        r"\boxed{18}. So the answer is \boxed{18.0}, after 4 steps.",
        "\\boxed{17}\nWait, I dropped one. \\boxed{18}",
        "Step 1 gives \\boxed{9}.\nFinal answer: 18",
        "9 * 2 = <<9*2=18>>18\n#### 18",
        "#### 1. Count the eggs\n9\n#### 2. Multiply\nShe makes $18.",
        "#### Step 1\n9 eggs\n#### Answer\n18",
        "The answer is 18 because 16 - 3 - 4 = 9 eggs are sold.",
        "**Answer:** 18\n\nCheck: 18 / 2 = 9",
        "**Final Answer**:\n$$\n18\n$$",
        "Answer:\n1. She has 7 hens.\n2. She makes 18 dollars.",
        "Answer: The product of 9 and 2 is 18.",
        "<answer>18</answer> in 4 steps",
        '{"answer": 18}',
        "9 x 2 = 18",
        "9 × 2 => 18",
        "18 = 9 * 2",
        "18 is the product of 9 and 2.",
        "She makes $18 in 3 days.",
        "She makes $18 (4 more than before).",
        "She has **7** hens, so she makes 14.\nThe total is 18.",
        "It is 18, not 17.",
        "18 or 36/2",
        "- 18",
        "With 9 hens or ducks she could have 18",
        "It takes 18 hens to lay 9 eggs.",
        "She gets 9 * 2 = 18 dollars in 5 hours.",
        "The answer is 18.\nThis answer is based on 4 steps.",
        r"\begin{align*} x &= 9 \cdot 2 \\ &= 18 \end{align*}",
        "She makes 18 dollars. I hope that helps!",
    ],
)
def test_the_dress_of_an_answer_does_not_matter(reply):
    assert value_of(reply) == 18


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("1,234,567.5", "1234567.5"),
        (r"\boxed{1{,}234}", "1234"),
        (r"\boxed{10,\!000}", "10000"),
        ("1\u202f234", "1234"),
        ("12,34,567", "1234567"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("The answer is −5.", "-5"),
        ("negative five", "-5"),
        ("10 - 15 = -5", "-5"),
        (r"\boxed{-\frac{1}{2}}", "-1/2"),
        (r"So we get $-\frac12$.", "-1/2"),
        (r"\boxed{-2\frac{1}{2}}", "-5/2"),
        ("2½ cups", "5/2"),
        (".5", "1/2"),
        ("0.5 or 50%", "1/2"),
        ("$1.5 million", "1500000"),
        (r"3 \times 10^{-2}", "0.03"),
    ],
)
def test_numbers_are_read_exactly(reply, value):
    assert value_of(reply) == Fraction(value)


@pytest.mark.parametrize(
    "reply",
    [
        "17 or 18",
        "17, 18",
        "16 17 18",
        "17\n18",
        "- 17\n- 18",
        "1. 17\n2. 18",
        "17 dollars, or maybe 18 dollars",
        "It is 17. Or 18.",
        "The answer is 18, 19, 20",
        "The answer is 18 (or 19).",
        "The answer is 17. The answer is 18.",
        "Final answer: 17\nFinal answer: 18",
        "Answer:\n17\n18",
        "The answer is 18, or it might be 17",
        r"\boxed{18}, 19, 20",
        "**17** or **18**",
        "**17**, **18**",
        "#### 17\n#### 18",
        "#### 18 or 19",
        r"\boxed{17} \boxed{18}",
        r"\boxed{17, 18}",
        r"\boxed{18 \text{ or } 19}",
        r"\boxed{18} or 19",
        r"19 or \boxed{18}",
    ],
)
def test_several_answers_are_no_answer(reply):
    with pytest.raises(SeveralAnswers):
        value_of(reply)


@pytest.mark.parametrize(
    "reply",
    [
        "She makes **$18** a day. That is a lot for 7 hens!",
        "After losing 5, 18 eggs are left.",
        "There are 7 * 3 = 21 eggs, so the remainder is 3.",
        "16; 17; 18 are all possible answers here",
        "between 17 and 18",
        "It could be 17. It could be 18.",
        "The answer is 18; the answer is 17",
        "Sie hat 18 Eier und 7 Hühner.",
        "七万",
    ],
)
def test_a_number_is_never_guessed(reply):
    with pytest.raises(Unclear):
        value_of(reply)


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        (70000, "7万", 1),
        (7, "答えは7万円です。", 0),
        (120_000_000, "1億2000万", 1),
        (75000, "정답은 7만 5천 원입니다.", 1),
        (25_000_000, "2千5百万", 1),
        (70000, "Das sind 70.000 Euro.", 1),
        (70000, "Der Gewinn beträgt 70.000 €.", 1),
        (70, "Das sind 70.000 Euro.", None),
        (70000, "70.000", None),
        (70, "70.000", None),
        (3142, "It is 3.142", None),
        (3.142, "It is 3.142", 1),
        (1234, "José has 1,234", 1),
        (1.234, "La réponse est 1,234.", 1),
        (1234.5, "1.234,50 €", 1),
        (1234.5, "1 234,5", 1),
        (1234567, "1.234.567", 1),
        (1234, "1'234", 1),
        (0.5, "0,5", 1),
        ("1,5", "1.5", 1),
        (12.5, "١٢٫٥", 1),
        (-5, "答案是-5", 1),
        (3, "3 Millionen", 0),
        (3, "3 million", 0),
        (3, "3M", None),
        (3_000_000, "3 Millionen", 1),
        (1_500_000, "1,5 млн", 1),
        (500_000, "5 लाख", 1),
        (200, "two hundred", 1),
        (18, "Es ist nicht 18.", 0),
        (18, "17ではなく18です。", 1),
        (18, "Antwort: 18\nProbe: 18 / 2 = 9", 1),
    ],
)
def test_numbers_in_other_languages(grade, answer, reply, reward):
    outcome = grade("number", answer, reply)
    assert (outcome.reward, "ungraded" in outcome.metrics) == (reward or 0, reward is None)


def test_the_question_gives_the_language_and_the_unit(grade):
    assert grade("number", 70000, "70.000", question="Wie hoch ist der Gewinn?").reward == 1
    assert grade("number", 3, "3 million", question="How many, in millions?").reward == 1
    assert grade("number", 3, "3 million", question="What is half of 6 million?").reward == 0


@pytest.mark.parametrize(
    "reply",
    ["", "No idea.", "9 * 2", "What is 84 / 2?", "It is not 18.", "17-18", r"18\pi", "x > 18", "2^18"],
)
def test_what_is_not_a_worked_out_number_is_no_answer(reply):
    with pytest.raises(NoAnswer):
        value_of(reply)


@pytest.mark.parametrize("reply", ["9 * 2 = 18", "She has 18. Next we", "The answer is 18", r"\boxed{18"])
def test_a_cut_off_reply_gets_nothing_for_its_last_number(reply):
    with pytest.raises(NoAnswer):
        value_of(reply, cut_off=True)


@pytest.mark.parametrize("reply", [r"\boxed{18} since 9", "The answer is 18. To see why, take 9"])
def test_an_answer_stated_before_the_cut_counts(reply):
    assert value_of(reply, cut_off=True) == 18


@pytest.mark.parametrize(
    ("a", "b", "equal"),
    [
        ("0.333333", "1/3", True),
        ("0.33", "1/3", False),
        ("1000000001", "1000000000", False),
        ("0.0000001", "0.0000002", False),
        ("50%", "50", True),
        ("50%", "0.5", True),
        ("50%", "0.5%", False),
        ("5 million", "5 billion", False),
    ],
)
def test_equality(a, b, equal):
    assert as_number(a).equals(as_number(b)) is equal


@pytest.mark.parametrize("text", ["2x", "3 i", r"2\pi", "1, 2", "(3)", "101_2", "4:30", "1/0", "1e999999999"])
def test_other_maths_is_not_a_number(text):
    assert as_number(text) is None


DRESSES = ["{}", "**{}**", "\\boxed{{{}}}", "#### {}", "The answer is ${}.", "So she has {} eggs left."]


@given(st.integers(-(10**15), 10**15), st.sampled_from(DRESSES), st.sampled_from(["{}", "{:,}", "{}.0"]))
def test_any_number_in_any_dress(number, dress, spelling):
    assert value_of("First, 7 + 4 = 11.\n" + dress.format(spelling.format(number))) == number


@given(
    st.lists(st.integers(0, 9999), min_size=2, max_size=5, unique=True),
    st.sampled_from(DRESSES),
    st.sampled_from([" or ", ", or ", " and "]),
)
def test_any_list_in_any_dress(numbers, dress, joint):
    with pytest.raises((SeveralAnswers, Unclear)):
        value_of(dress.format(joint.join(map(str, numbers))))
