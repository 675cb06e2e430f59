import asyncio
import json
from itertools import count

import aiohttp
import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.core.errors import BudgetExhausted
from clawloop.llm.connection import Connection
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.llm.prices import dearest_rates, usd_for
from clawloop.llm.protocol import ContextTooLong, NativeRequest, Reply, Request
from clawloop.llm.sizing import bounds_of
from clawloop.proxy.episode import open_endpoint
from tests.llm.billing import PRICES, Provider
from tests.model_server import refusal
from tests.traced_env import wait_until

HI = Request([{"role": "user", "content": "Hi"}])
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f", "description": "Does a thing. " * 1000}}


def send(server, ledger, calls=1, request=HI, at_once=32, **settings):
    async def main():
        config, slots = LLMClientConfig(**server.client(**PRICES | settings)), asyncio.Semaphore(at_once)
        async with open_clients({"task": config}, ledger) as clients:

            async def one():
                async with slots:
                    return await clients["task"].send(request)

            return await asyncio.gather(*(one() for _ in range(calls)), return_exceptions=True)

    return asyncio.run(main())


def kinds(replies):
    return {reply.finish_reason if isinstance(reply, Reply) else type(reply) for reply in replies}


def test_concurrent_calls_beyond_the_budget_are_never_sent(model_server):
    server = model_server(lambda body: "Hi")
    replies = send(server, Ledger(BudgetConfig(max_calls=3)), 8)
    assert (len(server.bodies), sum(isinstance(reply, BudgetExhausted) for reply in replies)) == (3, 5)


@pytest.mark.parametrize(("name", "cap"), [("usd", 0.25), ("usd", 3), ("tokens", 40_000)])
@pytest.mark.parametrize("long", [3000, 20_000])
def test_replies_that_turn_long_never_pass_a_cap_and_are_never_handed_over_cut(model_server, name, cap, long):
    sent = count()
    provider = Provider(lambda body: 5 if next(sent) < 40 else long, delay=0.002)
    replies = send(model_server(provider), ledger := Ledger(BudgetConfig(**{f"max_{name}": cap})), 200)
    assert cap / 2 < getattr(provider, name) <= cap
    assert getattr(ledger.usage, name) == pytest.approx(getattr(provider, name))
    assert kinds(replies) == {"stop", BudgetExhausted}


@pytest.mark.parametrize(
    ("sent", "settings"),
    [
        (Request([{"role": "user", "content": "𓀀語ก" * 3000}]), {}),
        (Request([{"role": "user", "content": [IMAGE, IMAGE]}]), {}),
        (Request(HI.messages, [TOOL]), {}),
        (Request(HI.messages, options={"n": 8}), {}),
        (Request(HI.messages, options={"max_completion_tokens": 100_000}), {}),
        (HI, {"extra_body": {"n": 4, "max_tokens": 100_000}, "max_tokens": 5}),
        (HI, {"max_tokens": 100_000}),
    ],
)
def test_every_part_of_a_request_is_reserved(model_server, sent, settings):
    provider = Provider(3000, bytes_per_token=1, delay=0.002)
    replies = send(model_server(provider), Ledger(BudgetConfig(max_usd=0.4)), 32, sent, **settings)
    assert provider.usd <= 0.4
    assert kinds(replies) == {"stop", BudgetExhausted}


@pytest.mark.parametrize(("api", "field"), [("messages", "max_tokens"), ("responses", "max_output_tokens")])
def test_a_native_request_is_capped_too(model_server, api, field):
    native = NativeRequest(api, lambda chat: {"messages": chat["messages"], field: 100_000}, {})
    server, sent = model_server(lambda body: refusal(400)), Request(HI.messages, native=native)
    send(server, Ledger(BudgetConfig(max_usd=0.05)), request=sent, api=api)
    assert 4000 < server.bodies[0][field] < 5000


def test_the_dearest_tier_cache_and_service_are_reserved():
    sonnet = LLMClientConfig(model="claude-sonnet-4-5", provider="anthropic")
    assert dearest_rates(sonnet, 1000) == pytest.approx((6e-6, 15e-6))
    assert dearest_rates(sonnet, 300_000) == pytest.approx((12e-6, 22.5e-6))
    assert usd_for(sonnet, 1000, 0, written=1000, for_an_hour=1000) == pytest.approx(0.006)
    priority = LLMClientConfig(model="gpt-6-luna", extra_body={"service_tier": "priority"})
    assert dearest_rates(priority, 1000, bounds_of(HI, priority).service_tier).output == pytest.approx(1e-6)


def test_a_prompt_of_unknown_size_is_reserved_as_the_whole_context():
    pdf = Request([{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}])
    searching = Request(HI.messages, [{"type": "web_search"}])
    assert {bounds_of(each, LLMClientConfig(model="m"), 9000).prompt for each in (pdf, searching)} == {9000}


def test_calls_wait_for_the_reservations_of_others(model_server):
    server = model_server(Provider(delay=0.002))
    assert kinds(send(server, Ledger(BudgetConfig(max_usd=0.01)), 64)) == {"stop"}
    assert len(server.bodies) == 64


@pytest.mark.parametrize("cap", [20, 10_000])
def test_an_ample_budget_keeps_64_in_flight_from_the_first_call(model_server, cap):
    all_in = asyncio.Barrier(64)

    async def once_all_are_in(body):
        await all_in.wait()
        return "Hi"

    server = model_server(once_all_are_in)
    replies = send(server, Ledger(BudgetConfig(max_usd=cap)), 64, at_once=64, timeout=20, max_retries=0)
    assert kinds(replies) == {"stop"}
    assert any("max_tokens" in body for body in server.bodies) == (cap == 20)


