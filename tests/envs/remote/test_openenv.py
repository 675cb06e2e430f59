"""What a real OpenEnv server cannot be made to do. test_openenv_slow.py has the real one."""

import asyncio
import json

import pytest
from aiohttp import web

from clawloop.core.errors import RunFailed
from clawloop.envs.openenv.config import OpenEnvConfig
from clawloop.envs.openenv.episode import tool_parameters
from tests.envs.remote.harness import Script, after, assert_errored, call, opened, play, play_all
from tests.envs.remote.stand_in import PAGE, StandIn

STEP = call("step", by=1)


def observation(reward=None, done=False, **seen):
    return {"type": "observation", "data": {"observation": seen, "reward": reward, "done": done}}


def error(code, **details):
    return {"type": "error", "data": {"message": "injected", "code": code, **details}}


class Frames(StandIn):
    """Each step earns 0.25, and the second ends the episode. `fail("step", …)` replaces replies."""

    def __init__(self):
        self.received = []
        super().__init__()

    def routes(self):
        return [web.get("/health", self.about), web.get("/schema", self.about), web.get("/ws", self.session)]

    async def about(self, request):
        return web.json_response({"status": "healthy", "action": {"properties": {"by": {"type": "integer"}}}})

    async def session(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        if refusal := self.next_fault("session"):
            await socket.send_json(refusal)
            return socket
        steps = 0
        async for frame in socket:
            self.received.append(message := json.loads(frame.data))
            steps += message["type"] == "step"
            if message["type"] == "close":
                break
            match self.next_fault(message["type"]) or observation(0.25, steps == 2, metadata={"answer": 7}):
                case "reset":
                    request.transport.abort()
                case "slow":
                    continue
                case "cut":
                    request.transport.write(b'\x81\x40{"type"')
                    request.transport.close()
                case "html":
                    await socket.send_str(PAGE)
                case "twice":
                    text = json.dumps(observation(1.0)).encode()
                    request.transport.write((bytes([0x81, len(text)]) + text) * 2)
                case reply:
                    await socket.send_json(reply)
        return socket


@pytest.fixture
def server(serve):
    return serve(Frames())


def episode_on(server, *replies, **settings):
    return play("openenv", Script(*replies or [STEP]), base_url=server.url, **settings)


@pytest.mark.parametrize(("rule", "reward"), [("sum", 0.5), ("last", 0.25)])
def test_an_episode_is_a_reset_then_steps_until_done_then_a_close(server, rule, reward):
    three = {"tool_calls": STEP["tool_calls"] * 3}
    episode = episode_on(server, 'I go {"by": 1, "metadata": {}}', three, reward=rule, reset={"level": 2})
    step = {"type": "step", "data": {"by": 1}}
    assert server.received == [
        {"type": "reset", "data": {"level": 2, "seed": 0}},
        step,
        step,
        {"type": "close"},
    ]
    assert episode.reward == reward
    assert "answer" not in json.dumps(episode.messages)


@pytest.mark.parametrize(
    ("seen", "settings", "shown"),
    [
        ({}, {}, ["Revenue?"]),
        ({"board": "…"}, {}, []),
        ({"board": "…"}, {"show_metadata": ["question", "year"]}, ["Revenue?", "FY2020"]),
    ],
)
def test_a_task_that_is_only_in_the_metadata_is_shown(server, caplog, seen, settings, shown):
    metadata = {"question": "Revenue?", "year": "FY2020", "answer": "Millions"}
    server.fail("reset", observation(**seen, metadata=metadata))
    messages = json.dumps(episode_on(server, **settings).messages)
    assert [value for value in metadata.values() if value in messages] == shown
    assert ("show_metadata" in caplog.text) == (not seen)


@pytest.mark.parametrize(
    "fault",
    [
        *("reset", "slow", "cut", "html"),
        error("EXECUTION_ERROR"),
        error("SESSION_ERROR"),
        error("VALIDATION_ERROR", errors=[{"loc": ["not_an_action_field"]}]),
        observation(float("inf")),
        observation(None, done=True),
        {"type": "state", "data": {}},
        {"type": "observation", "data": {"reward": 1}},
    ],
)
def test_a_step_that_fails_is_an_error_and_is_not_sent_again(server, fault):
    server.fail("step", fault)
    assert_errored(episode_on(server, impatient=fault == "slow"), server.url)
    assert server.hits["step"] <= 1


def test_a_spare_reply_does_not_answer_the_next_step(server):
    server.fail("reset", "twice")
    assert_errored(episode_on(server), "nothing asked for")


def test_a_restart_in_mid_episode_is_an_error(server):
    assert_errored(episode_on(server, STEP, after(server.restart, STEP)), "lost its session")


def test_a_session_that_does_not_open_is_tried_again(server):
    server.fail("/ws", "html")
    server.fail("session", *[error("CAPACITY_REACHED", max_sessions=1)] * 2)
    assert episode_on(server).reward == 0.5
    assert server.hits["/ws"] == 4


def test_a_server_that_stays_full_fails_the_run(server):
    server.fail("session", *[error("CAPACITY_REACHED", max_sessions=1)] * 100)
    with pytest.raises(RunFailed, match="CAPACITY_REACHED"):
        episode_on(server, max_outage=0.02)


def test_a_cancelled_episode_closes_its_session(server):
    async def main():
        thinking = asyncio.Event()

        async def stall(messages):
            thinking.set()
            await asyncio.Event().wait()

        async with opened("openenv", Script(stall), base_url=server.url) as engine:
            episode = asyncio.create_task(engine.run(engine.jobs[0]))
            await thinking.wait()
            episode.cancel()
            await asyncio.wait([episode])

    asyncio.run(main())
    assert server.received[-1] == {"type": "close"}


def test_tasks_that_all_open_alike_are_reported(server, caplog):
    play_all("openenv", Script(STEP), base_url=server.url, tasks=[{"levle": n} for n in range(3)])
    assert "Check the spelling" in caplog.text


def test_an_action_that_contains_itself_is_still_an_object():
    node = {"properties": {"metadata": {}, "next": {"$ref": "#/$defs/Node"}}}
    parameters = tool_parameters({"$ref": "#/$defs/Node", "$defs": {"Node": node}})
    assert (parameters["type"], list(parameters["properties"]), list(parameters["$defs"])) == (
        "object",
        ["next"],
        ["Node"],
    )


def test_the_websockets_own_address_names_the_server():
    assert OpenEnvConfig(base_url="ws://127.0.0.1:8000/ws").base_url == ["http://127.0.0.1:8000"]
    assert OpenEnvConfig(base_url=["wss://localhost/a/"]).base_url == ["https://localhost/a"]


def test_a_negative_reward_needs_a_range():
    assert OpenEnvConfig(reward_range=[-1, 1]).scaled(-0.5) == 0.25
    with pytest.raises(RunFailed, match=r"reward of -0\.5, which an agent that makes no move would beat"):
        OpenEnvConfig().scaled(-0.5)
