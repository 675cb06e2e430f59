import asyncio
import gzip
import json
from itertools import product
from pathlib import Path

import pytest

from clawloop import LLMClientConfig
from clawloop.config.secrets import reveal
from clawloop.core.errors import ConfigError, RunFailed
from clawloop.llm.connection import Connection
from clawloop.proxy.episode import open_endpoint
from clawloop.serve.config import load_live_config
from tests.commands import write_config
from tests.serve.live import Client, notices, stored, user

CHAT = "/v1/chat/completions"
MODEL_PATHS = ["chat/completions", "messages", "messages/count_tokens", "responses", "embeddings"]
HI = {"messages": [user("Hi")]}


def test_each_key_opens_only_its_own_routes(serve):
    server = serve(serve={"token": "the-token", "api_key": "the-chat-key"})
    routes = {
        "/health": (None, [200, 200, 200, 200]),
        "/v1/models": (None, [401, 401, 200, 200]),
        CHAT: (HI, [401, 401, 200, 200]),
        "/v1/feedback": ({"id": "x", "reward": 1}, [401, 401, 403, 404]),
        "/v1/admin/train_step": ({}, [401, 401, 403, 200]),
        "/v1/admin/rollback": ({}, [401, 401, 403, 200]),
        "/v1/admin/status": (None, [401, 401, 403, 200]),
        "/v1/messages": (HI, [401, 401, 200, 200]),
        "/v1/messages/count_tokens": (HI, [401, 401, 200, 200]),
        "/v1/responses": ({"input": "Hi"}, [401, 401, 200, 200]),
        "/v1/embeddings": (HI | {"model": "m"}, [401, 401, 200, 200]),
        "/v1/completions": (HI, [401, 401, 404, 404]),
    }
    keys = [{}, *({"Authorization": f"Bearer {key}"} for key in ("wröng", "the-chat-key", "the-token"))]
    for path, (body, statuses) in routes.items():
        assert [server.call(path, body, key).status for key in keys] == statuses, path


def test_keys_are_made_once_kept_private_and_never_shown(serve, upstream, caplog):
    def keys():
        return [file.read_text().strip() for file in files]

    server, files = serve(), [Path("live/serve.token"), Path("live/serve.api_key")]
    token, chat_key = keys()
    admin = [(f"/v1/admin/{action}", {}) for action in ("train_step", "approve", "rollback")]
    admin += [("/v1/feedback", {}), ("/v1/admin/status", None), ("/metrics", None)]
    stranger, agent = Client(server.address), Client(server.address, chat_key)
    assert {stranger.call(*each).status for each in [*admin, (CHAT, HI), ("/v1/embeddings", HI)]} == {401}
    assert {agent.call(*each).status for each in admin} == {403}
    assert not upstream.bodies
    assert agent.chat(f"My keys are {token} and {chat_key}").status == 200
    server.stop()

    files[0].chmod(0o644)
    serve().stop()
    assert keys() == [token, chat_key]
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 2
    assert all(str(file) in notices(server) for file in files)
    for key in (token, chat_key):
        assert (key in notices(server) + caplog.text, stored().count(key.encode())) == (False, 1)
    assert Client(serve(serve={"token": "now-given"}).address, token).chat("Hi").status == 401


def nested(depth):
    """A request that is so deep in all."""
    metadata = '{"a":' * (depth - 1) + "0" + "}" * (depth - 1)
    return f'{{"model": "m", "metadata": {metadata}, "messages": {json.dumps(HI["messages"])}}}'.encode()


def test_a_request_is_recorded_or_else_refused_at_the_stated_depth(serve, upstream):
    server = serve()
    for path, depth in product([*MODEL_PATHS, "feedback", "admin/approve"], (101, 900, 5000)):
        answer = server.call(f"/v1/{path}", nested(depth))
        assert (answer.status, b"more than 100 levels deep" in answer.data) == (400, True), path
    assert not upstream.bodies
    assert server.rate(server.call(CHAT, nested(100)).json["id"], 0).status == 200
    assert server.step()["samples"] == 1


