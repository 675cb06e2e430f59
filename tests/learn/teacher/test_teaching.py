"""What the teacher's successes become, and what they cost."""

import json
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import clawloop
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.llm.mock import MockBackend, MockTrainer
from clawloop.llm.protocol import Reply
from tests.commands import CLAWLOOP, REPO, write_config
from tests.commands import clawloop as command
from tests.learn.teacher.school import (
    RULE,
    WORKING,
    School,
    at_the_door,
    episodes,
    settings_for,
    tickets,
)
from tests.world import scripted, train_in

DOOR = {"env_type": "tests.learn.teacher.school:build", "env_config": None, "splits": {"val": 12, "test": 8}}
OPENED = ["What is the code?", "It is 7.", "7"]


def test_it_plays_test_and_the_train_tasks_that_the_agent_fails():
    (school := School()).train()
    asked = school.asked("teacher")
    assert set(asked.values()) == {1}
    kinds = Counter(question.rsplit(" ", 1)[0] for question in asked)
    assert kinds.pop("returns train") > 0
    assert kinds == {"billing test": 6, "returns test": 6}


def test_the_reflector_reads_its_success_beside_the_failure():
    result = (school := School()).train()
    report = next(iter(school.asked("reflector")))
    failure, contrast = report.split("Failure 1")[1].split("Failure 2")[0].split("A stronger model")
    question = next(question for question in school.asked("teacher") if f"{question}\n" in failure)
    assert question in contrast
    assert WORKING + "returns" in contrast
    assert not any(f"{queue} test" in report for queue in ("billing", "returns"))
    assert (result.baseline.reward, result.final.reward) == (0.5, 1)
    assert RULE in Path("run/playbook.json").read_text()


def test_its_failures_teach_nothing():
    result = (school := School(teacher=lambda question: WORKING + "billing")).train()
    assert not any("stronger model" in report for report in school.asked("reflector"))
    assert result.final.reward == result.teacher.reward == 0.5


def test_its_errors_on_train_do_not_end_the_run():
    def teacher(question):
        if "train" in question:
            raise EpisodeError("no reply")
        return question.split()[0]

    result = School(teacher=teacher).train()
    assert (result.status, result.teacher.reward) == ("completed", 1)
    assert result.episodes.errors > 0


def door(**settings):
    def respond(body):
        return '{"edits": []}' if body["model"] == "reflector" else at_the_door(**body)

    return train_in(respond, **settings_for([]) | DOOR | settings)


def test_a_success_of_two_turns_becomes_a_worked_example():
    result = door(playbook={"max_examples": 1}, n_iterations=2)
    assert (result.baseline.reward, result.final.reward, result.teacher.costs.teacher.calls) == (0, 1, 2)
    shown = clawloop.load("run").apply([{"role": "user", "content": "Open up."}])
    assert [message["content"] for message in shown[-4:-1]] == OPENED


def test_its_successes_are_the_nearest_examples_where_no_answer_is_known():
    result = door(playbook={"nearest_examples": 1}, n_iterations=0)
    assert (result.baseline.reward, result.final.reward, result.nearest_examples) == (0, 1, 1)
    examples = json.loads(Path("run/nearest_examples.json").read_text())["examples"]
    taught = {row["task_id"] for row in episodes(by_teacher=True) if row["split"] == "train"}
    assert {example["task_id"] for example in examples} == taught
    assert len(taught) == 20
    assert door(playbook={"nearest_examples": 1}, n_iterations=0, resume=True) == result


def warm_start(respond, settings):
    """The conversations that the trainer is given, and what the run says."""
    taught, events = [], []

    class Trainer(MockTrainer):
        async def _imitate(self, updates, source, target):
            taught.extend(turn for update in updates for each in update.demonstrations for turn in each)
            return await super()._imitate(updates, source, target)

    class Backend(MockBackend):
        def __init__(self, role, config, others):
            self.role = role

        async def complete(self, request):
            assert request.adapter is None or self.role == "task"
            return Reply.from_message(
                {"content": respond({"model": self.role, "messages": request.messages})}
            )

        def trainer(self, config, seed):
            return Trainer()

    settings |= {"mode": "weight", "n_iterations": 0, "weights": {"warm_start": True, "warm_start_epochs": 1}}
    settings["llm_clients"]["task"] = {"provider": "local", "model": "task", "dtype": "float32"}
    with mock.patch("clawloop.llm.factory.make_backend", Backend):
        clawloop.train(clawloop.TrainConfig(**settings), on_event=events.append)
    return [[message["content"] for message in turn.messages] for turn in taught], str(events)


def test_the_warm_start_learns_each_of_its_turns():
    taught, said = warm_start(lambda body: at_the_door(**body), settings_for([]) | DOOR)
    assert Counter(tuple(chat[2:]) for chat in taught) == {tuple(OPENED[:1]): 20, tuple(OPENED): 20}
    assert "20 successful episodes, 20 of them the teacher's" in said