def test_a_reply_cut_by_our_cap_is_asked_for_again_and_one_cut_by_the_users_is_not(model_server):
    server = model_server(Provider(30_000))
    assert kinds(send(server, Ledger(BudgetConfig(max_usd=2)))) == {"stop"}
    assert kinds(send(server, Ledger(BudgetConfig(max_usd=2)), max_tokens=50)) == {"length"}
    assert len(server.bodies) == 3


def test_a_cap_above_the_models_own_limit_is_dropped_once(model_server):
    server = model_server(Provider(9000, most=8192, refuses=("max_tokens",)))
    assert kinds(send(server, Ledger(BudgetConfig(max_usd=5)), 4, at_once=1)) == {"length"}
    assert len(server.bodies) == 4 + 2


def test_a_prompt_that_is_too_long_does_not_lift_the_cap(model_server):
    def respond(body):
        return "Hi" if len(server.bodies) > 2 else refusal(400, "This model's maximum context length is 4096")

    server = model_server(respond)
    assert kinds(send(server, Ledger(BudgetConfig(max_usd=5)), 2, at_once=1)) == {ContextTooLong, "stop"}
    assert ["max_tokens" in body for body in server.bodies] == [True, False, True]


def test_anthropics_required_limit_is_raised_for_a_reply_that_needs_more(model_server):
    def respond(body):
        if (limit := body["max_tokens"]) > 32_000:
            return refusal(400, f"max_tokens: {limit} > 32000, which is the maximum allowed")
        reason = "end_turn" if limit >= 20_000 else "max_tokens"
        usage = {"input_tokens": 9, "output_tokens": min(limit, 20_000)}
        return web.json_response({"content": [], "stop_reason": reason, "usage": usage})

    server = model_server(respond)
    assert kinds(send(server, Ledger(BudgetConfig()), 2, at_once=1, api="messages")) == {"stop"}
    assert [body["max_tokens"] for body in server.bodies] == [16_384, 65_536, 32_000, 32_000]


def test_a_program_written_for_another_model_works_with_one_that_reasons(model_server):
    options = {"stop": ["\nQ:"], "temperature": 0, "top_p": 0.9, "max_tokens": 500}
    server = model_server(Provider(text=lambda body: "4\nQ: next", refuses=tuple(options)))
    replies = send(server, Ledger(BudgetConfig()), 8, Request(HI.messages, options=options))
    assert {reply.content for reply in replies} == {"4"}


@pytest.mark.slow
def test_calls_that_time_out_count_as_billed(model_server):
    provider = Provider(3000, delay=60)
    send(model_server(provider), Ledger(BudgetConfig(max_usd=0.1)), 4, timeout=0.1)
    assert 0 < provider.usd <= 0.1


def test_calls_lost_in_a_kill_count_as_billed_after_it(model_server):
    provider, journal = Provider(3000, delay=0.05), []
    server, first, resumed = model_server(provider), *(Ledger(BudgetConfig(max_usd=0.6)) for _ in range(2))
    first.attach([], journal.append)
    send(server, first, 3)
    resumed.attach(
        json.loads(json.dumps([line for line in journal if "calls" in line["usage"]])), journal.append
    )
    provider.delay = 0
    assert kinds(send(server, resumed, 32)) == {"stop", BudgetExhausted}
    assert 0.5 < provider.usd <= 0.6


def test_a_cancelled_call_frees_its_reservation(model_server):
    server = model_server(lambda body: asyncio.sleep(60) if len(server.bodies) == 1 else "Hi")

    async def main():
        config = LLMClientConfig(**server.client(**PRICES))
        async with open_clients({"task": config}, Ledger(BudgetConfig(max_usd=0.2))) as clients:
            first, second = (asyncio.create_task(clients["task"].send(HI)) for _ in range(2))
            await asyncio.to_thread(wait_until, lambda: server.bodies)
            first.cancel()
            return await asyncio.wait_for(second, 20)

    assert asyncio.run(main()).content == "Hi"


@pytest.mark.parametrize(("model", "usd"), [("text-embedding-3-small", 20e-6), ("unlisted", 1000e-6)])
def test_embeddings_through_the_proxy_are_counted_and_capped(model_server, model, usd):
    server = model_server(lambda body: web.json_response({"data": [], "usage": {"prompt_tokens": 1000}}))
    config, ledger = LLMClientConfig(**server.client(**PRICES)), Ledger(BudgetConfig(max_tokens=6500))

    async def main():
        async with open_clients({"task": config}, ledger) as clients, aiohttp.ClientSession() as session:
            agent, body = Agent(clients["task"], Policy()), {"model": model, "input": "word " * 1000}
            async with open_endpoint(agent, 1, Connection(config, "")) as endpoint:
                url, key = f"{endpoint.url}/embeddings", {"Authorization": f"Bearer {endpoint.key}"}
                statuses = [(await session.post(url, json=body, headers=key)).status for _ in range(3)]
                return statuses, agent.spent.usage, type(endpoint.halt.result())

    assert asyncio.run(main()) == ([200, 200, 400], ledger.usage, BudgetExhausted)
    assert (ledger.usage.calls, ledger.usage.tokens, ledger.usage.usd) == (2, 2000, pytest.approx(2 * usd))
