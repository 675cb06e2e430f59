"""A release's playbook runs open and resume."""

import json
from pathlib import Path

import pytest

import clawloop
from tests.commands import read_lines
from tests.released.files import assert_same_result, read_json


def test_a_finished_run_exports_and_loads_what_it_did(models, cli):
    assert cli("export", "finished", "--format", "messages").out == Path("finished.messages.json").read_text()
    question = {"role": "user", "content": "Which queue?"}
    assert clawloop.load("finished").apply([question]) == [*read_json("finished.messages.json"), question]


@pytest.mark.parametrize("folder", ["finished", "killed", "served", "weights"])
def test_a_report_shows_what_was_learned(models, cli, folder):
    cli("report", folder)
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    learned = [entry["text"] for entry in read_json(f"{folder}/playbook.json")["entries"]] or ["step-0006"]
    assert [text for text in learned if text not in page] == []


def test_a_finished_run_scores_as_it_did(models, cli):
    final = read_json("finished/result.json")["final"]
    score = json.loads(cli("eval", "finished", "--json").out)
    assert (score["reward"], score["n"], score["errors"]) == (final["reward"], final["n"], 0)
    assert len(models.bodies) == final["n"]


@pytest.mark.parametrize(
    "source", [["finished"], ["run.yaml", "output_dir=finished"]], ids=["folder", "config"]
)
def test_resuming_a_finished_run_pays_for_nothing(models, cli, source):
    released = read_json("finished/result.json")
    assert_same_result(released, json.loads(cli("run", *source, "--resume", "--json").out))
    assert_same_result(released, read_json("finished/result.json"))
    assert models.bodies == []
    assert json.loads(cli("export", "finished", "--format", "messages").out) == read_json(
        "finished.messages.json"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "iterations"), [("killed", 6), ("finished", 8)])
def test_a_run_goes_on_without_paying_twice(models, cli, folder, iterations):
    journal = Path(folder, "episodes.jsonl")
    paid_text, paid = journal.read_text(), read_lines(journal)
    paid_calls = sum(line["usage"].get("calls", 0) for line in read_lines(f"{folder}/calls.jsonl"))

    result = json.loads(cli("run", folder, f"n_iterations={iterations}", "--resume", "--json").out)

    assert (result["status"], result["iterations"]) == ("completed", iterations)
    assert result["baseline"]["reward"] == read_json("finished/result.json")["baseline"]["reward"]
    assert result["final"]["reward"] > result["baseline"]["reward"]
    assert result["usage"]["calls"] == paid_calls + len(models.bodies)
    assert journal.read_text().startswith(paid_text)
    played = read_lines(journal)[len(paid) :]
    assert result["episodes"] == {"total": len(paid) + len(played), "errors": 0}
    assert not set(map(identity, paid)) & set(map(identity, played))
    # Stored episodes are found by their policy's digest. If that changed, the baseline would be replayed.
    test_inputs = {task["input"] for task in read_lines(f"{folder}/tasks.jsonl") if task["split"] == "test"}
    sent = {tuple(message["content"] for message in body["messages"]) for body in models.bodies}
    assert not sent & {("Name the queue.", text) for text in test_inputs}


def identity(episode):
    return tuple(episode[key] for key in ("task_id", "split", "sample", "attempt", "policy"))


def test_a_new_run_starts_from_a_finished_one(models, cli):
    score = json.loads(cli("eval", "run.yaml", "playbook.start_from=finished", "--json").out)
    assert score["reward"] == read_json("finished/result.json")["final"]["reward"]
