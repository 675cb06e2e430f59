"""A change to the user's own code is noticed, and nothing else is taken for one."""

import asyncio
import sys
from pathlib import Path

import pytest

from clawloop import TrainConfig, evaluate, train
from clawloop.core.errors import ConfigError
from clawloop.core.imports import SourceFinder
from clawloop.launch.program import watching_program
from clawloop.launch.validation import set_up
from clawloop.runs.layout import PROGRAM
from tests.envs.programs import write_tasks
from tests.envs.test_command import PRELUDE

AGENT = """
from pathlib import Path
from helper import shout
here = Path(__file__).parent
ask()
print("called", file=(here / "calls.log").open("a"))
(here / "last.txt").write_text(str(os.getpid()))
print(shout((here / "prompt.txt").read_text()))
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def server(model_server):
    return model_server(lambda body: "yes")


@pytest.fixture
def command(server):
    write(
        {"agent.py": PRELUDE + AGENT, "helper.py": "shout = str.upper", "prompt.txt": "yes", "last.txt": ""}
    )
    rows = [{"instruction": f"Task {n}", "answer": "yes"} for n in range(4)]
    settings = {"command": [sys.executable, "-S", "agent.py"], "path": write_tasks(*rows)}
    return TrainConfig(
        env_type="command", env_config=settings, llm_clients={"task": server.client()}, n_iterations=0
    )


@pytest.mark.parametrize(
    ("entry", "text", "found"),
    [
        ("a.py", "import lib.b", {"lib/b.py", "lib/c.py", "lib/words.md"}),
        ("a.py", "open(f'{HERE}/prompts/one.txt')", {"prompts/one.txt"}),
        ("a.py", "HERE / 'prompts' / name", {"prompts/one.txt", "prompts/two.txt"}),
        ("a.py", "glob('*.md')", {"notes.md"}),
        ("a.py", "load('settings.yaml')", {"settings.yaml", "prompts/two.txt"}),
        ("a.py", '"""See notes.md."""\nimport json  # and unused.py\nreply.json()', set()),
        ("a.js", "const util = require('./lib/util')", {"lib/util.js"}),
        ("a.sh", 'python "$(dirname "$0")/unused.py"', {"unused.py"}),
    ],
)
def test_a_program_is_what_it_imports_and_names(entry, text, found):
    write({entry: text, "lib/b.py": "from . import c", "lib/c.py": "open('words.md')"})
    write({"settings.yaml": "prompt: prompts/two.txt"})
    others = ("lib/words.md", "lib/util.js", "prompts/one.txt", "prompts/two.txt", "notes.md", "unused.py")
    write(dict.fromkeys(others, ""))
    files = SourceFinder().files_of([Path(entry).absolute()])
    assert {file.relative_to(Path.cwd()).as_posix() for file in files} == {entry, *found}


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", [{"agent.py": PRELUDE + "ask()"}, {"helper.py": "shout = len"}, {"prompt.txt": "no"}]
)
def test_a_saved_evaluation_is_reused_only_for_the_same_program(command, server, edit):
    assert evaluate(command, output="saved").reward == 1
    evaluate(command, output="elsewhere")
    write({"notes.md": "Unrelated."})
    again = evaluate(command, output="saved")
    assert (again.reused, again.usage.calls) == (1, 0)

    write(edit)
    changed = evaluate(command, output="saved")
    assert (changed.reused, changed.reward) == (0, 0)


@pytest.mark.slow
def test_a_resumed_run_does_not_mix_two_programs(command):
    command.output_dir = "run"
    train(command)
    assert train(command, resume=True).status == "completed"
    write({"prompt.txt": "no"})
    with pytest.raises(ConfigError, match=r"^prompt\.txt: changed since this run began"):
        train(command, resume=True)
    assert Path("run/result.json").exists()
    Path("run", PROGRAM).unlink()
    assert train(command, resume=True).status == "completed"


def test_outputs_are_recorded_before_a_run_ends(command):
    write({"run/tasks.jsonl": ""})

    async def main():
        async with watching_program(set_up(command), Path("run")), asyncio.timeout(20):
            write({"calls.log": "called"})
            while not (record := Path("run", PROGRAM)).exists():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            return record.read_text()  # noqa: ASYNC240

    assert "calls.log" in asyncio.run(main())


def test_a_graders_helper_module_is_part_of_it(server, monkeypatch):
    def with_points(points):
        write({"my_points.py": f"POINTS = {points}"})
        for module in ("my_points", "my_grader"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        return config

    write({"my_grader.py": "from my_points import POINTS\ndef grade(task, reply): return POINTS"})
    settings = {"path": write_tasks(*({"question": f"Q{n}"} for n in range(8))), "grader": "my_grader:grade"}
    config = TrainConfig(
        env_type="dataset", env_config=settings, llm_clients={"task": server.client()}, n_iterations=0
    )
    config.output_dir = "run"
    assert evaluate(with_points(1), output="saved").reward == train(config).baseline.reward == 1
    assert evaluate(with_points(0.25), output="saved").reward == 0.25
    assert train(config, resume=True).baseline.reward == 0.25


@pytest.mark.slow
def test_a_variable_that_the_program_gets_is_part_of_it_unless_it_is_a_secret(command, monkeypatch):
    Path("helper.py").write_text("import os\nshout = lambda text: os.environ['WORD']")
    command.env_config["pass_env"], command.output_dir = ["WORD", "SOME_KEY"], "run"
    monkeypatch.setenv("WORD", "yes")
    monkeypatch.setenv("SOME_KEY", "the-first-key")
    assert train(command).final.reward == evaluate(command, output="saved").reward == 1
    monkeypatch.setenv("SOME_KEY", "the-second-key")
    assert train(command, resume=True).status == "completed"
    monkeypatch.setenv("WORD", "no")
    assert evaluate(command, output="saved").reward == 0
    with pytest.raises(ConfigError, match=r"\$WORD: changed since this run began"):
        train(command, resume=True)
