import json
from pathlib import Path

import pytest

from tests.report.runs import small_run
from tests.world import scripted

COMMANDS = {
    "resume": ["run", "run", "--resume"],
    "report": ["report", "run"],
    "export": ["export", "run"],
    "eval": ["eval", "run"],
}
READERS = {
    "episodes.jsonl": ("resume report", {"messages": "text"}),
    "calls.jsonl": ("resume report", {"usage": {"calls": "many"}}),
    "edits.jsonl": ("report", {"evidence": []}),
    "metrics.jsonl": ("report", {"train_reward": float("nan")}),
    "tasks.jsonl": ("resume report eval", {"split": "dev"}),
    "run.json": ("resume report export eval", {"format": "one"}),
    "result.json": ("resume report export eval", {"gain": 1}),
    "playbook.json": ("report export eval", {"entries": ["text"]}),
    "agent.json": ("resume report export eval", {"playbook": []}),
    "checkpoints/state.json": ("resume report", {"policy": {"playbook": []}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_json_of_the_wrong_shape_is_named_by_each_command_that_reads_it(cli, name):
    small_run()
    file, (readers, change) = Path("run", name), READERS[name]
    first, *rest = file.read_text().splitlines() if name.endswith("l") else [file.read_text()]
    for value in ([], json.loads(first) | change):
        file.write_text("\n".join([json.dumps(value), *rest, ""]))
        before = {path: path.read_bytes() for path in Path("run").rglob("*.json*")}
        for reader in readers.split():
            with scripted(lambda body: pytest.fail("a call was made")):
                error = cli(*COMMANDS[reader], code=2).err
            assert f"Error: {file}{', line 1' if name.endswith('l') else ''}: damaged" in error
        assert before == {path: path.read_bytes() for path in Path("run").rglob("*.json*")}


@pytest.mark.parametrize("change", [('system_prompt: ""', "system_prompt: [a]"), ("  task:", "  judge:")])
def test_a_stored_config_of_the_wrong_shape_is_named(cli, change):
    small_run()
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace(*change))
    for reader in ("report", "export"):
        assert "run/config.yaml: damaged at" in cli(*COMMANDS[reader], code=2).err
    with pytest.raises(ValueError, match=r"run/config\.yaml: (system_prompt|llm_clients): "):
        small_run(resume=True)


def test_a_learners_damaged_memory_is_named(cli):
    small_run()
    file = Path("run/checkpoints/state.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"learners": {"playbook": {"candidates": 3}}}))
    with scripted(lambda body: pytest.fail("a call was made")):
        assert "state.json: learners.playbook is damaged" in cli(*COMMANDS["resume"], code=2).err
