"""The Messages and Responses APIs over real sockets: passed through, translated, refused and failing."""

import asyncio
import json

import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.llm.connection import Connection
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.proxy.episode import open_endpoint
from tests.model_server import refusal
from tests.proxy import stand_ins
from tests.proxy.stand_ins import APIS, CITIES, MODELS, SCHEMA, THOUGHT, typed
from tests.serve.live import RULE, Client, chunk, sse, turns, user, world

RULES = "Follow these rules:\n- Be brief."
MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
MESSAGES = {
    "model": "claude",
    "max_tokens": 99,
    "system": [{"type": "text", "text": "Help.", **MARKER}],
    "messages": [user([{"type": "text", "text": "Weather?", **MARKER}])],
    "tools": [
        {"name": "weather", "input_schema": SCHEMA, **MARKER},
        {"type": "web_search_1", "name": "search"},
    ],
    "container": "c-1",
}
RESPONSES = {
    "model": "gpt",
    "instructions": "Help.",
    "input": [{"type": "item_reference", "id": "x"}, user("Weather?")],
    "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}, {"type": "web_search"}],
    "conversation": "conv_1",
}
OWN = {
    "messages": (MESSAGES, {"system": [*MESSAGES["system"], {"type": "text", "text": RULES}]}),
    "responses": (RESPONSES, {"instructions": f"Help.\n\n{RULES}"}),
}
"""Requests that no other API could carry, and what the playbook changes in them."""
HI = {"messages": {"messages": [user("Hi")], "max_tokens": 9}, "responses": {"input": "Hi"}}


def events_of(answer):
    """Each event's data, once its name is known to be its type."""
    blocks = [block.split("\n") for block in answer.data.decode().split("\n\n") if block]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


@pytest.mark.parametrize("api", OWN)
def test_an_upstream_that_speaks_the_clients_api_gets_only_the_policy_added(proxy, api, monkeypatch):
    monkeypatch.setattr(stand_ins, "_numbers", iter([1, 1, 2, 2, 2]))
    server, (body, changes) = proxy(api), OWN[api]
    direct = Client(server.upstream.url.removesuffix("/v1"))
    for fields in (body, body | {"stream": True}):
        expected = direct.call(f"/v1/{api}", fields)
        answer = server.call(f"/v1/{api}", fields, {"anthropic-beta": "new", "x-api-key": "the-agents-key"})
        assert (answer.data == expected.data) if "stream" in fields else (answer.json == expected.json)
        assert server.upstream.bodies[-1] == fields | changes
    assert server.upstream.headers[-1]["anthropic-beta"] == "new"
    assert "the-agents-key" not in str(dict(server.upstream.headers[-1]))

    first = events_of(server.call(f"/v1/{api}", body | {"stream": True}))[0]  # with an id that was used
    ids = [turn["id"] for turn in turns()]
    assert (ids[0][-2:], ids[1][-2:], ids[2]) == (
        "_1",
        "_2",
        (first.get("message") or first["response"])["id"],
    )
    assert [server.rate(id, 1).status for id in ids] == [200] * 3


@pytest.mark.parametrize("api", OWN)
def test_an_episodes_request_is_untranslated_too_but_for_what_the_config_sets(model_server, api):
    upstream, (body, _) = model_server(MODELS[api]), OWN[api]
    config = LLMClientConfig(**upstream.client("real", api=api, temperature=0.5, max_tokens=7))

    async def main():
        async with open_clients({"task": config}, Ledger(BudgetConfig())) as clients:
            agent = Agent(clients["task"], Policy())
            async with open_endpoint(agent, 9, Connection(config, "")) as endpoint:
                headers = {"x-api-key": endpoint.key, "anthropic-beta": "new"}
                call = Client(endpoint.url.removesuffix("/v1")).call
                return agent, await asyncio.to_thread(call, f"/v1/{api}", body | {"stream": True}, headers)

    agent, answer = asyncio.run(main())
    limit = "max_tokens" if api == "messages" else "max_output_tokens"
    assert upstream.bodies == [body | {"model": "real", "temperature": 0.5, limit: 7}]
    assert upstream.headers[0]["anthropic-beta"] == "new"
    assert [message["role"] for message in agent.messages] == ["system", "user", "assistant"]
    assert agent.spent.usage.input_tokens == 10
    events = events_of(answer)
    assert events[-1]["type"] == ("message_stop" if api == "messages" else "response.completed")
    assert api != "messages" or {"type": "signature_delta", "signature": "signed"} in [
        e.get("delta") for e in events
    ]


