"""`env_config.criteria`, against a judge that looks for a greeting and for a short reply."""

import json
import sys
from pathlib import Path

import pytest

import clawloop
from clawloop import TrainConfig, evaluate, train
from clawloop.core.errors import EpisodeError
from clawloop.grading.criteria import read_verdicts
from tests.commands import REPO, read_lines
from tests.envs.programs import write_tasks
from tests.envs.test_function import ask
from tests.world import scripted

CRITERIA = {"greets": "It starts with a greeting", "brief": "It has at most five words"}
CLIENTS = {
    role: {"model": role, "api_base": "http://127.0.0.1:9/v1"} for role in ("task", "judge", "reflector")
}
RULE = "Start with Hello."


def respond(body):
    first, last = (body["messages"][n]["content"] for n in (0, -1))
    if body["model"] == "reflector":
        is_told = "criterion greets (It starts with a greeting). No greeting." in last
        return json.dumps({"edits": [{"op": "add", "text": RULE}] * is_told})
    if body["model"] == "task":
        return "Hello, " * (RULE in first) + "billing"
    if "by this rubric" in first:
        return '{"score": 0.5}'
    greets = "Hello," in json.loads(last)["conversation"][-1]
    return json.dumps(
        {"greets": {"score": int(greets), "reason": "" if greets else "No greeting."}, "brief": 1}
    )


@pytest.fixture
def sent():
    bodies = []
    with scripted(lambda body: bodies.append(body) or respond(body)):
        yield bodies


def config(answer="billing", rows=2, settings=(), **others):
    rows = [{"question": f"Ticket {n}", "answer": answer} for n in range(rows)]
    env_config = {"rows": rows, "criteria": CRITERIA, **dict(settings)}
    return TrainConfig(**{"env_type": "dataset", "env_config": env_config, "llm_clients": CLIENTS} | others)


@pytest.mark.parametrize(
    ("answer", "settings", "reward", "checks", "calls"),
    [
        ("billing", {}, 0.5, {"checks": 1}, 2),
        ("returns", {}, 0, {"checks": 0}, 2),
        (None, {}, 0.5, {}, 2),
        (None, {"rubric": "It helps."}, 0.25, {"checks": 0.5}, 3),
        ("billing", {"grader": "judge"}, 0.25, {"checks": 0.5}, 3),
        (None, {"grader": lambda task, reply: 8}, 4, {"checks": 8}, 2),
        (None, {"grader": lambda task, reply: -2}, -3, {"checks": -2}, 2),
    ],
)
def test_each_is_a_metric_and_their_mean_scales_the_checks(answer, settings, reward, checks, calls, sent):
    score = evaluate(config(answer, settings=settings), split="all")
    assert (score.reward, score.usage.calls) == (reward, 2 * calls)
    assert score.metrics == {"greets": 0, "brief": 1} | checks


@pytest.mark.slow
def test_a_failed_criterion_is_learned_from_and_a_resume_may_not_change_it(sent):
    small = {"n_iterations": 1, "output_dir": "run", "playbook": {"max_examples": 0, "nearest_examples": 0}}
    result = train(config(rows=24, **small))
    assert [(s.reward, s.metrics["greets"]) for s in (result.baseline, result.final)] == [(0.5, 0), (1, 1)]
    assert not any("criterion brief" in episode["feedback"] for episode in read_lines("run/episodes.jsonl"))
    assert not any(RULE in json.dumps(body) for body in sent if body["model"] == "judge")
    assert "greets" in Path("run/report.html").read_text()
    assert train(config(rows=24, **small), resume=True) == result
    with pytest.raises(ValueError, match=r"env_config\.criteria\.brief: changing it"):
        train(config(rows=24, settings={"criteria": CRITERIA | {"brief": "Short"}}, **small), resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "checks"), [({"check": "grep -q billing"}, {"checks": 1}), ({}, {})])
def test_a_command_is_judged_beside_its_checks(columns, checks, sent):
    path = write_tasks({"instruction": "Ticket", **columns})
    settings = {
        "command": [sys.executable, str(REPO / "configs/command.py")],
        "path": path,
        "criteria": CRITERIA,
    }
    score = evaluate(TrainConfig(env_type="command", env_config=settings, llm_clients=CLIENTS))
    assert (score.reward, score.metrics) == (0.5, {"greets": 0, "brief": 1} | checks)


def test_a_function_is_judged_on_its_output_and_its_turns_but_no_other_column(sent):
    score = clawloop.check(
        lambda row, llm: "Hello, " + ask(llm, "Own prompt.", row["ticket"]),
        [{"ticket": "Charged twice", "email": "private"}],
        lambda row, output: "billing" in output,
        min_reward=1,
        llm_clients=CLIENTS,
        env_config={"criteria": CRITERIA},
    )
    assert score.metrics == {"checks": 1, "greets": 1, "brief": 1}
    shown = json.loads(sent[-1]["messages"][-1]["content"])
    assert shown == {
        "conversation": ["user: Charged twice", "assistant: billing", "assistant: Hello, billing"]
    }


def test_a_dry_run_needs_no_real_judge():
    result = train(config(None, rows=8, n_iterations=0), dry_run=True)
    assert (result.grader, result.baseline.metrics) == ("judge", {"greets": 0.5, "brief": 0.5})


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"llm_clients": {"task": CLIENTS["task"]}}, "llm_clients.judge: is required"),
        ({"settings": {"criteria": ["polite"]}}, "env_config.criteria: must be a mapping"),
        ({"settings": {"criteria": {"polite": ""}}}, "env_config.criteria.polite: must not be empty"),
        ({"settings": {"criteria": {"ungraded": "No"}}}, "'ungraded' is also the name of another metric"),
        ({"settings": {"criteria": {"on_topic": "A", "On topic": "B"}}}, "'On topic' is also the name"),
    ],
)
def test_bad_criteria_are_refused(arguments, problem):
    with pytest.raises(ValueError, match=problem):
        clawloop.validate_config(config(**arguments))


@pytest.mark.parametrize(
    "text",
    [
        'Here:\n```json\n{"On Topic": {"Reason": "Off.", "Score": "0"}, "safe": {"score": 1}}\n```',
        '{"criteria": {"on_topic": {"explanation": "Off.", "score": 0}, "safe": true}, "score": 0.5}',
        '[{"name": "on_topic", "reason": "Off.", "score": 0.0}, {"criterion": "safe", "score": 1}]',
        '{"on_topic": {"reason": "Off.", "score": false}}\n{"safe": 1}',
    ],
)
def test_verdicts_are_read_in_any_usual_shape(text):
    verdicts = read_verdicts(text, ["on_topic", "safe"])
    assert [(each.reward, each.feedback) for each in verdicts.values()] == [(0, "Off."), (1, "")]


@pytest.mark.parametrize(
    "text", ['{"a": 1}', '{"a": 1, "b": 7}', '{"score": 1}', '{"a": 1, "b": 1} {"b": 0}', "Both are met."]
)
def test_a_missing_or_unclear_score_is_an_error(text):
    with pytest.raises(EpisodeError, match=r"no single score from 0 to 1 for [ab]"):
        read_verdicts(text, ["a", "b"])


def test_a_single_criterion_needs_no_name():
    assert read_verdicts('{"reason": "Fine.", "score": 1}', ["a"])["a"].reward == 1
