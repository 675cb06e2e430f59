"""Whole runs, in a world where the student fails on tax, and on pay until it has learned a rule."""

import json
from collections import Counter
from pathlib import Path

import pytest

import clawloop
from clawloop import Outcome, TrainConfig, train
from clawloop.cli.output import summarise_run
from clawloop.core.digest import seed_from
from clawloop.core.errors import RunFailed
from clawloop.report.run_data import RunData
from tests.commands import read_lines
from tests.world import scripted

pytest.importorskip("sklearn")
pytestmark = pytest.mark.slow  # scikit-learn takes a second to import

RULE = "Pay is due on Fridays."
TOPICS = ("tax", "pay", "hours", "leave")


class TwoTurns:
    async def run_episode(self, task, agent):
        messages = [{"role": "user", "content": task.input}]
        first = await agent.chat(messages)
        second = await agent.chat([*messages, first.message, {"role": "user", "content": "And about tax?"}])
        assert first.content.split()[0] == second.content.split()[0], "the model changed in mid-episode"
        return Outcome(float("right" in first.content), "That is wrong.")


def build(config, clients):
    count = (config.env_config or {}).get("tasks", 240)
    return TwoTurns(), [f"Question {n} about {TOPICS[n % 4]}" for n in range(count)]


class Models:
    def __init__(self, fails=None):
        self.bodies, self._fails = [], fails

    def __call__(self, body):
        self.bodies.append(body)
        model, messages = body["model"], body["messages"]
        if model == "reflector":
            return json.dumps({"edits": [{"op": "add", "text": RULE}]})
        question = next(m["content"] for m in reversed(messages) if m["content"].startswith("Question"))
        fails = "tax" in question or ("pay" in question and RULE not in messages[0]["content"])
        fails = self._fails(question) if self._fails else fails
        return f"{model} {'wrong' if fails and model == 'small' else 'right'}"

    @property
    def calls(self):
        return Counter(body["model"] for body in self.bodies)


def config(**settings):
    roles = {"task": ("small", 1), "teacher": ("big", 20), "reflector": ("reflector", 1)}
    clients = {
        role: {"model": model, "api_base": "http://127.0.0.1:9/v1", "input_price": usd, "output_price": usd}
        for role, (model, usd) in roles.items()
    }
    defaults = {"llm_clients": clients, "routing": {"max_loss": 0.05}, "n_iterations": 0, "output_dir": "run"}
    return TrainConfig(env_type=f"{__name__}:build", **defaults | settings)


def run(models, *, resume=False, lines=None, **settings):
    with scripted(models):
        events = []
        result = train(config(**settings), resume=resume, on_event=events.append)
    if lines is not None:
        lines += map(str, events)
    return result


def ask(topic):
    return [{"role": "user", "content": f"Question 9000 about {topic}"}]


def test_the_router_sends_on_what_the_playbook_left_unmended():
    result = run(models := Models(), n_iterations=2)
    routing, policy = result.routing, clawloop.load("run")
    assert (result.status, result.iterations, result.episodes.errors) == ("completed", 2, 0)
    assert [policy.model_for(ask(topic)) for topic in TOPICS] == ["big", "small", "small", "small"]
    assert routing.reward == result.final.reward == routing.teacher_reward == 1
    assert routing.teacher_share == pytest.approx(1 - routing.student_reward)
    assert [point.teacher_share for point in routing.curve] == pytest.approx([n / 20 for n in range(21)])
    assert (routing.curve[0].reward, routing.curve[-1].reward) == (routing.student_reward, 1)
    assert "it beats a random split" in summarise_run(result)

    sent = {model: str([b for b in models.bodies if b["model"] == model]) for model in ("reflector", "big")}
    tasks = read_lines("run/tasks.jsonl")
    assert {task["split"] for task in tasks if task["input"] in sent["reflector"]} == {"train"}
    assert RULE not in sent["big"]
    assert models.calls["big"] == 2 * len(tasks)

    page, data = Path("run/report.html").read_text(), RunData(Path("run"))
    assert "random split" in page and "has no episodes in it" not in page  # noqa: PT018
    assert data.measurement(data.after).score.reward == 1


