import copy

from clawloop.agent.playbook import Example, Playbook, Rule
from clawloop.agent.policy import Policy

QUESTION = {"role": "user", "content": "2 + 2?"}
TURNS = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
PLAYBOOK = Playbook(entries=(Rule(id="r1", text="Be brief."), Example(id="e2", task_id="t", messages=TURNS)))
RULES = "Follow these rules:\n- Be brief."


def test_an_empty_policy_changes_nothing():
    assert Policy().apply([QUESTION]) == [QUESTION]


def test_rules_join_the_one_system_message_and_examples_are_turns():
    messages = [{"role": "developer", "content": "Mine."}, QUESTION]
    before = copy.deepcopy(messages)
    sent = Policy("Start.", PLAYBOOK).apply(messages)
    assert sent == [{"role": "developer", "content": f"Start.\n\nMine.\n\n{RULES}"}, *TURNS, QUESTION]
    assert messages == before


def test_content_parts_are_kept_whole():
    part = {"type": "text", "text": "Mine.", "cache_control": {"type": "ephemeral"}}
    sent = Policy(playbook=PLAYBOOK).apply([{"role": "system", "content": [part]}, QUESTION])
    assert sent[0]["content"] == [part, {"type": "text", "text": RULES}]


def test_the_version_follows_what_the_model_is_sent():
    renamed = Playbook(entries=(Rule(id="r9", text="Be brief."), PLAYBOOK.entries[1]))
    assert Policy("", renamed).version == Policy("", PLAYBOOK).version
    assert len({p.version for p in (Policy(), Policy("a"), Policy("", PLAYBOOK), Policy(weights="w"))}) == 4
