import json
import random
from contextlib import nullcontext
from pathlib import Path

import pytest

import clawloop
from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.agent.protection import protected_spans
from clawloop.cli.output import summarise_run
from clawloop.config.train import PlaybookConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.errors import ConfigError
from clawloop.learn.rules.briefing import Briefing, build_prompt
from clawloop.learn.rules.candidates import Candidate, fits, playbook_with
from clawloop.learn.rules.edits import edits_between
from clawloop.learn.rules.parsing import parse_edits
from clawloop.learn.rules.texts import Texts, Unplaceable
from clawloop.runs.export.diff import misfits
from tests.world import train_in

WRONG, RIGHT = "Refunds always go to billing.", "Refunds go to returns."
SORTER, WRITER = f"You sort tickets.\n{WRONG}\nBe brief.", "You write to the customer.\nBe brief."
SCHEMA = {"properties": {"id": {"type": "string", "description": "Its digits."}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds it.", "parameters": SCHEMA}}
EMPTY = Playbook()


def episode(*prompts):
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    messages = [message for prompt in prompts for message in ({"role": "system", "content": prompt}, *said)]
    return Episode(
        task_id="t", split="train", policy="", playbook="", reward=0, messages=messages, tools=[TOOL]
    )


TEXTS = Texts("Work for Acme.", [episode(SORTER, WRITER)])


def placed(playbook=EMPTY, config=None, **edit):
    [edit] = parse_edits(json.dumps({"edits": [{"op": "replace"} | edit]}))
    return TEXTS.placed(edit, playbook, [], config or PlaybookConfig())


def playbook_of(*edits, base=EMPTY):
    old = [[entry for entry in base.entries if entry.id in edit.affected] for edit in edits]
    numbered = enumerate(zip(edits, old, strict=True), len(base.entries))
    return playbook_with(base, [Candidate(edit=e, id=f"t{n}", replaces=gone) for n, (e, gone) in numbered])


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        ({"old": WRONG, "target": "nonsense"}, 'the prompt "You sort tickets."'),
        ({"old": "Be brief.", "target": "[Prompt2]"}, 'the prompt "You write to the customer."'),
        ({"old": "Be brief.", "target": "sort tickets"}, 'the prompt "You sort tickets."'),
        ({"old": "Acme"}, "system_prompt"),
        ({"old": "digits"}, "the parameter find.id"),
        ({"old": "Finds it."}, "the tool find"),
        ({"op": "add", "text": "One word.", "target": 1}, 'the prompt "You sort tickets."'),
        ({"op": "add", "text": "One word."}, None),
    ],
)
def test_an_edit_finds_its_text(edit, name):
    place = placed(new="x", **edit).place
    assert (place and place.name) == name


@pytest.mark.parametrize(
    ("old", "settings", "reason"),
    [
        ("Be brief.", {}, "in prompt1 and prompt2"),
        ("string", {}, "holds that passage"),
        ("", {}, "holds that passage"),
        ("x", {}, "holds that passage"),
        (WRONG, {"rewrite": False}, "rewrite is false"),
        ("Refunds always", {"protect": ["always  go"]}, "protect"),
        ("billing", {"protect": ["“refunds always go to Billing!”"]}, "protect"),
        (WRONG, {"protect": ["billing. Be brief."]}, "protect"),
    ],
)
def test_a_replacement_that_may_not_be_made_says_why(old, settings, reason):
    with pytest.raises(Unplaceable, match=reason):
        placed(old=old, new="x", config=PlaybookConfig(**settings))


@pytest.mark.parametrize(
    ("edit", "is_allowed"),
    [
        ({"old": "Greet {name}.", "new": "Thank {name} warmly."}, True),
        ({"old": "Greet {name}.", "new": "Greet them."}, False),
        ({"old": "name", "new": "user"}, False),
        ({"old": "Be brief.", "new": "Be brief, {{ title }}."}, False),
        ({"op": "add", "text": "Spell {name} rightly."}, True),
        ({"op": "add", "text": 'Reply {"city": "Oslo"}.'}, True),
        ({"op": "add", "text": "Mention {city}."}, False),
    ],
)
def test_an_edit_leaves_a_template_with_the_same_placeholders(edit, is_allowed):
    [edit] = parse_edits(json.dumps({"edits": [{"op": "replace"} | edit]}))
    with nullcontext() if is_allowed else pytest.raises(Unplaceable, match="placeholder"):
        assert Texts("Greet {name}. Be brief.", []).placed(edit, EMPTY, [], PlaybookConfig())


def test_a_replacement_with_no_new_text_deletes_nothing():
    assert parse_edits(json.dumps({"edits": [{"op": "replace", "old": WRONG}]})) == []


@pytest.mark.parametrize(
    ("edit", "lines"),
    [
        ({"old": "returns", "new": "finance"}, ["Refunds go to finance.", "Be brief."]),
        ({"old": f"{RIGHT} Be brief.", "new": "Guess."}, ["Guess."]),
        ({"op": "revise", "id": "t0", "text": "Ask."}, ["Ask.", "Be brief."]),
        ({"old": RIGHT, "new": WRONG}, [WRONG, "Be brief."]),
    ],
)
def test_a_replaced_passage_can_be_edited_again(edit, lines):
    first = playbook_of(placed(old=WRONG, new=RIGHT))
    second = playbook_of(placed(first, **edit), base=first)
    assert len(second.entries) == (WRONG not in lines)
    [sent] = Policy(playbook=second).apply([{"role": "system", "content": SORTER}])
    assert sent["content"].splitlines()[1:] == lines


