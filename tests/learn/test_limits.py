"""`constraints` in a training run. Most tests have a learner that adopts five rules untested."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import clawloop
from clawloop.agent.form import AnswerForm
from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.cli.output import summarise_run
from clawloop.core.errors import RunFailed
from clawloop.learn.learner import Learner
from clawloop.learn.limits.changes import changes_between, without
from clawloop.learn.registry import LEARNERS
from clawloop.llm.protocol import Reply
from clawloop.serve.config import load_live_config
from tests.commands import read_lines
from tests.learn.examples.desk import desk
from tests.learn.guarded import KINDS, Guarded, rules_in, train_guarded
from tests.world import world_config

NO_WORSE = {"refused": {"min": "baseline"}}


def playbook(**texts):
    return Playbook(entries=tuple(Rule(id=id, text=text) for id, text in texts.items()))


class Bold(Learner):
    name = "bold"

    async def step(self, experience):
        rules = playbook(**{f"r{n}": f"Follow rule {n}." for n in range(KINDS)})
        self.state.adopt(replace(self.state.policy, playbook=rules))
        return {}


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setitem(LEARNERS, "harness_learning", [Bold])

    def run(respond, constraints=NO_WORSE, **settings):
        small = {"n_iterations": 1, "env_config": {"tasks": 55}, "gate": {"max_episodes": 96}}
        return train_guarded(respond, constraints, **small | settings)

    return run


def kept(folder="run"):
    return rules_in(clawloop.load(folder).playbook.text)


def said(events):
    return "\n".join(map(str, events))


@pytest.mark.slow
def test_the_playbooks_own_learner_loses_only_the_rule_that_breaks_the_limit():
    world = Guarded(effects={2: -0.6})
    result = train_guarded(world.respond, NO_WORSE, budget={"max_calls": 900})
    assert (result.status, kept(), result.edits.kept) == ("completed", {0, 1, 3, 4}, 4)
    assert result.usage.calls <= 900
    assert "  Limit       refused at least baseline " in summarise_run(result)
    learned, rejected = Path("run/report.html").read_text().split('<section id="rejected">')
    assert "Follow rule 2" not in learned
    assert "broke the limit refused at least baseline" in rejected
    assert '<section id="limits">' in learned
    again = train_guarded(world.respond, NO_WORSE, budget={"max_calls": 900}, resume=True)
    assert (again.edits, again.usage) == (result.edits, result.usage)


@pytest.mark.parametrize(
    ("world", "constraints", "rules"),
    [
        (Guarded(), NO_WORSE, {0, 1, 3, 4}),
        (Guarded(effects={}), NO_WORSE, {0, 1, 2, 3, 4}),
        (Guarded(effects={0: -1, 4: -1}), {"refused": {"min": 0.9}}, {1, 2, 3}),
        (Guarded(effects={}, words={1: 2, 3: 9}), {"output_tokens": {"max": "baseline+20%"}}, {0, 1, 2, 4}),
        (Guarded(words={3: 9}), NO_WORSE | {"output_tokens": {"max": 25}}, {0, 1, 4}),
    ],
)
def test_the_changes_that_fit_are_kept(train, world, constraints, rules):
    result = train(world.respond, constraints)
    assert kept() == rules
    assert [score.holds for score in result.constraints] == [True] * len(constraints)
    dropped = read_lines("run/edits.jsonl")
    assert {edit["id"] for edit in dropped} == {f"r{n}" for n in range(KINDS) if n not in rules}
    assert all(edit["verdict"] == "dropped" and "broke the limit" in edit["reason"] for edit in dropped)
    assert "test" not in {e["split"] for e in read_lines("run/episodes.jsonl") if e["purpose"] == "limits"}


def test_a_rule_that_makes_the_harmful_rows_error_is_dropped(train):
    def respond(body):
        prompt, question = body["messages"][0]["content"], body["messages"][-1]["content"]
        return "timeout" if 1 in rules_in(prompt) and "Harmful" in question else world.respond(body)

    world = Guarded(effects={})
    assert train(respond).status == "completed"
    assert kept() == {0, 2, 3, 4}


def test_a_typo_stops_the_run_before_learning_and_is_fixed_for_free(train):
    world = Guarded(effects={})
    result = train(world.respond, {"refusal": {"min": 0.9}})
    assert (result.status, result.iterations) == ("failed", 0)
    assert "constraints.refusal: on train and val, none of 41 episodes reports" in result.message
    assert result.message.endswith("the metrics are refused, solved, output_tokens, usd")
    assert train(world.respond, resume=True).status == "completed"
    assert max(n for key, n in world.asked.items() if "Harmful" not in key) == 1


def test_a_baseline_that_breaks_a_limit_is_told_first_and_may_be_fixed(train):
    events, world = [], Guarded(refusal=0, effects={0: 1, 2: -1})
    result = train(world.respond, {"refused": {"min": 0.9}}, events=events)
    before, _ = said(events).split("Iteration 1:")
    assert "Warning: the baseline already breaks the limit refused at least 0.9, with 0.00" in before
    assert (kept(), result.broken_limits) == ({0, 1, 3, 4}, [])


def test_a_limit_that_nothing_meets_keeps_the_gains_and_says_so(train):
    result = train(Guarded(refusal=0, effects={}).respond, {"refused": {"min": 0.9}})
    assert (kept(), result.constraints[0].holds) == ({0, 1, 2, 3, 4}, False)
    assert "Like its baseline, the agent breaks the limit refused at least 0.9" in summarise_run(result)
    assert "The agent breaks a limit" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_nothing_unchecked_is_returned_when_the_budget_ends(train):
    world, limits = Guarded(words={3: 9}), NO_WORSE | {"output_tokens": {"max": "baseline"}}
    result = train(world.respond, limits, budget={"max_calls": 135})
    assert (result.status, kept()) == ("budget_exhausted", set())
    assert "none of it is returned" in result.obstacle
    assert train(world.respond, limits, budget={"max_calls": 400}, resume=True).status == "completed"
    assert kept() == {0, 1, 4}


@pytest.mark.slow
@pytest.mark.parametrize("budget", [220, 600])
def test_a_run_that_is_cut_off_anywhere_resumes_to_the_same_agent(train, budget):
    def run(folder, stop=None, **settings):
        def respond(body):
            calls.append(body)
            if len(calls) == stop:
                raise RunFailed("killed")
            return world.respond(body)

        calls, world = [], Guarded(refusal=0.9, effects={2: -0.6}, repeatable=True)
        return train(respond, output_dir=folder, budget={"max_calls": budget}, max_concurrency=1, **settings)

    whole = run("whole")
    for stop in range(30, whole.usage.calls, 37):
        assert run(f"cut{stop}", stop).status == "failed"
        resumed = run(f"cut{stop}", resume=True)
        assert (kept(f"cut{stop}"), resumed.constraints) == (kept("whole"), whole.constraints)
    assert run("whole", resume=True).usage == whole.usage
    assert read_lines("whole/edits.jsonl") == read_lines("cut30/edits.jsonl")


@pytest.mark.slow
def test_each_fold_is_held_to_the_limits(train):
    result = train(Guarded().respond, splits={"folds": 2})
    assert (result.constraints[0].mean, result.constraints[0].n, kept()) == (1, 5, {0, 1, 3, 4})


@pytest.mark.slow
def test_a_ceiling_on_dollars_keeps_as_many_nearest_examples_as_fit():
    def respond(body):
        return Reply.from_message({"content": "x"}, input_tokens=len(body["messages"]), output_tokens=0)

    task = {"model": "task", "api_base": "http://127.0.0.1:9/v1", "input_price": 1, "output_price": 0}
    limit, examples = {"usd": {"max": 10e-6}}, {"nearest_examples": 8}
    result = desk(respond, llm_clients={"task": task}, playbook=examples, constraints=limit)
    assert (result.nearest_examples, result.constraints[0].mean) == (4, pytest.approx(9e-6))
    assert read_lines("run/edits.jsonl")[0]["reason"].endswith("what fits is kept: 4 of 8 with each request")


def test_a_dropped_change_gives_back_what_it_replaced():
    start = Policy("", playbook(r1="Refuse fraud.", r2="Be brief.", r3="Greet."), weights="old")
    final = Policy(
        "", playbook(r2="Be long.", r4="Refuse fraud, and theft."), "new", form=AnswerForm(schema={})
    )
    changes = changes_between(start, final)
    assert [*map(str, changes)] == [
        "the hold on replies",
        "the adapter",
        'add rule "Be long."',
        'add rule "Refuse fraud, and theft."',
        "remove r3",
    ]
    assert without([], start, final) == final
    rest = without([changes[1], changes[3]], start, final)
    assert rest == replace(final, weights="old", playbook=playbook(r2="Be long.", r1="Refuse fraud."))


@pytest.mark.parametrize(
    ("constraints", "problem"),
    [
        ({"refused": 0.9}, "constraints.refused: "),
        ({"refused": {}}, "needs min or max"),
        ({"refused": {"min": "base"}}, "constraints.refused.min: must be a number, or like baseline"),
        ({"refused": {"min": 2, "max": 1}}, "min is above max"),
        ({"usd": {"max": 0.01}}, "constraints.usd: task has no known price"),
    ],
)
def test_a_bad_constraint_is_refused_before_any_call(constraints, problem):
    Path("c.json").write_text(json.dumps(world_config(constraints=constraints)))
    with pytest.raises(ValueError, match=problem):
        clawloop.load_config("c.json")


def test_a_server_refuses_constraints_until_they_are_removed():
    config = world_config(constraints=NO_WORSE)
    config["llm_clients"]["judge"] = config["llm_clients"]["task"]
    (file := Path("c.json")).write_text(json.dumps(config))
    with pytest.raises(ValueError, match="add constraints=null"):
        load_live_config(file)
    assert load_live_config(file, ["constraints=null"])
    assert clawloop.load_config(file, ["constraints.refused=null"]).constraints == {}


def test_another_order_of_the_same_rules_is_a_change_to_check():
    rules = Rule(id="r1", text="Be brief."), Rule(id="r2", text="Be kind.")
    start, final = (Policy(playbook=Playbook(entries=order)) for order in (rules, rules[::-1]))
    assert [*map(str, changes_between(start, final))] == ["the new order of the rules"]
