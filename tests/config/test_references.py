import json
import time
from pathlib import Path

import pytest
import yaml

import clawloop
from clawloop import Outcome, load_config, train
from clawloop.config.stored import to_yaml
from clawloop.core.errors import ConfigError
from clawloop.launch.validation import set_up
from clawloop.runs.directory import RunDir
from clawloop.sweep.definition import Definition, read_definition
from tests import world
from tests.commands import write_config
from tests.world import scripted, world_config

DB = "postgresql://app:s3cr3t@db.internal/shop"
DATABASE = "${oc.env:DB}"


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name, value in {"DB": DB, "MODEL": "task", "N": "7", "DATA": "./data"}.items():
        monkeypatch.setenv(name, value)


def load(**settings):
    return load_config(write_config(world_config(**settings)))


def stored(config):
    return yaml.safe_load(to_yaml(set_up(config).config))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (DATABASE, DATABASE),
        ("psql ${oc.env:DB} -c \\${x}", "psql ${oc.env:DB} -c \\${x}"),
        ("${env_config.database}", DATABASE),
        ("at ${.database}, seed ${seed}", "at ${oc.env:DB}, seed ${seed}"),
        ("${env_config.nested}", {"urls": [DATABASE, 1]}),
        ("${oc.select:env_config.database}", "${oc.select:env_config.database}"),
        ("${oc.decode:${oc.env:N}}", "${oc.decode:${oc.env:N}}"),
        ("mysql://app:${oc.env:N}@db", "mysql://app:${oc.env:N}@db"),
        ("${oc.env:UNSET,'mysql://app:s3cr3t@db'}", "${oc.env:UNSET,'mysql://app@db'}"),
        ("${seed}", 0),
        ("run redis://:s3@cr3t@db:1/0 now", "run redis://@db:1/0 now"),
        ("https://db:8/x?user=a@b.c&password=s3cr3t&n=1", "https://db:8/x?user=a@b.c&password=&n=1"),
    ],
)
def test_what_came_from_the_environment_is_stored_as_it_was_written(written, expected):
    config = load(seed=0, env_config={"database": DATABASE, "nested": {"urls": [DATABASE, 1]}, "x": written})
    assert stored(config)["env_config"]["x"] == expected
    assert "cr3t" not in to_yaml(config)
    Path("stored.yaml").write_text(to_yaml(config))
    if "cr3t" not in written:
        assert load_config("stored.yaml") == config


def test_a_path_from_the_environment_keeps_its_folder_and_a_changed_value_is_stored_as_it_is():
    settings = {"env_type": "dataset", "env_config": {"path": "${oc.env:DATA}/rows.csv"}}
    config = load(seed="${oc.decode:${oc.env:N}}", **settings)
    config.seed = 1
    assert stored(config)["env_config"]["path"] == f"{Path.cwd()}/${{oc.env:DATA}}/rows.csv"
    assert stored(config)["seed"] == 1


def test_an_error_names_the_variable_and_not_its_value():
    with pytest.raises(ConfigError, match=r"not the value of \$\{oc.env:DB\}") as caught:
        load(seed=DATABASE)
    assert "postgres" not in str(caught.value)


def build(config, llm_clients):
    assert "s3cr3t" in config.env_config["database"]

    class Shop:
        async def run_episode(self, task, agent):
            if task.id == "t3":
                raise ConnectionError(f"cannot reach {config.env_config['database']}")
            await agent.chat([{"role": "user", "content": task.input}])
            return Outcome(1)

    return Shop(), world.build(config, llm_clients)[1]


@pytest.mark.slow
@pytest.mark.parametrize("database", [DATABASE, DB])
def test_a_run_stores_no_password_and_still_resumes(monkeypatch, database):
    settings = {"env_type": f"{__name__}:build", "env_config": {"database": database, "tasks": 12}}
    settings |= {
        "n_iterations": 1,
        "llm_clients": {"task": {"model": "${oc.env:MODEL}", "provider": "ollama"}},
    }
    with scripted(lambda body: "ok"):
        assert train(load(**settings)).episodes.errors
        assert train(load(**settings), resume=True).status == "completed"
        if database == DATABASE:
            monkeypatch.setenv("DB", DB.replace("s3cr3t", "s3cr3t-rotated"))
            assert train(load_config("run"), resume=True).status == "completed"
            assert clawloop.evaluate("run").reward == 1
        monkeypatch.setenv("MODEL", "another")
        for use in (lambda: train(load(**settings), resume=True), lambda: clawloop.evaluate("run")):
            with pytest.raises(ConfigError, match=r"task.model: \$\{oc.env:MODEL\} has another value"):
                use()
    files = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"s3cr3t" not in files
    assert (b"db.internal" in files) == (database == DB)
    monkeypatch.delenv("DB")
    monkeypatch.delenv("MODEL")
    assert RunDir(Path("run")).settings().model == "${oc.env:MODEL}"
    assert clawloop.load("run").apply([]) == []


def test_a_study_stores_no_value_of_a_variable_and_no_password():
    space = {"env_config.database": [DATABASE, "mysql://me:s3cr3t@db", "\\${text}"]}
    own = read_definition(Path(write_config(world_config(env_config={"other": DB}, sweep={"space": space}))))
    assert "s3cr3t" not in json.dumps([own.stored(), own.probes()])
    for definition, literal in ((own, "mysql://me:s3cr3t@db"), (Definition(**own.stored()), "mysql://me@db")):
        configs = [definition.setup(params, own.runs[0]).config for params in definition.probes()]
        assert [config.env_config["database"] for config in configs] == [DB, literal, "${text}"]
        assert stored(configs[0])["env_config"]["database"] == DATABASE
    assert "env_config.other" in own.literal_keys


@pytest.mark.slow
@pytest.mark.parametrize(
    "reference", ["${{env_config.a{}}}", "${{oc.select:env_config.${{env_config.n}}{}}}"]
)
@pytest.mark.parametrize("join", [list, "".join])
def test_references_that_multiply_are_refused_at_once(reference, join):
    levels = {f"a{n + 1}": join([reference.format(n)] * 9) for n in range(6)}
    started = time.process_time()
    with pytest.raises(ConfigError, match="past the limit"):
        load(env_config={"n": "a", "a0": join(["x"] * 9)} | levels)
    assert time.process_time() - started < 2


def test_references_in_a_circle_are_an_error():
    with pytest.raises(ConfigError, match=r"env_config\.a"):
        load(env_config={"a": "${env_config.b}", "b": ["${env_config.a}"]})
