"""Each client's API before each provider's demands, through `serve` and through an episode's endpoint."""

import asyncio
import json
import threading
from contextlib import ExitStack, closing

import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.llm.connection import Connection
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.proxy.episode import open_endpoint
from tests.model_server import refusal
from tests.proxy import providers, stand_ins
from tests.proxy.providers import MOST, REASONING, SIGNED
from tests.proxy.stand_ins import SCHEMA
from tests.proxy.test_protocols import events_of
from tests.serve.live import DONE, RULE, Client, chunk, sse, turns, user, world

CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ASKING = {
    "messages": {
        "max_tokens": 99,
        "messages": [user("Hi")],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    },
    "responses": {
        "input": [user("Hi")],
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    },
}


@pytest.fixture(params=["serve", "episode"])
def door(request, proxy, model_server):
    """`door(api, respond)` gives a client of either server, with the stand-in as its `upstream`."""

    def episode(api, respond, **budget):
        upstream, loop = model_server(respond), asyncio.new_event_loop()
        config = LLMClientConfig(**upstream.client(api=api, max_retries=0))

        async def lifetime():
            async with (
                open_clients({"task": config}, Ledger(BudgetConfig(**budget))) as clients,
                open_endpoint(Agent(clients["task"], Policy()), 9, Connection(config, "")) as endpoint,
            ):
                yield Client(endpoint.url.removesuffix("/v1"), endpoint.key)

        client = loop.run_until_complete(anext(running := lifetime()))
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(loop.close)
        stack.callback(lambda: loop.run_until_complete(anext(running, None)))
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        client.upstream = upstream
        return client

    with ExitStack() as stack:
        yield episode if request.param == "episode" else lambda api, respond, **budget: proxy(api, respond)


def output_of(server, api, body):
    """The blocks or items of a reply, put together from its events if it is streamed."""
    answer = server.call(f"/v1/{api}", body)
    assert answer.status == 200, answer.data
    if not body.get("stream"):
        return answer.json["content" if api == "messages" else "output"]
    events = events_of(answer)
    if api == "responses":
        return [event["item"] for event in events if event["type"] == "response.output_item.done"]
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in events:
        for name, piece in event["delta"].items() if event["type"] == "content_block_delta" else ():
            if name != "type":
                blocks[event["index"]][name] = blocks[event["index"]].get(name, "") + piece
    for block in blocks:
        block |= {"input": json.loads(block.pop("partial_json"))} if "partial_json" in block else {}
    return blocks


def answered(api, body, output):
    """The request that follows a reply's calls."""
    if api == "responses":
        calls = [item["call_id"] for item in output if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": id, "output": "cold"} for id in calls]
        return body | {"input": [*body["input"], *output, *results]}
    calls = [block["id"] for block in output if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "cold"} for id in calls]
    return body | {"messages": [*body["messages"], {"role": "assistant", "content": output}, user(results)]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ASKING)
def test_geminis_signature_comes_back_from_a_client_that_keeps_only_the_calls(door, api, stream):
    server, body = door("chat_completions", providers.gemini), ASKING[api] | {"stream": stream}
    calls = [each for each in output_of(server, api, body) if each.get("name")]
    output_of(server, api, answered(api, body, calls))
    *_, reply, first, second = server.upstream.bodies[1]["messages"]
    assert [call.get("extra_content") for call in reply["tool_calls"]] == [SIGNED["extra_content"], None]
    assert [call["id"] for call in reply["tool_calls"]] == ["call_0", "call_1"]
    assert [first["tool_call_id"], second["tool_call_id"], len(server.upstream.bodies)] == [
        "call_0",
        "call_1",
        2,
    ]


def test_a_call_that_gemini_did_not_sign_gets_its_placeholder(door):
    server = door("chat_completions", providers.gemini)
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [
        "Hi",
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "7"},
    ]
    assert [server.chat(*history).status, server.chat(*history).status] == [200, 200]
    assert ["skip_thought_signature_validator" in str(b) for b in server.upstream.bodies] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("api", ASKING)
def test_openrouters_streamed_reasoning_comes_back_whole(proxy, api):
    thought, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}
    call = {"index": 0, "id": "c", "function": {"name": "weather", "arguments": "{}"}}
    deltas = [
        {"reasoning": "H", "reasoning_details": [thought | {"text": "H"}]},
        {"reasoning": "m", "reasoning_details": [thought | {"text": "m", "signature": "s"}]},
        {"tool_calls": [call]},
        {"reasoning_details": [sealed]},
    ]
    server = proxy("chat_completions", lambda body: sse(*map(chunk, deltas), chunk(None, "tool_calls"), DONE))
    body = ASKING[api] | {"stream": True}
    output_of(server, api, answered(api, body, output_of(server, api, body)))
    details = server.upstream.bodies[1]["messages"][-2]["reasoning_details"]
    assert details == [thought | {"text": "Hm", "signature": "s"}, sealed]


