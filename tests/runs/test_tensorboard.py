import sys
from pathlib import Path

import pytest

from clawloop.core.errors import ConfigError
from tests.commands import read_lines
from tests.report.runs import small_run


def test_a_missing_extra_is_named_before_any_call(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ConfigError, match=r"clawloop\[tensorboard\]"):
        small_run(tensorboard=True)
    assert not Path("run").exists()


@pytest.mark.slow
def test_tensorboard_reads_the_scalars_of_every_sitting():
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    small_run(tensorboard=True)
    small_run(tensorboard=True, n_iterations=2, resume=True)
    read = {}
    for file in Path("run/tensorboard").iterdir():
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                read.setdefault(value.tag, {})[event.step] = make_ndarray(value.tensor).item()
    assert read["score/test"] == pytest.approx({0: 3 / 11, 1: 10 / 11, 2: 10 / 11})
    assert read["reward/train"] == {1: 0, 2: 1}
    assert read["reward/val"] == {1: 1}
    assert read["cost/calls"] == {line["step"]: line["calls"] for line in read_lines("run/metrics.jsonl")}


@pytest.mark.slow
def test_a_failed_write_does_not_stop_the_run(caplog):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("in the way")
    assert small_run(tensorboard=True).status == "completed"
    assert caplog.text.count("goes on without TensorBoard") == 1
