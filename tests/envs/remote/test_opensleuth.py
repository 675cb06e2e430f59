import asyncio
import re
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError, RunFailed
from clawloop.envs.opensleuth.config import OpenSleuthConfig
from clawloop.envs.opensleuth.episode import fenced_code
from tests.envs.remote.harness import (
    Script,
    after,
    assert_errored,
    assert_improves,
    call,
    learning_config,
    opened,
    play,
    play_all,
)
from tests.envs.remote.sleuth_server import Sleuth, solution
from tests.envs.remote.stand_in import FAULTS

RIGHT = solution("f0", 2)
FENCED = f"It doubles.\n```python\n{RIGHT}\n```"
PROBE = call("probe", input_repr="21")


@pytest.fixture
def server(serve):
    return serve(Sleuth())


def sleuth(server, *replies, **settings):
    return play("opensleuth", Script(*replies), base_url=server.url, **settings)


@pytest.mark.parametrize("submission", [call("submit", code=RIGHT), FENCED, call("submit", code=FENCED[12:])])
def test_the_agent_probes_and_then_submits(server, submission):
    episode = sleuth(server, PROBE, submission)
    assert server.resets == [{"target_name": "f0", "seed": 0, "max_steps": 25}]
    assert server.actions == [
        {"action_type": "probe", "input_repr": "21"},
        {"action_type": "submit", "code": RIGHT},
    ]
    assert episode.reward == 1
    assert episode.messages[1]["content"].endswith('{"hint": "linear"}')
    assert episode.messages[3] == {
        "role": "tool",
        "tool_call_id": "c1",
        "content": '{"gave": 42, "reward": 0.1}',
    }


def test_one_shot_probes_the_samples_once_for_all_rollouts(server):
    async def main():
        async with opened(
            "opensleuth", Script(FENCED), base_url=server.url, form="one_shot", num_samples=2
        ) as engine:
            return [await engine.run(engine.jobs[0]) for _ in range(2)]

    first, second = asyncio.run(main())
    assert (first.reward, second.reward, first.usage.calls) == (1, 1, 1)
    assert 'probe(2): {"gave": 4' in second.messages[1]["content"]
    assert [action["action_type"] for action in server.actions] == ["probe", "probe", "submit", "submit"]
    assert [reset["max_steps"] for reset in server.resets] == [3, 2, 2]


@pytest.mark.parametrize("form", ["multi_turn", "one_shot"])
def test_submitted_code_is_not_run_here(server, form):
    code = "open('ran', 'w')"
    assert sleuth(server, f"```python\n{code}\n```", form=form).reward == 0
    assert server.actions[-1]["code"] == code
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```py\r\ndef f(x):\r\n    return x\r\n```", "def f(x):\n    return x"),
        ("1. Try:\n   ```Python\n   def f(x):\n       return x\n   ```", "def f(x):\n    return x"),
        ("So: ```python\nf = abs```", "f = abs"),
        ("```\ndef f(x): 1\n```\n```python\ndef f(x): 2\n```\n```python\nprint(f(1))\n```", "def f(x): 2"),
        ("````python\ndef f(x):\n    '''\n```\n    '''\n````", "def f(x):\n    '''\n```\n    '''"),
        ("```json\n{}\n```\ndef f(x): 1\n```\n42\n```", None),
        ("```python\ndef f(x):", None),
    ],
)
def test_fenced_code(text, code):
    assert fenced_code(text) == code


def test_the_step_limit_is_kept_here(server):
    episode = sleuth(server, PROBE, max_steps=3)
    assert (episode.reward, len(server.actions), episode.usage.calls) == (0, 2, 3)
    assert "submit now" in episode.messages[-2]["content"]
    assert "Out of steps" in episode.feedback


@pytest.mark.parametrize("reply", ["I give up.", call("guess", x=1), call("probe"), call("submit", code=3)])
def test_invalid_moves_are_the_agents_failure_and_are_counted(server, reply):
    episode = sleuth(server, reply)
    assert (episode.reward, episode.metrics["invalid_moves"], server.actions) == (0, 3, [])


def test_the_reward_range_maps_to_the_unit_interval(server):
    server.fail("/step", {"reward": "25"})
    episode = sleuth(server, FENCED, reward_range=[-50, 100])
    assert (episode.reward, episode.metrics["server_reward"]) == (0.5, 25)


@pytest.mark.parametrize("fault", [*FAULTS, 429, 422, 307, {"episode_id": "another", "reward": 1}])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_step_that_fails_is_an_error_and_is_not_sent_again(server, fault, earlier):
    server.fail("/step", *[None] * earlier, fault)
    assert_errored(sleuth(server, PROBE, FENCED, impatient=fault == "slow"), server.url)
    assert server.hits["/step"] <= earlier + 1


