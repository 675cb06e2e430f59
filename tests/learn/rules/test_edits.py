import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.agent.playbook import Playbook, Rule
from clawloop.learn.rules.candidates import Candidate, playbook_with, prerequisites
from clawloop.learn.rules.edits import Edit, gist, problem_with, with_merges
from clawloop.runs.stored import checked, to_json

TWO = Playbook(entries=(Rule(id="r1", text="Round up."), Rule(id="r2", text="Use x + 1.")))


def candidate(edit, playbook=TWO, new_id="r3"):
    replaces = [entry for entry in playbook.entries if entry.id in edit.affected]
    return Candidate(edit=edit, id=edit.id or new_id, replaces=replaces)


def texts(edit):
    return [rule.text for rule in playbook_with(TWO, [candidate(edit)]).rules]


def test_edits_are_deltas_that_keep_the_order():
    assert texts(Edit(op="add", text="Use x - 1.")) == ["Round up.", "Use x + 1.", "Use x - 1."]
    assert texts(Edit(op="revise", id="r1", text="Round down.")) == ["Round down.", "Use x + 1."]
    assert texts(Edit(op="remove", id="r1")) == ["Use x + 1."]


def test_a_removal_and_the_text_that_covers_it_are_one_merge():
    edits = [Edit(op="revise", id="r1", text="Use x + 1, and round up."), Edit(op="remove", id="r2")]
    [merge] = with_merges(edits, TWO)
    assert texts(merge) == ["Use x + 1, and round up."]
    assert len(with_merges([Edit(op="revise", id="r1", text="Round down."), edits[1]], TWO)) == 2


def test_a_revision_needs_the_edit_that_it_revises():
    added = candidate(Edit(op="add", text="Show the steps."))
    revised = candidate(Edit(op="revise", id="r3", text="Show one step."), playbook_with(TWO, [added]))
    assert prerequisites([added, revised]) == [set(), {0}]
    assert playbook_with(TWO, [revised]) is None


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (Edit(op="add", text="always  ROUND up!"), "repeats r1"),
        (Edit(op="revise", id="r2", text="Round up"), "repeats r1"),
        (Edit(op="remove", id="r7"), "no entry"),
        (Edit(op="add", text="..."), "no text"),
    ],
)
def test_an_edit_that_cannot_apply_says_why(edit, reason):
    assert reason in problem_with(edit, TWO)


RULE_EDITS = st.builds(
    Edit,
    op=st.sampled_from(["add", "revise", "remove"]),
    id=st.sampled_from(["r0", "r1", "e2", "r3"]),
    text=st.text("ab B.é", max_size=40),
    task_id=st.none(),
    messages=st.none(),
    merges=st.none(),
    failures=st.none(),
)
EXAMPLES = st.sampled_from("xyz").map(
    lambda name: Edit(op="add", task_id=name, messages=[{"role": "user", "content": name}])
)


@given(st.lists(RULE_EDITS | EXAMPLES, max_size=25))
def test_no_run_of_edits_makes_a_twin(edits):
    playbook = Playbook()
    for number, edit in enumerate(edits):
        if not problem_with(edit, playbook):
            edit = edit.model_copy(update={"id": None}) if edit.op == "add" else edit
            playbook = playbook_with(playbook, [candidate(edit, playbook, f"r{number}")])
        assert len({entry.id for entry in playbook.entries}) == len(playbook.entries)
        assert len({tuple(gist(rule.text)) for rule in playbook.rules}) == len(playbook.rules)
    assert checked(json.loads(to_json(playbook)), Playbook, Path()) == playbook


@pytest.mark.parametrize("texts", [('Separate with ",".', 'Separate with ";".'), ('Say "OK".', 'Say "ok".')])
def test_rules_that_quote_different_text_do_not_repeat_each_other(texts):
    first, second = (Edit(op="add", text=text) for text in texts)
    assert first.key != second.key
    assert problem_with(second, Playbook(entries=(first.entry("r1"),))) is None
