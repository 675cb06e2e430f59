"""Whole runs against a stand-in that bills: caps, the default limit, the plan, and kills."""

import re
import shutil
from itertools import count
from pathlib import Path

import pytest

import clawloop
from clawloop import Outcome, TrainConfig, events, train
from clawloop.llm import default_budget
from clawloop.llm.protocol import Reply
from tests.commands import read_lines
from tests.llm.billing import PRICES, Provider
from tests.runs.test_resume import deterministic, what_was_learned
from tests.world import World, build, scripted, train_in, world_config

SMALL = {"env_config": {"tasks": 40}}


def priced(server=None, **settings):
    config = world_config(server, **settings)
    return config | {"llm_clients": {role: each | PRICES for role, each in config["llm_clients"].items()}}


def test_a_reply_that_the_budget_cut_is_no_episode(model_server):
    sent = count()
    provider = Provider(lambda body: 5 if next(sent) < 20 else 30_000, World().respond)
    config = priced(model_server(provider), budget={"max_usd": 0.25}, **SMALL)
    result = train(TrainConfig(**config), on_event=lambda event: None)
    assert (result.status, result.message[:21]) == ("budget_exhausted", "budget.max_usd (0.25)")
    assert provider.usd <= 0.25
    assert {episode["finish_reason"] for episode in read_lines("run/episodes.jsonl")} == {"stop"}


@pytest.mark.slow
def test_a_planned_end_is_completed_and_iterations_left_undone_are_not():
    settings = SMALL | {"budget": {"max_calls": 80}}
    planned = train_in(World().respond, **settings)
    assert (planned.status, planned.message, planned.usage.calls > 60) == ("completed", None, True)
    assert (
        train_in(World().respond, n_iterations=9, output_dir="cut", **settings).status == "budget_exhausted"
    )


@pytest.mark.parametrize(
    ("client", "caps"),
    [
        ({"model": "gpt-6-luna"}, "$50 or 50,000 calls"),
        ({"model": "unlisted", "api_base": "https://llm.example/v1"}, "100,000,000 tokens or 50,000 calls"),
        ({"model": "m", "api_base": "http://127.0.0.1:9/v1"}, None),
        ({"model": "m", "provider": "local"}, None),
    ],
)
def test_only_a_hosted_model_with_no_budget_gets_the_default(client, caps):
    config = TrainConfig(env_type="math", llm_clients={"task": client})
    notice = default_budget.default_budget_notice(config)
    assert caps in notice if caps else notice is None
    config.budget.max_minutes = 5
    assert default_budget.default_budget(config) is None


@pytest.mark.slow
def test_the_default_changes_no_step_and_no_request_of_an_ordinary_run(model_server, monkeypatch):
    # Only the first run's reflector has a price, which would change its question.
    monkeypatch.setattr("clawloop.learn.rules.proposer.wants_plain_question", lambda *_: False)
    seen, server = [], model_server(deterministic().respond)
    train(TrainConfig(**priced(server, n_iterations=1, **SMALL)), on_event=seen.append)
    train_in(deterministic().respond, output_dir="free", n_iterations=1, **SMALL)
    assert what_was_learned("run")[1:] == what_was_learned("free")[1:]
    assert not any("max_tokens" in body for body in server.bodies)
    assert "a default limit stops this command at $50" in seen[0].text
    assert "task task, reflector reflector." in seen[0].text


def test_the_default_stops_a_runaway_and_the_run_resumes():
    class Endless:
        async def run_episode(self, task, agent):
            while (await agent.chat([{"role": "user", "content": task.input}])).content != "right":
                pass
            return Outcome(1.0)

    clawloop.register_env("endless")(lambda config, clients: (Endless(), build(config, clients)[1]))
    settings = priced(env_type="endless", **SMALL)
    for spent in (50, 100):
        result = train_in(lambda body: Reply("no", output_tokens=100_000), resume=True, **settings)
        assert (result.status, spent - 5 < result.usage.usd <= spent) == ("budget_exhausted", True)
        assert "default limit of $50 (set budget.max_usd to raise it)" in result.message
    done = train_in(lambda body: "right", resume=True, **settings | {"budget": {"max_usd": 200}})
    assert done.status == "completed"


