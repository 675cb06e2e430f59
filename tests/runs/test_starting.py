import shutil
from collections import Counter
from pathlib import Path

import pytest

import clawloop
from clawloop.agent.playbook import Example, Playbook
from clawloop.config.train import PlaybookConfig
from clawloop.learn.examples.gathering import nearest_examples
from clawloop.runs.directory import RunDir
from clawloop.runs.starting import starting_playbook
from clawloop.runs.stored import write_model
from tests.commands import write_config
from tests.learn.test_small_data import NEAREST, tickets
from tests.report.runs import RULE, small_run
from tests.serve.live import LiveServer, config_for, user
from tests.world import World, scripted, train_in, world_config


def start_from(path, **settings):
    world = World(failure_rate=0, accuracy=1)
    return train_in(world.respond, n_iterations=1, playbook={"start_from": path}, **settings)


@pytest.mark.slow
def test_a_run_goes_on_from_rules_written_by_hand_and_then_from_that_run():
    Path("rules.md").write_bytes(
        "# Mine\r\n\r\n- Follow rule\r\n  0.\r\n2) Follow rule 1.\r\n".encode("utf-8-sig")
    )
    first = start_from("rules.md")
    rules = clawloop.load("run").playbook.rules
    assert [rule.id for rule in rules[:2]] == ["r1", "r2"]
    assert len({rule.id for rule in rules}) == len(rules) > 2
    assert [rule.text for rule in rules[:2]] == ["Follow rule 0.", "Follow rule 1."]
    assert 0 < first.baseline.reward < first.final.reward
    for name, source in [("second", "run"), ("third", "run/playbook.json")]:
        assert start_from(source, output_dir=name).baseline == first.final

    Path("rules.md").write_text("Another rule.")
    with pytest.raises(ValueError, match=r"playbook\.start_from: changing it"):
        start_from("rules.md", resume=True)
    Path("rules.md").unlink()
    assert start_from("rules.md", resume=True) == first


@pytest.mark.parametrize(
    "text",
    [
        "  #1 is best.\n\xa0\xa0Be\xa0brief.\n",
        "Follow these rules:\n\t+ #1 is\n\t  best.\n\t- \n\t– Be brief.",
        "#Mine\n---\n```text\n#1 is best.\n* * *\nBe brief.\n```\n",
    ],
    ids=["indented", "markers", "markdown"],
)
def test_the_layout_of_a_list_is_no_part_of_its_rules(text):
    Path("rules.txt").write_text(text, encoding="utf-8")
    rules = starting_playbook(PlaybookConfig(start_from="rules.txt")).rules
    assert [rule.text for rule in rules] == ["#1 is best.", "Be brief."]


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.txt", "word " * 2000, "raise it to"),
        ("a.json", '{"rules": []}', "no entries"),
        ("a.json", "{", r"line 1: damaged \(Expecting property name"),
        ("a.json", '{"entries": [{"kind": "rule", "id": "r1", "text": " "}]}', "r1 of .* has no text"),
    ],
    ids=["long", "other shape", "broken", "blank"],
)
def test_a_start_that_cannot_be_used_is_refused_and_leaves_nothing(name, text, problem):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=problem):
        start_from(name)
    assert not Path("run").exists()


def test_an_inherited_example_is_never_a_test_task():
    examples = [Example(id=f"e{n}", task_id=f"t{n}", messages=[]) for n in range(3)]
    write_model(Path("old.json"), Playbook(entries=tuple(examples)))
    start_from("old.json", env_config={"tasks": 5})
    assert {task.id for task in RunDir(Path("run")).tasks("train")} == {"t0", "t1", "t2"}


def test_the_baseline_is_the_earlier_agent_whole():
    first = tickets(system_prompt="Name the queue.", **NEAREST)
    for name, playbook in [("plain", {}), ("same", NEAREST["playbook"])]:
        second = tickets(
            sent := [], output_dir=name, n_iterations=0, playbook=playbook | {"start_from": "run"}
        )
        assert (second.baseline.reward, second.gain.mean) == (first.final.reward, 0) == (1, 0)
        assert {messages[0]["content"] for messages in sent} == {"Name the queue."}
        assert clawloop.load(name) == clawloop.load("run")
    shutil.rmtree("run")
    assert clawloop.load("plain").nearest.k == 2


