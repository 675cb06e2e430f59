"""A simulated world whose true scores are known: hidden rules, noise, and a reflector that is often wrong.

A task is of one of six kinds, and is solved only if the playbook states the rule of its kind.
"""

import asyncio
import json
import random
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from clawloop import Outcome, Task, TrainConfig, train
from clawloop.core.digest import seed_from
from clawloop.llm.protocol import Backend, Reply

KINDS = 6
HARM = 0.1


class Quiz:
    async def run_episode(self, task, agent):
        reply = await agent.chat([{"role": "user", "content": task.input}])
        solved = reply.content == "right"
        return Outcome(float(solved), "" if solved else f"It needed rule {task.answer}.")


def build(config, llm_clients):
    count = (config.env_config or {}).get("tasks", 240)
    return Quiz(), [Task(f"t{n}", f"Task {n} of kind {n % KINDS}", n % KINDS) for n in range(count)]


def true_reward(prompt, failure_rate):
    return sum(chance(prompt, kind, failure_rate) for kind in range(KINDS)) / KINDS


def chance(prompt, kind, failure_rate):
    """Each harmful rule takes HARM off the mean reward, for as long as there is that much to take."""
    known = set(re.findall(r"Follow rule (\d)", prompt))
    if str(kind) not in known:
        return 0.0
    return max(0.0, 1 - failure_rate - prompt.count("Harmful") * HARM * KINDS / len(known))


@dataclass
class World:
    seed: int = 0
    failure_rate: float = 0.15
    repeatable: bool = False
    """The same prompt always meets the same luck, as at temperature 0."""
    accuracy: float = 0.8
    """How often a reflection holds a good rule, beside its one useless and one harmful one."""
    asked: Counter = field(default_factory=Counter)

    def respond(self, body):
        prompt, question = body["messages"][0]["content"], body["messages"][-1]["content"]
        key = json.dumps(body["messages"])
        self.asked[key] += 1
        luck = random.Random(seed_from(self.seed, key, self.repeatable or self.asked[key]))
        if body["model"] == "reflector":
            return json.dumps(
                {"edits": [{"op": "add", "text": text} for text in self._ideas(question, luck)]}
            )
        return "right" if luck.random() < chance(prompt, int(question[-1]), self.failure_rate) else "wrong"

    def _ideas(self, report, luck):
        ideas = [f"Useless advice {luck.getrandbits(32)}.", f"Harmful advice {luck.getrandbits(32)}."]
        for kind, _ in Counter(re.findall(r"It needed rule (\d)", report)).most_common():
            if f"Follow rule {kind}" not in report:  # neither in the playbook nor rejected
                ideas += [f"Follow rule {kind}."] if luck.random() < self.accuracy else []
                break
        luck.shuffle(ideas)
        return ideas


def world_config(server=None, **settings):
    connection = {"api_base": server.url if server else "http://127.0.0.1:9/v1"}
    clients = {role: {"model": role, **connection} for role in ("task", "reflector")}
    return {"env_type": "tests.world:build", "llm_clients": clients, "output_dir": "run"} | settings


@contextmanager
def scripted(respond, delay=0):
    """Answer every call in this process: for checks of the loop that make too many calls for a socket."""

    class Scripted(Backend):
        def __init__(self, role, config, others):
            self.model = config.model

        async def complete(self, request):
            if delay:
                await asyncio.sleep(delay)
            reply = respond({"model": self.model, "messages": request.messages})
            return reply if isinstance(reply, Reply) else Reply.from_message({"content": reply})

        async def close(self):
            pass

    with mock.patch("clawloop.llm.factory.make_backend", Scripted):
        yield


def train_in(respond, *, resume=False, events=None, **settings):
    with scripted(respond):
        listener = (events if events is not None else []).append
        return train(TrainConfig(**world_config(**settings)), resume=resume, on_event=listener)
