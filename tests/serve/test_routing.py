"""A server in front of two stand-in model servers, started from a run that has a router."""

from pathlib import Path

import pytest
from aiohttp import web

import clawloop
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer
from clawloop.runs.writer import claim
from clawloop.serve.config import load_live_config
from tests.commands import write_config
from tests.serve.live import RULE, LiveServer, config_for, user
from tests.world import train_in

ROUTER = Router(task_model="m", teacher_model="big", threshold=0.5, scorer=Scorer(words={"hard": (1.0, 1.0)}))


@pytest.fixture
def teacher(model_server):
    return model_server(lambda body: "The teacher's answer.")


@pytest.fixture
def start(upstream, teacher):
    train_in(lambda body: "No.", n_iterations=0, splits={"val": 1, "test": 1})
    with claim(Path("run"), resume=True) as run:
        run.ship(Policy(router=ROUTER))
    servers = []

    def start(client=(), **settings):
        for server in servers:
            server.stop()
        config = config_for(upstream, **{"playbook": {"start_from": "run"}} | settings)
        if client is not None:
            config["llm_clients"]["teacher"] = teacher.client("big", api_key="the-teachers-key") | dict(
                client
            )
        servers.append(LiveServer(config))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.mark.slow
def test_a_conversation_stays_with_its_model_when_its_history_is_cut_and_over_a_restart(
    start, upstream, teacher
):
    server, session = start(), {"X-Session-Id": "a"}
    _, reply = server.say("A hard one", headers=session)
    _, easy = server.say("An easy one")
    server.say("An easy one", easy, "Now a hard one")
    assert reply["content"] == "The teacher's answer."
    server = start(playbook={})
    assert server.say(reply, "Thanks, and then?", headers=session)[1] == reply
    assert server.say("Another hard one")[1] == reply
    assert [body["model"] for body in teacher.bodies + upstream.bodies] == ["big"] * 3 + ["m"] * 2
    assert {headers["Authorization"] for headers in teacher.headers} == {"Bearer the-teachers-key"}
    assert "the-teachers-key" not in str([*map(dict, upstream.headers)])
    assert server.status()["version"] == 0


def test_the_teacher_may_speak_another_protocol(start, teacher):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "stop_reason": "end_turn", "usage": {}}
    teacher.respond = lambda body: web.json_response(
        message | {"content": [{"type": "text", "text": "Yes."}]}
    )
    server = start({"api": "messages"})
    assert server.say("A hard one")[1]["content"] == "Yes."
    native = server.call("/v1/messages", {"model": "m", "max_tokens": 9, "messages": [user("hard")]})
    assert native.json["content"][0]["text"] == "Yes."
    assert (teacher.paths, [body["model"] for body in teacher.bodies]) == (["/v1/messages"] * 2, ["big"] * 2)


@pytest.mark.slow
def test_live_learning_keeps_the_router_and_leaves_the_teachers_turns_alone(start, upstream, teacher):
    server = start()
    server.complain(12)
    server.complain(4, topic="A hard question")
    assert server.step()["version"] == 1
    assert len(teacher.bodies) == 4
    assert "hard" not in str(upstream.bodies)
    assert "Regards" in server.say("An easy one")[1]["content"]
    server.say("A hard one")
    assert (len(teacher.bodies), RULE in str(teacher.bodies)) == (5, False)
    assert clawloop.load("live").model_for([user("hard")]) == "big"


def test_a_routed_agent_is_not_served_without_its_teacher(start):
    with pytest.raises(ValueError, match=r"llm_clients\.teacher: the agent of .* measured with big"):
        start(client=None)


def test_with_no_router_the_teacher_needs_no_key(upstream):
    config = config_for(upstream)
    config["llm_clients"]["teacher"] = {"model": "gpt-4o"}
    assert "teacher" not in load_live_config(Path(write_config(config))).clients


def test_the_teacher_gets_its_own_limit_on_a_reply(start, upstream, teacher):
    server = start({"max_tokens": 900})
    for text in ("hard", "easy"):
        server.call("/v1/chat/completions", {"model": "m", "max_tokens": 5, "messages": [user(text)]})
    assert [body["max_tokens"] for body in teacher.bodies + upstream.bodies] == [900, 5]
