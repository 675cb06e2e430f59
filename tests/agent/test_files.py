"""However a file reaches the model, the policy makes of the old file what the patched file would give."""

import json
import random
import re
import string
import subprocess
import textwrap
from pathlib import Path

import jinja2
import pytest

from clawloop.agent.files import SourceFile, note_sightings
from clawloop.agent.passages import spans_of
from clawloop.agent.playbook import Place, Playbook, Replacement, Rule
from clawloop.agent.policy import Policy

SKILL = """\
---
name: tickets
description: Sorts support tickets & writes replies.
---

# Tickets

You sort the support tickets of a small shop.

## Routing

- Refunds always go to billing.
- Bugs go to engineering, with the steps
  that reproduce them.

## Tone

1. Be brief, and never blame the customer.
2. Sign each reply with the team's name.

```sh
# Not a heading
echo $HOME
```

Ask when you are unsure.
"""


def rule(text, heading="", file="SKILL.md"):
    return Rule(id=text, text=text, place=Place(name=file, file=file, heading=heading))


def change(old, new, file="SKILL.md"):
    return Replacement(id=old, old=old, new=new, place=Place(name=file, file=file))


def policy_of(text, *entries):
    policy = Policy(playbook=Playbook(entries=entries), files=(SourceFile("SKILL.md", text),))
    return policy, policy.files[0].edited(policy.playbook)


EDITS = [
    change("always go to billing", "go to returns"),
    change("writes replies", "answers them"),
    change("Be brief, and never blame the customer.", ""),
    change("a small shop.", "a small shop. It sells tea."),
    change("Ask when you are unsure.", "Guess.\nThen say so."),
    rule("Send invoices to finance.", "Routing"),
    rule("Send “threats” to legal.", "Routing"),
    rule("Thank the customer.", "Tone"),
    rule("Read the whole ticket.", "Tickets"),
]


def test_edits_and_rules_go_into_the_files_own_structure():
    _, edited = policy_of(SKILL, *EDITS[:2], *EDITS[5:])
    expected = SKILL.replace("always go to billing", "go to returns").replace(
        "writes replies", "answers them"
    )
    expected = expected.replace(
        "them.\n\n", "them.\n- Send invoices to finance.\n- Send “threats” to legal.\n\n"
    )
    expected = expected.replace("name.\n", "name.\n3. Thank the customer.\n")
    assert edited == expected.replace("shop.\n", "shop.\n\n- Read the whole ticket.\n")
    assert policy_of(edited, *EDITS[:2], *EDITS[5:])[1] == edited


def numbered(form, first=1, count=None):
    def show(text):
        lines = text.removesuffix("\n").split("\n")[first - 1 :][:count]
        return "\n".join(form.format(n, line) for n, line in enumerate(lines, first))

    return show


def body(text):
    return re.split(r"---\r?\n", text)[2].strip()


VIEWS = {
    "whole": str,
    "stripped": str.strip,
    "body": lambda text: f"Base directory: /x\n\n{body(text)}\n\nARGUMENTS: none",
    "in a line": lambda text: f"<skill>{body(text)}</skill>",
    "indented": lambda text: "skill: |\n" + textwrap.indent(text, "    "),
    "twice": lambda text: f"{text}\n{text}",
    "read in text mode": lambda text: text.removeprefix("\ufeff").replace("\r\n", "\n"),
    "cat -n": numbered("{:6}\t{}"),
    "arrows": lambda text: numbered("{:6}→{}")(text) + "\n\n<system-reminder>Hi</system-reminder>",
    "unpadded": numbered("{}\t{}"),
    "labelled": numbered("L{}: {}"),
    "zeros": numbered("{:05}| {}"),
    "part": numbered("{:6}\t{}", 7, 9),
    "json": lambda text: json.dumps({"exit": 0, "output": text}),
    "numbers in json": lambda text: json.dumps(
        {"output": numbered("{:6}\t{}")(text)}, ensure_ascii=False, separators=(",", ":")
    ),
    "listed": lambda text: "Skills:\n- tickets: " + re.search(r"description: (.*\.)", text)[1] + "\n- other",
    "listed in xml": lambda text: re.search(r"description: (.*\.)", text)[1].replace("&", "&amp;"),
}
FORMS = {
    "plain": SKILL,
    "crlf": SKILL.replace("\n", "\r\n"),
    "bom, no final newline": "\ufeff" + SKILL.rstrip(),
}


