"""The holdout, canaries, approval, and changing versions from outside the server."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

import clawloop
from clawloop.core.errors import ConfigError
from tests.commands import free_port
from tests.model_server import refusal
from tests.proxy import stand_ins
from tests.serve.live import RULE, notices, until, user, world
from tests.world import train_in

HEADER = "X-Clawloop-Version"


def rules(text=RULE):
    Path("rules.txt").write_text(text)
    return {"playbook": {"start_from": "rules.txt"}}


def active_rules():
    return [rule.text for rule in clawloop.load("live").playbook.rules]


def ask(server, *messages, **options):
    """The version that answered, the completion's id, and its message."""
    answer = server.chat(*messages, **options)
    return answer.headers[HEADER], answer.json["id"], answer.json["choices"][0]["message"]


def rate_traffic(server, count, liked):
    """Users like the replies of the versions in `liked`. Gives the version of each conversation."""
    versions = []
    for n in range(count):
        version, id, _ = ask(server, f"Question {n}")
        assert server.rate(id, int(version in liked)).status == 200
        versions.append(version)
    return versions


def with_candidate(serve, **settings):
    """Version 0 is bare, and version 1 has the rule."""
    serve().stop()
    return serve(serve=settings, **rules())


@pytest.mark.slow
def test_the_holdout_measures_the_gain_in_status_and_the_report(serve, cli):
    server = serve(serve={"holdout": 0.5}, **rules())
    assert "once a learned version has served" in cli("status", "--port", server.port)[1]
    versions = rate_traffic(server, 30, {"0"})
    gain = server.status()["live_gain"]
    assert (gain["n"], gain["control_n"], gain["mean"]) == (versions.count("0"), versions.count("holdout"), 1)
    assert 0 < gain["low"] < 1
    assert f"Live gain  +1.000 (95% interval {gain['low']:+.3f}" in cli("status", "--port", server.port)[1]
    server.stop()

    again = serve(serve={"holdout": 0.5}, **rules("Be brief."))
    assert again.status()["live_gain"] == gain
    rate_traffic(again, 10, set())
    assert "version 1 alone: +0.000" in cli("status", "--port", again.port)[1]
    assert cli("report", "live")[0] == 0
    page = Path("live/report.html").read_text()
    assert f"95% interval {again.status()['live_gain']['low']:+.3f}" in page
    assert "The agent got better" in page


def test_nothing_is_held_out_by_default_or_from_a_bare_agent(serve):
    for server in (serve(**rules()), serve(serve={"holdout": 0.5}, output_dir="bare")):
        assert set(rate_traffic(server, 8, {"0"})) == {"0"}
        assert server.status()["live_gain"] is None


@pytest.mark.parametrize("minutes", [30, 1e-9])
def test_a_conversation_stays_in_its_arm_and_counts_once(serve, minutes):
    server = serve(serve={"holdout": 0.5, "conversation_minutes": minutes}, **rules())
    firsts = [ask(server, f"Question {n}") for n in range(8)]
    for n, (version, id, reply) in enumerate(firsts):
        later, second, message = ask(server, f"Question {n}", reply, "And then?")
        assert (later, "Regards" in message["content"]) == (version, version == "0")
        if version == "0":
            server.rate(id, 0)
        server.rate(id, int(version == "0"))  # the latest feedback stands
        server.rate(second, 0)
    gain = server.status()["live_gain"]
    assert (gain["n"] + gain["control_n"], gain["mean"]) == (8, 0.5)


def test_first_turns_sent_together_share_an_arm(serve, upstream):
    server, go = serve(serve={"holdout": 0.5}, **rules()), threading.Event()

    async def respond(body):
        while not go.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return world(body)

    upstream.respond = respond
    with ThreadPoolExecutor(10) as pool:
        asked = [pool.submit(ask, server, f"Part {n}", headers={"X-Session-Id": "one"}) for n in range(10)]
        until(lambda: upstream.in_flight == 10)
        go.set()
    assert len({each.result()[0] for each in asked}) == 1


def test_the_judges_ratings_are_no_part_of_the_gain(serve):
    server = serve(serve={"holdout": 0.5}, **rules())
    for n in range(3):
        server.say(f"Question {n}", server.say(f"Question {n}")[1], "Thanks")
    assert server.step()["samples"] == 3
    assert server.status()["live_gain"] == {"n": 0, "control_n": 0, "mean": None, "low": None, "high": None}


@pytest.mark.slow
def test_the_gain_outlives_dropped_traffic(serve):
    server = serve(serve={"holdout": 0.5, "max_stored_mb": 1}, **rules())
    ids = []
    for n in range(20):
        ids.append(server.say(f"{n} " + "word " * 20_000)[0])
        server.rate(ids[-1], 1)
    assert server.rate(ids[0], 1).status == 404
    gain = server.status()["live_gain"]
    assert gain["n"] + gain["control_n"] == 20


