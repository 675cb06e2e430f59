import asyncio
import json
import threading
from pathlib import Path

import pytest
from typer.testing import CliRunner

from clawloop import register_env
from clawloop.cli.app import app
from tests.commands import write_config
from tests.envs.remote.sleuth_server import Sleuth
from tests.model_server import refusal

MOCK = {"task": {"model": "m", "dry_run_role": "task"}}


def probe(*options, **config):
    return CliRunner().invoke(app, ["probe", write_config(config), *options], catch_exceptions=False)


def test_each_model_is_called_once_and_nothing_is_run_or_written(serve, model_server):
    server, model = serve(Sleuth(8)), model_server(lambda body: "OK")
    done = probe(
        env_type="opensleuth", env_config={"base_url": server.url}, llm_clients={"task": model.client()}
    )
    assert (done.exit_code, done.stdout.splitlines()) == (
        0,
        [
            f"ok      task model: scripted answers at {model.url}",
            "ok      opensleuth environment: 4 train, 2 val, 2 test tasks",
            f"ok      server: {server.url}: reachable",
        ],
    )
    assert (len(model.bodies), server.resets, [path.name for path in Path().iterdir()]) == (
        1,
        [],
        ["config.json"],
    )


def test_every_fault_is_reported_with_its_remedy(serve, model_server):
    well, dead = serve(Sleuth(8)), serve(Sleuth(8))
    dead.stop()
    clients = {
        "task": model_server(lambda body: refusal(401)).client(),
        "reflector": {"model": "m", "api_base": dead.url},
    }
    done = probe(
        "--json", env_type="opensleuth", env_config={"base_url": [dead.url, well.url]}, llm_clients=clients
    )
    task, reflector, environment, first, second = json.loads(done.stdout)["findings"]
    assert (done.exit_code, environment["ok"], second["ok"]) == (1, True, True)
    assert "check the API key" in task["detail"]
    assert "llm_clients.reflector.api_base" in reflector["detail"]
    assert (first["checks"], "start the server" in first["detail"]) == ({"reachable": False}, True)


def test_a_missing_key_is_bad_input_and_the_environment_is_still_checked():
    done = probe(env_type="math", env_config={"num_tasks": 8}, llm_clients={"task": {"model": "m"}})
    assert done.exit_code == 2
    assert "export OPENAI_API_KEY" in done.stdout
    assert "ok      math environment" in done.stdout


@pytest.mark.parametrize("trouble", ["raises", "waits", "blocks"])
def test_any_environments_health_check_is_run_and_cannot_hang_it(trouble, monkeypatch):
    monkeypatch.setattr("clawloop.launch.probe.GRACE", 0.05)
    released = threading.Event()

    class Adapter:
        run_episode = None

        async def health_check(self):
            if trouble == "raises":
                raise OSError("the licence has run out")
            await asyncio.sleep(600) if trouble == "waits" else released.wait()

    register_env("own")(lambda config, clients: (Adapter(), list("abc")))
    done = probe("--timeout", "60" if trouble == "raises" else "0.1", env_type="own", llm_clients=MOCK)
    released.set()
    assert done.exit_code == 1
    assert (
        "licence has run out" if trouble == "raises" else "own environment: no answer in 0.1 s"
    ) in done.stdout