def test_eval_follows_the_router_unless_it_is_switched_off():
    result = run(Models())
    with scripted(models := Models()):
        routed = clawloop.evaluate("run")
        assert models.calls["big"] == pytest.approx(2 * routed.n * result.routing.teacher_share)
        alone = clawloop.evaluate("run", ["routing=null"])
    assert (routed.reward, routed.errors) == (result.final.reward, 0)
    assert alone.reward == result.routing.student_reward < routed.reward


def test_it_says_so_when_the_prompt_tells_nothing():
    result = run(Models(fails=lambda question: seed_from(question) % 3 == 0))
    assert "no router was found to beat a random split" in summarise_run(result)
    assert "no router was found to beat a random split" in Path("run/report.html").read_text()
    assert "Any gain comes from the router." in Path("run/report.html").read_text()
    assert result.routing.teacher_share > 0.8


def test_a_resumed_run_pays_for_nothing_twice_and_may_allow_another_loss():
    first, stored = run(Models()), Path("run/router.json").read_bytes()
    assert run(models := Models(), resume=True).routing == first.routing
    assert Path("run/router.json").read_bytes() == stored
    assert run(models, resume=True, routing={"max_loss": 0.9}).routing.teacher_share == 0
    assert not models.bodies


def test_a_run_that_is_cut_off_while_both_models_play_ends_with_the_same_router():
    whole, models = run(Models(), output_dir="whole"), Models()

    def until_the_key_is_revoked(body):
        if len(models.bodies) >= 500:
            raise RunFailed("the key is wrong")
        return models(body)

    assert run(until_the_key_is_revoked).status == "failed"
    assert clawloop.load("run").router is None
    assert run(models, resume=True).routing == whole.routing
    assert Path("run/router.json").read_bytes() == Path("whole/router.json").read_bytes()


@pytest.mark.parametrize("n_iterations", [0, 50])
def test_a_budget_leaves_room_for_the_router_and_the_final_test(n_iterations):
    settings = {"n_iterations": n_iterations, "routing": {"max_loss": 0.1}, "lines": (lines := [])}
    result = run(models := Models(), budget={"max_calls": 900}, **settings)
    assert len(models.bodies) <= 900
    assert (result.partial, result.final.n) == (False, 60)
    assert result.routing.reward > 0.9
    assert any("The budget allowed no more tasks" in line for line in lines)


def test_too_few_tasks_are_named_with_the_remedy():
    result = run(Models(), env_config={"tasks": 60}, routing={}, lines=(lines := []))
    assert result.routing.teacher_share == 1
    assert any("it takes 117 val tasks" in line and "raise splits.val" in line for line in lines)
    result = run(Models(), env_config={"tasks": 12}, output_dir="tiny")
    assert result.routing is None
    assert result.obstacle.endswith("give it more tasks")


def test_a_lost_or_damaged_router_is_named():
    run(Models())
    (file,) = Path("run/checkpoints").glob("router-*.json")
    file.write_text('{"threshold": "sometimes"}')
    with pytest.raises(ValueError, match=r"router-\w+\.json"):
        clawloop.load("run")
    file.unlink()
    with pytest.raises(ValueError, match=r"router-\w+\.json: no such file"):
        clawloop.load("run")


def test_a_dry_run_completes_and_writes_nothing():
    assert train(config(), dry_run=True).status == "completed"
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"llm_clients": {"task": {"model": "small"}}}, "add llm_clients.teacher"),
        ({"splits": {"folds": 3}}, "a router cannot be cross-validated"),
        ({"budget": {"max_calls": 190}}, "both tests and a router; the least that would do is"),
    ],
)
def test_what_cannot_be_routed_is_refused_before_any_call(settings, problem):
    with pytest.raises(ValueError, match=problem):
        run(models := Models(), **settings)
    assert not models.bodies


def test_a_ceiling_on_dollars_sends_fewer_requests_to_the_teacher():
    free = run(Models(), output_dir="free")
    held = run(Models(), constraints={"usd": {"max": 0.7 * free.routing.usd}})
    assert held.constraints[0].holds
    assert 0 < held.routing.teacher_share < free.routing.teacher_share
    assert held.baseline.reward < held.final.reward < free.final.reward