@pytest.mark.slow
def test_a_worse_canary_is_rolled_back(serve, cli):
    server = with_candidate(serve, canary=0.5)
    assert (server.status()["candidate"]["version"], active_rules()) == (1, [])
    assert server.step()["message"] == "version 1 is on trial in 50% of conversations"
    versions = rate_traffic(server, 36, {"0"})
    assert "1" in versions
    assert set(versions[-8:]) == {"0"}
    assert "Version 1 is worse, so it is rolled back" in notices(server)
    reason = "its gain on trial beside version 0: -1.000"
    assert reason in cli("status", "--port", server.port)[1]
    server.stop()
    assert reason in cli("export", "live", "--version", 1)[2]
    status = serve(serve={"canary": 0.5}, **rules()).status()
    assert (status["version"], status["candidate"], status["versions"][1]["stage"]) == (0, None, "rejected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("liked", "count", "verdict"), [({"1"}, 200, "better"), (set(), 4, "not shown worse")]
)
def test_a_canary_takes_over_by_itself(serve, liked, count, verdict):
    server = with_candidate(serve, canary=0.5, canary_conversations=count)
    assert set(rate_traffic(server, 30, liked)[-4:]) == {"1"}
    assert f"Version 1 is {verdict}, so it takes over" in notices(server)
    assert active_rules() == [RULE]


@pytest.mark.slow
def test_with_approval_a_better_canary_still_waits(serve, cli):
    server = with_candidate(serve, canary=0.5, require_approval=True)
    rate_traffic(server, 24, {"1"})
    assert server.status()["candidate"]["gain"]["low"] > 0
    assert "50% of conversations and waits for `clawloop approve`" in cli("status", "--port", server.port)[1]
    code, _, err = cli("approve", "--port", server.port, "--version", 2)
    assert (code, "it is version 1 that is waiting" in err) == (1, True)
    assert cli("approve", "--port", server.port)[:2] == (0, "Version 1 takes over from version 0.\n")
    assert (ask(server, "Hi")[0], active_rules()) == ("1", [RULE])
    assert "no version is waiting" in cli("approve", "--port", server.port)[2]


@pytest.mark.slow
def test_a_learned_version_waits_across_a_restart_and_is_not_learned_again_once_refused(serve, cli):
    settings = {"require_approval": True}
    server = serve(serve=settings)
    server.complain()
    assert server.step().items() >= {"version": 0, "note": "version 1 waits for `clawloop approve`"}.items()
    server.stop()
    assert active_rules() == []
    assert RULE in cli("export", "live", "--version", 1)[1]

    server = serve()  # dropping the setting approves nothing
    server.complain(topic="More")
    assert (ask(server, "Hi")[0], server.step()["status"]) == ("0", "skipped")
    assert cli("rollback", "--port", server.port)[1] == "Rolled back from version 1 to 0.\n"
    assert server.step().items() >= {"status": "ok", "edits_kept": 0, "version": 0}.items()


def test_a_crash_in_mid_step_approves_nothing(serve):
    serve().stop()
    state = json.loads(Path("live/checkpoints/state.json").read_text())
    state["policy"]["playbook"]["entries"] = [{"kind": "rule", "id": "r1", "text": RULE}]
    Path("live/checkpoints/state.json").write_text(json.dumps(state))
    status = serve().status()
    assert (status["version"], status["candidate"]["version"], active_rules()) == (0, 1, [])


@pytest.mark.slow
def test_approve_rollback_and_export_while_the_server_is_down(serve, cli):
    with_candidate(serve, require_approval=True).stop()
    code, out, err = cli("approve", "config.json")
    assert (code, out, active_rules()) == (0, "Version 1 takes over from version 0.\n", [RULE])
    assert "No server is running" in err
    assert cli("rollback", "live", "--to", 7)[0] == 1
    code, out, err = cli("status", "live", "--port", free_port())
    assert (code, "* 1: from" in out, "cannot be reached" in err) == (1, True, True)
    assert "`clawloop rollback CONFIG`" in cli("rollback", "--port", free_port())[2]
    assert cli("rollback", "live")[:2] == (0, "Rolled back from version 1 to 0.\n")
    assert RULE not in cli("export", "live")[1]
    assert RULE in cli("export", "live", "--version", 1)[1]
    assert cli("export", "live", "--version", 1, "--format", "skill", "-o", "skill")[0] == 0
    code, _, err = cli("export", "live", "--version", 2)
    assert (code, "from 0 to 1" in err) == (2, True)
    assert ask(serve(**rules()), "Hi")[0] == "0"


