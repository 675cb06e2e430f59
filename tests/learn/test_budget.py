import re
from itertools import count
from pathlib import Path

import pytest

import clawloop
from clawloop.core.events import Notice, PhaseStarted
from clawloop.llm.protocol import Reply, TransientError
from tests.world import World, train_in, world_config


def test_too_small_a_budget_is_refused_with_the_least_that_does():
    world = World(failure_rate=0, accuracy=1)
    world._ideas = lambda report, luck: ["Follow rule 1."]
    with pytest.raises(ValueError, match=r"budget\.max_calls") as refused:
        train_in(world.respond, budget={"max_calls": 50})
    least = int(re.search(r"would do is (\d+)", str(refused.value))[1])
    assert not world.asked
    assert not Path("run").exists()
    with pytest.raises(ValueError, match=str(least)):
        train_in(world.respond, budget={"max_calls": least - 1})

    result = train_in(world.respond, budget={"max_calls": least})
    assert (result.status, result.edits.kept, result.final.n) == ("completed", 1, 60)
    assert result.usage.calls == world.asked.total() <= least


@pytest.mark.slow
@pytest.mark.parametrize(("cap", "spent"), [({"max_tokens": 25_000}, "tokens"), ({"max_usd": 0.025}, "usd")])
def test_the_final_test_is_paid_for_out_of_what_was_set_aside(cap, spent):
    clients = {
        role: c | {"input_price": 1, "output_price": 1} for role, c in world_config()["llm_clients"].items()
    }
    result = train_in(World(accuracy=1).respond, budget=cap, llm_clients=clients, n_iterations=30)
    assert (result.status, result.final.n) == ("budget_exhausted", 60)
    assert result.gain.low > 0
    assert getattr(result.usage, spent) <= next(iter(cap.values()))


@pytest.mark.slow
@pytest.mark.parametrize("cap", [40_000, 60_000, 100_000])
def test_an_agent_that_learns_to_cost_more_still_gets_its_final_test(cap):
    def respond(body):
        if body["model"] == "reflector":
            return "Think at length."
        taught = "Think" in body["messages"][0]["content"]
        return Reply("right" if taught else "wrong", input_tokens=20, output_tokens=300 if taught else 5)

    result = train_in(respond, budget={"max_tokens": cap}, n_iterations=50)
    assert (result.edits.kept, result.final.n, result.partial) == (1, 60, False)


@pytest.mark.slow
def test_max_calls_counts_earlier_invocations_and_may_be_raised():
    world = World(repeatable=True)
    first = train_in(world.respond, budget={"max_calls": 200})
    again = train_in(world.respond, budget={"max_calls": 200}, resume=True)
    assert again == first
    more = train_in(world.respond, budget={"max_calls": 400}, resume=True)
    assert first.usage.calls <= 200 < more.usage.calls == world.asked.total() <= 400
    assert more.edits.tried > first.edits.tried


def test_the_plan_comes_before_any_call():
    events = []
    train_in(World().respond, events=events, n_iterations=1)
    assert isinstance(events[0], Notice)
    assert re.search(r"(?s)60 val.*about 178 model calls", events[0].text)


@pytest.mark.slow
def test_50_calls_are_mostly_enough_to_learn_from_25_tasks():
    learned, settings = 0, {"env_config": {"tasks": 25}, "budget": {"max_calls": 50}}
    for seed in range(20):
        result = train_in(World(seed, failure_rate=0).respond, seed=seed, output_dir=str(seed), **settings)
        assert (result.usage.calls <= 50, result.final.n, result.partial) == (True, 6, False)
        learned += "Follow rule" in clawloop.load(str(seed)).playbook.text
    assert learned >= 10  # of 200 seeds, 126 learn


@pytest.mark.slow
def test_retries_that_use_up_the_final_tests_margin_leave_a_partial_score_and_a_remedy(monkeypatch):
    monkeypatch.setattr("clawloop.llm.retry.FIRST_DELAY", 0)
    world, events, calls = World(failure_rate=0), [], count()

    def respond(body):
        if PhaseStarted("Final", 10) in events and next(calls) % 3:
            raise TransientError("503")
        return world.respond(body)

    world._ideas = lambda report, luck: [f"Follow rule {kind}." for kind in range(6)]
    settings = {"env_config": {"tasks": 40}, "max_concurrency": 1}
    cut = train_in(respond, events=events, budget={"max_calls": 70}, **settings)
    assert (cut.partial, 0 < cut.final.n < 10) == (True, True)
    cap = int(re.search(r"resume with budget.max_calls=(\d+)", cut.message)[1])
    done = train_in(world.respond, resume=True, budget={"max_calls": cap}, **settings)
    assert (done.partial, done.final.n) == (False, 10)


def test_a_budget_that_leaves_no_room_for_a_step_says_so():
    result = train_in(lambda body: Reply("wrong", output_tokens=1000), budget={"max_tokens": 130_000})
    assert (result.iterations, result.usage.tokens < 70_000) == (0, True)
    assert "before the first step, counting what is held back" in result.message
