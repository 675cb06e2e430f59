import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.core.errors import ConfigError
from clawloop.envs.command.adapter import ProgramAdapter
from clawloop.envs.command.tasks import load_tasks
from clawloop.envs.command.workspace import Bubblewrap
from clawloop.envs.openclaw.config import PACKAGED_TASKS, OpenClawConfig
from tests.envs.programs import POLICY, play

ROW = {"instruction": "Go", "answer": "done"}
MOCK = {"model": "m", "dry_run_role": "task"}


@pytest.fixture
def installed():
    """The folder with the real OpenClaw and its Node."""
    folder = Path(os.environ.get("CLAWLOOP_TEST_OPENCLAW", "missing"), "bin")
    if not (folder / "openclaw").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs OpenClaw: source .ci/setup/openclaw.sh")
    return folder


def stand_in(node="v26.1.0", openclaw="OpenClaw 2026.9.6", then=""):
    for name, version in {"node": node, "openclaw": openclaw}.items():
        Path(name).write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n{then}')
        Path(name).chmod(0o755)
    return {"openclaw": "./openclaw", "sandbox": "none"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("versions", "settings", "problem"),
    [
        ({"node": "v24.15.9"}, {}, "is version 24.15.9.*conda install"),
        ({"node": "v25.9.0"}, {}, "is version 25.9.0.*conda install"),
        ({}, {"node": "no-node"}, "no-node was not found.*conda install"),
        ({"openclaw": "2026.3.1"}, {}, "too old.*npm install --global openclaw"),
        (
            {},
            {"openclaw": "no-claw", "node": "./node"},
            "no-claw was not found.*npm install --global openclaw",
        ),
    ],
)
def test_a_missing_or_old_install_gives_the_command(versions, settings, problem):
    with pytest.raises(ConfigError, match=problem):
        play("openclaw", MOCK, ROW, **stand_in(**versions) | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("""echo '{"ok": false, "error": {"kind": "timeout"}}'; exit 2""", "raise env_config.timeout"),
        (
            """echo '{"ok": false, "error": {"message": "why"}}'; exit 1""",
            'exited with 1: {"message": "why"}',
        ),
        ("echo hello", "printed no report"),
    ],
)
def test_a_failed_turn_is_an_error(script, error):
    assert error in play("openclaw", MOCK, ROW, **stand_in(then=script)).error


@pytest.mark.slow
@pytest.mark.parametrize("bwrap", [None, "echo 'bwrap: No permissions' >&2; exit 1"])
def test_it_does_not_run_unconfined_until_the_config_says_so(monkeypatch, bwrap):
    install = stand_in(then="exit 1")
    monkeypatch.setenv("PATH", str(Path.cwd()))
    if bwrap:
        Path("bwrap").write_text(f"#!/bin/sh\n{bwrap}")
        Path("bwrap").chmod(0o755)
    with pytest.raises(ConfigError, match=r"cannot be confined here \(bwrap.*sandbox: none"):
        play("openclaw", MOCK, ROW, openclaw=install["openclaw"])
    assert "exited with 1" in play("openclaw", MOCK, ROW, **install).error


@pytest.mark.slow
def test_the_real_openclaw_follows_the_playbook_and_is_graded_on_its_workspace(
    installed, model_server, monkeypatch, tmp_path
):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("OPENCLAW_STATE_DIR", str(home))
    monkeypatch.setenv("MY_SECRET", "hunter2")
    (home / "key").write_text("hunter2")
    command = "tr a-z A-Z < in.txt > out.txt; env | cut -d= -f1; sleep 600.123 >/dev/null 2>&1 & "
    command += f"cat {tmp_path}/tasks.jsonl {home}/key; touch {home}/made"
    call = {"id": "call_1", "function": {"name": "exec", "arguments": json.dumps({"command": command})}}

    def respond(body):
        if body["messages"][-1]["role"] == "tool":
            return "All done."
        # Text beside a call, and `stop`: unmended, OpenClaw would drop the call.
        return {"content": "On it.", "reasoning_content": "Use tr.", "tool_calls": [call]}

    server = model_server(respond)
    row = {"instruction": "Shout it.", "files": {"in.txt": "hi"}, "expected_files": {"out.txt": "HI"}}
    played = play("openclaw", server.client(), row | {"answer": "done"}, openclaw=str(installed / "openclaw"))

    assert (played.reward, played.error) == (1, None)
    assert [body["messages"][0]["content"].count("- Be brief.") for body in server.bodies] == [1, 1]
    assert server.bodies[1]["messages"][2]["reasoning_content"] == "Use tr."
    task, _, result, answer = (message["content"] for message in played.messages)
    assert (task, answer) == ("Shout it.", "All done.")
    assert "OPENCLAW_NO_AUTO_UPDATE" in result
    assert "MY_SECRET" not in result
    assert not any(secret in result for secret in ("hunter2", "expected_files"))
    assert list(home.iterdir()) == [home / "key"]
    assert "sleep 600.123" not in subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout


class Shell(ProgramAdapter):
    """Does a task with a fixed command, in place of a model's."""

    def __init__(self, command):
        config = OpenClawConfig().settled()
        super().__init__(config, {}, Bubblewrap([shutil.which("node")], [], config.answer_paths))
        self.command = command

    async def run(self, instruction, workspace, endpoint):
        return await workspace.run([shutil.which("sh"), "-c", self.command], "")

    def transcript(self, messages):
        return [{"role": "assistant", "content": self.command}]


@pytest.mark.slow
def test_every_packaged_task_can_be_solved_and_none_by_doing_nothing(installed, monkeypatch):
    monkeypatch.setenv("PATH", f"{installed}{os.pathsep}{os.environ['PATH']}")
    config = OpenClawConfig()
    tasks = list(load_tasks(config.settled()))
    _, *solutions = Path(__file__).with_name("openclaw_solutions.sh").read_text().splitlines()
    client = SimpleNamespace(config=LLMClientConfig(**MOCK))  # never called

    async def reward(task, command):
        outcome = await Shell(command).run_episode(task, Agent(client, POLICY))
        return outcome.reward

    assert len(tasks) == PACKAGED_TASKS
    for task, solution in zip(tasks, solutions, strict=True):
        assert [asyncio.run(reward(task, command)) for command in (solution, "true")] == [1, 0], solution


@pytest.mark.slow
def test_a_turn_that_only_failed_to_clean_up_keeps_the_models_answer(model_server):
    Path("turn.py").write_text("""
import http.client, json, os
[provider] = json.load(open(os.environ["OPENCLAW_CONFIG_PATH"]))["models"]["providers"].values()
link = http.client.HTTPConnection(provider["baseUrl"].split("/")[2])
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Go"}]})
link.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer " + os.environ["CLAWLOOP_KEY"]})
link.getresponse().read()
print(json.dumps({"ok": False, "final": "", "error": {"message": "Agent exec cleanup failed"}}))
""")
    install = stand_in(then=f"'{sys.executable}' -S '{Path('turn.py').absolute()}'; exit 1")
    played = play("openclaw", model_server(lambda body: "done").client(), ROW, **install)
    assert (played.reward, played.error) == (1, None)
