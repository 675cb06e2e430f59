"""The entropic environment against a stand-in green on the real a2a-sdk."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from clawloop import TrainConfig, train
from tests.commands import CLAWLOOP, clawloop, read_lines, write_config
from tests.envs.entropic_green import COMMAND, EASY, gold_of, right_answer, running, task_in
from tests.envs.scoring import evaluate
from tests.model_server import refusal
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def green():
    with running() as url:
        yield url


@pytest.fixture(scope="module")
def green_2():
    with running("--revision", "2") as url:
        yield url


def config_for(server, **env_config):
    clients = {"task": server.client(max_retries=0), "reflector": server.client("reflector")}
    return {"env_type": "entropic", "env_config": env_config, "llm_clients": clients}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(report="green.json"):
    try:
        os.kill(json.loads(Path(report).read_text())["pid"], 0)
    except ProcessLookupError:
        return True
    return False


def test_right_answers_score_1_beside_a_constant_one(model_server, green):
    async def respond(body):
        await asyncio.sleep(0.2 * (int(task_in(body)) % 2))  # so that replies come out of order
        return right_answer(body)

    server = model_server(respond)
    evaluation, episodes = evaluate(config_for(server, green_url=green, num_tasks=107, drift_level="high"))

    assert (evaluation.reward, evaluation.n, evaluation.errors, len(server.bodies)) == (1, 107, 0, 107)
    assert evaluation.benchmark == "Entropic CRMArena 1.0.0, drift high, rot none"
    free = {name: category.do_nothing for name, category in evaluation.by_category.items()}
    assert len(free) == 22
    assert (free["internal_operation_data"], free["knowledge_qa"], free["handle_time"]) == (1, 0, 0.2)
    assert server.most_in_flight > 1
    for task_id, episode in episodes.items():
        assert f"AssignedAgent of case {task_id}?" in episode.messages[1]["content"]
        assert episode.metrics["category"] not in json.dumps(episode.messages)
        assert (episode.metrics["total_score"], episode.metrics["functional"]) == (98.4, 100)


def test_version_2_reports_the_levels_that_it_really_used(model_server, green_2, caplog):
    evaluation, episodes = evaluate(
        config_for(model_server(right_answer), green_url=green_2, task_ids=[3, 4])
    )
    assert (evaluation.reward, evaluation.do_nothing) == (1, 0.5)
    assert evaluation.benchmark == "Entropic CRMArena 2.0.0, drift medium, rot medium"
    assert (episodes["4"].metrics["rot_level"], episodes["4"].metrics["original_reward"]) == ("medium", 1)
    assert caplog.text.count("ignores env_config.drift_level") == 1


@pytest.mark.parametrize("revision", ["green", "green_2"])
def test_the_reward_is_the_greens_own(model_server, request, revision):
    replies = {
        "0": (f"It is {gold_of('0')[0]}.", 0, "must match exactly"),
        "1": (f'```json\n{{"answer": "{gold_of("1")[0]}"}}\n```', 1, ""),
        "3": ("", 0, "empty"),
        "4": (json.dumps({"answer": gold_of("4")[::-1]}), 1, ""),
        "9": ("Action: look it up", 0, "Several values"),
        "400": ("It ships", 0.25, "25% of the words"),
        "500": ("Here it is.", 0, "declined"),
    }
    server = model_server(lambda body: replies[task_in(body)][0])
    _, episodes = evaluate(
        config_for(server, green_url=request.getfixturevalue(revision), task_ids=list(replies))
    )
    assert len(server.bodies) == len(replies)
    for task_id, (_, reward, feedback) in replies.items():
        assert episodes[task_id].reward == reward
        assert feedback in episodes[task_id].feedback
    assert gold_of("9")[0] not in episodes["9"].model_dump_json()


def test_what_the_green_did_not_score_is_an_error(model_server, green):
    errors = {
        "3": "the task model scripted",
        "2130": "0 rows for task 2130",
        "2131": "never called the agent",
        "2132": "could not score task 2132",
        "2133": "All connection attempts failed); run it on this machine's network",
        "2134": "asked for task 0",
        "9999": "rejected (No tasks found",
    }
    server = model_server(lambda body: refusal(400) if task_in(body) == "3" else right_answer(body))
    evaluation, episodes = evaluate(config_for(server, green_url=green, task_ids=[*errors, "2135"]))
    for task_id, error in errors.items():
        assert episodes[task_id].reward is None
        assert error in episodes[task_id].error
    assert (evaluation.reward, evaluation.n, evaluation.errors) == (1, 1, len(errors))
    assert episodes["2135"].usage.calls == 1


def test_an_answer_that_comes_too_late_is_an_error(model_server, green):
    server = model_server(lambda body: asyncio.sleep(600))
    evaluation, _ = evaluate(config_for(server, green_url=green, task_ids=[0], timeout=1))
    assert evaluation.status == "failed"
    assert "env_config.timeout" in evaluation.message


def test_a_wrong_key_ends_the_run(model_server, green):
    evaluation, episodes = evaluate(
        config_for(model_server(lambda _: refusal(401)), green_url=green, num_tasks=4)
    )
    assert (evaluation.status, episodes) == ("failed", {})
    assert "API key" in evaluation.message


def test_two_playbooks_on_one_task_at_once_are_not_mixed_up(model_server, green):
    from clawloop.agent.policy import Policy
    from clawloop.launch.validation import set_up
    from clawloop.llm.factory import open_clients
    from clawloop.llm.ledger import Ledger
    from clawloop.rollout.engine import Job
    from clawloop.rollout.local import open_local_engine

    server = model_server(
        lambda body: right_answer(body) if "Know." in body["messages"][0]["content"] else "Eh"
    )
    setup = set_up(TrainConfig(**config_for(server, green_url=green, task_ids=[0])))

    async def play():
        async with (
            open_clients(setup.clients(), Ledger(setup.config.budget)) as clients,
            open_local_engine(setup.builder, setup.config, clients, Path()) as engine,
        ):
            [task] = engine.tasks
            return await asyncio.gather(*(engine.run(Job(task, Policy(p))) for p in ["Know.", "Guess."] * 16))

    assert [episode.reward for episode in asyncio.run(play())] == [1, 0] * 16


def test_a_whole_run_starts_its_green_learns_and_stops_it(model_server):
    rule = "Give the id alone."

    def respond(body):
        if body["model"] == "reflector":
            told = "must match exactly" in body["messages"][-1]["content"]
            return json.dumps({"edits": [{"op": "add", "text": rule}] if told else []})
        return (
            right_answer(body) if rule in body["messages"][0]["content"] else f"I think {right_answer(body)}"
        )

    config = config_for(
        model_server(respond),
        green_command=[*COMMAND, "--report", "green.json"],
        task_categories=["lead_routing", "case_routing"],
        num_tasks=60,
    )
    config |= {"n_iterations": 1, "output_dir": "run"}
    finished = clawloop("run", write_config(config), "--json", env=os.environ | {"OPENAI_API_KEY": "ours"})
    assert finished.returncode == 0, finished.stderr

    result = json.loads(finished.stdout)
    assert result["final"]["reward"] == 1
    assert result["gain"]["low"] > 0
    assert set(result["final"]["by_category"]) == {"lead_routing", "case_routing"}
    assert "Rec0" not in Path("run/playbook.json").read_text() + Path("run/edits.jsonl").read_text()
    assert has_ended()
    assert json.loads(Path("green.json").read_text())["keys"] == []


def test_a_green_that_dies_gives_an_error_and_stops_the_run(model_server):
    config = config_for(
        model_server(right_answer), green_command=COMMAND, task_ids=[2136, 0], max_concurrency=1
    )
    evaluation, episodes = evaluate(config)
    assert "dropped the connection" in episodes["2136"].error
    assert all(episode.reward is None for episode in episodes.values())
    assert evaluation.status == "failed"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_green_does_not_outlive_a_run_that_is_killed(model_server, ending):
    server = model_server(lambda body: asyncio.sleep(600))
    config = config_for(server, green_command=[*COMMAND, "--report", "green.json"], num_tasks=20)
    with subprocess.Popen([*CLAWLOOP, "run", write_config(config)]) as run:
        try:
            wait_until(lambda: server.bodies)
        finally:
            run.send_signal(ending)
        assert run.wait(120) == (130 if ending == signal.SIGINT else -ending)
    wait_until(has_ended)


@pytest.mark.parametrize(
    ("env_config", "problem"),
    [
        ({"green_command": [sys.executable, "-c", "exit('No data.')", "{port}"]}, "exited with 1 (No data.)"),
        ({"green_command": "no-such-program {port}"}, "exited with 127"),
        ({"green_command": ["sh", "-c", "sleep 600", "{port}"], "startup_timeout": 0.3}, "did not answer at"),
    ],
)
def test_a_green_that_does_not_start_is_one_line(model_server, env_config, problem):
    server = model_server(right_answer)
    evaluation, _ = evaluate(config_for(server, **env_config))
    assert (evaluation.status, server.bodies) == ("failed", [])
    assert problem in evaluation.message
    assert "\n" not in evaluation.message


def test_no_green_at_the_address_is_one_line(model_server):
    server = model_server(right_answer)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        evaluation, _ = evaluate(config_for(server, green_url=f"http://127.0.0.1:{unused.getsockname()[1]}"))
    assert "no green answers at" in evaluation.message
    evaluation, _ = evaluate(config_for(server, green_url=server.url))
    assert "has no A2A agent card" in evaluation.message
    assert not server.bodies


def test_a_green_that_is_not_ours_is_not_taken_for_it(model_server, green):
    with pytest.raises(ValueError, match="a green already answers"):
        evaluate(config_for(model_server(right_answer), green_url=green, green_command=["sleep", "600"]))


@pytest.mark.parametrize("mode", ["weight", "full"])
def test_a_weight_step(model_server, green, tmp_path, mode):
    config = config_for(model_server(lambda body: '{"edits": []}'), green_url=green, task_ids=list(EASY))
    model = build_tiny_model(tmp_path / "model")
    config["llm_clients"]["task"] = {"provider": "local", "model": model, "max_tokens": 1}
    config |= {"mode": mode, "n_iterations": 1, "episodes_per_iter": 16, "weights": {"group_size": 16}}
    result = train(TrainConfig(**config, gate={"max_episodes": 1}, output_dir="run"))
    assert (result.status, result.episodes.errors) == ("completed", 0)
    assert read_lines("run/metrics.jsonl")[-1]["gradient_norm"] > 0
