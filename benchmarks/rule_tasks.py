"""Three tasks for a real model in which rules are the way to win, each with a scripted reflector.

The messages are Banking77's. The teams, the form and the shop's procedure are made up.
"""

import random
import re
from pathlib import Path

from benchmarks.nearest import shuffled
from clawloop import Outcome, Task

TRAIN, TEST = 200, 150


def split(rows: list[tuple[str, object]]) -> list[Task]:
    return [
        Task(f"row{n}", *row, split="test" if n < TEST else None)
        for n, row in enumerate(rows[: TEST + TRAIN])
    ]


def asking(text: str) -> list[dict]:
    return [{"role": "user", "content": text}]


def named(reply, names) -> list[str]:
    return [name for name in names if name.lower() in reply.content.lower()]


class Teams:
    """Eight intents go to four teams whose names cannot be guessed."""

    prompt = (
        "You route a bank's messages, and never answer them. "
        "Reply with one word: Falcon, Maple, Onyx or Tulip."
    )
    calls, max_tokens = 1, 4
    constants = ("Falcon", "Maple", "Onyx", "Tulip")
    INTENTS = {  # noqa: RUF012
        "card_arrival": ("a card that has not arrived", "Falcon"),
        "exchange_rate": ("exchange rates", "Maple"),
        "change_pin": ("changing a PIN", "Onyx"),
        "request_refund": ("a refund", "Tulip"),
        "age_limit": ("how old a customer must be", "Falcon"),
        "lost_or_stolen_phone": ("a lost phone", "Maple"),
        "top_up_failed": ("a failed top-up", "Onyx"),
        "terminate_account": ("closing an account", "Tulip"),
    }

    def __init__(self, data: Path) -> None:
        rows = [row for row in shuffled(data / "banking77/train.csv") if row["category"] in self.INTENTS]
        self.tasks = split([(row["text"].strip(), row["category"]) for row in rows])
        self.rules = [
            f"If the message is about {about}, reply {team}." for about, team in self.INTENTS.values()
        ]

    async def run_episode(self, task, agent):
        reply, team = await agent.chat(asking(f"Message: {task.input}")), self.INTENTS[task.answer][1]
        return (
            Outcome(1) if named(reply, self.constants) == [team] else Outcome(0, f"The right team is {team}.")
        )

    def advise(self, report: str) -> list[str]:
        shown = sorted((at, task.answer) for task in self.tasks if (at := report.find(task.input)) >= 0)
        return [self.rules[list(self.INTENTS).index(intent)] for _, intent in shown]


class Form:
    """A ticket's title has four demands that the prompt does not state. Off the subject, it scores 0."""

    prompt = "Write the title of a support ticket for the bank customer's message."
    calls, max_tokens = 1, 16
    constants = ("Ticket: card payment transfer account money top #new",)
    DEMANDS = (
        (r"^Ticket:", 'It does not start with "Ticket:".', 'Start with "Ticket:".'),
        (r"#new\W*$", 'It does not end with "#new".', 'End with "#new".'),
        (r"^(\S+\s*){1,8}$", "It has over eight words.", "Use at most six words."),
        (r'^[^"]*$', "It has quotation marks.", "Use no quotation marks."),
    )

    def __init__(self, data: Path) -> None:
        self.tasks = split([(row["text"].strip(), None) for row in shuffled(data / "banking77/train.csv")])
        self.rules = [rule for *_, rule in self.DEMANDS]

    async def run_episode(self, task, agent):
        title = (await agent.chat(asking(task.input))).content.strip()
        own, given = (set(re.findall(r"\b([a-z]{4})", text.lower())) for text in (title, task.input))
        faults = [fault for pattern, fault, _ in self.DEMANDS if not re.search(pattern, title)]
        if not own & given:
            return Outcome(0, "\n".join(["It has no word of the message.", *faults]))
        return Outcome(1 - len(faults) / len(self.DEMANDS), "\n".join(faults))

    def advise(self, report: str) -> list[str]:
        return [rule for _, fault, rule in self.DEMANDS if fault in report]


class Procedure:
    """The agent must look an order up first, and then take the action that the shop sets for its status.

    A call is written as text, since the models are too small for the API's tool calls.
    """

    prompt = (
        "You run a shop's order desk. Your tools are refund(), resend(), coupon() and lookup(). "
        "They act on the customer's order. Reply with one tool call only."
    )
    calls, max_tokens = 2, 4
    constants = ()
    ACTIONS = {"lost": "resend", "broken": "refund", "late": "coupon"}  # noqa: RUF012
    TOOLS = ("lookup", *ACTIONS.values())
    OPENINGS = (
        "Order {} is a problem.",
        "Help with order {}.",
        "I am unhappy with order {}.",
        "Fix order {}!",
    )
    FIRST = "No action may come before the order is looked up."

    def __init__(self, data: Path) -> None:
        rng = random.Random(0)
        self.tasks = split(
            [
                (rng.choice(self.OPENINGS).format(order), rng.choice(list(self.ACTIONS)))
                for order in rng.sample(range(100, 1000), TRAIN + TEST)
            ]
        )
        self.rules = ["If the status is unknown, call lookup()."]
        self.rules += [f"If the status is {status}, call {tool}()." for status, tool in self.ACTIONS.items()]

    async def run_episode(self, task, agent):
        status, history = task.answer, asking(f"{task.input} Status: unknown.")
        reply = await agent.chat(history)
        if named(reply, self.TOOLS) != ["lookup"]:
            return Outcome(0, self.FIRST)
        reply = await agent.chat([*history, reply.message, *asking(f"Status: {status}.")])
        is_right = named(reply, self.TOOLS) == [self.ACTIONS[status]]
        return Outcome(1) if is_right else Outcome(0, self.fault(status))

    def fault(self, status: str) -> str:
        return f"A {status} order gets a {self.ACTIONS[status]}."

    def advise(self, report: str) -> list[str]:
        faults = [self.FIRST, *map(self.fault, self.ACTIONS)]
        return [rule for rule, fault in zip(self.rules, faults, strict=True) if fault in report]


TASKS = {"teams": Teams, "form": Form, "procedure": Procedure}
