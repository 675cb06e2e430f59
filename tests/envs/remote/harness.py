"""Playing episodes of a remote environment with a scripted model."""

import asyncio
import inspect
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from clawloop import LLMClientConfig, TrainConfig
from clawloop.agent.policy import Policy
from clawloop.launch.validation import set_up
from clawloop.llm.client import LLMClient
from clawloop.llm.ledger import Ledger
from clawloop.llm.protocol import Reply
from clawloop.rollout.engine import Job
from clawloop.rollout.local import open_local_engine
from tests.commands import clawloop, write_config

RULE = "Follow the house rule."


def call(name, **arguments):
    return {"tool_calls": [{"id": "c1", "function": {"name": name, "arguments": json.dumps(arguments)}}]}


class Script:
    """A model that gives these replies in each episode, and the last for ever. One may be a function."""

    def __init__(self, *replies):
        self.replies = replies
        self.requests = []
        self.on_call = lambda: None

    async def complete(self, request):
        self.requests.append(request)
        self.on_call()
        turn = sum(message["role"] == "assistant" for message in request.messages)
        reply = self.replies[min(turn, len(self.replies) - 1)]
        reply = reply(request.messages) if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        return Reply.from_message({"content": reply} if isinstance(reply, str) else reply)


def after(effect, reply):
    """A reply that comes once `effect` has happened, as if while the model was thinking."""

    async def think(messages):
        await asyncio.to_thread(effect)
        return reply

    return think


@asynccontextmanager
async def opened(env_type, script, **env_config):
    model = LLMClientConfig(model="scripted", max_retries=0)
    setup = set_up(TrainConfig(env_type=env_type, env_config=env_config, llm_clients={"task": model}))
    client = LLMClient("task", model, script, Ledger(setup.config.budget))
    async with open_local_engine(setup.builder, setup.config, {"task": client}, Path()) as engine:
        engine.jobs = [Job(task, Policy()) for task in engine.tasks]
        await engine.check()
        yield engine


def play_all(env_type, script, count=None, impatient=False, **env_config):
    """`impatient` cuts the time-out once the model is called, so a loaded machine cannot fail the start."""

    async def main():
        async with opened(env_type, script, **env_config) as engine:
            if impatient:
                script.on_call = lambda: setattr(engine.adapter.pool.servers[0].http.config, "timeout", 0.2)
            return await asyncio.gather(*map(engine.run, engine.jobs[:count]))

    return asyncio.run(main())


def play(env_type, script, **env_config):
    return play_all(env_type, script, 1, **env_config)[0]


def assert_errored(episode, *words):
    assert episode.reward is None
    assert all(word in episode.error for word in words), episode.error


def learning_config(model_server, respond, env_type, env_config, **settings):
    """`respond(messages, knows_rule)` plays the agent, and the reflector always proposes RULE."""

    def model(body):
        if body["model"] == "reflector":
            return json.dumps({"edits": [{"op": "add", "text": RULE}]})
        if len(body["messages"]) == 1:  # from `clawloop probe`
            return "OK"
        return respond(body["messages"], RULE in body["messages"][0]["content"])

    server = model_server(model)
    return {
        "env_type": env_type,
        "env_config": env_config,
        "llm_clients": {role: server.client(role) for role in ("task", "reflector")},
        "n_iterations": 1,
        "episodes_per_iter": 2,
        "splits": {"val": 3, "test": 2},
        "gate": {"max_episodes": 2 * 4},  # four wins are enough
        "output_dir": "run",
    } | settings


def assert_improves(config, *arguments):
    done = clawloop("run", write_config(config), "--json", *arguments)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["baseline"]["reward"], result["final"]["reward"]) == (0, 1), done.stderr
    return done


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@contextmanager
def program(*command, **options):
    """Start a server that prints one line when it is ready, and end it with all that it started."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options) as process:
        try:
            line = process.stdout.readline().strip()
            assert line, f"{command} did not start"
            yield line
        finally:
            os.killpg(process.pid, signal.SIGTERM)