def test_new_rows_join_the_inherited_examples():
    def row(id, question, answer):
        return [clawloop.Task(id, question, answer)]

    old = nearest_examples([row("1", "A", "old"), row("2", "B", "kept")], 1)
    new = nearest_examples([row("3", "A", "new")], 2, inherited=old)
    assert [each.messages[-1]["content"] for each in new.examples] == ["kept", "new"]
    assert len({each.cluster for each in new.examples}) == new.k == 2


@pytest.mark.slow
def test_a_later_run_tests_on_nothing_that_an_earlier_one_learned_from():
    def splits_of(name, start, tasks, seed):
        settings = {"env_config": {"tasks": tasks}, "seed": seed, "playbook": {"start_from": start}}
        train_in(World().respond, output_dir=name, n_iterations=0, **settings)
        return {task.id: task.split for task in RunDir(Path(name)).tasks()}

    first, second = splits_of("a", None, 40, 0), splits_of("b", "a", 60, 1)
    assert first.items() < second.items()
    assert Counter(second.values()) == {"train": 30, "val": 15, "test": 15}
    assert splits_of("c", "b", 40, 2) == first
    splits_of("few", "b", 10, 3)
    shutil.rmtree("b")
    assert splits_of("e", "few", 60, 4) == second
    with pytest.raises(ValueError, match="has learned from 30 tasks that this run would test on"):
        start_from("a", output_dir="d", env_config={"tasks": 40}, splits={"folds": 2})


def test_a_server_sends_the_measured_prompt_and_examples(model_server):
    tickets(system_prompt="Name the queue.", **NEAREST)
    upstream = model_server(lambda body: "Hi")
    for _ in ("first start", "restart"):
        server = LiveServer(config_for(upstream, playbook={"start_from": "run"}))
        server.say("My parcel")
        server.stop()
        assert upstream.bodies[-1]["messages"] == clawloop.load("run").apply([user("My parcel")])
        assert clawloop.load("live") == clawloop.load("run")


def test_the_agent_stays_as_it_was_measured_when_its_files_are_edited():
    small_run(system_prompt="Measured.")
    measured, config, copy = clawloop.load("run"), Path("run/config.yaml"), Path("run/playbook.json")
    config.write_text(config.read_text().replace("Measured.", "Edited."))
    assert clawloop.load("run") == measured
    with pytest.raises(ValueError, match="system_prompt: changing it"):
        small_run(system_prompt="Edited.", resume=True)
    copy.write_text(copy.read_text().replace(RULE, "Mine."))
    with pytest.raises(ValueError, match="not the playbook that was measured; move it"):
        clawloop.load("run")
    copy.rename("mine.json")
    assert clawloop.load("run") == measured


def test_a_prompt_from_the_environment_is_not_stored_and_must_be_the_measured_one(monkeypatch):
    monkeypatch.setenv("PROMPT", "Say xyzzy.")
    config = write_config(world_config(system_prompt="${oc.env:PROMPT}", n_iterations=0))
    with scripted(World().respond):
        clawloop.train(clawloop.load_config(config), on_event=lambda event: None)
    assert [file for file in Path("run").rglob("*.*") if "xyzzy" in file.read_text()] == []
    assert clawloop.load("run").system_prompt == "Say xyzzy."
    with pytest.raises(ValueError, match=r"set it here too, to '\$\{oc.env:"):
        start_from("run", output_dir="next")
    monkeypatch.setenv("PROMPT", "Another.")
    with pytest.raises(ValueError, match=r"system_prompt: .* has another value"):
        clawloop.load("run")


@pytest.mark.slow
def test_next_months_rows_move_no_old_row_even_if_it_was_relabelled():
    def splits_of(name, numbers, answer, **playbook):
        rows = [{"question": f"Ticket {n}", "answer": answer if n % 7 == 0 else "yes"} for n in numbers]
        settings = {"env_type": "dataset", "env_config": {"rows": rows, "grader": "exact"}}
        train_in(lambda body: "yes", output_dir=name, n_iterations=0, playbook=playbook, **settings)
        return {task.input: task.split for task in RunDir(Path(name)).tasks()}

    old, new = (
        splits_of("may", range(200), "yes"),
        splits_of("june", range(259, -1, -1), "no", start_from="may"),
    )
    assert old.items() < new.items()
    assert Counter(new.values()) == {"train": 130, "val": 65, "test": 65}
