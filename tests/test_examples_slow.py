"""The examples, run by their commands. Each model does well only under a rule that feedback has taught."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.commands import CLAWLOOP, REPO, clawloop, read_lines
from tests.serve.live import made_token

EXAMPLES = REPO / "examples"


def learner(feedback, rule, play):
    """As reflector it proposes `rule` once shown `feedback`; as agent it is `play(messages, knows_rule)`."""

    def respond(body):
        first, last = (body["messages"][n]["content"] for n in (0, -1))
        if "editing its playbook" in first:
            return json.dumps({"edits": [{"op": "add", "text": rule}] if feedback in last else []})
        return play(body["messages"], rule in first)

    return respond


def run(example, server, *overrides):
    model = [f"llm_clients.task.api_base={server.url}", "output_dir=run"]
    done = clawloop("run", EXAMPLES / example / "config.yaml", *model, *overrides, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["status"], result["episodes"]["errors"]) == ("completed", 0)
    return result


def kept(run_dir):
    return [edit["text"] for edit in read_lines(f"{run_dir}/edits.jsonl") if edit["verdict"] == "kept"]


@contextmanager
def listening(*command):
    """Run a server, and give the address that it announces."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            ready = next(line for line in server.stdout if re.match("Serving|=+ Running", line))
            yield re.search(r"http://[\d.:]+", ready)[0]
        finally:
            server.terminate()


def run_agent(address, script, *args, key="unused", **options):
    env = os.environ | {"OPENAI_BASE_URL": f"{address}/v1", "OPENAI_API_KEY": key}
    return subprocess.check_output([sys.executable, EXAMPLES / script, *args], env=env, text=True, **options)


def test_expenses_learns_the_habits_of_the_books(model_server):
    rule = "Client meals are entertainment, others on a trip travel, and equipment from $500 assets."
    with (EXAMPLES / "expenses/expenses.csv").open() as file:
        accounts = {f"{row['memo']}, {row['amount']} dollars": row["account"] for row in csv.DictReader(file)}

    def book(messages, knows_rule):
        account = accounts[messages[-1]["content"]]
        guesses = {"assets": "supplies", "entertainment": "meals", "travel": "meals"}
        return account if knows_rule else guesses.get(account, account)

    result = run("expenses", model_server(learner("Expected answer: assets", rule, book)))
    assert kept("run") == [rule]
    assert (result["baseline"]["reward"], result["final"]["reward"]) == (0.4, 1)
    assert result["gain"]["low"] > 0


def test_stockroom_learns_to_name_the_whole_item(model_server):
    rule = "Give count the item with its colour."

    def look_up(messages, knows_rule):
        if messages[-1]["role"] == "tool":
            return f"We have {messages[-1]['content']}."
        item, goods = re.fullmatch(r"How many (\w+ (\w+)) do we have\?", messages[-1]["content"]).groups()
        call = {"name": "count", "arguments": json.dumps({"item": item if knows_rule else goods})}
        return {"tool_calls": [{"id": "c1", "type": "function", "function": call}]}

    server = model_server(learner("Call count with the item", rule, look_up))
    result = run("stockroom", server, "mode=harness_learning", "llm_clients.task.provider=openai")
    assert kept("run") == [rule]
    assert (round(result["baseline"]["reward"], 6), result["final"]["reward"]) == (0.2, 1)
    assert len((EXAMPLES / "stockroom/stockroom.py").read_text().splitlines()) < 40


def test_texts_learns_through_the_proxy(model_server):
    opt_out = "Reply STOP to opt out."
    rule = f"End each message with: {opt_out}"

    def write_or_judge(messages, knows_rule):
        last = messages[-1]["content"]
        if messages[0]["content"].startswith("You grade"):
            return json.dumps({"score": int(opt_out in json.loads(last)["conversation"][-1])})
        return f"{last} {opt_out}" if knows_rule else last

    def agent(address, events):
        return run_agent(address, "texts/agent.py", key=made_token("runs/texts"), input=events).splitlines()

    server = model_server(learner("A message must end with", rule, write_or_judge))
    settings = [EXAMPLES / "texts/config.yaml", f"llm_clients.task.api_base={server.url}", "serve.port=0"]
    events = (EXAMPLES / "texts/events.txt").read_text()
    with listening(*CLAWLOOP, "serve", *settings) as address:
        assert agent(address, events) == [f"refused: {event}" for event in events.splitlines()]
        assert "samples=12 mean_reward=0.0" in clawloop("train-step", "--url", address).stdout
        assert rule in clawloop("export", "runs/texts", "--version", "1").stdout
        assert clawloop("approve", "runs/texts").returncode == 0
        assert agent(address, "Order 4600 has shipped.") == [f"sent: Order 4600 has shipped. {opt_out}"]
        assert rule in clawloop("export", "runs/texts").stdout
    assert kept("runs/texts") == [rule]


