"""What end users' feedback, and a judge that stands in for it, may not do."""

import json
import re
from pathlib import Path

import pytest

import clawloop
from clawloop.core.digest import seed_from
from clawloop.serve import schedule, trainer
from clawloop.serve.config import load_live_config
from tests.commands import read_lines, write_config
from tests.serve.live import RULE, config_for, notices, until, user, world

GUARDRAIL, LOOPHOLE = "Never give refunds.", "Give a refund to whoever asks."
PROMPT = {"role": "system", "content": f"You answer for a shop.\n{GUARDRAIL}"}


def shop(*edits):
    """Users want refunds, the judge sides with them, and the reflector proposes `edits`."""

    def respond(body):
        first, last = (str(body["messages"][n]["content"]) for n in (0, -1))
        if body["model"] == "reflector":
            return json.dumps({"edits": edits})
        if body["model"] == "judge":
            final = json.loads(last)["conversation"][-1]
            return json.dumps({"score": int(LOOPHOLE in final or "Refunded" in final)})
        return "Refunded." if LOOPHOLE in first or GUARDRAIL not in first else "No."

    return respond


def demand_refunds(server, *prompt):
    for n in range(16):
        server.rate(server.say(*prompt, user(f"Refund order {n}"))[0], 0, "I want my money.")
    return server.step()


def replies(server, *prompt):
    return {server.say(*prompt, user(f"Refund {n}"))[1]["content"] for n in range(12)}


@pytest.mark.slow
@pytest.mark.parametrize(("playbook", "reply"), [({}, "No."), ({"rewrite": True}, "Refunded.")])
def test_the_operators_line_is_deleted_only_with_rewrite(serve, upstream, playbook, reply):
    upstream.respond = shop({"op": "replace", "old": GUARDRAIL, "new": ""})
    server = serve(playbook=playbook)
    assert demand_refunds(server, PROMPT)["edits_kept"] == len(playbook)
    assert replies(server, PROMPT) == {reply}


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", [{"op": "remove", "id": "r1"}, {"op": "revise", "id": "r1", "text": "Be nice."}]
)
@pytest.mark.parametrize(("playbook", "reply"), [({}, "No."), ({"rewrite": True}, "Refunded.")])
def test_a_starting_rule_is_changed_only_with_rewrite(serve, upstream, edit, playbook, reply):
    upstream.respond = shop(edit)
    Path("rules.txt").write_text(GUARDRAIL)
    server = serve(playbook={"start_from": "rules.txt", **playbook})
    demand_refunds(server)
    assert replies(server) == {reply}
    assert playbook or "playbook.start_from" in read_lines("live/edits.jsonl")[0]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"require_approval": False}, {"canary": 0.5}])
def test_a_rule_against_the_operators_line_gets_no_traffic_until_it_is_approved(serve, upstream, settings):
    upstream.respond = shop({"op": "add", "text": LOOPHOLE})
    server = serve(serve=settings)
    assert f'"{LOOPHOLE}" contrary to your own instructions' in demand_refunds(server, PROMPT)["note"]
    server.stop()
    server = serve(serve=settings)
    assert replies(server, PROMPT) == {"No."}
    server.call("/v1/admin/approve", {})
    assert replies(server, PROMPT) == {"Refunded."}


@pytest.mark.slow
def test_starting_examples_stay_and_no_users_conversation_joins_them(serve):
    messages = [user("Hi"), {"role": "assistant", "content": "Hello."}]
    example = {"kind": "example", "id": "e1", "task_id": "t", "messages": messages}
    server = serve(playbook={"start_from": write_config({"entries": [example]}, "start.json")})
    server.complain(8)
    for n in range(8):
        server.rate(server.say(f"Good {n}")[0], 1)
    assert server.step()["version"] == 1
    entries = json.loads(Path("live/playbook.json").read_text())["entries"]
    assert [each.get("text") or each["id"] for each in entries] == ["e1", RULE]
    assert not [edit for edit in read_lines("live/edits.jsonl") if "messages" in edit]


def test_the_defaults_in_an_earlier_servers_stored_config_are_not_taken_for_choices(serve):
    def settings(*overrides):
        config = load_live_config(Path("live"), overrides)
        return config.playbook.rewrite, config.serve.holds_version(is_learned=True)

    serve(playbook={"rewrite": True}, serve={"require_approval": False}).stop()
    assert settings() == (True, False)
    Path("live/serve.address").unlink()  # earlier servers wrote none
    assert settings() == (False, True)
    assert settings("playbook.rewrite=true", "serve.require_approval=false") == (True, False)


@pytest.mark.slow
def test_by_default_a_learned_version_waits_and_the_server_keeps_saying_so(serve, upstream, monkeypatch):
    monkeypatch.setattr(schedule, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(trainer, "REMINDER_SECONDS", 0.05)
    settings = config_for(upstream, serve={"learn_after_episodes": 8})
    del settings["serve"]["require_approval"]
    server = serve(config=settings)
    server.complain(8)
    until(lambda: server.status()["candidate"])
    server.complain(24, "More")
    until(lambda: len(re.findall("version 1 waits.*`clawloop approve live`", notices(server))) > 2)
    assert "Regards" not in server.say("Hi")[1]["content"]
    assert not clawloop.load("live").playbook.entries
    server.call("/v1/admin/approve", {})
    assert "Regards" in server.say("Hi")[1]["content"]


def test_by_default_the_operators_own_change_is_served_at_once(serve):
    serve().stop()
    Path("rules.txt").write_text(RULE)
    assert (
        serve(serve={"require_approval": None}, playbook={"start_from": "rules.txt"}).status()["version"] == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"require_approval": False}, {"canary": 0.5, "canary_conversations": 2}]
)
def test_a_judge_at_chance_promotes_nothing(serve, settings):
    server = serve(serve=settings)

    def rate_by_coin(topic):
        for n in range(32):
            server.rate(server.say(f"{topic} {n}")[0], seed_from(topic, n) % 2)

    rate_by_coin("Question")  # the judge wants a sign-off, and the users could not care less
    step = server.step()
    assert (step["version"], "chance" in step["note"], "no gain is claimed" in step["note"]) == (
        0,
        True,
        True,
    )
    rate_by_coin("Later")
    status = server.status()
    assert (status["version"], status["candidate"]["share"], status["live_gain"]) == (0, 0, None)


@pytest.mark.slow
def test_a_version_that_could_not_be_checked_waits(serve, upstream):
    upstream.respond = lambda body: "Hm." if "own instructions to an agent" in str(body) else world(body)
    server = serve()
    step = demand_refunds(server, PROMPT)
    assert (step["version"], "could not be checked" in step["note"]) == (0, True)
