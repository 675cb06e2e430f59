"""Which call a rating belongs to, and which turns a sample takes."""

import json
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError
from clawloop.traces.importers import requests
from clawloop.traces.logs import Logs, read_logs
from tests.traces.recorded.scenario import TOOLS
from tests.traces.rows import FOUND, assistant, chat, ratings, read, user

AUDIO = [user([{"type": "input_audio"}])]
OTHER = chat("Other", "B", rating=1)


def langfuse(id, messages, reply):
    place = {"id": id, "traceId": "t", "sessionId": "s", "parentObservationId": "root", "startTime": id}
    return place | {"type": "GENERATION", "input": messages, "output": reply}


def langsmith(id, messages, reply):
    place = {"id": id, "trace_id": "t", "parent_run_id": "root", "extra": {"metadata": {"thread_id": "s"}}}
    return place | {"run_type": "llm", "inputs": {"messages": messages}, "outputs": reply}


def genai(id, messages, reply):
    said = {
        "operation.name": "chat",
        "conversation.id": "s",
        "input.messages": messages,
        "output.messages": reply,
    }
    attributes = {f"gen_ai.{name}": value for name, value in said.items()}
    return {"trace_id": "t", "span_id": id, "parent_id": "root", "attributes": attributes}


def row(id, messages, reply):
    return {"id": id, "trace_id": "t", "session_id": "s", "messages": messages, "response": reply}


@pytest.mark.parametrize("call", [langfuse, langsmith, genai, row])
@pytest.mark.parametrize("last", [(AUDIO, "A"), ([user("Q")], None), ([], "A"), ([user("Q"), 7], "A")])
def test_a_rating_never_moves_from_a_call_that_cannot_be_used(call, last):
    whole = {"id": "t", "bookmarked": False, "input": "Q", "output": "A"}
    for target in [{"trace_id": "t"}, {"session_id": "s"}, {"span_id": "root"}][: 2 if call is row else 3]:
        rows = [call("1", [user("Route this.")], "billing"), call("2", *last), whole, OTHER]
        turns, account = read(rows, [target | {"rating": 0}])
        assert ratings(turns) == {"B": (1, "")}
        assert [place for places in account.places.values() for place in places] == [
            "log.jsonl, line 1",
            "log.jsonl, line 2",
        ]


@pytest.mark.parametrize("target", [{"trace_id": "t"}, {"session_id": "s"}, {"span_id": "root"}])
def test_a_rating_never_moves_from_a_call_whose_line_is_broken(target):
    rows = [target | {"rating": 0}, OTHER, langfuse("1", "Route this.", "billing"), langfuse("2", "Q", "A")]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows))[:-9])
    turns, account = read_logs(Logs(Path("log.jsonl")), None)
    assert ratings(turns) == {"B": (1, "")}
    assert "1 × a rating of a trace with a broken record" in str(account)


@pytest.mark.parametrize(
    "failed",
    [
        {"messages": [user("1"), assistant("a"), user("2")], "response": None},
        {"messages": [user("1"), assistant("a"), user("2")], "error": "timeout"},
        {"messages": [user("1"), assistant("a"), user("2"), assistant("")]},
        {"messages": FOUND, "tools": TOOLS},
    ],
)
def test_a_rows_rating_never_moves_to_an_earlier_reply(failed):
    with pytest.raises(ConfigError, match="1 × a model call that failed or has no reply"):
        read([failed | {"rating": 0}])


def test_a_sample_replaces_the_turns_that_cannot_be_replayed():
    rows = [chat(AUDIO[0]["content"] if n % 4 else "Q", f"{n}", rating=1) for n in range(80)]
    turns, account = read(rows, max_turns=15)
    assert ratings(turns) == ratings(read(rows[::-1], max_turns=15)[0])
    assert (len(turns), account.opinions.total() + account.skipped.total()) == (15, 80)


def test_the_work_on_a_long_conversation_does_not_grow_with_its_rated_turns(monkeypatch):
    converted, convert = [], requests.messages_in
    monkeypatch.setattr(requests, "messages_in", lambda item, **_: converted.append(item) or convert(item))

    def conversation(name):
        pairs = ([user(f"{name} {n}"), assistant(f"{name} {n}") | {"rating": n % 2}] for n in range(400))
        return {"messages": [message for pair in pairs for message in pair]}

    turns, account = read([*map(conversation, "abc")], max_turns=300)
    assert (account.turns, account.conversations, len(converted)) == (1200, 3, 3 * 199)
    assert len({id(message) for turn in turns for message in turn.exchange.messages}) == 3 * 199
