import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clawloop
from clawloop.core.errors import ConfigError
from clawloop.serve import schedule
from tests.commands import REPO, read_lines
from tests.model_server import refusal
from tests.serve.live import RULE, sent_to, until, world


def signs_off(server, *messages, **options):
    return "Regards" in server.say(*messages or ["Anything"], **options)[1]["content"]


def holding_the_reflector(upstream):
    release = threading.Event()

    async def respond(body):
        while body["model"] == "reflector" and not release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return world(body)

    upstream.respond = respond
    return release


@pytest.mark.slow
def test_a_step_keeps_only_what_helps_and_a_restart_goes_on(serve, upstream):
    server = serve()
    assert server.step()["status"] == "skipped"
    server.complain(8)
    for n in range(2):
        server.rate(server.say(f"Good {n}")[0], 1)
    reply = server.step()
    expected = {
        "status": "ok",
        "step": 1,
        "samples": 10,
        "mean_reward": 0.2,
        "success_rate": 0.2,
        "version": 1,
    }
    assert reply.items() >= expected.items()
    verdicts = [
        (edit["text"], edit["verdict"]) for edit in read_lines("live/edits.jsonl") if "evidence" in edit
    ]
    assert verdicts == [("Be vague.", "rejected"), (RULE, "kept")]
    result = json.loads(Path("live/result.json").read_text())
    assert result["usage"]["calls"] == len(upstream.bodies) - 10  # all but the user's own
    assert result["episodes"]["total"] == len(read_lines("live/episodes.jsonl"))
    assert signs_off(server)
    assert server.step()["status"] == "skipped"
    assert [rule.text for rule in clawloop.load("live").playbook.rules] == [RULE]

    studied = set(re.findall(r"Question \d", json.dumps(sent_to(upstream, "reflector"))))
    replayed = set(re.findall(r"Question \d", json.dumps(sent_to(upstream, "judge"))))
    assert (len(studied), len(replayed - studied)) == (4, 4)

    server.complain(1, "Later")
    server.stop()
    again = serve()
    assert signs_off(again)
    assert again.step().items() >= {"step": 2, "samples": 1, "version": 1}.items()
    assert signs_off(serve(output_dir="next", playbook={"start_from": "live"}))


@pytest.mark.slow
def test_failures_are_studied_however_many_successes_wait(serve, upstream):
    server = serve()
    for n in range(240):
        if n % 10 < 3:
            server.complain(1, f"Question {n}")
        else:
            server.rate(server.say(f"Good {n}")[0], 1)
    assert server.step()["version"] == 1
    assert signs_off(server)


def test_a_restart_does_not_need_the_starting_playbook(serve):
    start = {"playbook": {"start_from": "rules.txt"}}
    Path("rules.txt").write_text(RULE)
    serve(**start).stop()
    Path("rules.txt").unlink()
    assert signs_off(again := serve(**start))
    assert again.status()["version"] == 0
    with pytest.raises(ConfigError, match=r"rules\.txt"):
        serve(**start, output_dir="new")


@pytest.mark.slow
def test_the_reflector_never_sees_a_held_back_turn_again(serve, upstream):
    server = serve()
    server.complain(8)
    upstream.respond = lambda body: '{"edits": []}' if body["model"] == "reflector" else world(body)
    server.step()
    held = set(re.findall(r"Question \d", json.dumps(sent_to(upstream, "judge"))))
    held -= set(re.findall(r"Question \d", json.dumps(sent_to(upstream, "reflector"))))
    assert held
    for question in held:  # asked again, carried on, and carried on under a session of its own
        id, reply = server.say(question)
        server.rate(id, 0)
        for headers in ({}, {"X-Session-Id": question}):
            server.rate(server.say(question, reply, f"And {len(headers)}?", headers=headers)[0], 0)
    server.complain(4, "Fresh")
    upstream.bodies.clear()
    server.step()
    shown = json.dumps(sent_to(upstream, "reflector"))
    assert "Fresh" in shown
    assert "Question" not in shown


def test_the_judge_rates_by_what_happened_next_and_no_signal_is_no_reward(serve, upstream):
    server = serve()
    server.say("Never answered")
    server.say("Asked", server.say("Asked")[1], "By the way")
    assert server.step()["status"] == "skipped"
    assert server.step()["status"] == "skipped"
    assert len(sent_to(upstream, "judge")) == 1

    for n, reaction in enumerate(["Thanks", "Wrong", "Wrong"]):
        id, reply = server.say(f"Question {n}")
        server.say(f"Question {n}", reply, reaction)
    server.rate(id, 0)
    server.rate(id, 0.5)  # the latest feedback stands, and spares the judge's call
    assert server.step().items() >= {"samples": 3, "mean_reward": 0.5}.items()
    assert len(sent_to(upstream, "judge")) == 3
    server.rate(id, 0.5)
    assert server.step()["status"] == "skipped"