def test_replacements_that_overlap_share_no_playbook_and_a_rollback_bars_them():
    one, two, three = (placed(old=old, new="x") for old in ("Refunds always", "always go", "billing"))
    assert [fits(playbook_of(one, other), PlaybookConfig()) for other in (two, three)] == [False, True]
    assert [edit.key for edit in edits_between(EMPTY, playbook_of(one))] == [one.key]


def test_the_reflector_sees_each_text_once_as_the_agent_is_sent_it():
    policy = Policy(playbook=playbook_of(placed(old="digits", new="letters")))
    briefing = Briefing(policy, TEXTS, [episode(SORTER, f"{WRITER}\nName: Ada")] * 2, [], [], "")
    body = build_prompt(briefing, PlaybookConfig(), 9000)[-1]["content"]
    for text in (f"[prompt1]\n{SORTER}", WRITER, "[find] Finds it.", "[find.id] Its letters.", '"string"'):
        assert body.count(text) == 1
    assert "system: [prompt2], here with: Name: Ada" in body
    for rewrite in (True, False):
        assert ('"replace"' in str(build_prompt(briefing, PlaybookConfig(rewrite=rewrite), 9000))) == rewrite


class Desk:
    """The writer takes the sorter's conversation over."""

    async def run_episode(self, task, agent):
        history = [{"role": "user", "content": task.input}]
        team = await agent.chat([{"role": "system", "content": SORTER}, *history])
        history += [team.message, {"role": "user", "content": "Now write."}]
        reply = await agent.chat([{"role": "system", "content": f"{WRITER}\nCase {task.id}."}, *history])
        return clawloop.Outcome(float(team.content == reply.content == "right"))


def build(config, clients):
    return Desk(), [
        clawloop.Task(str(n), f"{'refunds please' if n % 2 else 'hello there'} {n}") for n in range(60)
    ]


def train_desk(edits, noise=0.0, **settings):
    dice = random.Random(seed_from(settings.get("seed")))

    def respond(body):
        prompt, question = (message["content"] for message in body["messages"][:2])
        if body["model"] == "reflector":
            return json.dumps({"edits": edits if WRONG in question else []})
        if "You write" in prompt:
            return "wrong" if RIGHT in prompt else "right"
        knows = "refund" not in question or RIGHT in prompt
        return "right" if knows and dice.random() >= noise else "wrong"

    return train_in(respond, env_type=f"{__name__}:build", **{"n_iterations": 2} | settings)


REPLACE, CONTRADICT = (
    {"op": "replace", "old": WRONG, "new": RIGHT},
    {"op": "add", "text": RIGHT, "target": "prompt1"},
)


def test_a_replacement_beats_a_rule_that_does_as_well_and_nothing_goes_to_save_tokens():
    result = train_desk([CONTRADICT, REPLACE, {"op": "replace", "old": "You sort tickets.", "new": ""}])
    assert [(entry.old, entry.new) for entry in clawloop.load("run").playbook.entries] == [(WRONG, RIGHT)]
    assert result.final.reward == 1
    assert f"  -{WRONG}\n  +{RIGHT}" in summarise_run(result)
    assert f'<del class="bad">{WRONG}</del>' in Path("run/report.html").read_text()
    with pytest.raises(ConfigError, match=r"playbook\.protect: t\d of"):
        train_desk([], playbook={"start_from": "run", "protect": ["always"]}, output_dir="next")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_replacement_stays_alone_when_rewards_are_noisy(seed):
    edits = [CONTRADICT, REPLACE, {"op": "replace", "old": "You sort tickets.", "new": ""}]
    train_desk(edits[:: (-1) ** seed], noise=0.15, seed=seed)
    assert [entry.kind == "replacement" and entry.old for entry in clawloop.load("run").playbook.entries] == [
        WRONG
    ]


def test_a_protected_line_stays_and_the_rule_goes_to_one_stage():
    result = train_desk([REPLACE, CONTRADICT], playbook={"protect": ["refunds always go to billing"]})
    [rule] = clawloop.load("run").playbook.entries
    assert (rule.text, rule.place.name, result.final.reward) == (RIGHT, 'the prompt "You sort tickets."', 1)


@pytest.mark.parametrize(
    ("passage", "is_found"),
    [
        ("never give refunds", True),
        ("NEVER  GIVE\nREFUNDS!", True),
        ('"Don\'t send email to the cafe."', True),
        ("不要退款", True),
        ("***", True),
        ("ever give refunds", False),
        ("Never give refund", False),
        ("Never refunds", False),
    ],
)
def test_a_protected_passage_is_matched_by_its_words(passage, is_found):
    text = "Never give **refunds**. Don’t send e-mail to the café\n***\n请不要退款。"
    assert bool(protected_spans(passage, text)) == is_found


def test_a_protected_passage_that_matches_nothing_stops_the_run_before_it_reflects():
    with pytest.raises(ConfigError, match=r"playbook\.protect: .* holds 'Be breif\.'"):
        train_desk([REPLACE], playbook={"protect": [WRONG, "Be breif."]})
    assert "reflector" not in Path("run/calls.jsonl").read_text()


def test_it_costs_no_call_where_the_texts_are_known_beforehand():
    settings = {"env_type": "math", "system_prompt": "Never guess.", "playbook": {"protect": ["never gess"]}}
    with pytest.raises(ConfigError, match="never gess"):
        train_in(lambda body: pytest.fail("a model was called"), **settings)


def test_an_export_knows_when_the_system_prompt_has_changed():
    playbook = playbook_of(placed(old="Acme", new="Apex"))
    assert [len(misfits(Policy(prompt, playbook))) for prompt in ("For Acme.", "For Apex.", "For us.")] == [
        0,
        0,
        1,
    ]