def test_a_directory_that_a_server_holds_is_changed_through_that_server(serve, cli):
    serve().stop()
    server = serve(serve={"port": free_port()}, **rules())
    assert cli("rollback", "live") == (0, "Rolled back from version 1 to 0.\n", ANY)
    assert ask(server, "Hi")[0] == "0"


@pytest.mark.slow
def test_a_new_start_from_becomes_a_version_and_an_old_one_changes_nothing(serve):
    server = serve(**rules("Be kind."))
    server.complain()
    assert server.step()["version"] == 1
    server.stop()
    (server := serve(**rules("Be kind."))).stop()
    assert active_rules() == ["Be kind.", RULE]

    server = serve(**rules("Be brief."))
    assert "playbook.start_from has changed, and is now version 2" in notices(server)
    assert active_rules() == ["Be brief."]
    assert server.call("/v1/admin/rollback", {}).json["version"] == 1
    server.stop()
    assert serve(**rules("Be brief.")).status()["version"] == 1


@pytest.mark.slow
def test_a_rule_learned_after_an_approved_start_gets_an_id_of_its_own(serve):
    serve().stop()
    server = serve(serve={"require_approval": True}, **rules("Be kind.\nBe brief.\nBe calm."))
    server.call("/v1/admin/approve", {})
    server.complain()
    server.step()
    server.call("/v1/admin/approve", {})
    assert active_rules() == ["Be kind.", "Be brief.", "Be calm.", RULE]
    assert len({rule.id for rule in clawloop.load("live").playbook.rules}) == 4


@pytest.mark.slow
def test_each_version_has_its_own_nearest_examples(serve, upstream, cli):
    def shown(server):
        server.say("Ticket 1")
        messages = upstream.bodies[-1]["messages"]
        assert messages == clawloop.load("live").apply([user("Ticket 1")])
        return [message["content"] for message in messages if message["role"] == "assistant"]

    for answer in ("old", "new"):
        rows = [{"question": f"Ticket {n}", "answer": answer} for n in range(8)]
        Path("rows.json").write_text(json.dumps(rows))
        settings = {"env_type": "dataset", "env_config": {"path": "rows.json"}, "n_iterations": 0}
        train_in(lambda body: "", playbook={"nearest_examples": 2}, output_dir=answer, **settings)
    serve(playbook={"start_from": "old"}).stop()
    start = {"playbook": {"start_from": "new", "nearest_examples": 3}}
    server = serve(serve={"require_approval": True}, **start)
    assert shown(server) == ["old"] * 2
    server.call("/v1/admin/approve", {})
    assert shown(server) == ["new"] * 3
    server.stop()
    assert cli("rollback", "live")[0] == 0
    server = serve(**start)
    assert shown(server) == ["old"] * 2
    assert [each["nearest_examples"] for each in server.status()["versions"]] == [2, 3]


@pytest.mark.slow
def test_the_holdouts_failures_are_not_studied(serve, upstream, cli):
    server = serve(serve={"holdout": 0.5}, **rules())
    rate_traffic(server, 30, liked={"0"})
    assert server.step()["note"] == "no failure to learn from"
    assert {body["model"] for body in upstream.bodies} == {"m"}
    assert "the live gain of version 0 is +1.000" in cli("export", "live")[2]


def test_a_missing_start_from_is_said(serve):
    serve().stop()
    assert "there is no " in notices(serve(playbook={"start_from": "typo.txt"}))


@pytest.mark.parametrize(
    ("path", "fields", "headers"),
    [
        ("chat/completions", {"user": "mallory"}, {}),
        ("chat/completions", {}, {"X-Session-Id": "mallory", "X-Session-Done": "true"}),
        ("responses", {"safety_identifier": "mallory"}, {}),
        ("messages", {"metadata": {"user_id": "mallory"}, "max_tokens": 9}, {}),
    ],
)
def test_one_end_user_decides_no_trial(serve, path, fields, headers):
    server = with_candidate(serve, canary=0.5, canary_conversations=4)
    for n in range(16):
        body = {"model": "m", "input" if path == "responses" else "messages": [user(f"Question {n}")]}
        answer = server.call(f"/v1/{path}", body | fields, headers)
        server.rate(answer.json["id"], int(answer.headers[HEADER]))
    assert server.status()["candidate"]["gain"].items() >= {"n": 1, "control_n": 1}.items()


