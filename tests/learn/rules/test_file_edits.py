import json

import pytest

from clawloop.agent.files import SourceFile
from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.train import PlaybookConfig
from clawloop.core.episode import Episode
from clawloop.learn.rules.parsing import parse_edits
from clawloop.learn.rules.texts import Texts, Unplaceable
from tests.agent.test_files import SKILL

TEMPLATE = "You answer {name}, who may be upset.\nTicket: {ticket}\nReply in one line."
JINJA = (
    "List the open orders.\n{% for o in orders %}\nOrder number {{ o }}\n{% endfor %}\nStop there, please."
)
FILES = [
    SourceFile("skills/tickets/SKILL.md", SKILL),
    SourceFile("reply.txt", TEMPLATE),
    SourceFile("orders.j2", JINJA),
    SourceFile("long.md", "This first line is the only one that the agent reads.\nNobody reads this far.\n"),
]
SHOWN = [
    SKILL,
    TEMPLATE.format(name="Ada", ticket="Hi"),
    "List the open orders.\n\nOrder number 1\n\nStop there, please.",
    FILES[3].text.splitlines()[0],
]
MESSAGES = [{"role": "system", "content": "Work for Acme."}, *({"role": "tool", "content": t} for t in SHOWN)]
EPISODE = Episode(task_id="t", split="train", policy="", playbook="", reward=0, messages=MESSAGES)


def placed(**edit):
    [edit] = parse_edits(json.dumps({"edits": [edit]}))
    return Texts("", [EPISODE], files=FILES).placed(edit, Playbook(), [EPISODE], PlaybookConfig())


@pytest.mark.parametrize(
    ("text", "target", "place"),
    [
        ("Use no emoji.", "skills/tickets/SKILL.md#Tone", (FILES[0].name, "Tone")),
        ("Use no emoji.", "[SKILL.md] > ## routing", (FILES[0].name, "Routing")),
        ("Partial refunds go to sales.", None, (FILES[0].name, "Routing")),
        ("Never blame a courier.", "nonsense", (FILES[0].name, "Tone")),
        ("Use no emoji.", "reply.txt", ("reply.txt", "")),
    ],
)
def test_a_rule_goes_under_the_heading_that_it_names_or_fits(text, target, place):
    found = placed(op="add", text=text, target=target).place
    assert (found.file, found.heading) == place


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("writes replies", "answers them", None),
        ("$HOME", "$PWD", None),
        ("You answer {name},", "You greet {name} warmly,", None),
        ("Work for Acme.", "Work.", "no file holds"),
        ("name: tickets", "name: other", "front matter"),
        ("writes replies", "writes: replies", "front matter"),
        ("writes replies", "writes # replies", "front matter"),
        ("--- # Tickets", "# Tickets", "front matter"),
        ("Ask when", "Run !`make` when", "command"),
        ("Nobody reads", "All read", "no request has shown"),
        ("Order number", "Order", "loop"),
        ("one line", "one line to {name}", "placeholder"),
        ("one line", 'JSON like {"a": 1}', "engine"),
    ],
)
def test_an_edit_that_would_break_a_file_or_go_unmeasured_is_refused(old, new, reason):
    if reason is None:
        assert placed(op="replace", old=old, new=new).place.file
    else:
        with pytest.raises(Unplaceable, match=reason):
            placed(op="replace", old=old, new=new)


def test_no_rule_goes_into_a_part_that_the_model_never_saw():
    with pytest.raises(Unplaceable, match=r"no request has shown a part of long\.md"):
        placed(op="add", text="Use no emoji.", target="long.md")


def test_a_transcript_names_a_file_in_place_of_its_text():
    read = {"role": "tool", "content": f"Read:\n{SKILL}"}
    assert Texts("", [EPISODE], files=FILES).abridged(read)["content"] == f"Read:\n[{FILES[0].name}]\n"


def test_a_policy_without_files_keeps_the_version_that_its_episodes_are_stored_under():
    edit = Texts("Be brief.", []).placed(
        *parse_edits('{"edits": [{"old": "brief", "new": "kind"}]}'), Playbook(), [], PlaybookConfig()
    )
    assert Policy("Be brief.", Playbook(entries=(edit.entry("t1"),))).version == "7e1d7e243b15e0cb"