@pytest.mark.parametrize("api", ASKING)
def test_thinking_from_before_the_prompt_changed_is_dropped_once_and_later_thinking_is_kept(door, api):
    server, body = door("messages", providers.claude), ASKING[api]
    body = answered(api, body, output_of(server, api, body))
    body |= {"system" if api == "messages" else "instructions": "Another prompt."}
    output = output_of(server, api, body)
    if api == "messages":
        body["messages"] += [{"role": "assistant", "content": output}, user("More")]
    else:
        body["input"] += [*output, user("More")]
    output_of(server, api, body)
    assert [json.dumps(sent).count('"signature"') for sent in server.upstream.bodies] == [0, 1, 0, 1]


def test_reasoning_that_openai_cannot_decrypt_is_dropped(door):
    def respond(body):
        error = {
            "message": "The encrypted content could not be verified.",
            "code": "invalid_encrypted_content",
        }
        return (
            web.json_response({"error": error}, status=400)
            if REASONING in body["input"]
            else providers.gpt(body)
        )

    server = door("responses", respond)
    output_of(server, "responses", {"input": [user("Hi"), REASONING, {"role": "assistant", "content": "Ho"}]})
    assert len(server.upstream.bodies) == 2


def test_nearest_examples_and_later_system_messages_leave_signed_thinking_valid(model_server, run):
    upstream = model_server(providers.claude)
    known = [
        KnownAnswer(task_id=text, cluster=n, messages=[user(text), {"role": "assistant", "content": str(n)}])
        for n, text in enumerate(["weather today", "refund my broken parcel"])
    ]

    async def main():
        config = LLMClientConfig(**upstream.client(api="messages"))
        async with open_clients({"task": config}, Ledger(BudgetConfig())) as clients:
            agent = Agent(clients["task"], Policy(nearest=NearestExamples(k=1, examples=tuple(known))))
            reply = await agent.chat([user("weather")])
            later = [user("refund my broken parcel, refund it"), {"role": "system", "content": "It is late."}]
            await agent.chat([user("weather"), reply.message, *later])

    run(main())
    assert [body["messages"][0]["content"][0]["text"] for body in upstream.bodies] == ["weather today"] * 2
    assert all(text in json.dumps(upstream.bodies[1]["messages"]) for text in ('"signature"', "It is late."))


@pytest.mark.slow
def test_an_edit_is_learned_from_turns_that_follow_signed_thinking(proxy):
    def respond(body):
        if body["model"] != "m":
            return world(body)
        reply = providers.claude(body, ("Hi. Regards." if RULE in str(body["system"]) else "Hi.", []))
        statuses.append(reply.status)
        return reply

    server, statuses = proxy("messages", respond), []
    for n in range(8):
        body = {"model": "m", "max_tokens": 99, "messages": [user(f"Question {n}")]}
        body["messages"] += [
            {"role": "assistant", "content": output_of(server, "messages", body)},
            user("So?"),
        ]
        server.rate(server.call("/v1/messages", body).json["id"], 0, "Sign off, please.")
    assert (server.step()["edits_kept"], set(statuses)) == (1, {200})


def test_what_claude_code_sends_is_fitted_to_a_chat_server_once(door):
    server = door("chat_completions", providers.picky_chat)
    body = ASKING["messages"] | {
        "max_tokens": 128_000,
        "output_config": {"effort": "high"},
        "system": "Help.",
    }
    body["messages"] = [user("Hi"), {"role": "system", "content": "It is late."}]
    for limit in (128_000, 32_000, 50):
        output_of(server, "messages", body | {"max_tokens": limit})
    assert [sent["max_tokens"] for sent in server.upstream.bodies] == [128_000, MOST, MOST, MOST, 50]
    assert server.upstream.bodies[0]["messages"][1:] == [user("Hi\n\nIt is late.")]


