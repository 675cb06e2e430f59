"""What `sweep` accepts, the configs that it makes of it, and its dry run."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from clawloop.cli.app import app
from clawloop.config.sweep import Range
from clawloop.core.errors import ConfigError
from clawloop.sweep.definition import (
    Definition,
    Run,
    input_digests,
    keep_shares,
    read_definition,
    refuse_changes,
    refuse_edits,
)
from clawloop.sweep.records import RunScore, Trial, ranked
from clawloop.sweep.training import check_machine
from tests.commands import REPO, write_config

BASE = {"env_type": "math", "llm_clients": {"task": {"model": "m"}}}
ROWS = {"env_type": "dataset", "env_config": {"path": "rows.csv"}}
EDITS = {"playbook.max_edits": [1, 2]}
TEMPERATURE = "llm_clients.task.temperature"
MATH = Run("math", 0)


def define(sweep, *overrides, **settings):
    return read_definition(Path(write_config(BASE | settings | {"sweep": sweep})), overrides)


@pytest.mark.parametrize(
    ("sweep", "problem"),
    [
        (None, "sweep: config.json has none"),
        ({"space": {}}, "sweep.space: is empty"),
        ({"space": {"playbook.max_edit": [1]}}, "max_edit: unknown key; did you mean 'max_edits'"),
        ({"space": {"playbook": {"max_edits": [1]}}}, "under a dotted key"),
        ({"space": {"playbook.max_edits": []}}, "must be choices"),
        ({"space": {"playbook.max_edits": [1, 0]}}, "at playbook.max_edits=0: .*must be at least 1"),
        ({"space": {"playbook.max_edits": [1, 1]}}, "the same choice twice"),
        ({"space": {"playbook.max_edits": {"low": 1, "high": 3, "step": 0.5}}}, "must be a whole number"),
        ({"space": {"playbook.max_edits": {"low": 1, "high": 3, "logs": True}}}, "did you mean 'log'"),
        ({"space": {"env_config.difficulty": ["sums", "hard"]}}, "'hard' is not a choice"),
        ({"space": {"splits.val": [0.1, 0.6], "splits.test": [0.1, 0.6]}}, "leave nothing to train on"),
        ({"space": {TEMPERATURE: {"low": 1, "high": 0}}}, "low must be less"),
        ({"space": {TEMPERATURE: {"low": 0, "high": 1, "log": True}}}, "must start above 0"),
        ({"space": {TEMPERATURE: {"low": 0, "high": 1}}}, "a grid needs a step"),
        ({"space": {TEMPERATURE: {"low": -1, "high": 1.0}}, "sampler": "tpe", "max_trials": 1}, "at least 0"),
        ({"space": {"n_iterations": {"low": 1, "high": 10**12}}}, "more than 10,000 points"),
        ({"space": {"seed": [1, 2]}}, "list seeds under sweep.seeds"),
        ({"space": {"env_type": ["math"]}}, "use sweep.environments"),
        ({"space": {"llm_clients.task.api_key": ["a"]}}, "would be stored"),
        ({"space": EDITS, "sampler": "random"}, "needs max_trials"),
        ({"space": EDITS, "seeds": [1, 1]}, "the same seed twice"),
        ({"space": EDITS, "prune": True}, "needs more seeds or environments"),
        ({"space": EDITS, "environments": {"../a": {}}}, "cannot name a folder"),
        ({"space": EDITS, "environments": {"a": {}, "b": "${.a}"}}, "cannot stand for a whole environment"),
        (
            {"space": EDITS, "environments": {"a": {}, "b": {"env_type": "maths"}}},
            "in b.*did you mean 'math'",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(sweep, problem):
    with pytest.raises(ConfigError, match=problem):
        define(sweep)


def test_a_grid_holds_each_point_once():
    definition = define({"space": EDITS | {TEMPERATURE: {"low": 0, "high": 0.35, "step": 0.1}}})
    points = [tuple(definition.grid_point(n).values()) for n in range(definition.settings.trials)]
    assert points == [(edits, temperature) for edits in (1, 2) for temperature in (0, 0.1, 0.2, 0.3)]


def test_whole_ends_give_whole_numbers_only_where_the_key_takes_no_others():
    keys = [TEMPERATURE, "playbook.max_examples", "llm_clients.task.extra_body.top_k"]
    sweep = {
        "space": dict.fromkeys(keys, Range(low=0, high=1).model_dump()),
        "sampler": "tpe",
        "max_trials": 9,
    }
    stored = Definition.model_validate(json.loads(json.dumps(define(sweep).stored())))
    assert [stored.settings.space[key].is_whole for key in keys] == [False, True, True]


def test_a_trial_is_the_config_with_its_values():
    prompts = ["Pay \\${price}: #1 🙂\n", "007"]
    definition = define(
        {
            "space": {"system_prompt": prompts, "llm_clients.task.model": ["a", "b"]},
            "seeds": [4, 5],
            "environments": {"rows": {"env_type": "dataset", "env_config": {"path": "rows.csv"}}},
        },
        env_config={"difficulty": "sums"},
        llm_clients={"task": {"model": "m"}, "reflector": {"model": "${llm_clients.task.model}"}},
    )
    first, last = (definition.setup(definition.grid_point(n), Run("rows", 5)).config for n in (0, 3))
    assert (first.system_prompt, last.system_prompt) == ("Pay ${price}: #1 🙂\n", "007")
    assert last.llm_clients["reflector"].model == "b"
    assert last.env_config["path"] == str(Path("rows.csv").absolute())
    assert (last.seed, last.splits.seed, last.sweep) == (5, 0, None)


def test_on_a_machine_without_the_folder_paths_start_at_the_working_directory():
    definition = define({"space": EDITS}, env_config={"path": "rows.csv"})
    definition.folder = str(Path("absent").absolute())
    assert definition.setup({}, MATH).config.env_config["path"] == str(Path("rows.csv").absolute())


def test_environments_alone_give_pruning_its_stages():
    stored = define({"space": EDITS, "prune": True, "environments": {"a": {}, "b": {}}}).stored()
    assert Definition.model_validate(stored).runs == [Run("a", 0), Run("b", 0)]


def test_no_key_or_variable_is_stored(monkeypatch):
    monkeypatch.setenv("OTHER", "sk-variable")
    judges = [{"model": "a", "api_key": "sk-choice"}, {"model": "b", "api_key": "${oc.env:OTHER}"}]
    environments = {"math": {"llm_clients": {"user": {"model": "u", "api_key": "sk-environment"}}}}
    definition = define(
        {"space": {"llm_clients.judge": judges}, "environments": environments},
        "llm_clients.task.api_key=sk-override",
        system_prompt="${oc.env:OTHER}",
    )
    points = [definition.grid_point(n) for n in range(2)]
    assert "sk-" not in json.dumps([definition.stored(), points])

    def judge_keys(definition):
        keys = (definition.setup(point, MATH).config.llm_clients["judge"].api_key for point in points)
        return [key and key.get_secret_value() for key in keys]

    assert judge_keys(definition) == ["sk-choice", "${oc.env:OTHER}"]
    assert judge_keys(Definition.model_validate(definition.stored())) == [None, "${oc.env:OTHER}"]


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("sweep.space={playbook.max_edits: [1, 3]}", "sweep.space.playbook.max_edits"),
        ("sweep.seeds=[1]", "sweep.seeds"),
        ("llm_clients.task.model=other", "llm_clients.task.model"),
        ("n_iterations=2", "n_iterations"),
    ],
)
def test_a_resumed_sweep_is_the_same_experiment(override, key):
    earlier = Definition.model_validate(define({"space": EDITS}).stored())
    refuse_changes(earlier, define({"space": EDITS}, "sweep.max_trials=1", "max_concurrency=2"))
    with pytest.raises(ConfigError, match=f"{key}: the study's trials ran with another value"):
        refuse_changes(earlier, define({"space": EDITS}, override))


@pytest.mark.parametrize("key", ["playbook.start_from", "env_config.path", "env_config.val_path"])
def test_an_input_file_may_move_but_not_change(key):
    def inputs(name):
        return input_digests(define({"space": EDITS}, f"{key}={name}", **ROWS))

    for name, text in {"first": "One.", "copy": "One.", "other": "Two."}.items():
        Path(name).write_text(text)
    earlier = inputs("first")
    Path("first").write_text("Edited.")
    for name in ("copy", "absent"):
        refuse_edits(earlier, inputs(name))
    for name in ("first", "other", *["null"] * (key != "env_config.path")):
        with pytest.raises(ConfigError, match=f"^{key}: the study's trials ran with other contents"):
            refuse_edits(earlier, inputs(name))


def test_the_data_in_a_folder_of_the_space_is_watched():
    definition = define({"space": {"env_config.path": [None, "data"]}})
    Path("data/train").mkdir(parents=True)
    Path("data/train/rows.csv").write_text("One.")
    earlier = input_digests(definition)
    Path("data/README.md").write_text("No task is read from this.")
    Path("data/.ipynb_checkpoints").mkdir()
    Path("data/.ipynb_checkpoints/rows.csv").write_text("Nor from this.")
    assert input_digests(definition) == earlier
    Path("data/train/rows.csv").write_text("Two.")
    with pytest.raises(ConfigError, match=r"env_config\.path"):
        refuse_edits(earlier, input_digests(definition))


@pytest.mark.parametrize(
    "command", [["sweep", "any.yaml"], ["worker", "--storage", "x", "--study", "x"], ["serve", "any.yaml"]]
)
def test_torchrun_is_refused(command):
    done = CliRunner().invoke(app, command, env={"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"})
    assert f"`clawloop {command[0]}` does not run under torchrun" in str(done.exception)


def test_a_machine_without_a_starting_playbook_takes_no_trial():
    mock = {"task": {"model": "m", "dry_run_role": "task"}}
    definition = define({"space": {"playbook.start_from": [None, "rules.txt"]}}, llm_clients=mock)
    with pytest.raises(ConfigError, match=r"rules\.txt"):
        asyncio.run(check_machine(definition))
    Path("rules.txt").write_text("Be brief.")
    asyncio.run(check_machine(definition))


def test_trials_are_ranked_on_the_mean_and_spread_over_seeds():
    def trial(number, finals, state="completed"):
        cells = zip(["a", "b", "a", "b"], [0, 0, 1, 1], finals, strict=False)
        runs = [RunScore.model_construct(environment=e, seed=s, final=f, n=1, errors=0) for e, s, f in cells]
        return Trial.model_construct(number=number, state=state, runs=runs)

    trials = [
        trial(0, [1], "pruned"),
        trial(1, [0, 0, 0, 1]),
        trial(2, [0, 0.5, 0.5, 1]),
        trial(3, [0.5] * 4),
    ]
    assert [each.number for each in ranked(trials)] == [2, 3, 1, 0]
    assert trials[2].score == pytest.approx((0.5, 0.125**0.5))


@pytest.mark.slow
def test_the_example_dry_runs_with_no_extra_process_or_file(monkeypatch):
    for module in ("optuna", "sqlalchemy", "psycopg", "distributed", "socket"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(subprocess, "Popen")
    overrides = ["n_iterations=1", "env_config.num_tasks=24", "rollout={engine: dask, workers: 2}"]
    options = ["--dry-run", "--json", "--storage", "postgresql://127.0.0.1:1/none"]
    done = CliRunner().invoke(app, ["sweep", str(REPO / "examples/sweep.yaml"), *overrides, *options])
    result = json.loads(done.stdout)
    assert (result["status"], result["dry_run"], result["winner"]["split"]) == ("completed", True, "test")
    assert "16 trials (tpe) of 4 runs each" in done.stderr
    assert not list(Path().iterdir())


def test_a_trial_cannot_win_by_erring_on_the_tasks_that_it_would_fail():
    def trial(number, final, errors):
        rest = {"environment": "e", "seed": 0, "baseline": 0, "gain": None, "usage": {}, "run_dir": None}
        run = RunScore(final=final, n=20 - errors, errors=errors, **rest)
        return Trial(number=number, params={}, state="completed", runs=[run])

    assert [each.number for each in ranked([trial(0, 1.0, 4), trial(1, 0.9, 0)])] == [1, 0]


def test_a_study_from_before_shares_keeps_its_budget_for_each_run():
    now = define({"space": EDITS}, "budget.max_calls=900")
    assert now.setup(now.probes()[0], now.runs[0]).config.budget.max_calls == 900 // now.shares
    earlier = Definition(
        **{key: each for key, each in now.stored().items() if key not in ("budget", "share")}
    )
    keep_shares(earlier, now)
    refuse_changes(earlier, now)
    assert now.setup(now.probes()[0], now.runs[0]).config.budget.max_calls == 900
