"""A learner that the package has never heard of, in a training run and in a server."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

import clawloop
from clawloop.agent.playbook import Playbook, Rule
from clawloop.config.weights import WeightsConfig
from clawloop.core.errors import ConfigError
from clawloop.learn.learner import Estimate, Learner, train_metrics
from clawloop.learn.registry import LEARNERS
from clawloop.llm.factory import make_backend
from clawloop.rollout.engine import Job
from clawloop.runs.directory import RunDir
from clawloop.runs.stored import write_model
from clawloop.runs.writer import claim
from tests.commands import read_lines
from tests.serve.live import RULE, LiveServer, config_for, world
from tests.world import train_in

TOOLS = [{"type": "function", "function": {"name": "look"}}]


class SignOff(Learner):
    name = "sign_off"

    @staticmethod
    def problems(config):
        return ["seed: is unlucky; use another"] if config.seed == 13 else []

    @staticmethod
    def estimate(workload):
        return Estimate(episodes=1000, least_episodes=2)

    @staticmethod
    def on_rollback(state, target):
        state.log_edit({"op": "undo"}, "skipped")

    async def step(self, experience):
        policy = replace(self.state.policy, playbook=Playbook(entries=(Rule(id="r1", text=RULE),)))
        episodes = await self.practise(experience, [Job(task, policy) for task in experience.train[:2]])
        self.state.adopt(policy)
        left = experience.budget.episodes_left(policy)
        return train_metrics(episodes) | {"free": len(experience.recorded), "left": min(left, 1e9)}


class Polite:
    async def run_episode(self, task, agent):
        reply = await agent.chat([{"role": "user", "content": task.input}], TOOLS)
        return clawloop.Outcome(float("Regards" in reply.content))


def build(config, llm_clients):
    return Polite(), [str(n) for n in range(40)]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(LEARNERS, "harness_learning", [SignOff])


def train(**settings):
    return train_in(world, env_type=f"{__name__}:build", n_iterations=1, **settings)


def test_a_run_plans_with_it_and_measures_what_it_adopts():
    events = []
    result = train(events=events)
    assert events[0].expected_calls == 1000 + 2 * 10
    assert (result.baseline.reward, result.final.reward) == (0, 1)
    assert read_lines("run/metrics.jsonl")[0]["free"] == 0
    assert all((row["model"], row["tools"]) == ("task", TOOLS) for row in read_lines("run/episodes.jsonl"))


def test_it_is_told_what_is_left_after_the_final_test():
    train(budget={"max_calls": 100})
    baseline, played, reserved = 10, 2, 12
    assert read_lines("run/metrics.jsonl")[0]["left"] == pytest.approx(100 - baseline - played - reserved)


def test_its_problems_are_config_errors():
    with pytest.raises(ValueError, match="seed: is unlucky"):
        train(seed=13)


def test_a_server_steps_it_on_traffic_and_tells_it_of_a_rollback(model_server):
    server = LiveServer(config_for(model_server(world)))
    try:
        server.complain(8)
        assert server.step()["version"] == 1
        assert "Regards" in server.say("Hi")[1]["content"]
        assert server.call("/v1/admin/rollback", {}).json["version"] == 0
    finally:
        server.stop()
    assert read_lines("live/metrics.jsonl")[0].items() >= {"free": 4, "train_reward": 1}.items()
    assert [edit["op"] for edit in read_lines("live/edits.jsonl")] == ["undo"]


def test_an_api_model_has_no_trainer():
    config = clawloop.LLMClientConfig(model="m", api_base="http://127.0.0.1:9/v1")

    async def ask():
        backend = make_backend("task", config, [])
        try:
            backend.trainer(WeightsConfig(), 0)
        finally:
            await backend.close()

    with pytest.raises(ConfigError, match="cannot be trained"):
        asyncio.run(ask())


def test_the_first_releases_server_keeps_its_adapter_in_training():
    serve = {"head": "checkpoints/adapter-0002", "trained": 2, "rejected_on": ["a"], "last_step": None}
    old = {"weights": "checkpoints/adapter-0001", "learners": {"serve": serve, "playbook": {"pooled": 3}}}
    Path("old/checkpoints").mkdir(parents=True)
    Path("old/run.json").write_text("{}")
    Path("old/checkpoints/state.json").write_text(json.dumps(old))
    checkpoint = RunDir(Path("old")).checkpoint()
    assert checkpoint.policy.weights == old["weights"]
    assert checkpoint.learners == {
        "serve": {"last_step": None},
        "playbook": {"pooled": 3},
        "weights": {"head": "checkpoints/adapter-0002", "trained": 2},
    }
    with claim(Path("old"), resume=True) as run:
        write_model(Path("old/checkpoints/state.json"), checkpoint, context=run.policies)
        assert run.checkpoint() == checkpoint
