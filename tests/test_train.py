import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

import clawloop
from clawloop import ENV_BUILDERS, LLMClientConfig, TrainConfig, atrain, load_config, train
from clawloop.envs.stub import build_stub
from clawloop.llm import retry
from tests.commands import REPO, read_lines
from tests.model_server import refusal
from tests.world import World, scripted, world_config

CONFIGS = sorted((REPO / "configs").glob("*.yaml"))


def test_a_whole_run_over_a_socket(model_server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-SECRET")
    server = model_server(World(failure_rate=0, accuracy=1).respond)
    config = TrainConfig(
        **world_config(server, n_iterations=2, system_prompt="Cost: ${price}", env_config={"tasks": 160})
    )
    config.llm_clients = {
        "task": LLMClientConfig(**server.client("task", api_key="${oc.env:MY_KEY}")),
        "reflector": LLMClientConfig(**server.client("reflector", api_key="sk-SECRET")),
    }
    result = train(config)

    assert (result.status, result.dry_run, result.iterations, result.baseline.reward) == (
        "completed",
        False,
        2,
        0,
    )
    assert 0 < result.gain.low < result.gain.mean == result.final.reward < result.gain.high
    reflections = [body for body in server.bodies if body["model"] == "reflector"]
    assert result.usage.calls == len(server.bodies) == result.episodes.total + len(reflections)
    assert json.loads(Path("run/result.json").read_text()) == result.model_dump(mode="json")
    assert sum(episode["split"] == "test" for episode in read_lines("run/episodes.jsonl")) == 2 * 40
    last = server.bodies[-1]["messages"]
    assert clawloop.load("run").apply(last[-1:]) == last
    assert not any("SECRET" in path.read_text() for path in Path("run").rglob("*.*"))


@pytest.mark.slow
def test_a_wrong_model_name_fails_at_once_and_can_be_mended_on_resume(model_server, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    server = model_server(lambda body: refusal(404, "unknown model") if body["model"] == "task" else "right")
    config = TrainConfig(**world_config(server, n_iterations=1, max_concurrency=4))
    failed = train(config)
    assert (failed.status, failed.baseline, failed.episodes.total) == ("failed", None, 0)
    assert len(server.bodies) <= 4
    config.llm_clients["task"].model = "mended"
    assert train(config, resume=True).final.reward == 1


@pytest.mark.slow
def test_two_runs_share_a_loop_and_train_works_inside_one():
    async def main():
        configs = [TrainConfig(**world_config(output_dir=name, n_iterations=1)) for name in "abc"]
        return [*await asyncio.gather(atrain(configs[0]), atrain(configs[1])), train(configs[2])]

    with scripted(World(repeatable=True).respond):
        results = [result.model_dump(exclude={"run_dir"}) for result in asyncio.run(main())]
    assert results[0] == results[1] == results[2]


@pytest.mark.slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_packaged_config_dry_runs(path):
    result = train(load_config(path, ["n_iterations=2"]), dry_run=True)
    assert (result.status, result.dry_run, result.iterations, result.episodes.errors) == (
        "completed",
        True,
        2,
        0,
    )
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_a_real_run_after_it_is_real(model_server):
    server, built = model_server(lambda body: "right"), []

    def build(config, clients):
        built.append(config)
        return ENV_BUILDERS["math"](config, clients)

    ENV_BUILDERS["mine"] = build
    config = TrainConfig(
        **world_config(server, env_type="mine", n_iterations=1, splits={"val": 5, "test": 5})
    )
    before, registry = config.model_copy(deep=True), dict(ENV_BUILDERS)
    assert train(config, dry_run=True).edits.kept == 1
    assert (config, ENV_BUILDERS, built, server.bodies, Path("run").exists()) == (
        before,
        registry,
        [],
        [],
        False,
    )
    assert not train(config).dry_run
    assert built
    assert server.bodies


def test_a_dry_run_reads_real_data():
    config = TrainConfig(**world_config(env_type="dataset", env_config={"path": "missing.csv"}))
    with pytest.raises(ValueError, match=r"missing\.csv"):
        train(config, dry_run=True)


def test_the_stub_has_a_task_for_each_episode_of_an_iteration():
    _, tasks = build_stub(TrainConfig(**world_config(episodes_per_iter=3)), {})
    assert sum(task.split == "train" for task in tasks) == 3


def test_a_mock_client_marks_its_result_however_it_got_there():
    client = LLMClientConfig(model="gpt-4o", dry_run_role="task")
    reloaded = LLMClientConfig.model_validate_json(client.model_copy().model_dump_json())
    assert train(TrainConfig(**world_config(llm_clients={"task": reloaded}, n_iterations=1))).dry_run


@pytest.mark.slow
def test_a_dry_run_imports_nothing_heavy_and_touches_nothing_outside():
    script = """
import sys
def forbid(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.fork"), event
sys.addaudithook(forbid)
from clawloop.train import TrainConfig, train as function
from clawloop import load_config, train
import clawloop.cli.app
assert train is function
assert not {"numpy", "jinja2", "genai_prices"} & sys.modules.keys()
for path in sys.argv[1:]:
    assert train(load_config(path), dry_run=True).status == "completed"
heavy = {"torch", "openai", "aiohttp", "math_verify", "sympy", "tau2", "dask", "optuna", "PIL"}
heavy |= {"babel", "chardet", "scipy", "pandas", "pyarrow", "datasets", "mlflow", "wandb", "anthropic"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    configs = [each for each in CONFIGS if each.stem != "function"]  # that one's program imports an SDK
    done = subprocess.run([sys.executable, "-c", script, *configs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
