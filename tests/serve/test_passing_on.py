import asyncio
import json
import threading
from pathlib import Path

import openai
import pytest
from aiohttp import web

from clawloop.proxy import chat
from tests.model_server import DROP_CONNECTION, completion, refusal
from tests.serve.live import DONE, chunk, sse, turns, until, user

USAGE = chunk() | {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


def sdk(server):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key=server.key, max_retries=0)


def test_only_the_playbook_is_added(serve, upstream):
    Path("rules.txt").write_text("Be kind.")
    server = serve(playbook={"start_from": "rules.txt"}, task={"api_key": "the-real-key", "temperature": 0.1})
    reply = completion({"content": "é", "reasoning_content": "hm"}) | {"novel": [1]}
    upstream.respond = lambda body: web.json_response(reply, headers={"X-Request-Id": "7"})
    head = {"type": "text", "text": "Mine.", "cache_control": {"type": "ephemeral"}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {"model": "other", "tools": TOOLS, "max_completion_tokens": 9}
    messages = [{"role": "developer", "content": [head]}, user([image])]
    with sdk(server) as client:
        raw = client.chat.completions.with_raw_response.create(
            messages=messages, **body, extra_body={"novel": 1}, extra_headers={"X-Title": "app"}
        )
        assert [model.id for model in client.models.list()] == ["m"]

    assert (json.loads(raw.content), raw.headers["X-Request-Id"]) == (reply, "7")
    messages[0]["content"].append({"type": "text", "text": "Follow these rules:\n- Be kind."})
    assert upstream.bodies == [body | {"messages": messages, "novel": 1}]
    assert upstream.headers[0].getall("Authorization") == ["Bearer the-real-key"]
    assert upstream.headers[0]["X-Title"] == "app"

    server.chat("Heartbeat", headers={"X-Turn-Type": "side"}, stream_options={"include_usage": True})
    assert upstream.bodies[-1] == {"model": "m", "messages": [user("Heartbeat")]}
    assert len(turns()) == 1


def test_chunks_come_as_they_are_made_and_usage_only_if_asked_for(serve, upstream):
    server, seen = serve(), threading.Event()
    steps = [chunk({"content": "a\u2028"}), seen, chunk({"content": "b"}), chunk(None, "stop"), USAGE, DONE]
    upstream.respond = lambda body: sse(*steps)
    with sdk(server) as client:
        stream = client.chat.completions.create(model="m", messages=[user("Hi")], stream=True)
        assert next(stream).choices[0].delta.content == "a\u2028"
        seen.set()
        assert [each.choices[0].finish_reason for each in stream] == [None, "stop"]
    assert upstream.bodies[0]["stream_options"] == {"include_usage": True}
    assert json.loads(turns()[0]["usage"]) == USAGE["usage"]

    *chunks, done = server.chat("Hi", stream=True, stream_options={"include_usage": True}).events
    assert (chunks[-1]["usage"], done) == (USAGE["usage"], "[DONE]")
    (id,) = {each["id"] for each in chunks}
    assert id != "chatcmpl-s"  # the upstream used that twice
    assert server.rate(id, 1).status == 200


def test_a_chunk_that_needs_no_change_keeps_its_bytes(serve, upstream):
    sent = b"data: %b\n\n" % json.dumps(chunk({"content": "é"}, "stop"), ensure_ascii=False).encode()
    upstream.respond = lambda body: sse(sent, DONE)
    assert serve().chat("Hi", stream=True).data == sent + DONE


@pytest.mark.parametrize(
    "respond",
    [
        lambda: sse(chunk({"role": "assistant", "tool_calls": [CALL]}), chunk(None, "stop"), DONE),
        lambda: sse(chunk({"role": "assistant", "tool_calls": [CALL]}), DONE),
        lambda: {"content": "On it.", "tool_calls": [CALL]},
    ],
)
def test_tool_calls_get_their_index_and_finish_reason(serve, upstream, respond):
    upstream.respond = lambda body: respond()
    with sdk(serve()) as client, client.chat.completions.stream(model="m", messages=[user("Hi")]) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "tool_calls",
        '{"a": 1}',
    )