def test_learning_that_the_default_ends_still_gets_its_final_test():
    world = World(failure_rate=0, accuracy=1)
    result = train_in(lambda body: Reply(world.respond(body), output_tokens=40_000), **priced(**SMALL))
    assert (result.status, result.final.n, result.usage.usd <= 50) == ("budget_exhausted", 10, True)


def test_the_plan_says_when_a_role_falls_back_on_the_tasks_model():
    seen = []
    train_in(
        lambda body: "", events=seen, llm_clients={"task": {"model": "m", "provider": "ollama"}}, **SMALL
    )
    assert "Models: task m, reflector m (the task's, since none is named)." in seen[0].text


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 600, 6000])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"budget": {"max_usd": 1000}},
        {"budget": {"max_calls": 5000}, "n_iterations": 3},
        {"splits": {"folds": 2}},
    ],
)
@pytest.mark.parametrize("has_failures", [True, False])
def test_the_plans_ranges_hold_the_truth(model_server, length, settings, has_failures):
    seen, provider = [], Provider(length, World().respond if has_failures else lambda body: "right")
    result = train(TrainConfig(**priced(model_server(provider), **SMALL | settings)), on_event=seen.append)
    plan = next(event.text for event in seen if isinstance(event, events.Planned)).replace(",", "")
    calls, usd = ([*map(float, found)] for found in re.findall(r"from \$?([\d.]+) to \$?([\d.]*\d)", plan))
    assert calls[0] <= result.usage.calls <= calls[1]
    assert usd[0] <= provider.usd <= usd[1]


class Talk:
    """An episode takes from one to three calls."""

    async def run_episode(self, task, agent):
        for _ in range(1 + int(task.id[1:]) % 3):
            reply = await agent.chat([{"role": "user", "content": task.input}])
        solved = reply.content == "right"
        return Outcome(float(solved), "" if solved else f"It needed rule {task.answer}.")


def test_the_plan_is_corrected_once_episodes_prove_longer():
    clawloop.register_env("talk")(lambda config, clients: (Talk(), build(config, clients)[1][2::3]))
    train_in(lambda body: "right", events=(seen := []), env_type="talk", **SMALL)
    assert any(re.search("longer than planned.* at 3 an episode", str(event)) for event in seen)


@pytest.mark.slow
@pytest.mark.parametrize(("env_type", "cap"), [("tests.world:build", 260), ("talk", 540)])
def test_a_run_killed_anywhere_under_max_calls_decides_as_if_it_never_was(env_type, cap):
    """A copy of the run directory, taken as a call is answered, is what a kill at that moment leaves."""
    clawloop.register_env("talk")(lambda config, clients: (Talk(), build(config, clients)[1]))
    settings = {"env_type": env_type, "env_config": {"tasks": 120}, "budget": {"max_calls": cap}}
    world, quiet = deterministic(), lambda event: None

    def run(respond, folder, **changes):
        config = TrainConfig(**world_config(output_dir=folder, max_concurrency=8, **settings | changes))
        with scripted(respond, delay=1e-4):
            return train(config, resume=True, on_event=quiet)

    def copying(body):
        if world.asked.total() % (cap // 20) == 0:
            shutil.copytree("run", f"killed-{world.asked.total()}")
        return world.respond(body)

    whole = run(copying, "run")
    assert (whole.status, whole.edits.kept > 0, whole.usage.calls > 0.8 * cap) == ("completed", True, True)
    folders = list(Path().glob("killed-*"))
    assert len(folders) > 15
    for folder in folders:
        result = run(deterministic().respond, str(folder))
        assert result.usage.calls <= cap
        assert what_was_learned(folder)[1:] == what_was_learned("run")[1:]
        if result.partial:  # the lost calls come out of the final test, which a few more finish
            assert result.usage.calls == cap
            more = {"max_calls": int(re.search(r"resume with budget.max_calls=(\d+)", result.message)[1])}
            result = run(deterministic().respond, str(folder), budget=more)
        assert (result.gain, result.final) == (whole.gain, whole.final)
