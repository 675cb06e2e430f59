import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.grading.judge import read_verdict
from clawloop.learn.rules.edits import Edit
from clawloop.learn.rules.parsing import parse_edits

JSON = '{"edits": [{"op": "add", "text": "Be brief."}]}'


@pytest.mark.parametrize(
    "reply",
    [
        JSON,
        f"```json\n{JSON}\n```",
        f"I looked at [1] and {{things}}. Here you go: {JSON} Good luck!",
        f'The format is {{"edits": []}}, so:\n{JSON}',
        '[{"op": "ADD", "Text": "Be brief."}]',
        '{"op": "add", "text": "Be brief."}',
        '{"edits": [{"op": "add", "text": "Be brief."},]}',
        '{"edits": ["Be brief."]}',
        '["Be brief."]',
        "Be brief.",
        'Rule: "Be brief."',
        "Here is my rule:\nBe brief.",
        "Some rules:\n1. **Be brief.**\nThat is all.",
        "- Be brief.",
        "1. [r10] Be brief.",
        "[rule1] Be brief.",
        JSON.replace("Be", "[r2] Be"),
        "What went wrong:\n- The replies ran long.\n\n**Rule:** Be brief.",
        '{"rules": [{"rule": "Be brief."}]}',
    ],
)
def test_every_wrapping_gives_the_same_edit(reply):
    assert parse_edits(reply) == [Edit(op="add", text="Be brief.")]


def test_a_small_models_lists_are_read_rule_by_rule():
    reply = "1. **Be brief.** (applicable to failures 1, 2 and 5)\n2. Give a date (day first)."
    assert [(edit.text, edit.failures) for edit in parse_edits(reply)] == [
        ("Be brief.", [1, 2, 5]),
        ("Give a date (day first).", None),
    ]
    reply = "[system_prompt]\nIf it is late, say so.\n\n[system_prompt]\nIf it is lost, resend it."
    assert [edit.text for edit in parse_edits(reply)] == [
        "If it is late, say so.",
        "If it is lost, resend it.",
    ]


def test_revisions_and_removals_keep_their_ids():
    reply = '[{"op": "revise", "id": "[r1]", "text": "New."}, {"op": "remove", "id": "r2"}, {"op": "x"}]'
    assert parse_edits(reply) == [Edit(op="revise", id="r1", text="New."), Edit(op="remove", id="r2")]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        '{"edits": []}',
        "[]",
        "No changes are needed.",
        "I'm sorry, I can't help with that.",
        JSON[:-5],
        JSON[:-2] + ', {"op": "add", "text": "Be',
        '{"thoughts": "all is well"}',
        "words " * 200,
        "[" * 100_000,
    ],
    ids=range(10),
)
def test_what_is_no_edit_never_becomes_a_rule(reply):
    assert parse_edits(reply) == []


@given(
    st.lists(
        st.sampled_from(
            ['{"edits":', '{"op":', '"text":', '"add"', "1", "[", "]", "}", ",", "- a b", "\n", "null"]
        )
    )
)
def test_any_reply_can_be_read(pieces):
    assert all(isinstance(edit, Edit) for edit in parse_edits("".join(pieces)))


def texts_in(string):
    return [edit.text for edit in parse_edits(f'Here: {{"edits": [{{"op": "add", "text": "{string}"}}]}}')]


@pytest.mark.parametrize(
    "text",
    [
        r"Write \boxed{} \frac{1}{2} \times 3",
        r"Keep \sqrt{2} exact",
        r"Write \nu, x \neq 0, a \ne b, \nabla f and x \notin A",
        r"Use \text{cm}, \textbf{x}, \theta, \tan x and x \to 0",
        r"Pair \left( with \right), and \rho with \rangle",
        r"Use \underline{x}, \(y\), \{1\} and 5\,000\ m",
        r"Save to C:\new\table\report.txt or D:\temp",
        r"Look in C:\Program Files\node and C:\Users\nina\u0041",
        r"Match \bID-\d+\t\w*\.txt\b and [^\n]+",
    ],
)
def test_backslashes_are_kept_whether_or_not_they_were_doubled(text):
    assert texts_in(text) == texts_in(json.dumps(text)[1:-1]) == [text]
    assert read_verdict(f'{{"reason": "{text}", "score": 1}}').feedback == text
    assert parse_edits(text) == [Edit(op="add", text=text)]


@pytest.mark.parametrize(
    ("string", "text"),
    [
        (r"One.\nnot two\n\nuse\tthree\r\n\"caf\u00e9\" a\/b", 'One.\nnot two\n\nuse\tthree\r\n"café" a/b'),
        (
            r"Use \sqrt{2}.\nThen say \"done\", and don\'t stop",
            'Use \\sqrt{2}.\nThen say "done", and don\'t stop',
        ),
        (r"Use \\frac and \boxed{}", r"Use \frac and \boxed{}"),
        (r"In \\int, let\nu = x", "In \\int, let\nu = x"),
        (r"Q:\nwhy\nOption C:\nyes\ni) so\ne.g. this", "Q:\nwhy\nOption C:\nyes\ni) so\ne.g. this"),
    ],
)
def test_real_escapes_still_work(string, text):
    assert texts_in(string) == [text]


@pytest.mark.parametrize(
    "before", ["Ask for:", "Ask for the name", "Ask for: ", "Plan B", "See [^1]", "**Ask**"]
)
@pytest.mark.parametrize(
    "line",
    [
        *("\ne-mail", "\ne-Ticket", "\neg. this", "\ni.e. this", "\ni'm here", "\nu-turn", "\nless than 5"),
        *("\nsim card", "\nmid-range", "\nparallel calls", "\nexists already", "\n\tan apple", "\n\textra"),
    ],
)
def test_white_space_before_a_word_is_no_latex(before, line):
    assert texts_in(json.dumps(before + line)[1:-1]) == [before + line]


@pytest.mark.parametrize(
    "text", ["By phone or \ne-mail", "Option C:\r\nyes", "Grade D:\tFail", "Jo\text. 12"]
)
def test_valid_json_with_a_sensible_reading_is_left_alone(text):
    assert texts_in(json.dumps(text)[1:-1]) == [text]


@pytest.mark.parametrize("text", [r"If x\ne0", r"If x\ne y", r"Use $\nu$", r"Use \ne here", r"If 3 \nmid n"])
def test_a_command_among_maths_is_repaired(text):
    assert texts_in(text) == [text]


@pytest.mark.parametrize(
    ("reply", "rules"),
    [
        ("# Rule 1: Be brief.\n# Rule 2: Be kind.", ["Be brief.", "Be kind."]),
        ("# Rules\nBe brief.", ["Be brief."]),
        ("# Failure 1 (reward 0)", []),
    ],
)
def test_a_heading_is_no_rule_unless_it_is_labelled_as_one(reply, rules):
    assert [edit.text for edit in parse_edits(reply)] == rules
