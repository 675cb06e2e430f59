"""What d8b27ea stored opens with the agent that it held, and resumes."""

import importlib
import json
from pathlib import Path

import pytest

import clawloop
from tests.commands import read_lines
from tests.released.files import assert_same_result, fields_of, read_json
from tests.serve.live import LiveServer

QUESTION = [{"role": "user", "content": "Ticket T1X from the payroll desk: which queue?"}]
RUNS = ["replaced", "nearest", "folds", "routed", "traces"]


@pytest.fixture
def release():
    return "d8b27ea"


@pytest.mark.parametrize("name", ["replaced", "nearest", "folds", "traces", "served"])
def test_load_and_the_package_give_the_agent_that_it_held(models, cli, monkeypatch, name):
    monkeypatch.syspath_prepend(".")
    cli("export", name, "--format", "python", "-o", f"released_{name}")
    importlib.invalidate_caches()
    package = importlib.import_module(f"released_{name}")
    assert clawloop.load(name).apply(QUESTION) == package.apply(QUESTION) == read_json(f"{name}.applied.json")


@pytest.mark.parametrize("name", [*RUNS, "killed", "served"])
def test_a_report_is_written(models, cli, name):
    cli("report", name)
    page = Path(name, "report.html").read_text(encoding="utf-8")
    assert [rule.text for rule in clawloop.load(name).playbook.rules if rule.text not in page] == []
    assert "was changed after the run" not in page


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_resuming_a_finished_run_pays_for_nothing_and_keeps_its_agent(models, cli, name):
    released, agent = read_json(f"{name}/result.json"), clawloop.load(name)
    assert_same_result(released, json.loads(cli("run", name, "--resume", "--json").out))
    assert models.bodies == []
    assert Path(name, "agent.json").exists()
    assert clawloop.load(name) == agent


@pytest.mark.slow
def test_a_killed_run_keeps_what_it_paid_for(models, cli):
    paid = read_lines("killed/episodes.jsonl")
    result = json.loads(cli("run", "killed", "--resume", "--json").out)
    episodes = read_lines("killed/episodes.jsonl")
    keys = [(each["policy"], each["task_id"], each["sample"], each["attempt"]) for each in episodes]
    assert episodes[: len(paid)] == paid
    assert len(set(keys)) == len(keys)
    assert (result["status"], result["final"]["reward"]) == ("completed", 1)


@pytest.mark.slow
def test_a_routed_run_is_the_whole_baseline_of_the_next(models, cli):
    overrides = ["output_dir=next", "playbook.start_from=routed", "routing=null"]
    result = json.loads(cli("run", "routed.yaml", *overrides, "--json").out)
    assert result["baseline"]["reward"] == json.loads(cli("eval", "routed", "--json").out)["reward"] > 0.8
    assert result["gain"]["mean"] == 0
    assert clawloop.load("next") == clawloop.load("routed")
    assert clawloop.load("next").apply_request({"messages": QUESTION})["model"] == "teacher"


def test_a_saved_evaluation_is_compared_with(models, cli):
    result = json.loads(cli("compare", "saved", "replaced", "--json").out)
    assert result["a"]["reward"] == read_json("saved/result.json")["reward"]


def test_a_served_directory_keeps_its_versions_and_its_candidate(models):
    released = read_json("served.status.json")
    server = LiveServer(read_json("served.yaml") | {"serve": {"port": 0, "holdout": 0.2}})
    try:
        assert fields_of(released["versions"], server.status()["versions"]) == released["versions"]
        assert server.status()["candidate"]["version"] == released["candidate"]["version"]
    finally:
        server.stop()
    assert clawloop.load("served").apply(QUESTION) == read_json("served.applied.json")
