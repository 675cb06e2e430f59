"""Completion, and the examples that `--help` gives."""

import csv
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.main import get_command

from clawloop.cli.app import app
from tests.commands import CLAWLOOP
from tests.world import scripted

GROUP = get_command(app)
COMMANDS = {name: GROUP.get_command(None, name) for name in GROUP.list_commands(None)}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ex", ["export"]),
        ("run config.yaml --d", ["--dry-run"]),
        ("export run --format m", ["messages", "merged"]),
        ("eval run --split ", ["test", "val", "train", "all"]),
        ("init opens", ["opensleuth"]),
        ("--version sc", ["schema"]),
        ("run con", []),  # so the shell offers its files
        ("report run -o pa", []),
    ],
)
def test_completion(cli, monkeypatch, line, offered):
    monkeypatch.setenv("_CLAWLOOP_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"clawloop {line}")
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ") + 1))
    assert cli().out.split() == offered


@pytest.mark.slow
def test_bash_completes_once_completion_is_installed(tmp_path):
    Path("clawloop").write_text(f'#!/bin/sh\nexec {shlex.join(CLAWLOOP)} "$@"\n')
    Path("clawloop").chmod(0o755)
    script = """
        clawloop --install-completion >&2 && source ~/.bashrc && complete -p clawloop
        COMP_WORDS=(clawloop init da) COMP_CWORD=2
        _clawloop_completion clawloop && echo "${COMPREPLY[@]}"
    """
    variables = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True).stdout
    assert shown.splitlines() == ["complete -o default -F _clawloop_completion clawloop", "dataset"]


def example_of(cli, *command):
    """As it is printed, so one that is too long for its line is cut short."""
    return re.search("Example: (.*)", cli(*command, "--help").out)[1]


@pytest.mark.parametrize("name", COMMANDS)
def test_an_example_fits_on_a_line_and_is_understood(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "80")
    example = example_of(cli, name)
    assert COMMANDS[name].help.endswith(example)
    program, command, *args = shlex.split(example.partition(" > ")[0])
    assert (program, command) == ("clawloop", name)
    COMMANDS[name].make_context(name, args)


@pytest.mark.slow
def test_the_examples_work_one_after_another(cli):
    def respond(body):
        prompt, question = body["messages"][0]["content"], body["messages"][-1]["content"]
        return rule if question not in answers else answers[question] if rule in prompt else "?"

    for line in example_of(cli).split(" && "):
        cli(*shlex.split(line)[1:])
    with Path("dataset.csv").open() as rows:
        answers = {row["question"]: row["answer"] for row in csv.DictReader(rows)}
    rule = "Reply with the queue alone."
    with scripted(respond):
        for name in ("init", "validate", "probe", "run", "eval", "report", "export"):
            cli(*shlex.split(example_of(cli, name))[1:])
    assert rule in Path("tickets_agent/agent.json").read_text()


def test_every_command_of_a_loaded_module_is_listed():
    assert GROUP.commands == COMMANDS
