"""The tutorial's commands, as printed, against a stand-in model that routes well only once it is taught."""

import csv
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.commands import CLAWLOOP, REPO

RULE = "Route a ticket by what the customer wants done."
with (REPO / "configs/dataset.csv").open(encoding="utf-8") as file:
    TEAMS = {row["question"]: row["answer"] for row in csv.DictReader(file)}


def respond(body):
    prompt, question = body["messages"][0]["content"], body["messages"][-1]["content"]
    if question not in TEAMS:
        return json.dumps({"edits": [{"op": "add", "text": RULE}]})
    return TEAMS[question] if RULE in prompt else "billing"


def test_the_tutorial_ends_in_a_check_that_catches_a_worse_prompt(model_server, tmp_path):
    server, program = model_server(respond), tmp_path / "bin/clawloop"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(CLAWLOOP)} "$@"\n')
    program.chmod(0o755)
    env = os.environ | {
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        "OPENAI_BASE_URL": server.url,
        "OPENAI_API_KEY": "sk-tutorial",
    }

    def shell(script):
        return subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)

    page = (REPO / "docs/tutorial.md").read_text(encoding="utf-8")
    done = shell("".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)))
    assert done.returncode == 0, done.stderr
    assert "about $" in done.stderr
    assert "To use it: clawloop export runs/tickets --format prompt" in done.stdout
    assert "B is better than A" in done.stdout
    assert re.search("Passed.*too few tasks to tell for sure: on 12,", done.stdout)
    assert RULE in Path("prompt.txt").read_text(encoding="utf-8")
    assert not [file for file in Path("baseline").iterdir() if b"sk-tutorial" in file.read_bytes()]

    Path("prompt.txt").write_text("Route the ticket.")
    calls = len(server.bodies)
    failed = shell("sh check.sh")
    assert (failed.returncode, len(server.bodies) - calls) == (1, 12)
    assert "B is worse than A by 0.75" in failed.stderr
