from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from clawloop import Outcome, TrainConfig, evaluate, register_env, train
from clawloop.llm.local import model, products
from tests.tiny_models import build_tiny_model


class Parity:
    async def run_episode(self, task, agent):
        reply = await agent.chat([{"role": "user", "content": task.input}])
        return Outcome(reply.turn.sampled_ids[0] % 2)


@pytest.fixture
def run_on(monkeypatch):
    """Trains on a CPU with or without bfloat16, and gives the types that were loaded so far."""
    register_env("parity")(lambda config, clients: (Parity(), [f"task {n}" for n in range(8)]))
    task = {"provider": "local", "model": build_tiny_model("model"), "max_tokens": 2, "device": "cpu"}
    loaded, read = [], model.read_pretrained
    monkeypatch.setattr(model, "read_pretrained", lambda *args: loaded.append(args[1]) or read(*args))

    def run(has_bfloat16, steps):
        monkeypatch.setattr(products, "cpu_has_bfloat16", lambda: has_bfloat16)
        config = TrainConfig(mode="weight", env_type="parity", llm_clients={"task": task}, n_iterations=steps)
        assert train(config, resume=steps > 1).status == "completed"
        return loaded

    return run


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_run_keeps_the_type_that_it_took(run_on, has_bfloat16, dtype):
    run_on(has_bfloat16, 1)
    loaded = run_on(not has_bfloat16, 2)
    (run,) = Path("runs").iterdir()
    evaluate(run)
    assert loaded == [dtype] * 3
    files = list(run.glob("checkpoints/step-0002/*.safetensors"))
    assert len(files) == 2
    assert {tensor.dtype for file in files for tensor in load_file(file).values()} == {torch.float32}


def test_a_run_that_stored_no_type_stays_in_float32(run_on):
    run_on(False, 1)
    (file,) = Path("runs").glob("*/config.yaml")
    stored = yaml.safe_load(file.read_text())
    stored["llm_clients"]["task"]["dtype"] = None
    file.write_text(yaml.dump(stored))
    loaded = run_on(True, 2)
    evaluate(file.parent)
    assert loaded == ["float32"] * 3
