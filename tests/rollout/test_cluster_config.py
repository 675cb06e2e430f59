"""What `rollout` accepts, and what it does without a cluster."""

import subprocess
import sys

import pytest

from clawloop import Needs, TrainConfig, load_config, register_env, train
from clawloop.core.errors import ConfigError
from tests.commands import write_config

MATH = {"env_type": "math", "llm_clients": {"task": {"model": "m", "api_key": "k"}}, "n_iterations": 1}
DASK = {"engine": "dask", "workers": 2}
LOCAL_MODEL = {"task": {"model": "m", "provider": "local"}}


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"rollout": {"engine": "dask"}}, "either address.*or workers"),
        ({"rollout": DASK | {"address": "tcp://127.0.0.1:1"}}, "either address.*or workers"),
        ({"rollout": {"workers": 2}}, "set engine to dask"),
        ({"rollout": DASK | {"workers": 1000}}, "rollout.workers: must be at most 256"),
        ({"rollout": {"engine": "dask", "address": "inproc://x:1"}}, "rollout.address: must be a Dask"),
        ({"rollout": {"engine": "dask", "address": "tcp://:8786"}}, "rollout.address: must be a Dask"),
        ({"rollout": {"engine": "dask", "address": "127.0.0.1"}}, "rollout.address: must be a Dask"),
        ({"rollout": DASK, "mode": "weight", "llm_clients": LOCAL_MODEL}, "mode weight cannot be spread"),
        ({"rollout": DASK, "mode": "full", "llm_clients": LOCAL_MODEL}, "mode full cannot be spread"),
        ({"rollout": DASK, "env_type": "desk"}, r"desk cannot be spread \(it has one screen\)"),
    ],
)
def test_what_cannot_be_spread_is_refused(settings, problem):
    register_env("desk", needs=lambda _: Needs(one_process="it has one screen"))(lambda *_: None)
    with pytest.raises(ConfigError, match=problem):
        load_config(write_config(MATH | settings))


def test_an_address_needs_no_scheme():
    config = TrainConfig(**MATH, rollout={"engine": "dask", "address": "127.0.0.1:8786"})
    assert config.rollout.address == "tcp://127.0.0.1:8786"


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConfigError, match=r"pip install .*\[dask\]"):
        train(TrainConfig(**MATH, rollout=DASK))


def test_a_dry_run_starts_no_process_and_needs_no_extra(monkeypatch):
    for module in ("dask", "distributed", "clawloop.rollout.cluster.engine"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(subprocess, "Popen")
    config = TrainConfig(**MATH, env_config={"num_tasks": 24}, rollout=DASK)
    assert train(config, dry_run=True).status == "completed"