@pytest.mark.parametrize("reply", [{}, {"reward": None}, {"reward": float("nan")}, {"reward": "high"}])
def test_a_submission_without_a_finite_reward_is_an_error(server, reply):
    server.fail("/step", reply)
    assert_errored(sleuth(server, FENCED), "no finite reward")


@pytest.mark.parametrize("fault", ["reset", "500", "cut", "html", 408, 429, {}])
def test_reads_are_retried(server, fault):
    for path in ("/tasks", "/tasks/f0/sample_inputs", "/reset"):
        server.fail(path, fault, fault)
    assert sleuth(server, FENCED, form="one_shot").reward == 1


def test_a_refused_read_is_not_retried(server):
    server.fail("/reset", 422)
    assert_errored(sleuth(server, FENCED), "POST /reset answered 422")
    assert server.hits["/reset"] == 1


def test_a_restart_in_mid_episode_is_an_error(server):
    assert_errored(sleuth(server, PROBE, after(server.restart, FENCED)))


def test_a_reply_past_the_size_limit_is_refused(server, monkeypatch):
    monkeypatch.setattr("clawloop.envs.remote.http.MAX_REPLY_BYTES", 1000)
    server.fail("/step", {"reward": 1, "padding": "x" * 1000})
    assert_errored(sleuth(server, FENCED), "more than the limit")


@pytest.mark.parametrize("old", [False, True])
def test_tasks_are_filtered_on_either_version_of_the_api(serve, old):
    server = serve(Sleuth(4, old=old))
    episodes = play_all(
        "opensleuth", Script(FENCED), base_url=server.url, source="builtin", difficulty="hard"
    )
    assert [episode.task_id for episode in episodes] == ["f1", "f3"]
    assert server.queries == [{} if old else {"source": "builtin", "difficulty": "hard"}]


def test_a_name_is_quoted_in_the_path(serve):
    server = serve(Sleuth(names=["../a b?é#%"]))
    assert sleuth(server, FENCED, form="one_shot").error is None


def test_a_server_of_another_kind_fails_before_any_episode(server):
    server.fail("/tasks", *[{"items": []}] * 4)
    with pytest.raises(RunFailed, match=r"GET /tasks sent no tasks.*env_config.base_url"):
        sleuth(server, FENCED)


def test_the_address_comes_from_the_config_then_the_variable_then_the_default(monkeypatch):
    assert OpenSleuthConfig().urls == ["http://127.0.0.1:7860"]
    monkeypatch.setenv("ENV_URL", "http://127.0.0.1:1/")
    assert OpenSleuthConfig().urls == ["http://127.0.0.1:1"]
    assert OpenSleuthConfig(base_url="http://127.0.0.1:2/").urls == ["http://127.0.0.1:2"]
    monkeypatch.setenv("ENV_URL", "http://me:secret@127.0.0.1:1")
    with pytest.raises(ConfigError, match="ENV_URL") as refusal:
        _ = OpenSleuthConfig().urls
    assert "secret" not in str(refusal.value)


def detective(messages, knows_rule):
    """Finds the factor from a probe, but without the rule it adds where it should multiply."""
    name = re.search(r"name: (\w+)", messages[1]["content"])[1]
    if not (probed := re.search(r'"gave": (\d+)', messages[-1]["content"])):
        return call("probe", input_repr="1")
    return f"```python\n{solution(name, probed[1]).replace('*', '*' if knows_rule else '+')}\n```"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["multi_turn", "one_shot"])
def test_a_whole_run_improves(serve, model_server, monkeypatch, form):
    monkeypatch.setenv("ENV_URL", serve(Sleuth(8)).url)
    assert_improves(learning_config(model_server, detective, "opensleuth", {"form": form}))


def test_a_refused_probe_is_the_agents_mistake_only_if_it_is_no_literal(server):
    episode = sleuth(server, call("probe", input_repr="two words"), FENCED)
    assert (episode.reward, episode.metrics["invalid_moves"]) == (1, 1)
    assert "no Python literal" in episode.messages[3]["content"]
    server.fail("/step", 400)
    assert_errored(sleuth(server, PROBE, FENCED), "answered 400")


def test_one_shot_is_refused_on_a_server_without_samples(serve):
    old = serve(Sleuth(old=True))
    old.fail("/tasks/f0/sample_inputs", 404)
    with pytest.raises(ConfigError, match="use multi_turn"):
        sleuth(old, FENCED, form="one_shot")
