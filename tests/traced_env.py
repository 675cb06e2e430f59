"""An environment that leaves a trace of each process that builds, plays or closes it, and can misbehave."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

from clawloop import Outcome, Task

RULE = "Shout."


def respond(body):
    """A deterministic model. It shouts once it is told to, and says ever less as its temperature rises."""
    if body["model"] == "reflector":
        return f'{{"edits": [{{"op": "add", "text": "{RULE}"}}]}}'
    word = body["messages"][-1]["content"]
    right = RULE in body["messages"][0]["content"] and int(word.split()[1]) % 4 >= body.get("temperature", 0)
    return word.upper() if right else word


class Held:
    """A model that answers its first calls, and holds the rest until it is released."""

    def __init__(self, after):
        self._left = after
        self.released = threading.Event()

    async def __call__(self, body):
        self._left -= 1
        while self._left < 0 and not self.released.is_set():  # noqa: ASYNC110 (set by another thread)
            await asyncio.sleep(0.01)
        return respond(body)


def config_for(server, **settings):
    return {
        "env_type": "tests.traced_env:build",
        "env_config": {"trace": str(Path("trace").absolute()), **settings.pop("env_config", {})},
        "llm_clients": {"task": server.client("task"), "reflector": server.client("reflector")},
        "n_iterations": 1,
        "episodes_per_iter": 4,
        "playbook": {"max_examples": 0},
        "splits": {"val": 12, "test": 12},
        "output_dir": "run",
    } | settings


def traced(event):
    """The id of the process behind each `event` so far."""
    lines = Path("trace").read_text().splitlines() if Path("trace").exists() else []
    return [int(line.split()[1]) for line in lines if line.split()[0] == event]


def heed_ctrl_c():
    """For a child process: a test run that was started in the background passes on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Traced:
    benchmark = "traced 1"

    def __init__(self, settings):
        self._settings = settings
        self._trace("build")

    def do_nothing(self, tasks):
        return [0.25] * len(tasks)

    async def run_episode(self, task, agent):
        self._trace("play")
        if task.id == self._settings.get("fatal_task"):
            os.kill(os.getpid(), signal.SIGKILL)
        if task.id == self._settings.get("forking_task"):
            (child := multiprocessing.get_context("fork").Process(target=int)).start()
            child.join()
        reply = await agent.chat([{"role": "user", "content": task.input}])
        return Outcome(float(reply.content == task.input.upper()), "Too quiet.", {"odd": _Unpicklable()})

    def health_check(self):
        if os.environ.get("TRACED_ENV_SICK"):
            raise OSError("the sandbox is down")

    def close(self):
        self._trace("close")

    def _trace(self, event):
        with Path(self._settings["trace"]).open("a") as file:
            file.write(f"{event} {os.getpid()}\n")


class _Unpicklable:
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return "odd"


def build(config, llm_clients):
    if problem := config.env_config.get("raises"):
        raise ArithmeticError(f"{problem} with {os.environ.get('OPENAI_API_KEY')}")
    count = int(Path("count.txt").read_text()) if config.env_config.get("count_in_file") else 36
    return Traced(config.env_config), [Task(f"t{n}", f"word {n}") for n in range(count)]
