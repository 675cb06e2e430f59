import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from pydantic import BaseModel

from clawloop import ENV_BUILDERS, Outcome, Task, __version__, register_env
from tests.commands import CLAWLOOP, clawloop, write_config
from tests.model_server import refusal
from tests.world import World, scripted, world_config


def test_run_eval_and_export(cli):
    config = write_config(world_config(system_prompt="Start.", n_iterations=3, playbook={"max_examples": 0}))
    with scripted(World(failure_rate=0, accuracy=1, repeatable=True).respond):
        printed = cli("run", config, "--json")
        result = json.loads(printed.out)
        assert result == json.loads(Path("run/result.json").read_text())
        assert "): distinguishable from zero" in printed.err
        assert f"{result['edits']['kept']} kept" in printed.err
        assert re.search(
            r"kept: add rule \"Follow rule \d.*(better|on trust): fixed \d+ tasks? \(t\d", printed.err
        )

        before = {path: path.read_bytes() for path in Path().rglob("*.*")}
        scores = [
            json.loads(cli("eval", *args, "--json").out) for args in (["run"], [config, "--split", "all"])
        ]
        assert [(score["reward"], score["n"], score["errors"]) for score in scores] == [
            (result["final"]["reward"], 60, 0),
            (0, 240, 0),
        ]
        assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}

        cli("eval", "run", "--min-reward", "0.1")
        assert "below the 0.9" in cli("eval", "run", "--min-reward", "0.9", code=1).err

    prompt = cli("export", "run").out.strip()
    assert prompt.startswith("Start.\n\nFollow these rules:\n- ")
    assert "\n- Follow rule" in prompt
    assert json.loads(cli("export", "run", "--format", "messages").out) == [
        {"role": "system", "content": prompt}
    ]


@pytest.mark.slow
def test_a_run_finds_the_module_beside_its_config_and_its_tasks_keep_their_types():
    Path("sub").mkdir()
    Path("sub/mine.py").write_text(
        "from clawloop import Outcome, Task\n"
        "class Env:\n    def run_episode(self, task, agent): return Outcome(task.answer == (1, 2))\n"
        "def build(config, clients): return Env(), [Task(n, n, (1, 2)) for n in 'abcdefgh']\n"
    )
    config = write_config(world_config(env_type="mine:build", n_iterations=1), "sub/config.json")
    assert clawloop("run", config).returncode == 0
    assert json.loads(clawloop("eval", "run", "--json").stdout)["reward"] == 1


def test_exit_codes(cli, model_server):
    config = write_config(world_config(model_server(lambda body: refusal(401, "bad key\x1b[2J"))))
    assert "n_iterations: must be" in cli("run", config, "n_iterations=-1", code=2).err
    assert "CONFIG: is empty" in cli("run", "", "--dry-run", code=2).err
    assert "no such file" in cli("validate", "missing.yaml", code=2).err
    assert "check the path" in cli("validate", "x" * 300, code=2).err
    assert "not a run directory" in cli("export", ".", code=2).err
    assert "OPENAI_API_KEY" in cli("run", config, "llm_clients.task.api_base=null", code=2).err
    failed = cli("run", config, "--json", code=1)
    assert json.loads(failed.out)["status"] == "failed"
    assert "check the API key" in failed.err
    assert "\x1b" not in failed.err
    assert json.loads(cli("eval", config, "--json", code=1).out)["reward"] is None


def test_with_no_config_overrides_go_to_the_preset(cli):
    printed = cli("run", "n_iterations=1", "--dry-run")
    assert "dry run" in printed.out
    assert "in 1 iteration\n" in printed.out


def test_json_is_the_stored_result_whatever_text_it_holds(cli):
    tasks = [Task(name, name, category="caf\xe9\ud83d") for name in "abcdefgh"]
    register_env("odd")(lambda config, clients: (_Half(), tasks))
    with scripted(lambda body: ""):
        printed = cli("run", write_config(world_config(env_type="odd", n_iterations=1)), "--json").out
    assert printed.isascii()
    assert json.loads(printed) == json.loads(Path("run/result.json").read_bytes())


def test_a_run_is_valid_though_its_model_is_on_the_port_that_serve_would_take(cli):
    with scripted(lambda body: ""):
        cli("run", write_config(world_config(n_iterations=1, env_config={"tasks": 12})))
    on_that_port = "llm_clients.task.api_base=http://127.0.0.1:30000/v1"
    assert cli("validate", "run", on_that_port).out == "run is valid.\n"
    assert "own address" in cli("validate", "run", on_that_port, "serve.port=30000", code=2).err


@pytest.mark.parametrize("target", [".", "config.json", "dataset.csv"])
def test_init_writes_only_yaml(cli, target):
    assert "no YAML file" in cli("init", "dataset", "-o", target, code=2).err
    assert list(Path().iterdir()) == []


def test_validate_needs_no_key(cli):
    config = write_config(world_config())
    assert "is valid" in cli("validate", config, "llm_clients.task.api_key=${oc.env:NOT_SET}").out


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ENV_BUILDERS, "theirs"])
def test_init_writes_a_commented_config_that_dry_runs(cli, name):
    class Settings(BaseModel):
        size: int
        colour: str = "red"

    register_env("theirs", config_model=Settings)(lambda config, clients: None)
    cli("init", name)
    text = Path(f"{name}.yaml").read_text()
    assert text.startswith("# yaml-language-server: $schema=clawloop.schema.json")
    assert text.count("# ") > 3
    assert json.loads(Path("clawloop.schema.json").read_text()) == json.loads(cli("schema").out)
    cli("run", f"{name}.yaml", "n_iterations=1", "--dry-run")
    assert "exists" in cli("init", name, code=2).err


def test_envs_and_version(cli):
    assert [line.split()[0] for line in cli("envs").out.splitlines()] == sorted(ENV_BUILDERS)
    assert cli("--version").out == f"clawloop {__version__}\n"


@pytest.mark.slow
def test_a_terminal_gets_a_live_display():
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*CLAWLOOP, "run", "--dry-run"], stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (how a closed terminal ends)
        while True:
            shown += os.read(screen, 4096)
    assert process.wait() == 0
    assert b"\x1b[?25l" in shown
    assert b"Baseline: 0.00" in shown


def test_eval_scores_a_task_or_two_that_are_too_few_to_split(cli, model_server):
    register_env("pair")(lambda config, clients: (_Half(), ["a", "b"]))
    clients = {"task": model_server(lambda body: "ok").client()}
    config = write_config({"env_type": "pair", "llm_clients": clients})
    assert json.loads(cli("eval", config, "--json").out)["n"] == 2


class _Half:
    async def run_episode(self, task, agent):
        return Outcome(0.5)