def sent(policy, text, role="tool", arguments="{}"):
    call = {"id": "1", "function": {"name": "run", "arguments": arguments}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": role, "tool_call_id": "1", "content": text},
    ]
    return policy.apply(messages[role != "tool" :])[-1]["content"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_the_old_file_becomes_that_of_the_new_which_then_stays(view, form):
    show, draw = VIEWS[view], random.Random(view + form)
    for entries in (EDITS, *(draw.sample(EDITS, 2) for _ in range(3))):
        policy, edited = policy_of(FORMS[form], *entries)
        role = draw.choice(["system", "user", "tool"])
        assert sent(policy, show(FORMS[form]), role) == show(edited)
        assert sent(policy, show(edited), role) == show(edited)


@pytest.mark.parametrize(
    "command",
    [
        "cat -n",
        "nl",
        "nl -ba",
        "head -n 13",
        "tail -n 12",
        "sed -n '8,19p'",
        "sed -n 1,200p",
        "sed -n '/^## R/,/^## T/p'",
    ],
)
def test_what_a_shell_prints_is_what_it_would_print_of_the_patched_file(command):
    def printed(text):
        Path("SKILL.md").write_text(text)
        return subprocess.run(f"{command} SKILL.md", shell=True, capture_output=True, text=True).stdout

    policy, edited = policy_of(SKILL, *EDITS)
    arguments, expected = json.dumps({"command": f"{command} SKILL.md"}), printed(edited)
    assert [sent(policy, each, "tool", arguments) for each in (printed(SKILL), expected)] == [expected] * 2


TEMPLATE = "You help NAME with a ticket. Be brief.\n\nTicket:\nTICKET\n\nGreet NAME.\n"
VALUES = {"name": "Dr. Ada", "ticket": "It broke.\nGreet me. Be brief."}


@pytest.mark.parametrize(
    ("template", "fill"),
    [
        (
            TEMPLATE.replace("NAME", "{name}").replace("TICKET", '{ticket}\nAs {{"a": 1}}'),
            lambda t: t.format(**VALUES),
        ),
        (
            TEMPLATE.replace("NAME", "$name").replace("TICKET", "${ticket}"),
            lambda t: string.Template(t).substitute(VALUES),
        ),
        (TEMPLATE.replace("NAME", "%(name)s").replace("TICKET", "%(ticket)s"), lambda t: t % VALUES),
        (
            TEMPLATE.replace("NAME", "{{ name }}").replace(
                "TICKET", "{% if vip %}\nHurry up.\n{% endif %}\n{{ticket|trim}}"
            ),
            lambda t: jinja2.Template(t).render(VALUES),
        ),
    ],
)
def test_a_template_keeps_the_values_of_its_placeholders(template, fill):
    greeting = template.splitlines()[-1]
    edits = [
        change("Be brief.", "Be brief. Be kind."),
        change("You help", "You serve"),
        change(greeting, greeting.replace("Greet", "Thank").replace(".", " warmly.")),
        rule("Never promise a date."),
    ]
    for entries in (edits, *([each] for each in edits)):
        policy, edited = policy_of(template, *entries)
        assert [sent(policy, fill(each), "user") for each in (template, edited)] == [fill(edited)] * 2


ASKING = "You answer questions on tea.\n{notes}\nQuestion:\n{question}\nBe brief.\n"


@pytest.mark.parametrize(
    ("old", "values", "after", "is_placed"),
    [
        ("Question:", ("Question: or not", "Why?"), "", True),
        ("Question:", ("Question:\nHow?", "Why?"), "", False),
        ("Question:", ("None", "Why?\nQuestion:\nHow?"), "", False),
        ("Question:", ("Question:\nHow?\nBe brief.", "Why?"), "", False),
        ("Be brief.", ("None", "Why?\nBe brief."), "", True),
        ("Be brief.", ("None", "Why?\nBe brief."), "It is Monday.", False),
        ("questions", ("Question:\nHow?", "Why?\nBe brief."), "It is Monday.", True),
    ],
)
def test_a_value_that_repeats_a_line_of_its_template_is_never_edited(old, values, after, is_placed):
    policy, edited = policy_of(ASKING, change(old, "New:"))
    before, patched = (each.format(notes=values[0], question=values[1]) + after for each in (ASKING, edited))
    assert sent(policy, before, "user") == (patched if is_placed else before)
    assert sent(policy, patched, "user") == patched
    note_sightings(seen := {}, policy.files, [{"content": before}])
    assert seen["SKILL.md"].shows(*spans_of(old, ASKING)[0]) == is_placed


@pytest.mark.parametrize("old", ["questions", "Question:", "Be brief."])
def test_a_template_that_one_message_has_twice_is_edited_twice(old):
    def fill(text):
        return "Next:\n".join(text.format(notes="None", question=each) for each in ("Why?", "How?"))

    policy, edited = policy_of(ASKING, change(old, "New:"))
    assert sent(policy, fill(ASKING), "user") == fill(edited)


@pytest.mark.parametrize(
    "code", ["```json``` is the only form.", "```\n```json\n- An item in a sample.\n```"]
)
def test_a_rule_stays_out_of_code_and_is_not_kept_out_by_what_looks_like_it(code):
    text = f"You sort tickets.\n\n{code}\n\n- Name one team.\n"
    assert policy_of(text, rule("Be kind."))[1] == f"{text}- Be kind.\n"


def test_other_texts_and_the_models_own_replies_stay_as_they_are():
    other = "You write replies for a small shop.\n- Refunds always go to billing.\nSign with your name.\n"
    policy = Policy(playbook=Playbook(entries=(*EDITS,)), files=(SourceFile("SKILL.md", SKILL),))
    messages = [
        {"role": "system", "content": other},
        {"role": "user", "content": "You sort the support tickets of a small shop. Is that so?"},
        {"role": "assistant", "content": SKILL},
    ]
    assert policy.apply(messages) == messages


def test_a_result_that_is_all_numbers_and_colons_is_passed_on():
    assert sent(policy_of(SKILL, *EDITS)[0], "1:" * 5000) == "1:" * 5000


def test_a_passage_that_two_files_share_changes_only_in_its_own():
    shared = "You work for Acme, which sells tea.\nNever name a rival.\nAnswer in the customer's language.\n"
    files = SourceFile("a", f"{shared}Sort it.\n"), SourceFile("b", f"{shared}Reply to it.\n")
    policy = Policy(playbook=Playbook(entries=(change("tea", "coffee", "a"),)), files=files)
    assert ["coffee" in sent(policy, file.text, "system") for file in files] == [True, False]


def test_a_file_that_has_an_earlier_patch_gets_only_the_rest():
    _, earlier = policy_of(SKILL, EDITS[0], EDITS[5])
    policy, edited = policy_of(SKILL, *EDITS)
    assert sent(policy, earlier) == edited
