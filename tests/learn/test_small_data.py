"""Nearest examples, folds, and runs with no test split."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.folds import measure
from clawloop import Task, load
from clawloop.cli.app import app
from clawloop.cli.output import summarise_run
from clawloop.config.train import SplitsConfig
from clawloop.core.errors import RunFailed
from clawloop.data.splits import fold_tasks
from tests.commands import read_lines
from tests.serve.live import LiveServer, config_for, user
from tests.world import World, scripted, train_in

TOPICS = ["refund", "parcel", "password", "warranty"]
NEAREST = {"playbook": {"nearest_examples": 2, "hold_answers": False}, "n_iterations": 0}


def tickets(sent=None, **settings):
    """A model that copies the last example's answer, on 40 rows of which each text comes twice."""

    def copy(body):
        if sent is not None:
            sent.append(body["messages"])
        return body["messages"][-2]["content"] if len(body["messages"]) > 2 else "none"

    rows = [{"question": f"My {TOPICS[n % 4]}, case {n}", "answer": f"queue {n % 4}"} for n in range(20)]
    Path("rows.json").write_text(json.dumps(rows * 2))
    return train_in(copy, env_type="dataset", env_config={"path": "rows.json"}, **settings)


def test_nearest_examples_are_measured_and_travel_with_the_run():
    result = tickets(sent := [], **NEAREST)
    assert (result.baseline.reward, result.final.reward, result.usage.calls) == (0, 1, 20)
    assert "The agent got better" in Path("run/report.html").read_text()
    shutil.move("run", "moved")
    Path("rows.json").unlink()
    assert all(load("moved").apply(messages[-1:]) == messages for messages in sent[10:])
    train = {task["input"] for task in read_lines("moved/tasks.jsonl") if task["split"] == "train"}
    assert {message["content"] for messages in sent[10:] for message in messages[:-1:2]} <= train


def test_a_train_task_is_shown_neither_itself_nor_its_duplicate():
    tickets(**NEAREST)
    sent = []
    with scripted(lambda body: sent.append(body["messages"]) or "none"):
        assert CliRunner().invoke(app, ["eval", "run", "--split", "train"]).exit_code == 0
    assert len(sent) == 20
    assert all(len(messages) == 5 and messages[-1] not in messages[:-1] for messages in sent)


@pytest.mark.slow
def test_a_server_shows_the_same_examples_after_a_restart_too(model_server):
    tickets(**NEAREST)
    upstream = model_server(lambda body: "Hello")
    for _ in range(2):
        server = LiveServer(config_for(upstream, playbook={"start_from": "run"}))
        try:
            server.say("My parcel")
        finally:
            server.stop()
    expected = load("run").apply([user("My parcel")])
    assert [body["messages"] for body in upstream.bodies] == [expected] * 2
    assert expected[-2]["content"] == "queue 1"


def test_the_summary_suggests_what_would_help():
    summary = summarise_run(tickets(n_iterations=2))
    assert "llm_clients.embedder: {provider: local" in summary
    assert "splits.folds=5" in summary
    assert train_in(World().respond, n_iterations=0, output_dir="other").advice == []


def test_tasks_with_no_known_reply_are_refused():
    with pytest.raises(ValueError, match="nearest_examples: no train task"):
        train_in(World().respond, **NEAREST)


def test_each_task_is_tested_once_and_with_its_group():
    tasks = [Task(str(n), f"text {n % 30}", group=f"g{n % 15}") for n in range(47)]
    folds = fold_tasks(tasks, SplitsConfig(folds=5), seed=0)
    assert Counter(task.id for fold in folds for task in fold["test"]) == Counter(t.id for t in tasks)
    for fold in folds:
        assert len(fold["train"] + fold["val"] + fold["test"]) == 47
        assert not {t.group for t in fold["test"]} & {t.group for t in fold["train"] + fold["val"]}