def test_open_conversations_leave_a_version_that_is_rolled_back(serve):
    def versions():
        return [ask(server, "Hi", headers={"X-Session-Id": "a"})[0], ask(server, "Hi", reply, "Go on")[0]]

    serve().stop()
    server = serve(**rules())
    reply = ask(server, "Hi")[2]
    assert versions() == ["1", "1"]
    server.call("/v1/admin/rollback", {})
    assert versions() == ["0", "0"]
    server.call("/v1/admin/rollback", {"version": 1})
    server.stop()
    server = serve(**rules())
    assert versions() == ["1", "1"]


def test_a_history_that_the_upstream_keeps_loses_the_rules_of_a_rolled_back_version(serve, upstream):
    def reply_to(*items, **fields):
        return server.call("/v1/responses", {"model": "m", "input": items, **fields}).json["id"]

    serve().stop()
    server, upstream.respond = serve(task={"api": "responses"}, **rules()), stand_ins.responses
    first = reply_to({"role": "developer", "content": "Help."}, user("One"))
    assert RULE in str(upstream.bodies[-1]["input"])
    server.call("/v1/admin/rollback", {})
    second = reply_to(user("Two"), previous_response_id=first)
    assert "previous_response_id" not in upstream.bodies[-1]
    assert [item["content"] for item in upstream.bodies[-1]["input"]] == ["Help.", "One", ANY, "Two"]
    reply_to(user("Three"), previous_response_id=second)
    assert upstream.bodies[-1]["input"] == [user("Three")]


def test_open_conversations_leave_a_rejected_canary_and_stop_counting_for_it(serve):
    server = with_candidate(serve, canary=0.5)
    sessions = [{"X-Session-Id": str(n)} for n in range(8)]
    assert {ask(server, "Hi", headers=each)[0] for each in sessions} == {"0", "1"}
    server.call("/v1/admin/rollback", {})
    for each in sessions:
        version, id, _ = ask(server, "Go on", headers=each)
        assert (version, server.rate(id, 1).status) == ("0", 200)
    assert server.status()["versions"][1]["canary_gain"]["n"] == 0


def test_embeddings_are_counted(serve, upstream):
    server, body = serve(), {"model": "e", "input": "Hi"}
    upstream.respond = lambda body: web.json_response({"data": [], "usage": {"prompt_tokens": 7}})
    assert server.call("/v1/embeddings", body).status == 200
    upstream.respond = lambda body: refusal(429)
    assert server.call("/v1/embeddings", body).status == 429
    samples = scraped(server)
    assert [samples["clawloop_requests_total", "embeddings", end, "0"] for end in ("ok", "error")] == [1, 1]
    assert samples["clawloop_tokens_total", "input", "0"] == 7


def test_every_api_names_the_version_and_is_counted(serve, upstream):
    server, key = serve(serve={"token": "the-token"}), {"Authorization": "Bearer the-token"}
    bodies = {
        "chat/completions": {"messages": [user("Hi")]},
        "messages": {"messages": [user("Hi")], "max_tokens": 9},
        "responses": {"input": "Hi"},
    }
    for path, body in bodies.items():
        for stream, respond, status in ((False, world, 200), (True, world, 200), (False, None, 429)):
            upstream.respond = respond or (lambda body: refusal(429, X_Clawloop_Version="7"))
            answer = server.call(f"/v1/{path}", body | {"model": "m", "stream": stream}, key)
            assert (answer.status, answer.headers.get_all(HEADER)) == (status, ["0"])

    assert server.call("/metrics").status == 401
    samples = scraped(server, key)
    for api in ("chat_completions", "messages", "responses"):
        assert samples["clawloop_requests_total", api, "ok", "0"] == 2
        assert samples["clawloop_requests_total", api, "error", "0"] == 1
    assert samples["clawloop_tokens_total", "output", "0"] == 30


def scraped(server, headers=None):
    """By name, and then label values in the order of their names."""
    families = text_string_to_metric_families(server.call("/metrics", None, headers).data.decode())
    return {
        (each.name, *(each.labels[name] for name in sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }


def test_metrics_follow_the_status(serve):
    server = serve(serve={"holdout": 0.5}, **rules())
    versions = rate_traffic(server, 8, {"0"})
    samples = scraped(server)
    assert samples["clawloop_live_gain", "low"] == server.status()["live_gain"]["low"]
    assert samples["clawloop_feedback_reward_sum",] == versions.count("0")
    assert (samples["clawloop_waiting_samples",], samples["clawloop_version",]) == (8, 0)
    assert ("clawloop_candidate_version",) not in samples


@pytest.mark.parametrize("settings", [{"holdout": 10}, {"canary": -0.1}, {"holdout": 0.5, "canary": 0.5}])
def test_impossible_shares_are_refused(serve, settings):
    with pytest.raises(ConfigError, match=r"serve\.(holdout|canary)"):
        serve(serve=settings)
