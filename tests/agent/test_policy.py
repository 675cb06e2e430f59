import copy
from pathlib import Path

from clawloop.agent.agent import with_policy
from clawloop.agent.playbook import Example, Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.llm.protocol import Request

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


def test_versions_are_those_that_the_first_release_stored():
    policies = [Policy(), Policy("a"), Policy("a", PLAYBOOK), Policy("a", PLAYBOOK, "w")]
    released = ["df3952f654f1f0ce", "871cfd24a28c69df", "0fd50251e628cc79", "506790a42c62e40f"]
    assert [policy.version for policy in policies] == released


def test_a_request_gets_the_messages_and_the_adapter_and_keeps_the_rest():
    policy, tools = Policy("Start.", PLAYBOOK, "checkpoints/step-0001"), [{"type": "function"}]
    sent = with_policy(Request([QUESTION], tools, 7, options={"stop": "."}), policy, Path("run"))
    assert sent == Request(
        policy.apply([QUESTION]), tools, 7, Path("run/checkpoints/step-0001"), {"stop": "."}
    )


def test_what_the_messages_already_hold_is_not_added_again():
    policy = Policy("Route tickets.", Playbook(entries=(Rule(id="r1", text="Be brief."),)))
    question = {"role": "user", "content": "Route tickets."}
    sent = policy.apply([question])
    assert policy.apply([{"role": "system", "content": "Route tickets.\n"}, question])[0][
        "content"
    ].split() == (sent[0]["content"].split())
    assert policy.apply(sent) == sent
    assert Policy("Hi").apply([{"role": "system", "content": "History"}])[0]["content"] == "Hi\n\nHistory"
