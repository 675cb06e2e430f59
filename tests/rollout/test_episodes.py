"""One way to play and record an episode, whatever the adapter looks like and however it fails."""

import asyncio
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from clawloop import ENV_BUILDERS, Outcome, load, register_env
from clawloop.core.errors import EpisodeError
from tests.commands import read_lines
from tests.world import train_in

TASKS = [f"word {n}" for n in range(40)]


def user(text):
    return [{"role": "user", "content": text}]


def run(respond=lambda body: "ok", *, resume=False, settings=None, **methods):
    ENV_BUILDERS["mine"] = lambda config, clients: (SimpleNamespace(**methods), TASKS)
    result = train_in(respond, env_type="mine", n_iterations=1, resume=resume, **(settings or {}))
    return result, read_lines("run/episodes.jsonl")


async def solved(task, agent):
    await agent.chat(user(task.input))
    return Outcome(1)


def test_plain_adapters_run_in_threads_all_at_once():
    together = threading.Barrier(10, timeout=30)

    def run_episode(task, agent):
        if task.split == "test":
            together.wait()
        return Outcome(float(agent.chat_sync(user(task.input)).content == "ok"))

    result, _ = run(run_episode=run_episode)
    assert (result.baseline.reward, result.episodes.errors) == (1, 0)


def test_a_slow_episode_holds_up_no_other_and_the_lower_concurrency_wins():
    running, most, done = set(), [], []

    async def run_episode(task, agent):
        running.add(task.id)
        most.append(len(running))
        is_first = len(most) == 1
        await asyncio.sleep(0)
        while is_first and len(done) < 9:  # noqa: ASYNC110
            await asyncio.sleep(0)
        running.discard(task.id)
        done.append(task.id)
        return Outcome(1)

    run(run_episode=run_episode, max_concurrency=2)
    assert max(most) == 2


def test_run_batch_gets_the_episodes_together_and_may_fail_one():
    batches = []

    def run_batch(tasks, agents):
        batches.append(len(tasks))
        return [RuntimeError("lost")] + [Outcome(1)] * (len(tasks) - 1)

    result, _ = run(run_batch=run_batch)
    assert batches == [10, 16]
    assert (result.baseline.n, result.baseline.errors) == (9, 1)


async def swallows(task, agent):
    with suppress(Exception):
        await agent.chat(user("refuse this"))
    return Outcome(0)


async def raises(task, agent):
    raise KeyError("gone")


async def gives_nan(task, agent):
    return Outcome(float("nan"))


async def cancels_itself(task, agent):
    raise asyncio.CancelledError


async def gives_none(task, agent):
    return None


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (swallows, "400"),
        (raises, "KeyError"),
        (gives_nan, "finite"),
        (gives_none, "Outcome"),
        (cancels_itself, "Cancelled"),
    ],
)
def test_an_error_is_never_a_reward(fault, error):
    def respond(body):
        if body["messages"][-1]["content"] == "refuse this":
            raise EpisodeError("400")
        return "ok"

    async def run_episode(task, agent):
        return await (fault if task.id[-1] in "012" else solved)(task, agent)

    result, episodes = run(respond, run_episode=run_episode)
    errored = [episode for episode in episodes if episode["task_id"][-1] in "012"]
    assert all(episode["reward"] is None and error in episode["error"] for episode in errored)
    assert (result.status, result.baseline.reward) == ("completed", 1)
    assert result.episodes.errors == len(errored) > 0
    assert run(respond, resume=True, run_episode=run_episode)[0] == result


@pytest.mark.parametrize("method", ["run_episode", "run_batch"])
def test_a_swallowed_failure_of_the_judge_is_an_error_too(method):
    @register_env("judged", roles=["judge"])
    def build(config, clients):
        async def run_episode(task, agent):
            with suppress(Exception):
                await clients["judge"].chat(user("?"))
            return Outcome(0) if method == "run_episode" else [Outcome(0)] * len(task)

        return SimpleNamespace(**{method: run_episode}), TASKS

    def respond(body):
        raise EpisodeError("judge is down")

    clients = {role: {"model": role, "api_base": "http://127.0.0.1:9/v1"} for role in ("task", "judge")}
    assert "judge is down" in train_in(respond, env_type="judged", llm_clients=clients).message


def test_an_outage_fails_the_run_closes_the_adapter_and_is_run_again_on_resume():
    closed = []
    result, _ = run(run_episode=raises, close=lambda: closed.append(True))
    assert (result.status, result.baseline, closed) == ("failed", None, [True])
    assert "KeyError: 'gone'" in result.message
    result, _ = run(resume=True, run_episode=solved)
    assert (result.status, result.baseline.n) == ("completed", 10)


def test_an_outage_in_mid_run_stops_it_early():
    async def run_episode(task, agent):
        return await (solved if task.split == "test" else raises)(task, agent)

    result, episodes = run(run_episode=run_episode, settings={"episodes_per_iter": 500})
    assert result.status == "failed"
    assert len(episodes) < 100


def test_a_failed_health_check_costs_no_call():
    def health_check():
        raise ConnectionError("no VM")

    result, _ = run(run_episode=solved, health_check=health_check)
    assert (result.status, result.usage.calls) == ("failed", 0)
    assert "no VM" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("written", ["${oc.env:THEIR_KEY}", "SECRET"])
def test_an_environments_own_key_reaches_its_builder_and_no_file(monkeypatch, written):
    class Settings(BaseModel):
        api_key: str

    keys = []

    @register_env("keyed", config_model=Settings)
    def build(config, clients):
        keys.append(config.env_config["api_key"])
        return SimpleNamespace(run_episode=solved), TASKS

    monkeypatch.setenv("THEIR_KEY", "SECRET")
    for _ in range(2):
        train_in(lambda body: "ok", env_type="keyed", env_config={"api_key": written}, resume=True)
    assert keys == ["SECRET"] * 2
    assert not any("SECRET" in path.read_text() for path in Path("run").rglob("*.*"))


def test_half_a_surrogate_pair_survives_into_the_playbook():
    async def run_episode(task, agent):
        reply = await agent.chat(user(task.input + "\ud83d"))
        return Outcome(float(reply.content == "ok" or task.id[-1] in "012"), feedback="\ud83d")

    run(lambda body: "ok" if len(body["messages"]) > 2 else "no", run_episode=run_episode)
    assert load("run").playbook.examples[0].messages[0]["content"].endswith("\ud83d")


def test_the_whole_conversation_is_recorded_once_without_the_prompt():
    async def run_episode(task, agent):
        history = user("one")
        history += [(await agent.chat(history)).message, *user("two")]
        await agent.chat(history)
        await agent.chat(user("a") * 4)
        return Outcome(1, metrics={"tags": {"a"}})

    _, episodes = run(run_episode=run_episode, settings={"system_prompt": "Hidden."})
    assert [message["content"] for message in episodes[0]["messages"]] == [
        "one",
        "ok",
        "two",
        "ok",
        *"aaaa",
        "ok",
    ]
    assert (episodes[0]["usage"]["calls"], episodes[0]["metrics"]) == (3, {"tags": ["a"]})
