"""Whole runs on a tiny model, in an environment of two turns that offers a tool."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import clawloop
from clawloop.cli.app import app
from tests.commands import CLAWLOOP, REPO, free_port, read_lines, write_config
from tests.envs.test_function import ask
from tests.tiny_models import build_tiny_model

TOOLS = [{"type": "function", "function": {"name": "look"}}]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1"}


class Letters:
    """Rewards ASCII, which a random model writes half the time."""

    async def run_episode(self, task, agent):
        history = [{"role": "user", "content": task.input}]
        first = await agent.chat(history, TOOLS)
        second = await agent.chat([*history, first.message, {"role": "tool", "content": "more"}], TOOLS)
        return clawloop.Outcome(sum(char.isascii() for char in first.content + second.content) / 8)


def build(config, llm_clients):
    return Letters(), [f"Task {n}" for n in range(80)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    model = build_tiny_model(tmp_path_factory.mktemp("model"))
    return {
        "mode": "weight",
        "env_type": "tests.learn.weights.test_runs_slow:build",
        "llm_clients": {
            "task": {
                "provider": "local",
                "dtype": "float32",
                "model": model,
                "max_tokens": 4,
                "device": "cpu",
            }
        },
        "n_iterations": 12,
        "max_concurrency": 64,
        "episodes_per_iter": 64,
        "splits": {"val": 32, "test": 32},
        "weights": {"learning_rate": 0.01, "val_every": 4},
    }


def train(config, folder, resume=False, **settings):
    return clawloop.train(clawloop.TrainConfig(**config | settings, output_dir=folder), resume=resume)


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("unbroken"))


def assert_same_training(folder, other, step):
    ours, theirs = (
        load_file(Path(run, f"checkpoints/step-{step:04d}/adapter_model.safetensors"))
        for run in (folder, other)
    )
    # Adam magnifies rounding in the few gradients that are nearly 0, so compare the whole.
    assert sum((ours[name] - theirs[name]).square().sum() for name in ours).sqrt() < 0.005
    ours, theirs = (read_lines(Path(run, "metrics.jsonl"))[:step] for run in (folder, other))
    for key in ("train_reward", "gradient_norm"):
        torch.testing.assert_close(
            [row[key] for row in ours], [row[key] for row in theirs], rtol=1e-3, atol=0
        )


def test_the_reward_rises_and_a_moved_run_still_scores_it(unbroken, tmp_path):
    assert unbroken.gain.low > 0
    assert max(row["sampler_gap"] for row in read_lines(Path(unbroken.run_dir, "metrics.jsonl"))) < 1e-4
    optimisers = Path(unbroken.run_dir).glob("checkpoints/*/optimiser.safetensors")
    assert [path.parent.name for path in optimisers] == ["step-0012"]
    shutil.copytree(unbroken.run_dir, "moved")
    scored = CliRunner().invoke(app, ["eval", "moved", "--json"])
    assert json.loads(scored.stdout)["reward"] == unbroken.final.reward


def test_compare_plays_a_run_with_its_weights_and_a_config_without(config, unbroken):
    result = clawloop.compare(write_config(config), unbroken.run_dir)
    assert (result.a.reward, result.b.reward) == (unbroken.baseline.reward, unbroken.final.reward)


def test_a_killed_run_resumes_to_the_same_weights(config, unbroken):
    command = [*CLAWLOOP, "run", write_config(config), "output_dir=run"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        while not Path("run/checkpoints/step-0004").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    resumed = train(config, "run", resume=True)
    assert (resumed.weights, resumed.final, resumed.episodes) == (
        unbroken.weights,
        unbroken.final,
        unbroken.episodes,
    )
    assert_same_training("run", unbroken.run_dir, 12)


def test_two_gloo_processes_train_as_one_does(config, unbroken):
    Path("spy.py").write_text(SPY)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    arguments = ["spy.py", "run", write_config(config), "output_dir=run", "n_iterations=4", "--json"]
    done = subprocess.run(
        [*torchrun, *address, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "completed"
    assert_same_training("run", unbroken.run_dir, 4)
    for work in ("sampled", "trained"):
        shares = [Path(f"{work}-{rank}").stat().st_size for rank in range(2)]
        assert min(shares) > 0.3 * sum(shares)


SPY = """
import os
from clawloop.cli.app import main
from clawloop.llm.local.training import replica
from clawloop.llm.local.sampler import FastSampler

def counted(work, function):
    def spy(*args):
        with open(f"{work}-{os.environ['RANK']}", "a") as tally:
            tally.write(".")
        return function(*args)
    return spy

FastSampler.add = counted("sampled", FastSampler.add)
replica.logprobs = counted("trained", replica.logprobs)
main()
"""


def test_a_run_starts_from_another_with_its_weights_and_needs_it_no_more(config, unbroken):
    shutil.copytree(unbroken.run_dir, "first")
    same = train(config, "same", n_iterations=0, playbook={"start_from": "first"})
    assert (same.baseline.reward, same.gain.mean) == (unbroken.final.reward, 0)
    more = train(config, "more", n_iterations=2, playbook={"start_from": "first"})
    assert more.baseline.reward == unbroken.final.reward
    shutil.rmtree("first")
    assert clawloop.evaluate("same").reward == unbroken.final.reward
    assert Path(clawloop.load("more").weights, "adapter_model.safetensors").is_file()
    other = {"model": "other", "api_base": "http://127.0.0.1:9/v1"}
    hosted = {"mode": "harness_learning", "llm_clients": {"task": other}}
    with pytest.raises(ValueError, match=r"has weights for .* or start from its rules alone"):
        train(config, "hosted", playbook={"start_from": "same"}, **hosted)


def test_a_function_trains_weights_too(config):
    settings = {key: value for key, value in config.items() if key != "env_type"}
    result = clawloop.optimize(
        lambda row, llm: ask(llm, text=row["task"]) or "",
        [{"task": f"Task {n}"} for n in range(80)],
        lambda row, output: sum(map(str.isascii, output)) / 4,
        **settings | {"n_iterations": 8},
    )
    assert (result.episodes.errors, bool(result.weights)) == (0, True)
    assert result.gain.mean > 0.1