def test_the_warm_start_prefers_its_working_to_the_bare_answer():
    taught, _ = warm_start(School().respond, settings_for(tickets()))
    assert Counter(chat[-1] for chat in taught) == {"billing": 12, WORKING + "returns": 12}
    assert all("train" in chat[-2] for chat in taught)


def test_the_warm_start_learns_the_replies_that_labelled_the_rows():
    taught, said = warm_start((school := School()).respond, settings_for(tickets(unanswered=["train"])))
    assert Counter(chat[-1] for chat in taught) == {WORKING + "billing": 12, WORKING + "returns": 12}
    assert "Warm start on 24 model-labelled answers." in said
    assert set(school.asked("teacher").values()) == {1}


@pytest.mark.parametrize(("cap", "amount"), [("calls", 100), ("usd", 0.012)])
def test_its_calls_count_towards_the_budget(cap, amount):
    result = (school := School()).train(tickets(), budget={f"max_{cap}": amount}, n_iterations=5)
    assert result.usage.calls == len(school.bodies)
    assert getattr(result.usage, cap) <= amount
    assert school.asked("teacher").total() > 12
    assert (result.partial, result.final.n) == (False, 12)


def test_it_leaves_most_of_a_tight_budget_for_learning():
    door(playbook={"nearest_examples": 1}, n_iterations=0, budget={"max_calls": 130})
    left = 130 - 2 * (3 * 8 + 20)  # after the three tests, and the agent's own try at each train task
    assert 0 < 2 * sum(row["split"] == "train" for row in episodes(by_teacher=True)) <= left / 3


def test_a_budget_that_cannot_pay_for_it_is_refused_before_any_call():
    with pytest.raises(ConfigError, match="max_calls: 50 cannot cover the teacher's calls and both tests"):
        (school := School()).train(tickets(unanswered=["train", "val"]), budget={"max_calls": 50})
    assert not school.bodies


@pytest.mark.parametrize(("stop_at", "unanswered"), [(20, ()), (45, ()), (5, ("train", "test"))])
def test_a_run_that_is_stopped_and_resumed_pays_it_once(stop_at, unanswered):
    school, rows = School(stop_at=stop_at), tickets(unanswered=unanswered)
    assert school.train(rows).status == "failed"
    school.stop_at = None
    result = school.train(rows, resume=True)
    assert set(school.asked("teacher").values()) == {1}
    assert (result.status, result.final.reward, result.teacher.reward) == ("completed", 1, 1)


@pytest.mark.slow
def test_folds_share_its_episodes():
    school = School()
    result = school.train(tickets(24), {"split_key": None}, splits={"folds": 2})
    assert [*school.asked("teacher").values()] == [1] * 24
    assert (result.teacher.n, result.teacher.reward) == (24, 1)


def test_a_resume_may_add_it_but_not_swap_it(cli):
    school = School()
    school.train(prices={"task": 1, "reflector": 1})
    paid = school.asked("task").total()
    teacher = ["llm_clients.teacher.model=teacher", "llm_clients.teacher.api_base=http://127.0.0.1:9/v1"]
    with scripted(school.respond):
        printed = cli("run", "run", "--resume", *teacher, "--json")
    assert json.loads(printed.out)["teacher"]["reward"] == 1
    assert school.asked("task").total() == paid
    clients = settings_for(tickets())["llm_clients"]
    clients["teacher"]["model"] = "another"
    with pytest.raises(ConfigError, match=r"llm_clients\.teacher\.model"):
        school.train(resume=True, llm_clients=clients)


@pytest.mark.slow
def test_a_kill_loses_only_the_call_in_flight(model_server):
    school = School()

    def respond(body):
        if len(server.bodies) == 10:
            process.send_signal(signal.SIGKILL)
            process.wait()
        return school.respond(body)

    server = model_server(respond)
    settings = settings_for(tickets(unanswered=["train"]), url=server.url) | {"max_concurrency": 1}
    config, env = write_config(settings), os.environ | {"PYTHONPATH": str(REPO)}
    process = subprocess.Popen([*CLAWLOOP, "run", config], env=env, stderr=subprocess.DEVNULL)
    assert process.wait(120) == -signal.SIGKILL
    result = json.loads(command("run", config, "--resume", "--json", env=env).stdout)
    assert Counter(school.asked("teacher").values()) == {1: 35, 2: 1}
    assert (result["usage"]["calls"], result["final"]["reward"]) == (len(server.bodies), 1)


@pytest.mark.slow
def test_it_answers_for_an_outside_program_that_asks_for_another_model(model_server):
    server = model_server(lambda body: "billing")
    clients = [f"llm_clients.{role}.api_base={server.url}" for role in ("task", "teacher")]
    settings = ["llm_clients.teacher.model=teacher", "n_iterations=0", "splits.test=2", "output_dir=run"]
    done = command("run", REPO / "examples/helpdesk/config.yaml", *clients, *settings, "--json")
    assert json.loads(done.stdout)["teacher"]["costs"]["teacher"]["calls"] == 2, done.stderr
    assert Counter(body["model"] for body in server.bodies) == {
        "gpt-6-luna": 2,
        "gpt-6.2-sol": 2,
        "teacher": 4,
    }
