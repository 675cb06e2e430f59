import json
import secrets
import sqlite3
from pathlib import Path

import pytest

from clawloop.traces import turns as recording
from tests.serve.live import sent_to, stored, turns, user


def conversations():
    return [turn["conversation"] for turn in turns()]


def test_turns_are_joined_by_their_history_however_it_is_respelled(serve, upstream):
    def call(id, arguments):
        return {
            "role": "assistant",
            "tool_calls": [{"id": id, "function": {"name": "f", "arguments": arguments}}],
        }

    def task(minute):
        return f"[Fri 2026-12-25 07:{minute} UTC] Go\n\nRuntime: agent=main | sessionId={minute}"

    context = user([{"type": "text", "text": "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>> …"}])
    server = serve()
    upstream.respond = lambda body: call("call_a-1", '{"a": 1, "b": 2}')
    server.say({"role": "system", "content": "It is 7:21."}, task(21), context)
    server.say("Another task")
    result = {"role": "tool", "tool_call_id": "calla1", "content": "ok"}
    server.say(
        {"role": "system", "content": "It is 7:22."},
        task(22),
        call("calla1", '{"b":2,"a":1}'),
        result,
        context,
    )
    assert conversations() == [1, 2, 1]
    assert [len((turn["next"] or "").split()) for turn in turns()] == [1, 0, 0]


def test_conversations_that_begin_alike_stay_apart_and_a_cut_history_still_joins(serve, upstream):
    server = serve()
    (_, hello), _ = server.say("Hi"), server.say("Hi")
    server.say("Hi", hello, "Cats?")
    upstream.respond = lambda body: "Dogs were tamed long before any other animal, some say twice over."
    _, dogs = server.say("Hi", hello, "Dogs?")
    server.say(dogs, "More")
    assert conversations() == [1, 2, 2, 1, 1]


def test_a_session_header_joins_turns_until_it_is_done(serve):
    server = serve()
    _, reply = server.say("One", headers={"X-Session-Id": "a"})
    server.say("One", reply, "Two", headers={"X-Session-Id": "b"})
    server.say("Three", headers={"X-Session-Id": "a", "X-Session-Done": "true"})
    server.say("Four", headers={"X-Session-Id": "a"})
    assert conversations() == [1, 2, 1, 3]


def test_a_silent_session_has_ended(serve):
    server = serve(serve={"conversation_minutes": 1e-9})
    for text in ("One", "Two"):
        server.say(text, headers={"X-Session-Id": "a"})
    assert conversations() == [1, 2]


@pytest.mark.slow
def test_secrets_reach_the_model_but_no_file_and_no_learner(serve, upstream):
    server = serve(task={"api_key": "upstream-word"})
    leaks = [
        "sk-proj-" + "a1" * 20,
        "ghp_" + "b2" * 18,
        "upstream-word",
        "the-clients-word",
        server.key,
        "s3cr3t-pw",
    ]
    text = f"{' '.join(leaks[:5])} password={leaks[5]}"
    headers = {"X-Api-Key": "the-clients-word", "X-Session-Id": leaks[0]}
    upstream_world = upstream.respond
    upstream.respond = lambda body: text
    ids = [
        server.say(f"{n} {text}", headers=headers | {"X-Session-Done": "1"}, user=leaks[1])[0]
        for n in range(8)
    ]
    assert text in upstream.bodies[0]["messages"][0]["content"]
    for id in ids:
        server.call("/v1/feedback", {"id": id, "reward": 0, "text": text}, headers)
    upstream.bodies.clear()
    upstream.respond = upstream_world
    assert server.step()["edits_kept"] == 1
    assert "password=[redacted]" in json.dumps(sent_to(upstream, "reflector"))
    Path("live/serve.token").unlink()
    assert not [leak for leak in leaks if leak in json.dumps(upstream.bodies) or leak.encode() in stored()]


@pytest.mark.slow
def test_storage_stays_under_its_limit_and_keeps_what_was_rewarded(serve):
    server = serve(serve={"max_stored_mb": 1})
    server.complain(2)
    ids = [server.say(secrets.token_hex(20_000))[0] for _ in range(40)]
    assert sum(file.stat().st_size for file in Path("live").rglob("*")) < 2**20
    assert [server.rate(id, 1).status for id in (ids[0], ids[-1])] == [404, 200]
    assert server.step()["samples"] == 3


def test_a_long_conversation_is_stored_once(serve):
    server, history = serve(), []
    for n in range(10):
        history.append(f"{n}: {'words ' * 100}end-of-{n}")
        history.append(server.say(*history)[1])
    server.stop()
    assert stored().count(b"end-of-0") == 1


def test_odd_requests_are_recorded_or_refused(serve, upstream):
    server, upstream.respond = serve(), lambda body: "Yes."
    odd = ['"\\ud800"', '"\\u0000"', "1e999", "9" * 40, '{"\\udc00": null}', "[[]]", "true"]
    odd += [json.dumps("[" * depth + "]" * depth) for depth in range(940, 1000, 12)]
    messages = [
        '{"role": "user", "content": %s}',
        '{"role": %s}',
        '{"role": "user", "content": [{"type": %s}]}',
        '{"role": "user", "tool_calls": [{"function": {"arguments": %s}}]}',
    ]
    bodies = [f'{{"messages": [{message}]}}' for message in messages]
    bodies += [f'{{"messages": [{{"role": "user"}}], "{key}": %s}}' for key in ("model", "user", "metadata")]
    statuses = [
        server.call("/v1/chat/completions", (body % value).encode(), {"X-Session-Id": "\xff"}).status
        for body in bodies
        for value in odd
    ]
    assert set(statuses) == {200, 400}
    assert (server.status()["unrecorded_requests"], len(turns())) == (0, statuses.count(200))


def test_a_failure_to_record_fails_no_request(serve, monkeypatch, caplog):
    def fail(*args):
        raise sqlite3.OperationalError("database or disk is full")

    server = serve()
    id, _ = server.say("Before")
    for name in ("record", "earlier", "is_taken", "give_feedback"):
        monkeypatch.setattr(recording, name, fail)
    assert server.say("Hi")[1]["content"] == "On Hi."
    assert server.chat("Hi", stream=True).events[-1] == "[DONE]"
    assert server.rate(id, 1).status == 503
    assert server.status()["unrecorded_requests"] == 2
    assert caplog.text.count("served, but not recorded") == 1
