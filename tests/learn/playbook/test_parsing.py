import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.learn.playbook.edits import Edit
from clawloop.learn.playbook.parsing import parse_edits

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
        "What went wrong:\n- The replies ran long.\n\n**Rule:** Be brief.",
        '{"rules": [{"rule": "Be brief."}]}',
    ],
)
def test_every_dress_gives_the_same_edit(reply):
    assert parse_edits(reply) == [Edit(op="add", text="Be brief.")]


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