def test_errors_before_the_first_byte_keep_their_status(serve, upstream):
    server = serve(task={"api_key": "the-real-key"})
    cases = [
        (lambda: refusal(429, "slow down", Retry_After="7"), 429, "slow down"),
        (lambda: refusal(400, "maximum context length"), 400, "maximum context length"),
        (lambda: refusal(401, "the-real-key is wrong"), 401, "[redacted] is wrong"),
        (lambda: web.Response(status=503, text="<h1>Down</h1>"), 503, "Down"),
        (lambda: web.Response(text="<h1>Log in</h1>", content_type="text/html"), 502, "Log in"),
        (lambda: web.json_response({"error": {"code": 402, "message": "pay"}}), 402, "pay"),
        (lambda: DROP_CONNECTION, 502, "dropped the connection"),
    ]
    for stream in (False, True):
        for respond, status, text in cases:
            upstream.respond = lambda body, respond=respond: respond()
            answer = server.chat("Hi", stream=stream)
            assert (answer.status, answer.headers["Retry-After"]) == (status, "7" if status == 429 else None)
            assert text in answer.json["error"]["message"]
    assert len(upstream.bodies) == 2 * len(cases)
    upstream.stop()
    assert server.chat("Hi").json["error"]["code"] == "upstream_unreachable"
    assert server.step()["status"] == "skipped"
    assert all(turn["error"] for turn in turns())


def test_silence_is_a_504(serve, upstream):
    upstream.respond = lambda body: asyncio.sleep(600)
    assert serve(task={"timeout": 0.05}).chat("Hi").status == 504


def test_a_broken_stream_ends_in_an_error_and_takes_no_reward(serve, upstream):
    server = serve()
    for ending in [b"", b'data: {"choi', b"data: <html>\n\n", {"error": {"message": "overloaded"}}]:
        upstream.respond = lambda body, ending=ending: sse(chunk({"content": "a"}), ending)
        first, last = server.chat("Hi", stream=True).events
        assert "message" in last["error"]
        assert server.rate(first["id"], 0).status == 409
    with sdk(server) as client, pytest.raises(openai.APIError, match="overloaded"):
        list(client.chat.completions.create(model="m", messages=[user("Hi")], stream=True))


def test_a_silent_stream_is_kept_alive_and_a_client_that_leaves_cancels_it(serve, upstream, monkeypatch):
    monkeypatch.setattr(chat, "KEEPALIVE_SECONDS", 0.01)
    cancelled = threading.Event()

    async def stall():
        try:
            yield b"data: %b\n\n" % json.dumps(chunk({"content": "a"})).encode()
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    upstream.respond = lambda body: web.Response(body=stall(), content_type="text/event-stream")
    server = serve()
    link = server.open("/v1/chat/completions", {"messages": [user("Hi")], "stream": True})
    with link.getresponse() as response:
        until(lambda: response.readline() == b": keepalive\n")
    link.close()
    until(cancelled.is_set)
    assert [turn["error"] for turn in until(turns)] == ["aborted"]


def test_what_a_server_lacks_is_found_out_once(serve, upstream):
    def respond(body):
        if "stream_options" in body:
            return refusal(422, "extra field: stream_options")
        return refusal(400, "unknown role") if body["messages"][0]["role"] == "developer" else "fine"

    upstream.respond = respond
    server = serve()
    for _ in range(2):
        assert server.chat({"role": "developer", "content": "x"}, "Hi", stream=True).events[-1] == "[DONE]"
    assert len(upstream.bodies) == 4


def test_a_clients_field_is_renamed_for_the_model_that_needs_it_but_never_dropped(serve, upstream):
    def respond(body):
        if body["model"] == "m" and "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal(400, "'temperature' does not support 0.2") if "temperature" in body else "fine"

    upstream.respond = respond
    server = serve()
    assert [server.chat("Hi", max_tokens=9, model=model).status for model in ("m", "m", "old")] == [200] * 3
    assert [body.get("max_completion_tokens") for body in upstream.bodies] == [None, 9, 9, None]
    assert server.chat("Hi", temperature=0.2).status == 400