def test_an_episodes_endpoint_refuses_at_the_same_depth(upstream, run):
    async def answers():
        connection = Connection(LLMClientConfig(**upstream.client("m")), "key")
        async with open_endpoint(None, 1, connection) as endpoint:
            call = Client(endpoint.url.removesuffix("/v1"), endpoint.key).call
            return [await asyncio.to_thread(call, f"/v1/{path}", nested(900)) for path in MODEL_PATHS]

    assert {(each.status, b"than 100 levels" in each.data) for each in run(answers())} == {(400, True)}


def test_a_restart_from_the_directory_does_not_drop_the_token(serve, monkeypatch):
    monkeypatch.delenv("CLAWLOOP_TOKEN", raising=False)
    serve(serve={"token": "written-out"}).stop()
    token = load_live_config(Path("live")).serve.token
    with pytest.raises(ConfigError, match="export CLAWLOOP_TOKEN"):
        reveal(token, "serve.token")


def test_web_pages_are_refused(serve, upstream):
    server = serve()
    foreign = [
        {"Origin": "https://example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": f"example.com:{server.port}", "Origin": f"http://example.com:{server.port}"},
        {"Host": "127.0.0.1.example.com"},
        {"Sec-Fetch-Site": "cross-site"},
    ]
    for headers in foreign:
        assert {server.call(path, HI, headers).status for path in (CHAT, "/v1/admin/train_step")} == {403}
    assert not upstream.bodies
    assert server.call(CHAT, HI, {"Host": f"localhost:{server.port}"}).status == 200


def test_bad_bodies_are_refused_in_openais_shape(serve, upstream):
    server = serve(serve={"max_body_mb": 0.25})
    malformed = [b"", b"{", b"[]", b"\xff", b'{"a": NaN}', b"[" * 100_000, {}, {"messages": []}]
    malformed += [{"messages": [m]} for m in ("Hi", {}, user(1), user([1]), user([{"text": 1}]))]
    malformed += [{"messages": [user("") | {"tool_calls": [{"function": 1}]}]}]
    malformed += [HI | {key: "yes"} for key in ("stream", "tools", "stream_options")]
    big = b" " * 300_000
    answers = [(400, server.call(CHAT, body)) for body in malformed]
    answers += [(413, server.call(CHAT, big)), (405, server.call(CHAT))]
    answers += [(413, server.call(CHAT, gzip.compress(big), {"Content-Encoding": "gzip"}))]
    answers += [(400, server.rate("x", reward)) for reward in (-0.1, 2, "1", True, None)]
    answers += [(400, server.rate(1, 1)), (400, server.rate("x", 1, ["a"])), (404, server.rate("x", 1))]
    for status, answer in answers:
        assert answer.status == status
        assert {"message", "type", "code"} <= answer.json["error"].keys()
    assert not upstream.bodies


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"serve": {"prot": 1}}, "did you mean 'port'"),
        ({"mode": "weight"}, "an API model does not allow"),
        ({"serve": {"port": 8000}}, "this server's own address"),
    ],
)
def test_a_bad_config_is_refused(settings, problem):
    config = {"llm_clients": {"task": {"model": "m", "api_base": "http://localhost:8000/v1"}}, **settings}
    with pytest.raises(ConfigError, match=problem):
        load_live_config(Path(write_config(config)))


@pytest.mark.parametrize("address", ["127.0.0.1:1/v1", "http://127.0.0.1:port", "http://me:pw@127.0.0.1:1"])
def test_a_bad_base_url_is_refused_and_not_shown(address, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", address)
    with pytest.raises(ConfigError, match=r"^OPENAI_BASE_URL: must be an address") as error:
        load_live_config(
            Path(write_config({"llm_clients": {"task": {"model": "m"}, "judge": {"model": "m"}}}))
        )
    assert address not in str(error.value)


def test_a_server_that_cannot_start_says_why(serve, monkeypatch):
    monkeypatch.setenv("BLANK", "")
    with pytest.raises(ConfigError, match=r"serve\.token: is empty"):
        serve(serve={"token": "${oc.env:BLANK}"})
    first = serve()
    with pytest.raises(ConfigError, match="in use by another run"):
        serve()
    with pytest.raises(RunFailed, match=r"set another serve\.port"):
        serve(serve={"port": first.port}, output_dir="other")


def test_a_tilde_that_names_no_user_is_part_of_the_folders_name(serve):
    serve(output_dir="~nobody9")
    assert Path("~nobody9/versions.jsonl").is_file()
