"""The client over the Messages and Responses APIs, against a stand-in."""

import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.agent.playbook import Example, Playbook
from clawloop.agent.policy import Policy
from clawloop.config import llm
from clawloop.config.budget import BudgetConfig
from clawloop.core.errors import EpisodeError
from clawloop.llm.api import reply_in
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.wire.completions import fault_in
from clawloop.wire.responses.upstream import to_completion, to_request
from tests.model_server import refusal

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
MARK = {"cache_control": {"type": "ephemeral"}}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "c2ln"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
CALL = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}


def message(*blocks, stop_reason="end_turn"):
    cache = {"cache_read_input_tokens": 8000, "cache_creation_input_tokens": 1000}
    usage = {"input_tokens": 1000, "output_tokens": 100, **cache}
    content = blocks or [{"type": "text", "text": "Hi"}]
    return web.json_response(
        {"type": "message", "content": content, "stop_reason": stop_reason, "usage": usage}
    )


@pytest.fixture
def anthropic(model_server, monkeypatch):
    """A stand-in at the address of `provider: anthropic`."""
    server = model_server(lambda body: message())
    monkeypatch.setitem(llm.ENDPOINTS, "anthropic", llm.ENDPOINTS["anthropic"]._replace(address=server.url))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant")
    return server


@pytest.fixture
def episode(run):
    """Answers `HELLO`, and any tool call. Gives the last reply, and what was spent."""

    async def episode(policy=None, tools=None, **settings):
        config, ledger = LLMClientConfig(**settings), Ledger(BudgetConfig())
        async with open_clients({"task": config}, ledger) as clients:
            agent = Agent(clients["task"], policy or Policy())
            reply = await agent.chat(HELLO, tools)
            for call in reply.tool_calls:
                result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
                reply = await agent.chat([*HELLO, reply.message, result], tools)
        return reply, ledger.usage

    return lambda *given, **settings: run(episode(*given, **settings))


@pytest.mark.parametrize(
    ("settings", "protocol"),
    [
        ({"provider": "anthropic"}, "messages"),
        ({"provider": "anthropic", "api_base": "http://127.0.0.1:1/v1"}, "chat_completions"),
        ({"provider": "anthropic", "extra_body": {"top_k": 1}}, "chat_completions"),
        ({"provider": "anthropic", "extra_body": {"top_k": 1}, "api": "messages"}, "messages"),
        ({"provider": "anthropic", "api": "chat_completions"}, "chat_completions"),
        ({}, "chat_completions"),
    ],
)
def test_only_a_plain_anthropic_config_changes_protocol_unasked(settings, protocol):
    assert LLMClientConfig(model="m", **settings).protocol == protocol


@pytest.mark.parametrize("prices", [{}, {"input_price": 3, "output_price": 15}])
def test_anthropic_caches_the_shared_prefix_and_is_priced_by_it(anthropic, episode, prices):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    policy = Policy("Be kind.", Playbook(entries=(Example(id="e1", task_id="t", messages=turns),)))
    reply, usage = episode(policy, model="claude-sonnet-4-5", provider="anthropic", **prices)

    (body,), (headers,) = anthropic.bodies, anthropic.headers
    assert (reply.content, anthropic.paths) == ("Hi", ["/v1/messages"])
    assert (headers["x-api-key"], headers["anthropic-version"]) == ("sk-ant", "2023-06-01")
    assert "Authorization" not in headers
    assert body["system"] == [{"type": "text", "text": "Be kind.", **MARK}]
    assert ["cache_control" in turn["content"][-1] for turn in body["messages"]] == [False, True, False]
    assert usage.input_tokens == 10_000
    assert usage.usd == pytest.approx((1000 * 3 + 8000 * 0.3 + 1000 * 3.75 + 100 * 15) / 1e6)


def test_signed_thinking_goes_back_and_extra_fields_are_the_servers_own(anthropic, episode):
    call = {"type": "tool_use", "id": "c1", "name": "f", "input": {}}
    queue = [message(THOUGHT, call, stop_reason="tool_use"), message()]
    anthropic.respond = lambda body: queue.pop(0)
    extra = {"thinking": {"type": "enabled", "budget_tokens": 2000}, "tool_choice": {"type": "auto"}}
    episode(None, TOOLS, model="m", provider="anthropic", api="messages", extra_body=extra)
    assert anthropic.bodies[1]["messages"][1]["content"] == [THOUGHT, call]
    assert anthropic.bodies[1].items() >= extra.items()


def test_the_default_length_limit_gives_way_to_the_models(anthropic, episode):
    said = "max_tokens: 16384 > 4096, which is the maximum allowed number of output tokens"
    anthropic.respond = lambda body: refusal(400, said) if body["max_tokens"] > 4096 else message()
    assert episode(model="m", provider="anthropic")[0].content == "Hi"
    with pytest.raises(EpisodeError, match="the maximum allowed"):
        episode(model="m", provider="anthropic", max_tokens=5000)


def response(*output, **fields):
    usage = {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 5}}
    return {"status": "completed", "output": output, "usage": usage, "error": None} | fields


def test_responses_carry_tools_and_reasoning_without_storing_them(model_server, episode):
    answer = {"type": "message", "content": [{"type": "output_text", "text": "Seven"}]}
    queue = [response(REASONING, CALL), response(answer)]
    server = model_server(lambda body: web.json_response(queue.pop(0)))
    settings = server.client(api="responses", max_tokens=50, extra_body={"reasoning_effort": "high"})
    reply, usage = episode(None, TOOLS, **settings)

    assert (reply.content, reply.cached_tokens, usage.tokens) == ("Seven", 5, 26)
    assert server.paths == ["/v1/responses"] * 2
    assert server.bodies[1] == {
        "model": "scripted",
        "max_output_tokens": 50,
        "reasoning": {"effort": "high"},
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}],
        "input": [*HELLO, REASONING, CALL, {"type": "function_call_output", "call_id": "c1", "output": "7"}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


def test_a_response_that_did_not_end_is_cut_off_or_a_failure():
    cut_off = response(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    assert reply_in(to_completion(cut_off)).finish_reason == "length"
    for failed in (response(CALL, status="cancelled"), response(status="failed", error={"message": "No"})):
        assert fault_in(to_completion(failed))


def test_images_and_formats_are_translated_for_responses_and_the_rest_refused_by_name():
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}}
    sent = to_request({"messages": [image], "response_format": format})
    assert sent["input"][0]["content"] == [{"type": "input_image", "image_url": "data:,", "detail": "auto"}]
    assert sent["text"] == {"format": {"type": "json_schema", "name": "n", "schema": {}}}
    with pytest.raises(EpisodeError, match="stop has no equivalent"):
        to_request({"messages": HELLO, "stop": "END"})
