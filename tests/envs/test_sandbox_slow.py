"""What a program can reach inside bubblewrap."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clawloop.envs.command.config import CommandConfig
from clawloop.envs.command.workspace import Bubblewrap
from tests.envs.test_command import episode

pytestmark = pytest.mark.skipif(
    not (shutil.which("bwrap") or os.environ.get("CI")), reason="needs bwrap: source .ci/setup/bubblewrap.sh"
)

LOOK = """
import helper
readable = [path for path in json.loads(input()) if os.path.exists(path)]
ask(messages=[{"role": "user", "content": json.dumps(readable)}])
open("out.txt", "w").write(open(os.path.dirname(__file__) + "/prompt.txt").read())
"""


@pytest.mark.parametrize(("sandbox", "is_confined"), [("bubblewrap", True), ("auto", False)])
def test_a_confined_program_has_its_own_files_and_its_model_alone(
    model_server, monkeypatch, sandbox, is_confined
):
    private = ["home/.ssh/key", "run/episodes.jsonl", "clawloop-other/workspace/a.txt", ".env"]
    for name in (*private, "helper.py", "prompt.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("1")
    Path("check.py").write_text("assert open('out.txt').read() == '1'")
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    paths = [
        *(str(Path(name).absolute()) for name in (*private, "tasks.jsonl", "check.py")),
        f"/proc/{os.getpid()}",
    ]
    server = model_server(lambda body: "fine")

    row = {"instruction": json.dumps(paths), "check": f"{sys.executable} -S {Path('check.py').absolute()}"}
    played = episode(server, LOOK, row, sandbox=sandbox)
    assert (played.reward, played.error) == (1, None), played.feedback
    assert json.loads(server.bodies[0]["messages"][-1]["content"]) == ([] if is_confined else paths)


def test_answers_inside_an_installation_are_covered(tmp_path):
    for name in ("env/bin/agent", "env/lib/tasks.jsonl", "env/lib/words.txt", "root/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    prefix = Bubblewrap([f"{tmp_path}/env/bin/agent"], [], ["env/lib/tasks.jsonl"]).prefix(tmp_path / "root")
    script = f"cat {tmp_path}/env/lib/*; echo changed > {tmp_path}/env/bin/agent"
    assert (
        subprocess.run([*prefix, "/bin/sh", "-c", script], capture_output=True).stdout == b"env/lib/words.txt"
    )
    assert Path("env/bin/agent").read_text() == "env/bin/agent"


def test_a_misspelt_sandbox_is_refused_and_a_stored_empty_one_is_the_default():
    with pytest.raises(ValueError, match="did you mean 'bubblewrap'"):
        CommandConfig(command="x", path="t.csv", sandbox="bublewrap")
    assert CommandConfig(command="x", path="t.csv", sandbox=[]).sandbox == "auto"
