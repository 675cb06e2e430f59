"""Against a real server from the `openenv` package."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from tests.commands import clawloop, write_config
from tests.envs.remote.harness import (
    Script,
    assert_errored,
    assert_improves,
    call,
    learning_config,
    play,
    play_all,
    program,
    require,
)

QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "False", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="module")
def url():
    require(python := os.environ.get("OPENENV_PYTHON"), "OPENENV_PYTHON: source .ci/setup/openenv.sh")
    with program(python, "-P", Path(__file__).with_name("openenv_app.py"), env=os.environ | QUIET) as address:
        play("openenv", Script("Hi"), base_url=f"{address}/walk")
        yield address


def to_goal(messages, knows_rule=True):
    seen = json.loads(messages[-1]["content"])
    return call("step", by=seen["goal"] - seen["at"] if knows_rule else 1)


def test_state_carries_over_and_the_schema_is_the_tool(url):
    script = Script(call("step", by=1), call("step", by=1), to_goal)
    episode = play("openenv", script, base_url=f"{url}/walk")
    assert [json.loads(m["content"])["at"] for m in episode.messages if m["role"] in ("user", "tool")] == [
        3,
        4,
        5,
    ]
    assert episode.reward == 1
    parameters = script.requests[0].tools[0]["function"]["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (["by", "trick"], ["by"])


def test_an_invalid_action_is_explained_to_the_agent(url):
    episode = play("openenv", Script(call("step", steps=7), call("step", by=7)), base_url=f"{url}/walk")
    assert (episode.reward, episode.metrics["invalid_moves"]) == (1, 1)
    assert "by: Field required; steps: Extra inputs" in episode.messages[3]["content"]


@pytest.mark.parametrize(("trick", "words"), [("raise", "simulator crashed"), ("bad observation", "nowhere")])
def test_the_environments_own_faults_are_errors(url, trick, words):
    assert_errored(play("openenv", Script(call("step", by=7, trick=trick)), base_url=f"{url}/walk"), words)


def test_after_a_late_reply_the_next_episode_gets_the_slot(url):
    late = play("openenv", Script(call("step", by=7, trick="slow")), base_url=f"{url}/single", timeout=1)
    assert_errored(late, "no reply in 1 s")
    assert play("openenv", Script(to_goal), base_url=f"{url}/single").reward == 1


def test_a_frame_of_megabytes_is_read(url):
    assert play("openenv", Script(call("step", by=7, trick="big")), base_url=f"{url}/walk").reward == 1


def test_pings_are_answered_while_the_model_thinks(url):
    async def ponder(messages):
        await asyncio.sleep(4)
        return to_goal(messages)

    assert play("openenv", Script(ponder), base_url=f"{url}/walk").reward == 1


def test_more_episodes_than_sessions_take_turns(url):
    episodes = play_all("openenv", Script(to_goal), base_url=[f"{url}/single", f"{url}/walk"], num_tasks=24)
    assert [episode.reward for episode in episodes] == [1] * 24


def test_an_mcp_environments_tools_are_listed(url):
    script = Script(call("step", tool_name="shout", arguments={"text": "hi"}))
    episode = play("openenv", script, base_url=f"{url}/toolbox", max_steps=1)
    assert "Say it in capitals." in script.requests[0].tools[0]["function"]["description"]
    assert "HI" in episode.feedback


def test_a_whole_run_improves(url, model_server):
    config = learning_config(
        model_server, to_goal, "openenv", {"base_url": f"{url}/walk", "num_tasks": 8, "max_steps": 2}
    )
    assert "reachable, session_ok" in clawloop("probe", write_config(config)).stdout
    assert_improves(config)