@pytest.mark.parametrize(
    ("api", "said", "limit"),
    [
        ("chat_completions", "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("chat_completions", "`max_tokens` must be less than or equal to `16384`", 16384),
        ("chat_completions", "max_tokens exceeds the limit of this model", None),
        ("chat_completions", "This model's maximum context length is 32768 tokens; you requested {}", None),
        ("responses", "max_output_tokens is too large", None),
        ("messages", "max_tokens: {} > 32000, which is the maximum allowed number of output tokens", 32000),
    ],
)
@pytest.mark.parametrize("budget", [{}, {"max_tokens": 2_500_000}])
def test_a_limit_above_the_models_gives_way(door, api, said, limit, budget):
    def limit_in(body):
        return body.get("max_tokens") or body.get("max_output_tokens")

    def respond(body):
        is_too_high = (limit_in(body) or 0) > (limit or 20_000)
        return refusal(400, said.format(limit_in(body))) if is_too_high else stand_ins.MODELS[api](body)

    server = door(api, respond, **budget)
    client, name = ("responses", "max_output_tokens") if api == "messages" else ("messages", "max_tokens")
    output_of(server, client, ASKING[client] | {name: 128_000})
    assert [limit_in(body) for body in server.upstream.bodies[1:]] == [limit]


def test_a_full_context_leaves_a_modest_limit_in_place(door):
    said = "This model's maximum context length is 8192 tokens. You requested 8100 and 99 for the completion."
    server = door("chat_completions", lambda body: refusal(400, said))
    refused = server.call("/v1/messages", ASKING["messages"])
    assert (refused.json["error"]["message"][:18], len(server.upstream.bodies)) == ("prompt is too long", 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat_completions", "responses"])
def test_tuning_that_a_reasoning_model_refuses_is_left_out_and_stop_is_applied_here(door, api, stream):
    def respond(body):
        refused = next((name for name in ("stop", "top_p", "top_k") if name in body), None)
        return refusal(400, f"Unsupported parameter: '{refused}'") if refused else stand_ins.MODELS[api](body)

    body = {
        "max_tokens": 99,
        "messages": [user("Hi")],
        "top_p": 0.5,
        "top_k": 4,
        "stop_sequences": [" there"],
    }
    output = output_of(door(api, respond), "messages", body | {"stream": stream})
    assert output == [{"type": "text", "text": "Hello"}]


@pytest.mark.parametrize("door", ["episode"], indirect=True)
def test_an_episodes_untranslated_request_loses_what_the_configs_model_refuses(door):
    server = door("responses", providers.gpt)
    output_of(server, "responses", {"input": "Hi", "top_p": 0.5, "temperature": 1})
    assert server.upstream.bodies[1] == {"model": "scripted", "input": "Hi", "temperature": 1}


def test_an_effort_that_was_taken_without_tools_is_still_turned_off_beside_them(door):
    server = door("chat_completions", providers.picky_chat)
    for tools in ([], ASKING["messages"]["tools"], []):
        output_of(
            server, "messages", ASKING["messages"] | {"tools": tools, "output_config": {"effort": "low"}}
        )
    assert [body["reasoning_effort"] for body in server.upstream.bodies] == ["low", "low", "none", "low"]


def test_claude_keeps_the_temperature_when_it_takes_only_that_or_top_p(door):
    said = "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    server = door(
        "messages", lambda body: refusal(400, said) if "top_p" in body else stand_ins.messages(body)
    )
    assert server.chat("Hi", temperature=0.5, top_p=0.9).status == 200
    assert server.upstream.bodies[-1]["temperature"] == 0.5


def test_an_effort_that_cannot_be_turned_off_ends_in_the_servers_refusal(door):
    def respond(body):
        is_off = body.get("reasoning_effort") == "none"
        return refusal(
            400,
            "Unsupported value: 'reasoning_effort' does not support 'none'" if is_off else providers.EFFORT,
        )

    server = door("chat_completions", respond)
    assert (
        server.call("/v1/messages", ASKING["messages"] | {"output_config": {"effort": "low"}}).status == 400
    )
    assert len(server.upstream.bodies) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_commentary_is_not_the_answer(door, stream):
    part = {"type": "output_text", "text": "It may be 5."}
    aside = {"id": "msg_0", "type": "message", "role": "assistant", "phase": "commentary", "content": [part]}
    server = door(
        "responses", lambda body: stand_ins.responses(body, ("4", []), [aside], phase="final_answer")
    )
    assert output_of(server, "messages", ASKING["messages"] | {"stream": stream}) == [
        {"type": "text", "text": "4"}
    ]
    reply = server.say("Hi")[1]
    server.say("Hi", reply, "More")
    answer = {"role": "assistant", "content": "4", "phase": "final_answer"}
    assert (reply["content"], server.upstream.bodies[-1]["input"][-3:-1]) == ("4", [aside, answer])


def calling(*pieces, finish_reason="tool_calls"):
    """A stream of one call, whose arguments come in these pieces. An event among them holds it up."""
    start = chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "weather"}}]})
    steps = [
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        if isinstance(piece, str)
        else piece
        for piece in pieces
    ]
    return sse(start, *steps, chunk(None, finish_reason), DONE)