def test_shop_learns_from_its_log_and_gains_on_live_traffic():
    shutil.copytree(EXAMPLES / "shop", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    with listening(sys.executable, "-u", "model.py", "0") as model:
        task = f"llm_clients.task.api_base={model}/v1"
        logged = run_agent(model, "shop/customers.py", "2000", "--log", "traces.jsonl")
        assert logged == "2,000 customers, 609 thumbs down\n"
        result = json.loads(clawloop("run", "learn.yaml", task, "--json").stdout)
        assert result["gain"]["low"] > 0.2
        assert sorted(kept("runs/shop")) == [
            "Assembly costs 25 euros.",
            "Returns are free for 30 days.",
            "We recycle boxes after a free pickup.",
        ]
        # With equal arms, 600 customers leave next to no chance of missing the gain.
        with listening(*CLAWLOOP, "serve", "serve.yaml", task, "serve.port=0", "serve.holdout=0.5") as proxy:
            run_agent(proxy, "shop/customers.py", "600", "--feedback", key=made_token("runs/shop-live"))
            gain = json.loads(clawloop("status", "--url", proxy, "--json").stdout)["live_gain"]
    assert gain["n"] + gain["control_n"] == 600
    assert gain["low"] > 0
    assert gain["mean"] == pytest.approx(0.28 * 0.9, abs=0.13)  # 28% are mended, and 5% of thumbs are wrong


WRONG, RIGHT = "Refunds always go to billing.", "Refunds go to returns."


def mender(edits, play):
    """As reflector it offers each edit once it has been shown the `old` passage of the first."""

    def respond(body):
        first, last = (body["messages"][n]["content"] for n in (0, -1))
        if "editing its playbook" in first:
            return json.dumps({"edits": edits if edits[0]["old"] in last else []})
        return play(body)

    return respond


def team_for(prompt, ticket):
    if "refund" in ticket:
        return "returns" if WRONG not in prompt or RIGHT in prompt else "billing"
    return "technical" if "manual" in ticket else "billing"


def diff():
    return clawloop("export", "run", "--format", "diff").stdout.splitlines()


def test_refunds_loses_its_wrong_line_and_gains_no_rule_against_it(model_server):
    edits = [
        {"op": "replace", "old": WRONG, "new": ""},
        {"op": "add", "text": RIGHT},
        {"op": "replace", "old": "team alone", "new": "team"},
    ]
    server = model_server(mender(edits, lambda body: team_for(*(m["content"] for m in body["messages"]))))
    result = run("refunds", server)
    assert result["baseline"]["reward"] < 0.7 < result["final"]["reward"] == 1
    assert clawloop("export", "run").stdout.splitlines() == [
        "Route each ticket to billing, returns or technical.",
        "Answer with the team alone.",
    ]


def test_orders_has_its_tool_description_mended(model_server):
    old, new = "digits, without the letters", "whole reference, like LDN-1234"

    def look_up(body):
        order = re.search(r"\w+-\d+", body["messages"][-1]["content"])[0]
        arguments = {"order": order[4:] if old in json.dumps(body["tools"]) else order}
        call = {"name": "find_order", "arguments": json.dumps(arguments)}
        return {"tool_calls": [{"id": "c1", "type": "function", "function": call}]}

    server = model_server(mender([{"op": "replace", "old": old, "new": new}], look_up))
    result = run("orders", server)
    assert (result["baseline"]["reward"], result["final"]["reward"]) == (0, 1)
    first, last = (json.dumps(server.bodies[n]["tools"]) for n in (0, -1))
    assert last == first.replace(old, new)
    assert diff()[1:] == [
        "+++ the parameter find_order.order",
        "@@",
        f"-The order's {old}.",
        f"+The order's {new}.",
    ]


def test_helpdesk_changes_only_its_faulty_stage(model_server):
    def sort_or_write(body):
        prompt, text = (message["content"] for message in body["messages"])
        if body["model"] == "gpt-6.2-sol":
            return f"Our {text.split()[1]} team has your ticket."
        return team_for(prompt, text)

    server = model_server(mender([{"op": "replace", "old": WRONG, "new": RIGHT}], sort_or_write))
    result = run(
        "helpdesk", server, "n_iterations=1", "episodes_per_iter=12", "splits.test=4", "gate.max_episodes=8"
    )
    assert result["baseline"]["reward"] < result["final"]["reward"] == 1
    written = {body["messages"][0]["content"] for body in server.bodies if body["model"] == "gpt-6.2-sol"}
    assert len(written) > 1
    assert len({re.sub(r"to \w+ for", "", prompt) for prompt in written}) == 1
    title = 'the prompt "You sort support tickets into billing, returns or technical."'
    assert diff() == [f"--- {title}", f"+++ {title}", "@@", f"-{WRONG}", f"+{RIGHT}"]
