"""A program of two stages, with no clawloop code: one sorts a ticket, and one answers it."""

import json
import os
import sys
from datetime import date
from urllib.request import Request, urlopen

SORTER = """You sort support tickets into billing, returns or technical.
Refunds always go to billing.
Answer with one word. Today is {today:%A %d %B %Y}."""
WRITER = """You write to {name} for the help desk.
In one sentence, say which team has their ticket, as in "our sales team"."""


def ask(model, prompt, text):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    request = Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": model, "messages": messages}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


name, _, ticket = sys.stdin.read().partition(": ")
team = ask("gpt-6-luna", SORTER.format(today=date.today()), ticket)
print(ask("gpt-6.2-sol", WRITER.format(name=name), f"Team: {team}\nTicket: {ticket}"))