@pytest.mark.parametrize("api", ASKING)
def test_a_calls_first_piece_reaches_the_client_before_the_model_writes_the_next(proxy, api):
    seen = threading.Event()
    server = proxy("chat_completions", lambda body: calling('{"city": "Os', seen, 'lo"}'))
    with closing(server.open(f"/v1/{api}", ASKING[api] | {"stream": True})) as link:
        link.sock.settimeout(20)
        response = link.getresponse()
        assert any(rb'"{\"city\": \"Os"' in line for line in response)
        seen.set()
        assert rb'"lo\"}"' in response.read()


@pytest.mark.parametrize("upstream", stand_ins.APIS)
def test_every_translated_stream_has_each_calls_arguments_in_pieces(proxy, upstream):
    server = proxy(upstream)
    blocks = events_of(server.call("/v1/messages", ASKING["messages"] | {"stream": True}))
    items = events_of(server.call("/v1/responses", ASKING["responses"] | {"stream": True}))
    chunks = server.chat("Hi", tools=CHAT_TOOLS, stream=True).events[:-1]
    for pieces in (
        [e["delta"]["partial_json"] for e in blocks if "partial_json" in e.get("delta", ())],
        [e["delta"] for e in items if e["type"] == "response.function_call_arguments.delta"],
        [p["function"]["arguments"] for c in chunks for p in c["choices"][0]["delta"].get("tool_calls", ())],
    ):
        assert {'{"ci', 'ty": "Oslo"}'} <= set(pieces)


@pytest.mark.parametrize("arguments", ['{"city": "Os', "{'city': 'Oslo'}", "[1]", "Oslo", "null"])
def test_malformed_arguments_never_reach_a_tool_as_an_empty_object(proxy, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    server = proxy(
        "chat_completions", lambda body: calling(arguments) if body.get("stream") else {"tool_calls": [call]}
    )
    assert output_of(server, "messages", ASKING["messages"])[0]["input"] == {"INVALID_JSON": arguments}
    for stream in (False, True):
        assert (
            output_of(server, "responses", ASKING["responses"] | {"stream": stream})[0]["arguments"]
            == arguments
        )
    streamed = ASKING["messages"] | {"stream": True}
    if arguments.startswith("{"):  # its pieces have gone out by the time that it is known to be malformed
        *_, piece, end = events_of(server.call("/v1/messages", streamed))
        assert piece["delta"]["partial_json"] == arguments
        assert end["error"]["message"] == f"the model called weather with malformed arguments: {arguments}"
    else:
        assert output_of(server, "messages", streamed)[0]["input"] == {"INVALID_JSON": arguments}
    assert [turn["error"] for turn in turns()] == [None] * 4


def test_a_call_that_is_cut_off_ends_at_max_tokens(proxy):
    server = proxy("chat_completions", lambda body: calling('{"city": "Os', finish_reason="length"))
    *_, delta, _ = events_of(server.call("/v1/messages", ASKING["messages"] | {"stream": True}))
    assert delta["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("upstream", stand_ins.APIS)
def test_a_strict_tool_stays_strict(proxy, upstream):
    server = proxy(upstream)
    for api, body in ASKING.items():
        output_of(server, api, body | {"tools": [body["tools"][0] | {"strict": True}]})
    server.chat("Hi", tools=[{"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": True}}])
    assert ['"strict": true' in json.dumps(body["tools"]) for body in server.upstream.bodies] == [True] * 3


@pytest.mark.parametrize(
    ("session", "thread"),
    [("session-id", "thread-id"), ("X-Claude-Code-Session-Id", "X-Claude-Code-Agent-Id")],
)
def test_a_coding_agent_names_its_conversation_and_each_subagents(proxy, session, thread):
    server = proxy("chat_completions")
    for n, headers in enumerate(
        [{session: "a"}, {session: "b"}, {session: "a", thread: "sub"}, {session: "a"}]
    ):
        server.say(f"A rewritten history {n}", headers=headers)
    assert [turn["conversation"] for turn in turns()] == [1, 2, 3, 1]
