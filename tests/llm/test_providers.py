"""Replies and refusals in the shapes that providers document, or that their users report."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.config.budget import BudgetConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted, EpisodeError, RunFailed
from clawloop.llm import retry
from clawloop.llm.api import reply_in
from clawloop.llm.connection import error_message, find_key
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.llm.protocol import ContextTooLong, RateLimited
from clawloop.llm.refusals import Refusal
from clawloop.wire.completions import fault_in
from tests.model_server import DROP_CONNECTION, completion, refusal

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
PRICES = {"input_price": 1, "output_price": 10}


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.002)
    monkeypatch.setattr(retry, "MAX_DELAY", 0.004)


@pytest.fixture
def ledger():
    return Ledger(BudgetConfig())


@pytest.fixture
def using(run, ledger):
    """`using(server, work)` awaits `work(client)`, and gives its result or its error."""

    def using(server, work=lambda client: client.chat(HELLO), **settings):
        async def main():
            async with open_clients(
                {"task": LLMClientConfig(**server.client(**settings))}, ledger
            ) as clients:
                return (await asyncio.gather(work(clients["task"]), return_exceptions=True))[0]

        return run(main())

    return using


def choosing(**choice):
    return {"choices": [{"index": 0, **choice}]}


def answering(body, status=200):
    return lambda request: web.json_response(body, status=status)


FAILURES = [
    choosing(message={"content": "bill"}, finish_reason="stop", error={"code": 502}),
    choosing(message={"content": ""}, finish_reason="stop") | {"error": "upstream failed"},
    *(
        completion("bill", reason)
        for reason in ("abort", "network_error", "insufficient_system_resource", "error", "never_seen")
    ),
    choosing(message={"content": "bill"}, finish_reason="stop", native_finish_reason="network_error"),
    choosing(message={}, finish_reason="stop"),
    choosing(message=None, finish_reason="stop"),
    choosing(message={"content": None}),
    choosing(message={"content": "", "reasoning_content": "So"}, finish_reason=""),
    completion({"content": None}, "tool_calls"),
]


def test_no_failure_inside_a_200_is_taken_for_a_reply(model_server, using):
    queue = [*map(web.json_response, FAILURES), "billing"]
    assert using(model_server(lambda body: queue.pop(0)), max_retries=len(FAILURES)).content == "billing"
    assert not queue


def test_a_failure_that_lasts_is_an_error_and_its_tokens_are_paid_for(model_server, using, ledger):
    server = model_server(
        lambda body: web.json_response(completion("bill", "abort")) if body["messages"] == HELLO else "Up"
    )
    error = using(server, max_retries=2)
    assert isinstance(error, EpisodeError)
    assert "finish_reason 'abort'" in str(error)
    assert (ledger.usage.calls, ledger.usage.output_tokens) == (4, 20)


@pytest.mark.parametrize(
    ("choice", "content", "reason"),
    [
        *(
            ({"message": {"content": "4"}, "finish_reason": w}, "4", "stop")
            for w in ("eos", "end_turn", "STOP")
        ),
        ({"message": {"content": "4"}}, "4", "stop"),
        ({"message": {"content": None}, "finish_reason": "stop"}, "", "stop"),
        ({"message": {"role": "assistant"}, "finish_reason": "stop"}, "", "stop"),
        ({"message": {"content": "4"}, "finish_reason": "MAX_TOKENS"}, "4", "length"),
        ({"finish_reason": "content_filter: PROHIBITED_CONTENT"}, "", "content_filter"),
        ({"message": {"content": "[THINK]maybe shipping[/THINK]billing"}}, "billing", "stop"),
        ({"message": {"content": "[THINK]maybe"}, "finish_reason": "length"}, "", "length"),
    ],
)
def test_the_models_own_reply_counts_in_any_servers_words(choice, content, reason):
    assert fault_in(body := choosing(**choice)) is None
    assert (reply_in(body).content, reply_in(body).finish_reason) == (content, reason)


def test_a_reached_output_limit_is_a_reply_cut_off_and_is_paid_for(model_server, using, ledger):
    said = "Could not finish the message because max_tokens or model output limit was reached."
    reply = using(model_server(lambda body: refusal(400, said)), max_tokens=64)
    assert (reply.content, reply.finish_reason, ledger.usage.output_tokens) == ("", "length", 64)


@pytest.mark.parametrize(
    ("usage", "settings", "usd"),
    [
        ({"total_tokens": 3000}, PRICES, 0.021),
        ({"total_tokens": 7}, PRICES, 0.002),
        ({"cost": 0.5}, PRICES, 0.5),
        ({"cost": 0.5}, {}, 0.5),
        ({"cost": 0}, PRICES, 0.002),
        ({"cost": -1}, PRICES, 0.002),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, {}, 2.1),
        ({"prompt_cache_hit_tokens": 800}, PRICES | {"cached_input_price": 0.5}, 0.0016),
    ],
)
def test_what_the_server_says_of_the_cost_is_charged(model_server, using, ledger, usage, settings, usd):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    using(model_server(answering(completion("Hi") | {"usage": usage})), **settings)
    assert ledger.usage.usd == pytest.approx(usd)


def test_max_usd_holds_against_hidden_thinking_and_calls_in_flight(model_server, using, ledger):
    usage = {"prompt_tokens": 0, "completion_tokens": 1, "total_tokens": 4000}
    server = model_server(answering(completion("Hi") | {"usage": usage}))
    ledger.budget = BudgetConfig(max_usd=0.25)
    replies = using(server, lambda client: at_once(client, 32), **PRICES)
    assert (len(server.bodies), ledger.usage.usd) == (6, pytest.approx(0.24))
    assert sum(isinstance(reply, BudgetExhausted) for reply in replies) == 26


def test_a_failed_call_holds_no_dollars_back(model_server, using, ledger):
    queue = ["Hi", *(refusal(500) for _ in range(4)), "Hi"]
    ledger.budget = BudgetConfig(max_usd=600e-6)
    replies = using(model_server(lambda body: queue.pop(0)), lambda client: at_once(client, 2), **PRICES)
    assert [reply.content for reply in replies] == ["Hi", "Hi"]


def at_once(client, count):
    return asyncio.gather(*(client.chat(HELLO) for _ in range(count)), return_exceptions=True)


def gemini(code, message, **detail):
    return [{"error": {"code": code, "message": message, "details": [detail]}}]


def behind_openrouter(error):
    return {"error": {"message": "Provider returned error", "metadata": {"raw": json.dumps(error)}}}


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        (gemini(429, "Quota", retryDelay="45s"), {}, 45),
        (behind_openrouter(gemini(429, "Quota", retryDelay="4.5s")), {}, 4.5),
        ({}, {"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"error": {"message": "Please try again in 1m2.5s."}}, {}, 62.5),
        ({"error": {"message": "Please try again in 20ms."}}, {}, 0.02),
        ({"error": {"message": "Try again in a while."}}, {}, None),
    ],
)
def test_the_wait_is_read_wherever_it_is(body, headers, seconds):
    assert Refusal(429, json.dumps(body).encode(), headers).retry_after == seconds


def test_a_wait_in_the_body_is_kept_and_announced(model_server, using, monkeypatch, caplog):
    monkeypatch.setattr("clawloop.llm.client._LONG_WAIT", 0.1)
    times = []

    def respond(body):
        times.append(time.monotonic())
        return "Hi" if times[1:] else web.json_response(gemini(429, "Quota", retryDelay="0.1s"), status=429)

    assert using(model_server(respond)).content == "Hi"
    assert times[1] - times[0] >= 0.1
    assert "as the task model's server asks" in caplog.text


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (402, "This request would exceed your credits given your current in-flight requests", RateLimited),
        (402, "Insufficient credits", RunFailed),
        (400, "You have reached your specified API usage limits.", RunFailed),
        (429, "You have reached your specified workspace API usage limits.", RunFailed),
        (400, gemini(400, "Please pass a valid API key"), RunFailed),
        (400, gemini(400, "Renew it", reason="API_KEY_INVALID"), RunFailed),
        (400, "Flagged: 'You have reached your specified API usage limits. API key expired'", EpisodeError),
        (400, "This model's maximum context length is 8192 tokens", ContextTooLong),
        (400, {"error": {"message": "Too much", "code": "context_length_exceeded"}}, ContextTooLong),
    ],
)
def test_a_refusal_in_mid_run_ends_as_much_as_it_should(status, body, kind):
    data = json.dumps({"error": {"message": body}} if isinstance(body, str) else body).encode()
    assert type(Refusal(status, data).as_error("refused", "task", has_answered=True)) is kind


@pytest.mark.parametrize(
    "body",
    [
        gemini(400, "The cause"),
        behind_openrouter({"error": {"message": "The cause"}}),
        {"error": {"message": "Provider returned error", "metadata": {"raw": "The cause"}}},
        {"error": "The cause"},
        {"error": "Bad Request", "message": "The cause"},
        {"detail": "The cause"},
    ],
)
def test_the_cause_is_shown_however_it_is_wrapped(body):
    assert error_message(json.dumps(body).encode()) == "The cause"


@pytest.mark.parametrize("fault", [lambda: refusal(503), lambda: DROP_CONNECTION])
def test_an_outage_is_waited_out_once_the_server_has_answered(model_server, using, caplog, fault):
    server = model_server(lambda body: fault() if 1 < len(server.bodies) <= 12 else "Hi")

    async def work(client):
        await client.chat(HELLO)
        return await at_once(client, 4)

    replies = using(server, work, max_retries=1, outage_timeout=60)
    assert [reply.content for reply in replies] == ["Hi"] * 4
    assert caplog.text.count("Waiting up to 60 s (llm_clients.task.outage_timeout)") == 1
    assert "answers again" in caplog.text


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_closed_port_is_an_outage_for_every_role(model_server, run, ledger, caplog, comes_back):
    server = model_server(lambda body: "Hi")
    config = LLMClientConfig(**server.client(max_retries=0, outage_timeout=60 if comes_back else 0.05))

    async def main():
        async with open_clients({"task": config, "judge": config}, ledger) as clients:
            await clients["task"].chat(HELLO)
            server.stop()
            asking = at_once(clients["judge"], 1)
            while "Waiting up to" not in caplog.text and not asking.done():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            if comes_back:
                model_server(lambda body: "Back", server.port)
            return (await asking)[0]

    reply = run(main())
    assert reply.content == "Back" if comes_back else isinstance(reply, RunFailed)


def test_a_server_that_never_answered_is_not_waited_for(model_server, using, caplog):
    assert isinstance(
        using(model_server(lambda body: refusal(503)), max_retries=0, outage_timeout=60), RunFailed
    )
    assert "Waiting" not in caplog.text


def test_fewer_retries_mean_no_wait_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 300)
    settings = [{}, {"max_retries": 1}, {"max_retries": 1, "outage_timeout": 9}]
    assert [retry.patience_of(LLMClientConfig(model="m", **each)) for each in settings] == [300, 0, 9]


def two_turns(client):
    async def talk():
        first = await client.chat(HELLO)
        return await client.chat([*HELLO, first.message, *HELLO])

    return talk()


@pytest.mark.parametrize(
    "extra",
    [
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}], "reasoning": "hm"},
        {"reasoning_content": ""},
        {"extra_content": {"google": {"thought_signature": "x"}}},
    ],
)
def test_reasoning_goes_back_in_the_history_but_not_into_examples(model_server, using, extra):
    server = model_server(lambda body: {"content": "Hi", "refusal": None, "annotations": [], **extra})
    using(server, two_turns)
    history, plain = server.bodies[1]["messages"], {"role": "assistant", "content": "Hi"}
    assert history[1] == plain | extra
    assert Episode.model_construct(messages=history).plain_messages() == [*HELLO, plain, *HELLO]


@pytest.mark.parametrize(
    ("sent", "wants_it", "said"),
    [
        ({"reasoning_content": "hm"}, False, "property 'reasoning_content' is unsupported"),
        ({}, True, "The `reasoning_content` in the thinking mode must be passed back to the API."),
    ],
)
def test_a_history_is_fitted_to_what_the_server_wants(model_server, using, sent, wants_it, said):
    def respond(body):
        fits = all(("reasoning_content" in m) == wants_it for m in body["messages"][1:2])
        return {"content": "Hi", **sent} if fits else refusal(400, said)

    assert using(model_server(respond), two_turns).content == "Hi"


def test_tools_that_need_reasoning_off_get_that_unless_it_was_asked_for(model_server, using, caplog):
    said = "Function tools with reasoning_effort are not supported for gpt-5.6 in /v1/chat/completions."
    server = model_server(lambda body: "Hi" if body.get("reasoning_effort") == "none" else refusal(400, said))
    assert using(server, lambda client: client.chat(HELLO, TOOLS)).content == "Hi"
    assert "only with reasoning_effort none" in caplog.text
    error = using(server, lambda client: client.chat(HELLO, TOOLS), extra_body={"reasoning_effort": "high"})
    assert isinstance(error, RunFailed)
    assert "set llm_clients.task.api to responses" in str(error)


def test_reasoning_without_an_answer_is_an_error_until_the_server_has_given_one(model_server, using):
    thought = {"content": None, "reasoning_content": "billing"}
    queue = [thought, "Hi", thought]

    async def thrice(client):
        return [(await at_once(client, 1))[0] for _ in range(3)]

    first, _, last = using(model_server(lambda body: queue.pop(0)), thrice)
    assert (type(first), "reasoning parser" in str(first), last.content) == (EpisodeError, True, "")


def test_the_reasoning_of_a_server_that_reports_no_usage_is_counted(model_server, using, ledger):
    reply = completion({"content": "Hi", "reasoning_content": "hmm " * 1000}) | {"usage": None}
    using(model_server(answering(reply)))
    assert ledger.usage.output_tokens > 1000


PROSE = "The parcel left our depot on Monday. " * 700  # 6,475 tokens at 4 bytes each


@pytest.mark.parametrize(
    ("prompt", "usage", "is_cut"),
    [
        (PROSE, {"prompt_tokens": 4096}, True),
        (PROSE, {"prompt_tokens": 2500}, True),
        (PROSE, {"prompt_tokens": 100}, True),
        ("包裹已于星期一发出。" * 2500, {"prompt_tokens": 2048}, True),
        (PROSE, {"prompt_tokens": 4500}, False),
        (PROSE, {"prompt_tokens": 6144}, False),
        (PROSE, {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 5500}}, False),
        (PROSE, {"prompt_tokens": 100, "cache_read_input_tokens": 5500}, False),
        (PROSE, {"prompt_tokens": 100, "cache_creation_input_tokens": 5500}, False),
        (PROSE, {"prompt_tokens": 0, "completion_tokens": 0}, False),
        (PROSE, None, False),
        (("total" + " " * 100 + "-" * 100 + "\n") * 150, {"prompt_tokens": 1000}, False),
    ],
    ids=lambda value: value[:5] if isinstance(value, str) else None,
)
def test_a_prompt_that_the_server_cut_is_an_error(model_server, using, ledger, prompt, usage, is_cut):
    server = model_server(answering(completion("Hi") | {"usage": usage}))
    reply = using(server, lambda client: client.chat([{"role": "user", "content": prompt}]))
    assert isinstance(reply, ContextTooLong) == ("OLLAMA_CONTEXT_LENGTH" in str(reply)) == is_cut
    assert (ledger.usage.calls, ledger.usage.input_tokens > 0) == (1, True)


def test_an_azure_address_is_told_its_other_form():
    with pytest.raises(ValueError, match="/openai/v1"):
        LLMClientConfig(model="m", api_base="https://me.example/openai/deployments/m?api-version=2024-10-21")


def test_an_api_base_that_the_environment_names_too_needs_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", address := "http://127.0.0.1:8000/v1")
    assert find_key("task", LLMClientConfig(model="m", api_base=address)) == ""


@pytest.mark.parametrize("prices", [{}, {"input_price": 1, "output_price": 5}])
@pytest.mark.parametrize("api", ["messages", "chat_completions"])
def test_a_write_to_the_hour_long_cache_costs_twice_the_input_price(model_server, using, ledger, api, prices):
    written, by_lifetime = {"cache_creation_input_tokens": 3000}, {"ephemeral_1h_input_tokens": 1000}
    reply = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}
    reply["usage"] = written | {"input_tokens": 0, "output_tokens": 0, "cache_creation": by_lifetime}
    if api == "chat_completions":  # as LiteLLM's gateway reports it
        details = {"prompt_tokens_details": {"cache_creation_token_details": by_lifetime}}
        reply = completion("Hi") | {
            "usage": written | details | {"prompt_tokens": 3000, "completion_tokens": 0}
        }
    using(model_server(answering(reply)), model="claude-haiku-4-5", api=api, **prices)
    assert ledger.usage.usd == pytest.approx((2000 * 1.25 + 1000 * 2) / 1e6)
