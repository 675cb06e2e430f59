"""The judge must be named, and directories that were stored without one keep the one that they had."""

import json
from pathlib import Path

import pytest
import yaml

from clawloop import TrainConfig, evaluate, load_config, train, validate_config
from clawloop.config.draft import Draft
from clawloop.core.errors import ConfigError
from clawloop.launch.validation import check_draft, roles_of
from clawloop.runs.migrations import STUDY_REVISION, upgrade_trial_config
from clawloop.serve.config import load_live_config
from tests.commands import write_config
from tests.envs.programs import write_tasks
from tests.report.runs import small_run


def answer_or_judge(body):
    return '{"score": 1}' if "You grade" in body["messages"][0]["content"] else "Yes."


@pytest.fixture
def server(model_server):
    return model_server(answer_or_judge)


def judged(**clients):
    rows = [{"question": f"Is {n} a number?", "answer": "It is."} for n in range(8)]
    settings = {"path": write_tasks(*rows), "grader": "judge"}
    return {"env_type": "dataset", "env_config": settings, "llm_clients": clients, "n_iterations": 0}


def forget_judge(folder):
    config = yaml.safe_load((file := Path(folder, "config.yaml")).read_text())
    del config["llm_clients"]["judge"]
    file.write_text(yaml.safe_dump(config))


@pytest.mark.parametrize(
    "env",
    [
        {"env_type": "dataset", "env_config": {"path": "a.csv", "grader": "judge"}},
        {"env_type": "command", "env_config": {"path": "a.csv", "command": "cat", "grader": "judge"}},
        {"env_type": "traces", "env_config": {"path": "a.jsonl"}},
        {},
    ],
    ids=["dataset", "command", "traces", "serve"],
)
def test_a_missing_judge_is_refused_with_a_line_that_works(env):
    load = load_config if env else load_live_config
    task = {"model": "org/m:8b", "api_base": "http://127.0.0.1:9/v1", "api_key": "sk-secret", "max_tokens": 5}
    with pytest.raises(ConfigError, match=r"^llm_clients\.judge: is required") as error:
        load(Path(write_config(env | {"llm_clients": {"task": task}})))
    assert "sk-secret" not in str(error.value)

    line = yaml.safe_load(str(error.value).rpartition("llm_clients: ")[2])
    clients = load(Path(write_config(env | {"llm_clients": {"task": task, **line}}))).llm_clients
    assert clients["judge"] == clients["task"].for_other_role()


def test_taubench_needs_no_judge_until_a_task_does():
    validate_config(TrainConfig(env_type="taubench", env_config={}, llm_clients={"task": {"model": "m"}}))


def test_a_run_stored_without_a_judge_keeps_the_one_that_it_had(server, model_server):
    config = judged(task=server.client("old", max_tokens=50), judge=server.client("old"))
    train(TrainConfig(**config, output_dir="run"))
    forget_judge("run")

    assert train(load_config("run"), resume=True).status == "completed"
    forget_judge("run")
    assert evaluate("run", ["llm_clients.task.model=new"]).reward == 1
    verdicts = [body for body in server.bodies if "You grade" in json.dumps(body)]
    assert {(body["model"], body.get("max_tokens")) for body in verdicts} == {("old", None)}

    moved = model_server(answer_or_judge)
    assert (
        load_config("run", [f"llm_clients.task.api_base={moved.url}"]).llm_clients["judge"].api_base
        == moved.url
    )


def test_a_served_directory_stored_without_a_judge_keeps_it():
    Path("live").mkdir()
    Path("live/run.json").write_text("{}")
    Path("live/config.yaml").write_text("llm_clients: {task: {model: m, temperature: 0.5}}")
    judge = load_live_config(Path("live")).llm_clients["judge"]
    assert (judge.model, judge.temperature) == ("m", None)


def test_a_run_that_had_no_judge_is_not_given_one(server):
    config = judged(task=server.client())
    config["env_config"]["grader"] = "exact"
    train(TrainConfig(**config, output_dir="run"))
    with pytest.raises(ConfigError, match=r"llm_clients\.judge: is required"):
        evaluate("run", ["env_config.grader=judge"])


def test_a_study_keeps_the_defaults_that_it_began_with():
    def upgraded(revision, **env_config):
        settings = {"path": "a.csv", **env_config}
        draft = Draft(
            {"env_type": "dataset", "env_config": settings, "llm_clients": {"task": {"model": "m"}}}
        )
        return check_draft(upgrade_trial_config(draft, revision, roles_of))

    assert (upgraded(1).grader, upgraded(STUDY_REVISION).grader) == ("exact", "auto")
    assert upgraded(1, grader="judge").clients()["judge"].model == "m"


def test_a_stored_tensorboard_flag_becomes_a_tracker():
    small_run()
    with Path("run/config.yaml").open("a") as config:
        config.write("tensorboard: true\n")
    assert load_config("run").trackers == ["tensorboard"]