@pytest.mark.slow
def test_a_conversation_is_one_sample_and_small_steps_add_up(serve, upstream):
    server = serve()
    first, reply = server.say("Good one")
    server.rate(first, 1)
    server.rate(server.say("Good one", reply, "Two")[0], 0)
    step = server.step()
    assert (step["samples"], step["mean_reward"]) == (1, 0.5)
    (episode,) = read_lines("live/episodes.jsonl")
    assert (episode["reward"], episode["split"], len(episode["messages"])) == (0.5, "train", 4)
    assert "kept for a later step" in step["note"]
    assert not sent_to(upstream, "reflector")
    for n in range(5):
        server.complain(1, f"Topic {n}")
        assert server.step()["status"] == "ok"
    assert signs_off(server)
    assert "Two" in json.dumps(sent_to(upstream, "reflector"))


@pytest.mark.slow
def test_serving_goes_on_during_a_step_and_a_conversation_keeps_its_version(serve, upstream):
    server, release = serve(), holding_the_reflector(upstream)
    server.complain()
    with ThreadPoolExecutor() as pool:
        steps = [pool.submit(server.step) for _ in range(2)]
        until(lambda: sent_to(upstream, "reflector"))
        _, reply = server.say("Begun")
        server.say("Begun", headers={"X-Session-Id": "old"})
        assert server.status()["stepping"]
        release.set()
        assert sorted(step.result()["status"] for step in steps) == ["ok", "skipped"]
    assert not signs_off(server, "Begun", reply, "Going on")
    assert not signs_off(server, headers={"X-Session-Id": "old"})
    assert signs_off(server, headers={"X-Session-Id": "new"})


@pytest.mark.slow
@pytest.mark.parametrize("role", ["reflector", "judge"])
def test_a_failed_step_loses_nothing(serve, upstream, role):
    server = serve()
    server.complain()
    upstream.respond = lambda body: refusal(500, "down") if body["model"] == role else world(body)
    assert "down" in server.step()["message"]
    assert server.status()["last_step"]["status"] == "error"
    upstream.respond = world
    assert server.step().items() >= {"step": 1, "samples": 8, "edits_kept": 1}.items()


@pytest.mark.slow
def test_a_judge_that_gives_no_scores_passes_nothing(serve, upstream):
    server = serve()
    server.complain()
    upstream.respond = lambda body: "Nice." if body["model"] == "judge" else world(body)
    assert "name a stronger llm_clients.judge" in server.step()["note"]
    assert not sent_to(upstream, "reflector")


def test_a_spent_budget_stops_learning_and_never_serving(serve, upstream):
    server = serve(budget={"max_calls": 5})
    server.complain()
    assert server.step() == {"status": "error", "message": "budget.max_calls (5) is spent"}
    assert len(upstream.bodies) == 8 + 5
    assert server.chat("Hi").status == 200


@pytest.mark.slow
def test_a_rollback_stands_and_is_not_learned_again(serve):
    server = serve()
    assert server.call("/v1/admin/rollback", {}).json["status"] == "error"
    server.complain()
    server.step()
    assert server.call("/v1/admin/rollback", {}).json == {"status": "ok", "version": 0, "from_version": 1}
    assert not clawloop.load("live").playbook.entries
    server.stop()
    server = serve()
    server.complain(16, "More")
    assert server.step()["version"] == 0
    assert not signs_off(server)
    assert server.call("/v1/admin/rollback", {"version": 1}).json["version"] == 1
    assert signs_off(server)


@pytest.mark.slow
def test_a_rollback_does_not_wait_for_a_step(serve, upstream):
    server = serve()
    holding_the_reflector(upstream)
    server.complain()
    with ThreadPoolExecutor() as pool:
        step = pool.submit(server.step)
        until(lambda: sent_to(upstream, "reflector"))
        assert server.call("/v1/admin/rollback", {"version": 0}).json["status"] == "ok"
        assert step.result()["status"] == "error"
    assert server.status()["waiting_samples"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("when", [{"learn_after_episodes": 8}, {"learn_after_idle_minutes": 0.002}])
def test_steps_can_start_by_themselves(serve, monkeypatch, when):
    monkeypatch.setattr(schedule, "POLL_SECONDS", 0.01)
    server = serve(serve=when)
    for n in range(8):
        server.say(f"Question {n}", server.say(f"Question {n}")[1], "Wrong")
    until(lambda: server.status()["last_step"] and server.status()["version"] == 1)
    assert "learn_after_episodes" not in when or server.status()["last_step"]["samples"] == 8


@pytest.mark.slow
def test_a_training_run_is_not_served_over(serve):
    overrides = ["llm_clients.task.dry_run_role=task", "output_dir=live", "n_iterations=1"]
    clawloop.train(clawloop.load_config(REPO / "configs/dataset.yaml", overrides))
    with pytest.raises(ConfigError, match=r"set playbook\.start_from=live"):
        serve()