def test_what_cannot_be_translated_is_refused_by_name(proxy):
    server = proxy("chat_completions")
    refusals = {api: server.call(f"/v1/{api}", body) for api, (body, _) in OWN.items()}
    assert [answer.status for answer in refusals.values()] == [400, 400]
    assert refusals["messages"].json["type"] == "error"
    said = {api: answer.json["error"]["message"] for api, answer in refusals.items()}
    assert said["messages"].startswith(
        "the field container, a tool of type web_search_1 cannot be translated"
    )
    assert said["responses"].startswith(
        "the field conversation, an input item of type item_reference, a tool of"
    )
    assert (server.upstream.bodies, turns()) == ([], [])


def test_a_chat_client_streams_from_a_messages_upstream(proxy):
    server = proxy("messages")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    *chunks, usage, done = server.chat(
        "Hi", tools=tools, stream=True, stream_options={"include_usage": True}
    ).events
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
    arguments = "".join(call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", ()))
    assert arguments == "".join(json.dumps({"city": city}) for city in CITIES)
    assert (chunks[-1]["choices"][0]["finish_reason"], usage["usage"]["total_tokens"], done) == (
        "tool_calls",
        15,
        "[DONE]",
    )
    assert server.upstream.headers[0]["x-api-key"] == "the-upstream-key"
    refused = server.chat("Hi", logprobs=True)
    assert (refused.status, refused.json["error"]["message"].split()[0]) == (400, "logprobs")


def test_previous_response_id_brings_the_history_but_not_its_instructions_even_after_a_restart(proxy):
    server = proxy("chat_completions")

    def ask(text, previous=None, **fields):
        return server.call("/v1/responses", {"input": text, "previous_response_id": previous, **fields})

    def last_sent():
        return [message["content"] for message in server.upstream.bodies[-1]["messages"]]

    first = ask("My password: hunter2hunter2", instructions="Whisper.").json["id"]
    second = ask("Two", first).json["id"]
    assert last_sent() == [RULES, "My password: hunter2hunter2", "Hello there.", "Two"]
    unknown = ask("Two", "resp_unknown")
    assert (unknown.status, unknown.json["error"]["code"]) == (400, "previous_response_not_found")
    server.stop()
    server = proxy("chat_completions")
    assert ask("Three", second).status == 200
    assert last_sent() == [RULES, "My password: [redacted]", "Hello there.", "Two", "Hello there.", "Three"]
    assert ask("Two", first).status == 200
    assert "Whisper" not in str(last_sent())


@pytest.mark.parametrize("api", APIS)
def test_failures_reach_each_client_in_its_own_shape_and_are_never_rated(proxy, api):
    overflow = {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "prompt is too long: 9"},
    }
    if api != "messages":
        overflow = {"error": {"message": "too many tokens", "code": "context_length_exceeded"}}
    start = {
        "chat_completions": lambda: sse(chunk({"content": "Hel"})),
        "messages": lambda: typed({"type": "message_start", "message": {"id": "msg_1"}}),
        "responses": lambda: typed({"type": "response.created", "response": {"id": "resp_1"}}),
    }[api]
    server = proxy(api)

    def answers(respond, **fields):
        server.upstream.respond = lambda body: respond()
        return [server.call(f"/v1/{client}", HI[client] | fields) for client in HI]

    messages, responses = answers(lambda: web.json_response(overflow, status=400))
    assert messages.json["error"]["message"].startswith("prompt is too long")
    assert responses.json["error"]["code"] == "context_length_exceeded"
    messages, responses = answers(lambda: refusal(429, "slow down, the-upstream-key", Retry_After="7"))
    assert [(a.status, a.headers["Retry-After"]) for a in (messages, responses)] == [(429, "7")] * 2
    assert (messages.json["error"]["type"], b"the-upstream-key" in messages.data) == (
        "rate_limit_error",
        False,
    )
    assert [a.status for a in answers(lambda: web.json_response({"id": "nothing"}))] == [502, 502]
    for broken in (
        start,
        lambda: typed({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}),
    ):
        messages, responses = map(events_of, answers(broken, stream=True))
        assert messages[-1]["type"] == "error"
        assert [event["type"] for event in responses[-2:]] == ["error", "response.failed"]
    assert {server.rate(turn["id"], 1).status for turn in turns()} == {409}


