import asyncio
import time

import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.config.budget import BudgetConfig
from clawloop.core.errors import BudgetExhausted, ConfigError, EpisodeError, RunFailed
from clawloop.llm import retry
from clawloop.llm.connection import find_key
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from tests.model_server import DROP_CONNECTION, completion, refusal

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.002)


def ask(server, count=1, ledger=None, **settings):
    async def main():
        config = LLMClientConfig(**server.client(**settings))
        async with open_clients({"task": config}, ledger or Ledger(BudgetConfig())) as clients:
            return await asyncio.gather(
                *(clients["task"].chat(HELLO) for _ in range(count)), return_exceptions=True
            )

    replies = asyncio.run(main())
    return replies[0] if count == 1 else replies


def in_turn(*replies):
    queue = list(replies)
    return lambda body: queue.pop(0)


def test_every_passing_fault_is_retried_and_counted(model_server):
    faults = [
        refusal(500),
        refusal(429),
        DROP_CONNECTION,
        web.Response(text="<html>"),
        web.json_response({"choices": []}),
    ]
    server, ledger = model_server(in_turn(*faults, "Hi")), Ledger(BudgetConfig())
    assert ask(server, ledger=ledger, input_price=2, output_price=10).content == "Hi"
    assert (ledger.usage.calls, ledger.usage.input_tokens, ledger.usage.output_tokens) == (6, 10, 5)
    assert ledger.usage.usd == pytest.approx(70e-6)


@pytest.mark.slow
def test_retries_are_bounded_and_a_time_out_is_one_of_them(model_server):
    server = model_server(lambda body: asyncio.sleep(60) if body["messages"] == HELLO else "Up")
    error = ask(server, timeout=0.4, max_retries=1)
    assert isinstance(error, EpisodeError)
    assert "no reply in 0.4 s" in str(error)
    assert sum(body["messages"] == HELLO for body in server.bodies) == 2


@pytest.mark.parametrize("status", [500, 429])
def test_a_server_that_fails_every_request_fails_the_run_after_one_shared_check(model_server, status):
    server = model_server(lambda body: refusal(status))
    errors = ask(server, count=8, max_retries=0)
    assert all(isinstance(error, RunFailed) for error in errors)
    assert len(server.bodies) < 8 * 3


def test_a_refusal_that_quotes_the_prompt_changes_nothing(model_server):
    server = model_server(lambda body: refusal(400, "Flagged: 'My credit balance? The temperature?'"))
    assert type(ask(server, temperature=0)) is EpisodeError
    assert len(server.bodies) == 1


def test_retry_after_is_waited_out(model_server):
    times = []

    def respond(body):
        times.append(time.monotonic())
        return refusal(429, Retry_After="0.3") if len(times) == 1 else "Hi"

    assert ask(model_server(respond)).content == "Hi"
    assert times[1] - times[0] >= 0.3


def test_retry_after_may_be_a_date_or_nonsense():
    assert retry.parse_retry_after("Wed, 21 Oct 2015 07:28:00 GMT") == 0
    assert retry.parse_retry_after("soon") is None


@pytest.mark.slow
def test_concurrency_backs_off_under_rate_limits(model_server):
    async def respond(body):
        if server.in_flight > 4:
            return refusal(429)
        await asyncio.sleep(0.02)
        return "Hi"

    server = model_server(respond)
    assert [reply.content for reply in ask(server, count=60, max_retries=8)] == ["Hi"] * 60
    assert len(server.bodies) < 180


@pytest.mark.slow
def test_a_limit_on_the_rate_is_waited_out_by_all(model_server):
    answered = [0.0]

    def respond(body):
        if time.monotonic() - answered[-1] < 0.02:
            return refusal(429, Retry_After="0.02")
        answered.append(time.monotonic())
        return "Hi"

    assert [reply.content for reply in ask(model_server(respond), count=24, max_retries=10)] == ["Hi"] * 24


@pytest.mark.parametrize(
    ("status", "message", "kind", "remedy"),
    [
        (401, "Incorrect key sk-SECRET", RunFailed, "api_key"),
        (400, "API key not valid", RunFailed, "api_key"),
        (404, "no such thing", RunFailed, "llm_clients.task.model"),
        (400, "The model `x` does not exist", RunFailed, "llm_clients.task.model"),
        (429, "insufficient_quota", RunFailed, "credit"),
        (400, "too long", EpisodeError, "too long"),
    ],
)
def test_a_lasting_refusal_is_named_and_not_retried(model_server, status, message, kind, remedy):
    server = model_server(lambda body: refusal(status, message))
    error = ask(server, api_key="sk-SECRET")
    assert type(error) is kind
    assert remedy in str(error)
    assert "SECRET" not in str(error)
    assert len(server.bodies) == 1


def test_a_refusal_that_quotes_the_request_shows_none_of_its_keys(model_server, monkeypatch):
    monkeypatch.setenv("K", "SECRET-1")
    server = model_server(lambda body: refusal(422, str(body)))
    error = ask(server, extra_body={"search": {"service_key": "${oc.env:K}", "api_keys": ["SECRET-2"]}})
    assert server.bodies[0]["search"] == {"service_key": "SECRET-1", "api_keys": ["SECRET-2"]}
    assert "{'service_key': '[key]', 'api_keys': ['[key]']}" in str(error)


