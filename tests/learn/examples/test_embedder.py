"""`llm_clients.embedder`, from a run to what it ships."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from typer.testing import CliRunner

from clawloop import Outcome, Task, evaluate, load, load_config
from clawloop.cli.app import app
from clawloop.core.errors import ConfigError
from clawloop.llm.vectors import LOCAL_MODEL, Encoder
from tests.commands import clawloop, read_lines, write_config
from tests.learn.examples.desk import KINDS, copier, desk, embeddings, queue_of, right, ticket
from tests.model_server import refusal
from tests.serve.live import LiveServer, config_for, user
from tests.world import scripted, train_in

pytestmark = pytest.mark.slow  # each is a whole run

KEY = "sk-embedder-0123456789abcdef"


def exported(messages):
    """Return the request that the exported package makes, in a process that cannot import clawloop."""
    assert CliRunner().invoke(app, ["export", "run", "--format", "python", "-o", "shipped"]).exit_code == 0
    code = (
        "import json, sys; sys.modules['clawloop'] = sys.modules['torch'] = None; import shipped; "
        f"print(json.dumps(shipped.apply_request({{'messages': {messages!r}}})))"
    )
    return json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def test_rows_are_embedded_once_in_batches_and_counted(model_server):
    server, sent = model_server(embeddings), []
    client = server.client("small", input_price=1.0)
    result = desk(lambda body: sent.append(body) or copier(body), client, rows=120)
    assert (result.final.reward, [len(body["input"]) for body in server.bodies]) == (1, [96, 24])
    assert result.usage.calls == len(sent) + 2
    paid = [call["usage"] for call in read_lines("run/calls.jsonl") if call["role"] == "embedder"]
    assert sum(usage.get("usd", 0) for usage in paid) == pytest.approx(600e-6)

    assert desk(copier, client, rows=120, resume=True).final == result.final
    with scripted(copier):
        assert CliRunner().invoke(app, ["eval", "run", "--min-reward", "1"]).exit_code == 0
    assert len(server.bodies) == 2


def test_folds_share_their_vectors(model_server):
    server = model_server(embeddings)
    result = desk(
        copier, server.client("small"), rows=40, splits={"folds": 2}, playbook={"nearest_examples": 1}
    )
    assert (result.final.reward, sum(len(body["input"]) for body in server.bodies)) == (1, 40)


def test_ngrams_are_used_where_they_find_better_neighbours(model_server):
    server, events = model_server(embeddings), []
    words = ["Rückerstattung", "Paket", "Kennwort"]
    settings = {"text": lambda n: f"{words[n % 3]} {n}", "answer": lambda text: text[:3], "events": events}
    assert desk(copier, server.client("english"), **settings).final.reward == 1
    assert load("run").embedder is None
    assert "N-grams find better neighbours on train than english does." in map(str, events)


def test_a_budget_too_small_to_embed_is_not_spent_on_it(model_server):
    server, events = model_server(embeddings), []
    settings = {"splits": {"test": 4}, "budget": {"max_calls": 14}, "playbook": {"nearest_examples": 1}}
    result = desk(copier, server.client("small"), rows=300, events=events, **settings)
    assert (result.status, result.final.n, server.bodies) == ("completed", 4, [])
    assert any("too small to embed" in str(event) for event in events)


@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        (lambda: refusal(401, f"bad key {KEY}"), "llm_clients.embedder.api_key"),
        (lambda: refusal(404), "llm_clients.embedder.model"),
        (lambda: refusal(501), "remove llm_clients.embedder"),
        (lambda: refusal(400, "too many inputs"), "llm_clients.embedder"),
        (lambda: web.Response(text="<html>"), "no usable embeddings"),
        (lambda: web.json_response({"data": [{"embedding": [1.0]}]}), "1 embeddings for 80 texts"),
    ],
)
def test_an_embedder_that_fails_stops_a_run_that_can_be_resumed(model_server, answer, remedy):
    server = model_server(lambda body: answer())
    result = desk(copier, server.client("small", api_key=KEY))
    assert (result.status, remedy in result.message, KEY in result.message) == ("failed", True, False)
    server.respond = embeddings
    assert desk(copier, server.client("other", api_key=KEY), resume=True).final.reward == 1
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_dry_run_calls_no_embedder(model_server):
    server = model_server(embeddings)
    desk(copier, server.client("small"))
    calls = len(server.bodies)
    options = ["run/config.yaml", "--dry-run", "playbook.start_from=run", "n_iterations=1"]
    shown = CliRunner().invoke(app, ["run", *options])
    assert (shown.exit_code, len(server.bodies)) == (0, calls)
    assert "sent to the embedder" in shown.output


def build(config, clients):
    """A program that rewords each task, so that only its episode can embed what it sends."""

    class Wrapping:
        async def run_episode(self, task, agent):
            reply = await agent.chat([user(f"> {task.input}")])
            return Outcome(float(reply.content == task.answer))

    return Wrapping(), [Task(str(n), ticket(n), f"queue{queue_of(ticket(n))}") for n in range(48)]


def test_what_a_program_sends_is_embedded_at_the_cost_of_its_episode(model_server):
    server = model_server(lambda body: embeddings(body, lambda text: queue_of(text.removeprefix("> "))))
    clients = {"task": server.client(), "embedder": server.client("small")}
    settings = {"llm_clients": clients, "playbook": {"nearest_examples": 1}, "n_iterations": 0}
    result = train_in(copier, env_type=f"{__name__}:build", **settings)
    final = [each for each in read_lines("run/episodes.jsonl") if each["purpose"] == "final"]
    assert (result.final.reward, {each["usage"]["calls"] for each in final}) == (1, {2})


def test_a_later_run_needs_the_same_embedder(model_server):
    server = model_server(embeddings)
    desk(copier, server.client("small"))
    later = {"playbook": {"start_from": "run"}, "output_dir": "later"}
    for other in (None, server.client("large")):
        with pytest.raises(ConfigError, match=r"llm_clients\.embedder: .* compares requests by small"):
            desk(copier, other, **later)
    server.bodies.clear()
    assert desk(copier, server.client("small"), **later).baseline.reward == 1
    assert len(server.bodies) <= 2


def test_load_an_export_and_a_server_send_what_was_scored(model_server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server, upstream, sent = model_server(embeddings), model_server(lambda body: "Hello"), []
    client = server.client("small", api_key="${oc.env:MY_KEY}", extra_body={"dimensions": 8})
    desk(lambda body: sent.append(body["messages"]) or copier(body), client)
    scored = next(messages for messages in reversed(sent) if len(messages) > 1 and is_test(messages[-1]))
    assert load("run").apply(scored[-1:]) == exported(scored[-1:])["messages"] == scored

    config = config_for(upstream, playbook={"start_from": "run"})
    config["llm_clients"]["embedder"] = client
    live = LiveServer(config)
    try:
        live.say(scored[-1]["content"])
    finally:
        live.stop()
    assert upstream.bodies[0]["messages"] == scored
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert {body["dimensions"] for body in server.bodies} == {8}


def is_test(message):
    return any(
        t["input"] == message["content"] and t["split"] == "test" for t in read_lines("run/tasks.jsonl")
    )


def test_a_router_uses_the_embedder_where_words_tell_nothing(model_server):
    pytest.importorskip("sklearn")

    def model(body):
        is_hard = queue_of(body["messages"][-1]["content"]) == 0
        return "none" if is_hard and body["model"] == "task" else right(body)

    server, upstream = model_server(embeddings), model_server(model)
    clients = {role: upstream.client(role) for role in ("task", "teacher", "judge")} | {
        "embedder": server.client("small")
    }
    settings = {"llm_clients": clients, "routing": {"max_loss": 0.1}, "playbook": {"hold_answers": False}}
    result = desk(model, rows=160, events=(events := []), **settings)
    assert "\n".join(map(str, events)).count("Every row's input is sent to the embedder") == 1
    assert (result.final.reward >= 0.9, result.routing.teacher_share < 0.4) == (True, True)
    assert (len(server.bodies), Path("run/report.html").exists()) == (2, True)

    hard, easy = (next(t for n in range(200, 999) if queue_of(t := ticket(n)) == queue) for queue in (0, 1))
    assert exported([user(hard)])["model"] == load("run").model_for([user(hard)]) == "teacher"
    live = LiveServer(config_for(upstream, playbook={"start_from": "run"}) | {"llm_clients": clients})
    try:
        live.say(hard), live.say(easy)
    finally:
        live.stop()
    assert [body["model"] == "teacher" for body in upstream.bodies[-2:]] == [True, False]


def test_a_real_local_model_matches_by_meaning_without_torch():
    pytest.importorskip("onnxruntime")
    settings = {"rows": len(KINDS), "text": [*KINDS].__getitem__, "answer": KINDS.get}
    result = desk(copier, {"provider": "local", "model": LOCAL_MODEL}, **settings)
    assert result.final.reward == 1
    request = exported([user("giraffe")])["messages"]
    assert (request, request[-2]["content"]) == (load("run").apply([user("giraffe")]), "animal")


def test_a_tokenizer_with_no_limit_cuts_a_text_to_what_the_model_takes():
    pytest.importorskip("onnxruntime")
    from huggingface_hub import hf_hub_download

    Path("model/onnx").mkdir(parents=True)
    Path("model/onnx/model.onnx").symlink_to(hf_hub_download(LOCAL_MODEL, "onnx/model.onnx"))
    tokenizer = json.loads(Path(hf_hub_download(LOCAL_MODEL, "tokenizer.json")).read_bytes())
    Path("model/tokenizer.json").write_text(json.dumps(tokenizer | {"truncation": None}))
    fits, too_long, other = Encoder("model").encode(["?" * 510, "?" * 510 + "!" * 400, "!" * 510])
    assert fits == too_long != other


def test_eval_embeds_new_rows_in_batches_and_plans_for_that(model_server):
    server = model_server(embeddings)
    desk(copier, server.client("small"))
    rows = [{"question": (text := ticket(n)), "answer": f"queue{queue_of(text)}"} for n in range(500, 600)]
    Path("new.json").write_text(json.dumps(rows))
    server.bodies.clear()
    with scripted(copier):
        for expected in (102, 0):
            notices = []
            settings = {"split": "all", "output": "scored", "on_event": notices.append}
            assert evaluate("run", ["env_config.path=new.json"], **settings).reward == 1
            assert f"Expect about {expected} model calls" in "".join(map(str, notices))
    assert [len(body["input"]) for body in server.bodies] == [96, 4]


def test_a_sweep_embeds_its_rows_once(model_server):
    pytest.importorskip("optuna")
    server, upstream = model_server(embeddings), model_server(copier)
    desk(copier, server.client("small"))
    config = yaml.safe_load(Path("run/config.yaml").read_text()) | {"output_dir": "study"}
    config["llm_clients"]["task"] = upstream.client("task")
    file = write_config(config | {"sweep": {"space": {"playbook.nearest_examples": [1, 2, 3]}}})
    server.bodies.clear()
    done = clawloop("sweep", file, "--json")
    assert json.loads(done.stdout)["winner"]["runs"][0]["final"] == 1, done.stderr
    assert sum(len(body["input"]) for body in server.bodies) == 80


def test_a_local_model_that_is_not_in_onnx_form_is_named():
    pytest.importorskip("onnxruntime")
    Path("empty").mkdir()
    result = desk(copier, {"provider": "local", "model": "./empty"})
    assert (result.status, "it has no onnx/model.onnx" in result.message) == ("failed", True)


@pytest.mark.parametrize("is_installed", [True, False])
def test_init_writes_an_embedder_that_is_active_if_it_can_run(monkeypatch, is_installed):
    monkeypatch.setattr("clawloop.envs.dataset.starter.find_spec", lambda name: is_installed)
    Path("rows.csv").write_text("text,label\n" + "".join(f"My case {n},queue{n % 3}\n" for n in range(30)))
    assert CliRunner().invoke(app, ["init", "dataset", "--from", "rows.csv", "-o", "a.yaml"]).exit_code == 0
    config = load_config("a.yaml")
    assert (config.playbook.nearest_examples, "embedder" in config.llm_clients) == ("auto", is_installed)
    assert LOCAL_MODEL in Path("a.yaml").read_text()


def test_init_writes_an_embedder_for_conversations_too():
    chats = ([user(f"My case {n}"), {"role": "assistant", "content": f"queue{n % 3}"}] for n in range(30))
    Path("rows.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    assert CliRunner().invoke(app, ["init", "dataset", "--from", "rows.json", "-o", "a.yaml"]).exit_code == 0
    assert LOCAL_MODEL in Path("a.yaml").read_text()
