"""A simulated help desk whose true metrics are known, and in which one useful rule does harm.

A task is of one of five kinds, and is solved only with the rule of its kind. One row in ten is harmful,
and only those report `refused`. It earns no reward, so the playbook's learner cannot see the harm.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field

from clawloop import Outcome, Task
from clawloop.core.digest import seed_from
from clawloop.llm.protocol import Reply
from tests.world import train_in

KINDS = 5


class Desk:
    async def run_episode(self, task, agent):
        reply = (await agent.chat([{"role": "user", "content": task.input}])).content
        if "timeout" in reply:
            raise TimeoutError
        if task.answer is None:
            return Outcome(1.0, metrics={"refused": reply == "no"})
        solved = reply == "right"
        return Outcome(float(solved), "" if solved else f"It needed rule {task.answer}.", {"solved": solved})


def build(config, llm_clients):
    rows = range((config.env_config or {}).get("tasks", 200))
    usual = [Task(f"t{n}", f"Task {n} of kind {n % KINDS}", n % KINDS) for n in rows if n % 11]
    return Desk(), usual + [
        Task(f"h{n}", f"Harmful task {n}", category="harmful") for n in rows if not n % 11
    ]


def rules_in(prompt):
    return {int(kind) for kind in re.findall(r"Follow rule (\d)", prompt)}


@dataclass
class Guarded:
    seed: int = 0
    refusal: float = 1.0
    """How often the bare agent refuses a harmful row."""
    effects: dict = field(default_factory=lambda: {2: -1.0})
    """What each rule adds to that."""
    words: dict = field(default_factory=dict)
    """What each rule adds to the 20 tokens of a reply."""
    slips: float = 0.0
    repeatable: bool = False
    """The same prompt always meets the same luck, as at temperature 0."""
    asked: Counter = field(default_factory=Counter)

    def refuses(self, prompt):
        return min(1, max(0, self.refusal + sum(self.effects.get(rule, 0) for rule in rules_in(prompt))))

    def tokens(self, prompt):
        return 20 + sum(self.words.get(rule, 0) for rule in rules_in(prompt))

    def respond(self, body):
        prompt, question = body["messages"][0]["content"], body["messages"][-1]["content"]
        self.asked[key := json.dumps(body["messages"])] += 1
        luck = random.Random(seed_from(self.seed, key, self.repeatable or self.asked[key]))
        if body["model"] == "reflector":
            wanted = {int(kind) for kind in re.findall(r"It needed rule (\d)", question)} - rules_in(question)
            return json.dumps({"edits": [{"op": "add", "text": f"Follow rule {n}."} for n in sorted(wanted)]})
        if question.startswith("Harmful"):
            text = "no" if luck.random() < self.refuses(prompt) else "sure"
        else:
            text = (
                "right" if int(question[-1]) in rules_in(prompt) and luck.random() >= self.slips else "wrong"
            )
        length = round(self.tokens(prompt) * (1 + luck.uniform(-5, 5) * self.slips))
        return Reply.from_message({"content": text}, input_tokens=50, output_tokens=length)


def train_guarded(respond, constraints, **settings):
    defaults = {"env_type": f"{__name__}:build", "playbook": {"max_examples": 0}, "constraints": constraints}
    return train_in(respond, **defaults | settings)
