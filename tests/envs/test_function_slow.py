"""`optimize` with real SDKs in a venv of their own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import clawloop
from clawloop.runs.directory import RunDir
from clawloop.runs.export.diff import as_diff
from tests.commands import REPO
from tests.envs.remote.harness import require
from tests.envs.test_function import RIGHT, WRONG, respond

EXAMPLES = sorted((REPO / "examples/sdks").glob("*.py"))
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_of_ten_lines_has_its_wrong_line_fixed(model_server, example):
    require(python := os.environ.get("AGENT_SDKS_PYTHON"), "AGENT_SDKS_PYTHON: see .ci/setup/agent_sdks.sh")
    assert len([*filter(None, example.read_text().splitlines())]) <= 10
    rows = example.with_name("tickets.csv").read_text().splitlines()
    Path("tickets.csv").write_text("\n".join([row for row in rows if "technical" not in row][:25]))
    server = model_server(respond)
    env = NO_TELEMETRY | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "sk-test", "PYTHONPATH": str(REPO)}
    done = subprocess.run([python, shutil.copy(example, ".")], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    assert "To use it: clawloop export runs/" in done.stderr
    (folder,) = Path("runs").iterdir()
    result = RunDir(folder).result()
    assert (result.status, result.episodes.errors) == ("completed", 0), done.stderr
    assert result.baseline.reward < result.final.reward == 1
    assert as_diff(clawloop.load(folder)).splitlines()[-2:] == [f"-{WRONG}", f"+{RIGHT}"]
