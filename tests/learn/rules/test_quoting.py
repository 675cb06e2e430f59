import json
from pathlib import Path

import pytest

import clawloop
from clawloop import Task
from clawloop.core.episode import Episode
from clawloop.learn.rules.quoting import Rows
from tests.commands import read_lines
from tests.world import train_in

ROWS = [
    ("Hi, I'm Priya Raman. Card 4539 1488 0343 6467 was declined for order A8837261.", "Declined Card"),
    ("Refund Marek Kowalczyk at marek.k@corp.com or +44 7911 123456, for the Platinum Card.", "refund"),
    ("my name is zoltan and since my divorce last spring I cannot pay for the Zephyr Max plan", "hardship"),
    (
        "Is Apple Pay in Oslo? I'm Gold, password is hunter22.\nThanks,\nWill Brown",
        "Ring 020 7946 0958 for that",
    ),
    ("Will my card pay for the Zephyr Max, or will it not?", "Ring 020 7946 0958 to find out"),
    ("It will not take my card.", "Declined Card"),
]
TASKS = [Task(f"t{n}", *row) for n, row in enumerate(ROWS)]


def quoted_in(rule):
    read = [
        Episode(
            task_id=task.id,
            split="train",
            policy="",
            playbook="",
            reward=0,
            feedback=f"Expected: {task.answer}",
            messages=[{"role": "user", "content": task.input}],
        )
        for task in TASKS[:4]
    ]
    return Rows(read, TASKS, ["Gold members write to anna@acme.com."]).quoted_in(rule)


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        ("If Priya Raman writes, say Declined Card.", "a name"),
        ("Priya's tickets are urgent.", "a name"),
        ("Refund marek kowalczyk.", "a name"),
        ("Kowalczyk gets refunds.", "a name"),
        ("Zoltan cannot pay.", "a name"),
        ("Will Brown uses wallets.", "a name"),
        ("4539148803436467 is blocked.", "an address"),
        ("The card ending in 6467 is blocked.", "an address"),
        ("Write to Marek.K@corp.com.", "an address"),
        ("Ring 07911 123456.", "an address"),
        ("A8837261 was declined.", "an id"),
        ("The password is hunter22", "a key"),
        ('"Since my divorce last spring I cannot pay for the Zephyr Max" is hardship.', "a sentence"),
    ],
)
def test_a_rule_that_quotes_one_row_is_found(rule, kind):
    assert quoted_in(rule).startswith(kind)


@pytest.mark.parametrize(
    "rule",
    [
        "When a card was declined, answer Declined Card.",
        "Refund the Platinum Card and Zephyr Max. Apple Pay works in Oslo.",
        "Will it be paid? If they say 'cannot pay', answer hardship.",
        "Send Gold members to anna@acme.com, and others to support@acme.com or 020 7946 0958.",
        "Write phones like 415-555-0100. A kilometre has 1000000 millimetres.",
    ],
)
def test_labels_products_and_the_operators_details_stay(rule):
    assert quoted_in(rule) is None


def test_a_quoting_rule_is_never_sent_however_well_it_does():
    rows = [
        {"question": f"I am Priya R{'a' * n}man, and want money back", "answer": "refund"} for n in range(24)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def respond(body):
        first, last = body["messages"][0]["content"], body["messages"][-1]["content"]
        if body["model"] == "reflector":
            name = last.partition("I am ")[2].partition(",")[0]
            texts = (f"As for {name}, say refund.", "For money back, say refund.")
            return json.dumps({"edits": [{"op": "add", "text": text} for text in texts]})
        assert "As for" not in first
        return "refund" if "say refund" in first else "other"

    settings = {"env_config": {"path": "rows.jsonl", "grader": "exact"}, "playbook": {"max_examples": 0}}
    train_in(respond, env_type="dataset", n_iterations=1, **settings)
    assert [rule.text for rule in clawloop.load("run").playbook.rules] == ["For money back, say refund."]
    assert "it quotes a name from one row" in [edit.get("reason") for edit in read_lines("run/edits.jsonl")]
