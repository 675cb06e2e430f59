import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from clawloop import load
from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.cli.app import app
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.runs.export.formats import skill_file, skill_name
from tests.report.runs import RULE, small_run


def export(*args):
    return CliRunner().invoke(app, ["export", *args], catch_exceptions=False)


def give_adapter(run, write):
    """Make a finished run one that handed back the adapter which `write(folder)` saves."""
    (folder := Path(run, "checkpoints/step-0001")).mkdir()
    write(folder)
    (folder / "optimiser.safetensors").write_text("state")
    for name in ("result.json", "agent.json"):
        stored = json.loads(Path(run, name).read_text())
        Path(run, name).write_text(json.dumps(stored | {"weights": "checkpoints/step-0001"}))


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_skill_is_named_after_the_run_and_holds_the_prompt():
    small_run("runs/Café_Tickets", system_prompt="You route: tickets.\n---\nBe <b>brief</b>.")
    assert export("runs/Café_Tickets", "--format", "skill").stdout == "cafe-tickets-skill\n"
    _, head, body = Path("cafe-tickets-skill/SKILL.md").read_text().split("---", 2)
    assert yaml.safe_load(head)["name"] == "cafe-tickets-skill"
    assert "You route: tickets. — Be" in yaml.safe_load(head)["description"]
    assert load("runs/Café_Tickets").apply([])[0]["content"] in body


def test_learned_text_cannot_become_a_command():
    entries = Rule(id="r1", text="Run !`date` first."), Rule(id="r2", text="Or ```!\ndate\n```")
    text = skill_file(Policy(playbook=Playbook(entries=entries)), "dates", "Tells the date.")
    assert text.endswith("- Run ! `date` first.\n- Or ``` !\ndate\n```\n")


@pytest.mark.parametrize(
    ("text", "name"), [("--A  b--", "a-b"), ("日本語", "run"), ("a" * 63 + " b", "a" * 63)]
)
def test_skill_names(text, name):
    assert skill_name(text) == name


def test_an_adapter_goes_with_its_messages_and_without_the_optimiser():
    small_run()
    files = ["adapter_config.json", "adapter_model.safetensors"]
    give_adapter("run", lambda folder: [(folder / name).write_text(name) for name in files])
    assert "messages.json ahead of each conversation" in export("run", "--format", "peft").stderr
    assert names_in("run-peft") == [*files, "messages.json"]
    assert json.loads(Path("run-peft/messages.json").read_text()) == load("run").apply([])
    for form in ("skill", "python"):
        with pytest.raises(ConfigError, match=r"cannot carry this agent's weights.*--format peft"):
            export("run", "--format", form)

    full_disk = mock.patch("shutil.copyfile", side_effect=OSError(28, "No space left on device"))
    with full_disk, pytest.raises(RunFailed, match="cannot write out/half: No space"):
        export("run", "--format", "peft", "-o", "out/half")
    assert names_in("out") == []


def test_nothing_is_replaced():
    small_run()
    export("run", "-o", "prompt")
    Path("empty").mkdir()
    Path("link").symlink_to("nowhere")
    for taken in ("prompt", "empty", "link", "run", "."):
        for form in ("skill", "messages"):
            with pytest.raises(ConfigError, match="exists, and an export replaces nothing"):
                export("run", "--format", form, "-o", taken)
    assert Path("prompt").read_text() == f"Follow these rules:\n- {RULE}\n"


def test_what_cannot_be_exported_is_named():
    small_run()
    small_run("bare", rules=[])
    shutil.copytree("run", "going")
    Path("going/result.json").unlink()
    for args, problem in [
        ("run --format merged", "returned no weights"),
        ("going --format peft", "let it end"),
        ("bare --format skill", "playbook is empty"),
        ("run --format skill -o new/My_Skill", "use 'my-skill'"),
        (f"run --format skill --description {'x' * 1025}", "1 to 1024 characters"),
        ("run --format python -o my-agent", "cannot import a package named"),
        ("run --format python -o json", "cannot import a package named"),
        ("run --description words", "only a skill"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            export(*args.split())
    assert names_in(".") == ["bare", "going", "run"]
    assert "no gain has been measured" in export("going").stderr