def test_folds_test_every_row_and_hand_back_what_all_rows_teach():
    result = tickets(splits={"folds": 5}, **NEAREST)
    assert (result.folds, result.baseline.n, result.final.n, result.usage.calls) == (5, 40, 40, 80)
    assert result.gain.low > 0.5
    assert "cross-validated" in summarise_run(result)
    page = Path("run/report.html").read_text()
    assert "cross-validated" in page
    assert "Gain on 40 held-out" in page
    assert {task["split"] for task in read_lines("run/tasks.jsonl")} == {"train", "val"}


@pytest.mark.slow
def test_folds_share_the_budget_and_resume_to_the_same_result():
    settings = {"splits": {"folds": 2}, "env_config": {"tasks": 48}, "budget": {"max_calls": 500}}
    whole = train_in(World(repeatable=True).respond, output_dir="whole", n_iterations=50, **settings)
    assert whole.final.n == 48
    assert whole.usage.calls <= 500
    assert all(read_lines(f"whole/{part}/metrics.jsonl") for part in ("folds/1", "folds/2", "."))
    again = train_in(World().respond, output_dir="whole", n_iterations=50, resume=True, **settings)
    assert (again.gain, again.usage) == (whole.gain, whole.usage)


@pytest.mark.slow
def test_a_cross_validation_that_fails_midway_pays_for_no_episode_twice():
    def fail_once(body):
        sent.append(body)
        if len(sent) == 60:
            raise RunFailed("the server is down")
        return "right"

    sent, settings = [], {"env_type": "benchmarks.folds:build", "env_config": {"rows": 40}} | NEAREST
    assert train_in(fail_once, splits={"folds": 5}, max_concurrency=1, **settings).status == "failed"
    result = train_in(fail_once, splits={"folds": 5}, resume=True, **settings)
    assert (result.status, result.final.n, result.episodes.total, len(sent)) == ("completed", 40, 80, 81)


@pytest.mark.slow
def test_the_cross_validated_interval_covers_the_true_gain():
    figures = measure(seeds=5, rows=40, overrides=[])
    assert figures["covers the agent's own"] >= 0.8
    assert figures["half width"] < figures["true gain"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"splits": {"folds": 5, "test": 10}}, "splits.test: with splits.folds"),
        ({"splits": {"folds": 21}}, "cannot fill 21 folds"),
        ({"splits": {"folds": 5}, "mode": "weight"}, "cannot be cross-validated"),
    ],
)
def test_what_folds_cannot_do_is_refused(settings, problem):
    with pytest.raises(ValueError, match=problem):
        tickets(**settings)


def test_with_no_test_split_it_learns_and_claims_nothing():
    result = train_in(World(failure_rate=0, accuracy=1).respond, splits={"test": 0}, n_iterations=2)
    assert (result.baseline, result.final, result.gain) == (None, None, None)
    assert load("run").playbook.rules
    assert "not measured: splits.test is 0" in summarise_run(result)
    assert "nothing was held out" in Path("run/report.html").read_text()


def test_a_final_test_that_the_budget_cuts_short_is_reported_and_can_be_finished():
    tickets(**NEAREST)
    lines = Path("run/episodes.jsonl").read_text().splitlines(keepends=True)
    Path("run/episodes.jsonl").write_text("".join(lines[:14]))  # as if killed with six calls in flight
    cut = tickets(resume=True, budget={"max_calls": 22}, **NEAREST)
    assert (cut.status, cut.partial, cut.final.n, cut.gain.mean) == ("budget_exhausted", True, 6, 1)
    assert "in part" in summarise_run(cut)
    cap = int(re.search(r"6 of 10 tasks.*budget\.max_calls=(\d+)", cut.message)[1])
    done = tickets(resume=True, budget={"max_calls": cap}, **NEAREST)
    assert (done.status, done.partial, done.final.n, done.usage.calls) == ("completed", False, 10, 26)
