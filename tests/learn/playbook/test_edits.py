from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.agent.playbook import Playbook, Rule
from clawloop.config.train import PlaybookConfig
from clawloop.learn.playbook.edits import Edit, Inapplicable, apply_edit, gist

TWO = Playbook(entries=(Rule(id="r1", text="Round up."), Rule(id="r2", text="Use x + 1.")))


def texts(edit):
    return [rule.text for rule in apply_edit(TWO, edit, PlaybookConfig(), 3).rules]


def test_edits_are_deltas_that_keep_the_order():
    assert texts(Edit(op="add", text="Use x - 1.")) == ["Round up.", "Use x + 1.", "Use x - 1."]
    assert texts(Edit(op="revise", id="r1", text="Round down.")) == ["Round down.", "Use x + 1."]
    assert texts(Edit(op="remove", id="r1")) == ["Use x + 1."]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (Edit(op="add", text="always  ROUND up!"), "repeats r1"),
        (Edit(op="revise", id="r2", text="Round up"), "repeats r1"),
        (Edit(op="remove", id="r7"), "no entry"),
        (Edit(op="add", text="..."), "no text"),
        (Edit(op="add", text="word " * 2000), "limit of 2000 tokens"),
    ],
)
def test_an_edit_that_cannot_apply_says_why(edit, reason):
    with pytest.raises(Inapplicable, match=reason):
        texts(edit)


RULE_EDITS = st.builds(
    Edit,
    op=st.sampled_from(["add", "revise", "remove"]),
    id=st.sampled_from(["r0", "r1", "e2", "r3"]),
    text=st.text("ab B.é", max_size=40),
    task_id=st.none(),
    messages=st.none(),
)
EXAMPLES = st.sampled_from("xyz").map(
    lambda name: Edit(op="add", task_id=name, messages=[{"role": "user", "content": name}])
)


@given(st.lists(RULE_EDITS | EXAMPLES, max_size=25))
def test_no_run_of_edits_breaks_a_limit_or_makes_a_twin(edits):
    config, playbook = PlaybookConfig(max_tokens=40, max_examples=2), Playbook()
    for number, edit in enumerate(edits):
        with suppress(Inapplicable):
            playbook = apply_edit(playbook, edit, config, number)
        assert playbook.tokens <= 40
        assert len(playbook.examples) <= 2
        assert len({entry.id for entry in playbook.entries}) == len(playbook.entries)
        assert len({tuple(gist(rule.text)) for rule in playbook.rules}) == len(playbook.rules)
    assert Playbook.model_validate_json(playbook.model_dump_json()) == playbook