def test_a_paused_turn_passes_through_but_is_no_reply_to_learn_from(proxy):
    server = proxy("messages", lambda body: stand_ins.messages(body, "pause_turn"))
    assert server.call("/v1/messages", HI["messages"]).json["stop_reason"] == "pause_turn"
    *_, delta, stop = events_of(server.call("/v1/messages", HI["messages"] | {"stream": True}))
    assert (delta["delta"]["stop_reason"], stop["type"]) == ("pause_turn", "message_stop")
    assert [turn["reply"] for turn in turns()] == [None, None]


def test_token_counts_include_the_policy_and_like_embeddings_are_not_recorded(proxy):
    server = proxy("messages", lambda body: web.json_response({"input_tokens": 42}))
    assert server.call("/v1/messages/count_tokens", MESSAGES).json == {"input_tokens": 42}
    assert server.call("/v1/embeddings", {"input": "Hi"}).json == {"input_tokens": 42}
    assert server.upstream.paths == ["/v1/messages/count_tokens", "/v1/embeddings"]
    assert server.upstream.bodies == [MESSAGES | OWN["messages"][1], {"input": "Hi"}]
    server.stop()
    server = proxy("chat_completions")
    estimate = server.call("/v1/messages/count_tokens", {"messages": [user("word " * 800)]}).json
    assert 1010 < estimate["input_tokens"] < 1040
    assert (server.upstream.bodies, turns()) == ([], [])


def test_a_passed_through_history_that_holds_a_secret_is_still_one_conversation(proxy):
    server, fields = proxy("responses"), {"stream": True}
    for text in ("My password: hunter2hunter2", "Two"):
        last = events_of(server.call("/v1/responses", {"input": text, **fields}))[-1]
        fields["previous_response_id"] = last["response"]["id"]
    assert server.upstream.bodies[-1]["input"] == "Two"
    assert [turn["conversation"] for turn in turns()] == [1, 1]


@pytest.mark.slow
def test_a_rule_is_learned_from_messages_traffic_and_then_served(proxy):
    def respond(body):
        if body["model"] != "m":
            return world(body)
        said = "Hi. Regards." if RULE in str(body["system"]) else "Hi."
        return web.json_response(
            {"id": "msg_1", "content": [{"type": "text", "text": said}], "stop_reason": "end_turn"}
        )

    def ask(text):
        fields = {"model": "m", "messages": [user(text)], "thinking": {"type": "adaptive"}}
        return server.call("/v1/messages", MESSAGES | fields).json

    server = proxy("messages", respond)
    for n in range(8):
        server.rate(ask(f"Question {n}")["id"], 0, "Sign off, please.")
    assert server.step()["edits_kept"] >= 1
    assert ask("Another")["content"][0]["text"] == "Hi. Regards."


def test_openais_own_address_is_known_to_speak_responses_too():
    assert LLMClientConfig(model="m").protocols == ("chat_completions", "responses")
    for own in ({"api": "chat_completions"}, {"api_base": "http://127.0.0.1:1/v1"}, {"provider": "gemini"}):
        assert LLMClientConfig(model="m", **own).protocols == ("chat_completions",)
