import json
import sys
from pathlib import Path

import pytest

from clawloop import TrainConfig, train
from clawloop.core.errors import ConfigError
from tests.commands import read_lines
from tests.report.runs import small_run
from tests.world import world_config


def test_a_missing_extra_is_named_before_any_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[tensorboard\]"):
        small_run(trackers=["tensorboard"])
    assert not Path("run").exists()


@pytest.mark.slow
def test_tensorboard_reads_the_scalars_of_every_sitting():
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    small_run(trackers=["tensorboard"])
    small_run(trackers=["tensorboard"], n_iterations=2, resume=True)
    read = {}
    for file in Path("run/tensorboard").iterdir():
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                read.setdefault(value.tag, {})[event.step] = make_ndarray(value.tensor).item()
    assert read["score/test"] == pytest.approx({0: 3 / 11, 1: 10 / 11, 2: 10 / 11})
    first, second = read_lines("run/metrics.jsonl")
    assert read["reward/train"] == pytest.approx({1: first["train_reward"], 2: second["train_reward"]})
    assert read["cost/calls"] == {1: first["calls"], 2: second["calls"]}


@pytest.mark.slow
def test_a_failed_write_does_not_stop_the_run(caplog):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("in the way")
    assert small_run(trackers=["tensorboard"]).status == "completed"
    assert caplog.text.count("goes on without tensorboard") == 1


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")},
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("clawloop.runs.tracking.FINISH_SECONDS", 200)  # on a busy machine too


CLIENTS = world_config()["llm_clients"] | {
    "reflector": world_config()["llm_clients"]["reflector"] | {"api_key": "sk-very-secret"}
}


def test_a_dry_run_logs_nothing():
    config = TrainConfig(**world_config(trackers=["mlflow", "wandb", "tensorboard"], n_iterations=1))
    assert train(config, dry_run=True, on_event=lambda event: None).status == "completed"
    assert list(Path().iterdir()) == []


def wandb_records(file):
    """An offline run is a LevelDB log, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) and room < 7:
            at += room
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_mlflow_and_wandb_get_config_metrics_and_result_in_one_run_over_a_resume(caplog):
    from mlflow import MlflowClient

    settings = {"trackers": ["mlflow", "wandb"], "llm_clients": CLIENTS}
    small_run(**settings)
    result = small_run(**settings, n_iterations=2, resume=True)
    assert "mlflow" not in caplog.text
    assert "wandb" not in caplog.text
    calls = {line["step"]: line["calls"] for line in read_lines("run/metrics.jsonl")}

    client = MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("clawloop").experiment_id])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert run.data.params["llm_clients.task.model"] == "task"
    assert (run.data.params["n_iterations"], run.data.tags["n_iterations"]) == ("1", "2")
    assert run.data.metrics["result/gain_mean"] == result.gain.mean
    assert {m.step: m.value for m in client.get_metric_history(run.info.run_id, "cost/calls")} == calls
    [stored] = Path("mlruns").rglob("result.json")
    assert json.loads(stored.read_text()) == json.loads(Path("run/result.json").read_text())

    records = [r for file in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for r in wandb_records(file)]
    starts = [record.run for record in records if record.HasField("run")]
    assert {start.run_id for start in starts} == {Path("run/wandb.id").read_text()}
    assert wandb_values(starts[-1].config.update)["n_iterations"] == 2
    rows = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    assert {row["step"]: row["cost/calls"] for row in rows if "cost/calls" in row} == calls
    assert rows[-1]["result/gain_mean"] == result.gain.mean

    assert not [f for f in Path().rglob("*") if f.is_file() and b"sk-very-secret" in f.read_bytes()]


def stand_in_for_mlflow(monkeypatch, code):
    Path("stand_in").mkdir()
    Path("stand_in/mlflow.py").write_text(code)
    monkeypatch.syspath_prepend("stand_in")
    monkeypatch.setenv("PYTHONPATH", str(Path("stand_in").absolute()), prepend=":")


@pytest.mark.slow
def test_a_tracker_that_hangs_is_given_up(monkeypatch, caplog):
    stand_in_for_mlflow(monkeypatch, "import time; time.sleep(10_000)")
    monkeypatch.setattr("clawloop.runs.tracking.FINISH_SECONDS", 1)
    assert small_run(trackers=["mlflow"]).status == "completed"
    assert "mlflow did not finish" in caplog.text


@pytest.mark.slow
def test_a_trackers_error_is_shown_without_its_password(monkeypatch, caplog):
    stand_in_for_mlflow(monkeypatch, "raise OSError('no answer from postgresql://me:hunter2@db/runs')")
    assert small_run(trackers=["mlflow"]).status == "completed"
    assert "without mlflow: OSError: no answer from postgresql://db/runs" in caplog.text
