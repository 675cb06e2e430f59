"""`grader: auto`, and a grader of the user's that calls a model."""

import json
from pathlib import Path

import pytest

from clawloop import TrainConfig, evaluate, load_config, train
from clawloop.core.errors import ConfigError
from clawloop.envs.command.config import CommandConfig
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.openclaw.config import OpenClawConfig
from tests.commands import write_config
from tests.envs.programs import write_tasks

QUEUES = ("billing", "shipping")
ESSAY = "A long answer in free text, which no rule could compare with a reply: number {}."


def config_for(server, answers=QUEUES * 8, roles=("task",), **settings):
    rows = [{"question": f"{answer} {n}", "answer": answer} for n, answer in enumerate(answers)]
    return {
        "env_type": "dataset",
        "env_config": {"path": write_tasks(*rows), **settings},
        "llm_clients": {role: server.client(role) for role in roles},
        "n_iterations": 0,
        "output_dir": "run",
    }


@pytest.fixture
def server(model_server):
    return model_server(lambda body: body["messages"][-1]["content"].split()[0].title() + ".")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "grader"),
    [
        (lambda n: QUEUES[n % 2], "label"),
        (lambda n: [*QUEUES] if n == 0 else QUEUES[n % 2], "label"),
        (lambda n: n * 1.5, "number"),
        (lambda n: {"n": n}, "fields"),
        (lambda n: [n], "json"),
        (lambda n: f"{n * 997:05}", "contains"),
        (lambda n: list(QUEUES[: n % 3]), "labels"),
        (lambda n: "; ".join(QUEUES[n % 2 : 1 + n % 3]) or "other", "labels"),
        (lambda n: ("Food, drink", "Travel")[n % 2], "label"),
        (lambda n: f"Town {n}", "contains"),
        (ESSAY.format, "judge"),
    ],
)
def test_every_environment_chooses_as_init_does(cli, answer, grader):
    path = write_tasks(*({"instruction": f"Task {n}", "answer": answer(n)} for n in range(12)))
    dataset = DatasetConfig(path=path, input_key="instruction")
    for settings in (dataset, CommandConfig(command="x", path=path), OpenClawConfig(path=path)):
        assert (settings.grader, settings.settled().grader) == ("auto", grader)
    cli("init", "dataset", "--from", path)
    assert load_config("dataset.yaml").env_config["grader"] == grader


@pytest.mark.parametrize(
    ("option", "grader"),
    [({"rubric": "Kind."}, "judge"), ({"tolerance": 0.1}, "number"), ({"pattern": "(a)"}, "regex")],
)
def test_an_option_names_its_grader(option, grader):
    assert DatasetConfig(path="unread.csv", **option).grader == grader


def test_a_label_with_a_full_stop_is_right_and_the_choice_is_named(server, cli):
    printed = cli("run", write_config(config_for(server)), "--json")
    assert "Grader: label (the answers are labels that recur)." in printed.err
    result = json.loads(Path("run/result.json").read_text())
    assert (result["grader"], result["baseline"]["reward"], result["gain"]["mean"]) == ("label", 1, 0)
    assert evaluate("config.json").grader == "label"


def test_a_run_keeps_its_grader(server):
    config = config_for(server, grader="exact")
    train(TrainConfig(**config))
    del config["env_config"]["grader"]
    resumed = train(TrainConfig(**config), resume=True)
    assert (resumed.grader, resumed.baseline.reward) == ("exact", 0)

    train(TrainConfig(**config | {"output_dir": None}))
    assert train(TrainConfig(**config | {"output_dir": None}), resume=True).grader == "label"
    Path("other.csv").write_text("question,answer\n1,1\n2,2\n")
    [run] = Path("runs").iterdir()
    assert evaluate(run, ["env_config.path=other.csv"], split="all").grader == "label"


def test_a_judge_that_auto_chooses_must_be_named(server):
    with pytest.raises(ConfigError, match=r"(?s)auto chose judge.*llm_clients\.judge: is required"):
        train(TrainConfig(**config_for(server, map(ESSAY.format, range(8)))))
    assert not server.bodies


async def asks(task, reply, judge):
    return float((await judge.chat([{"role": "user", "content": "yes"}])).content == "Yes.")


def asks_by_keyword(task, reply, *, llm, scale=1):
    return float(llm.chat_sync([{"role": "user", "content": "yes"}]).content == "Yes.")


@pytest.mark.parametrize("grader", [asks, asks_by_keyword])
def test_the_calls_of_a_users_grader_are_counted(server, grader):
    with pytest.raises(ConfigError, match=r"llm_clients\.judge: is required"):
        train(TrainConfig(**config_for(server, grader=grader)))
    result = train(TrainConfig(**config_for(server, roles=("task", "judge"), grader=grader)))
    assert (result.baseline.reward, result.usage.calls) == (1, len(server.bodies))
    assert [body["model"] for body in server.bodies].count("judge") == result.baseline.n


def test_a_grader_with_two_required_arguments_needs_no_judge(server):
    config = config_for(server, grader=lambda task, reply, full=0.5: full)
    assert train(TrainConfig(**config)).baseline.reward == 0.5