@pytest.mark.parametrize("address", ["{host}", "http://me:SECRET@{host}"])
def test_an_address_from_the_environment_is_checked_like_an_api_base(model_server, monkeypatch, address):
    server = model_server(str)
    monkeypatch.setenv("OPENAI_BASE_URL", address.format(host=server.url.removeprefix("http://")))
    with pytest.raises(ConfigError, match=r"^OPENAI_BASE_URL: must") as refused:
        ask(server, api_base=None, api_key="k")
    assert "SECRET" not in str(refused.value)


def test_a_dead_server_fails_the_run(model_server):
    server = model_server(str)
    server.stop()
    error = ask(server, ledger=(ledger := Ledger(BudgetConfig())))
    assert isinstance(error, RunFailed)
    assert ledger.usage.calls == 0
    assert f"{server.url} cannot be reached (Connection refused)" in str(error)


def test_refused_parameters_are_readjusted(model_server):
    def respond(body):
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal(400, "'temperature' does not support 0.2") if "temperature" in body else "Hi"

    server = model_server(respond)
    replies = ask(server, count=3, temperature=0.2, max_tokens=9, max_retries=0, extra_body={"top_k": 3})
    assert [reply.content for reply in replies] == ["Hi"] * 3
    assert server.bodies[-1] == {
        "model": "scripted",
        "messages": HELLO,
        "max_completion_tokens": 9,
        "top_k": 3,
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, ""),
        ("<think>hm</think>\n4", "4"),
        ("hm</think>4", "4"),
        ("<think>never closed", ""),
        ([{"type": "text", "text": "4"}], "4"),
        ([{"type": "text", "text": ""}], ""),
        ([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "4"}], "4"),
        ("\ud83d4", "?4"),
    ],
)
def test_content_is_always_the_answer_as_text(model_server, content, expected):
    assert ask(model_server(lambda body: {"content": content})).content == expected


def test_malformed_tool_arguments_are_the_models_failure_not_an_error(model_server):
    calls = [
        {"id": "a", "function": {"name": "f", "arguments": '{"x":'}},
        {"function": {"name": "g", "arguments": {"x": 1}}},
    ]
    reply = ask(model_server(lambda body: {"content": None, "tool_calls": calls}))
    assert [(call.id, call.name, call.arguments) for call in reply.tool_calls] == [
        ("a", "f", None),
        ("call_1", "g", {"x": 1}),
    ]
    assert reply.finish_reason == "tool_calls"
    assert reply.message["tool_calls"][1]["function"]["arguments"] == '{"x": 1}'


def test_missing_usage_is_estimated_so_that_caps_hold(model_server):
    server = model_server(lambda body: web.json_response(completion("x" * 400) | {"usage": None}))
    ledger = Ledger(BudgetConfig())
    ask(server, ledger=ledger)
    assert 100 <= ledger.usage.output_tokens < 120
    assert ledger.usage.usd is None


def test_max_calls_holds_against_retries_and_requests_in_flight(model_server):
    server = model_server(lambda body: "Hi" if len(server.bodies) == 1 else refusal(500))
    errors = ask(server, count=20, ledger=Ledger(BudgetConfig(max_calls=30)))
    assert len(server.bodies) == 30
    assert sum(isinstance(error, BudgetExhausted) for error in errors) == 19


def test_what_is_meant_for_openai_goes_nowhere_else(model_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "SECRET")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: SECRET")
    monkeypatch.setenv("MINE", "my-key")
    server = model_server(lambda body: "Hi")
    ask(server)
    ask(server, provider="anthropic")
    ask(server, api_key="${oc.env:MINE}")
    assert [headers.get("Authorization") for headers in server.headers] == [None, None, "Bearer my-key"]
    assert "SECRET" not in str([dict(headers) for headers in server.headers])
    assert find_key("task", LLMClientConfig(model="m", provider="anthropic")) == "SECRET"


def test_a_missing_key_names_its_variable():
    with pytest.raises(ConfigError, match="export GEMINI_API_KEY"):
        find_key("task", LLMClientConfig(model="m", provider="gemini"))
    with pytest.raises(ConfigError, match=r"llm_clients\.judge\.api_key: the variable NOT_SET"):
        find_key("judge", LLMClientConfig(model="m", api_key="${oc.env:NOT_SET}"))


def test_a_server_without_the_developer_role_gets_system(model_server):
    server = model_server(
        lambda body: refusal(500, "unknown role") if body["messages"][0]["role"] == "developer" else "Hi"
    )

    async def main():
        config = LLMClientConfig(**server.client(max_retries=0))
        async with open_clients({"task": config}, Ledger(BudgetConfig())) as clients:
            for _ in range(2):
                await clients["task"].chat([{"role": "developer", "content": "Be kind."}, *HELLO])

    asyncio.run(main())
    assert [body["messages"][0]["role"] for body in server.bodies] == ["developer", "system", "system"]


@pytest.mark.parametrize("error", ["upstream failed", {"code": "busy"}, {"code": 503}])
def test_an_error_beside_a_reply_is_retried(model_server, error):
    server = model_server(in_turn(web.json_response(completion({"content": ""}) | {"error": error}), "Hi"))
    assert ask(server).content == "Hi"


def test_openai_gets_the_headers_that_its_sdk_takes_from_the_environment(model_server, monkeypatch):
    server = model_server(lambda body: "Hi")
    monkeypatch.setenv("OPENAI_BASE_URL", server.client()["api_base"])
    monkeypatch.setenv("OPENAI_API_KEY", "my-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "org")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: a:b\nno header")
    ask(server, api_base=None)
    names = "Authorization", "OpenAI-Organization", "OpenAI-Project", "X-Gateway"
    assert [server.headers[0].get(name) for name in names] == ["Bearer my-key", "org", "project", "a:b"]
