import json
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.commands import CLAWLOOP, REPO, free_port, write_config
from tests.model_server import refusal
from tests.serve.live import RULE, Client, config_for, made_token, world


@pytest.mark.slow
def test_train_step_status_export_and_rollback(serve, upstream, cli):
    server = serve()
    port = ["--port", server.port]
    assert cli("train-step", *port) == (0, "Skipped: no rewarded episode is waiting\n", "")
    server.complain(7)
    server.rate(server.say("Good")[0], 0.9)
    assert "Waiting    8 samples" in cli("status", *port)[1]

    upstream.respond = lambda body: refusal(401, "wrong key")
    code, out, err = cli("train-step", *port)
    assert (code, out) == (1, "")
    assert "check the API key" in err
    assert "Last step  failed" in cli("status", *port)[1]

    upstream.respond = world
    assert cli("train-step", "--url", f"{server.address}/v1/") == (
        0,
        "Train step #1 complete: samples=8 mean_reward=0.11 success_rate=0.12\n",
        "It kept 1 of 2 changes, serving version 1.\n",
    )
    assert re.search(r"harness_learning.*\* 1: step 1.*Last step  #1", cli("status", *port)[1], re.DOTALL)
    assert json.loads(cli("status", *port, "--json")[1])["version"] == 1
    assert RULE in cli("export", "live")[1]
    assert cli("rollback", *port, "--to", 7)[0] == 1
    assert cli("rollback", *port)[:2] == (0, "Rolled back from version 1 to 0.\n")
    assert RULE not in cli("export", "live")[1]


def test_the_token_comes_from_the_config_or_the_environment(serve, cli, monkeypatch):
    server = serve(serve={"token": "the-token"})
    code, _, err = cli("train-step", "--port", server.port)
    assert code == 1
    assert "CLAWLOOP_TOKEN" in err
    config = {"serve": {"port": server.port, "token": "the-token"}, "seed": "${oc.env:UNSET}"}
    assert cli("status", write_config(config))[0] == 0
    monkeypatch.setenv("CLAWLOOP_TOKEN", "the-token")
    assert cli("train-step", "--port", server.port)[0] == 0
    assert cli("status", write_config({"serve": {"port": server.port, "token": "${oc.env:UNSET}"}}))[0] == 0


def test_commands_find_a_made_token_by_the_config_the_directory_or_the_port(serve, cli, monkeypatch):
    server = serve()
    for place in (["config.json"], ["live"], ["--url", f"localhost:{server.port}/v1"]):
        assert cli("train-step", *place)[0] == 0
    monkeypatch.chdir("live/checkpoints")
    assert cli("status", "--port", server.port)[0] == 0


@pytest.mark.slow
def test_a_made_token_is_not_sent_to_whoever_takes_the_port_of_a_dead_server(upstream, cli):
    with process(write_config(config_for(upstream, serve={"port": free_port()}))) as (_, server):
        pass
    with socket.create_server(("127.0.0.1", server.port)) as other:
        for place in (["live"], ["--port", server.port]):
            assert cli("status", *place, "--timeout", 0.3)[0] == 1
            with other.accept()[0] as connection:
                assert re.fullmatch(rb"(?s)GET (?!.*Authorization).*", connection.recv(4096))


def test_no_answer_is_explained(cli, upstream):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        refused = cli("train-step", "--port", port)
        silent.listen()
        slow = cli("train-step", "--port", port, "--timeout", 0.05)
    other = cli("train-step", "--url", upstream.url)
    for (code, out, err), remedy in [
        (refused, "clawloop serve"),
        (slow, "--timeout"),
        (other, "check --port"),
        (cli("status", "--url", f"{upstream.url}/é"), "--port or --url"),
    ]:
        assert (code, out) == (1, "")
        assert remedy in err
    assert cli("status", "--url", "ftp://x")[0] == cli("status", "--url", upstream.url, "--port", 1)[0] == 2


def test_validate_takes_a_serve_config(cli):
    assert cli("validate", REPO / "examples/serve.yaml")[0] == 0
    assert "serve.canary: must be" in cli("validate", REPO / "examples/serve.yaml", "serve.canary=2")[2]


@contextmanager
def process(*args):
    with subprocess.Popen([*CLAWLOOP, "serve", *args], stderr=subprocess.PIPE, text=True) as child:
        try:
            ready = next(line for line in child.stderr if line.startswith("Serving"))
            folder = re.match(r"The API key is in (.+?)serve\.token", child.stderr.readline())[1]
            yield child, Client(re.search(r"http://[\d.:]+", ready)[0], made_token(folder))
        finally:
            child.kill()


@pytest.mark.slow
def test_replies_and_feedback_survive_kill_9(upstream):
    with process(write_config(config_for(upstream))) as (_, server):
        server.complain(7)
        unrated = server.chat("Streamed", stream=True).events[0]["id"]
    with process("live") as (_, server):
        assert server.rate(unrated, 0).status == 200
        assert server.step().items() >= {"samples": 8, "version": 1}.items()
    with process("live") as (child, server):
        assert "Regards" in server.say("Hi")[1]["content"]
        assert server.step()["status"] == "skipped"
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 130
        assert "Traceback" not in child.stderr.read()


@pytest.mark.slow
def test_a_step_that_was_killed_is_counted_whole(upstream):
    def respond(body):
        state = json.loads(Path("live/checkpoints/state.json").read_text())
        if state["edits"]["tried"]:
            child.kill()
        return world(body)

    with process(write_config(config_for(upstream))) as (child, server):
        server.complain(16)
        upstream.respond = respond
        with pytest.raises(ConnectionError):
            server.step()
    upstream.respond = world
    with process("live") as (_, server):
        assert server.step().items() >= {"step": 1, "edits_tried": 2, "edits_kept": 1}.items()


@pytest.mark.slow
def test_a_dry_run_serves_mocks_without_a_key(tmp_path):
    with process(REPO / "examples/serve.yaml", "serve.port=0", "--dry-run") as (child, server):
        assert (
            server.chat("Hi", stream=True).events[0]["choices"][0]["delta"]["content"]
            == "This is a mock reply."
        )
        child.terminate()
        child.wait(60)
    assert not list(tmp_path.iterdir())
