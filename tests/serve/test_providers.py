"""What providers and clients do that the proxy must not trip over."""

import json

import aiohttp
import pytest
from aiohttp import web

from clawloop import LLMClientConfig
from clawloop.agent.agent import Agent
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.proxy.episode import open_endpoint
from tests.model_server import completion, refusal
from tests.serve.live import DONE, chunk, sse, stored, turns, user

RENAME = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."


def test_only_the_models_own_replies_are_recorded_as_replies(serve, upstream):
    server = serve()
    blocked = {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
    queue = [
        *map(web.json_response, (completion("Hi", "eos"), blocked, completion("H", "abort"))),
        web.Response(text="<!doctype html><title>Welcome</title>", content_type="text/html"),
        sse(chunk({"content": [{"type": "text", "text": "Good "}]}), chunk({"content": "morning"}), DONE),
        sse(chunk({"content": "H"}), chunk(finish_reason="network_error"), DONE),
        sse(chunk({"role": "assistant"}), DONE),
    ]
    upstream.respond = lambda body: queue.pop(0)
    whole = [server.chat(f"Question {n}") for n in range(4)]
    streams = [server.chat(f"Stream {n}", stream=True) for n in range(3)]

    assert [answer.status for answer in whole] == [200, 200, 502, 502]
    assert whole[1].json["choices"][0]["finish_reason"] == "content_filter"
    assert "llm_clients.task.api_base" in whole[3].json["error"]["message"]
    assert ["error" in answer.events[-1] for answer in streams] == [False, True, True]
    server.stop()
    assert [turn["finish_reason"] for turn in turns()[:2]] == ["stop", "content_filter"]
    assert b"Good morning" in stored()


def test_a_container_is_answered_once_its_name_for_the_host_is_allowed(serve):
    server = serve(serve={"allowed_hosts": ["host.docker.internal"]})
    assert server.chat("Hi", headers={"Host": "Host.Docker.Internal:30000"}).status == 200
    refused = server.chat("Hi", headers={"Host": "other.example"})
    assert (refused.status, "serve.allowed_hosts" in refused.json["error"]["message"]) == (403, True)


@pytest.mark.parametrize("door", ["serve", "episode"])
def test_logprobs_and_the_code_for_a_full_context_reach_the_client(serve, upstream, run, door):
    def respond(body):
        if "max_tokens" in body:
            return refusal(400, RENAME)
        if not body.get("logprobs"):
            return web.json_response({"error": {"code": "context_length_exceeded"}}, status=400)
        reply = completion("Hi")
        reply["choices"][0]["logprobs"] = {"content": [{"token": "Hi", "logprob": -0.1}]}
        return web.json_response(reply)

    async def through_an_episode():
        async with (
            open_clients({"task": LLMClientConfig(**upstream.client())}, Ledger(BudgetConfig())) as clients,
            open_endpoint(Agent(clients["task"], Policy()), 2) as endpoint,
        ):
            headers = {"Authorization": f"Bearer {endpoint.key}", "Host": "host.docker.internal"}
            async with aiohttp.ClientSession(headers=headers) as session:
                url = f"{endpoint.url}/chat/completions"
                return [json.loads(await (await session.post(url, json=body)).read()) for body in bodies]

    upstream.respond = respond
    bodies = [{"messages": [user("Hi")], "max_tokens": 9, "logprobs": wanted} for wanted in (True, False)]
    if door == "serve":
        server = serve()
        answered, refused = (server.call("/v1/chat/completions", body).json for body in bodies)
    else:
        answered, refused = run(through_an_episode())
    assert answered["choices"][0]["logprobs"]["content"][0]["logprob"] == -0.1
    assert refused["error"]["code"] == "context_length_exceeded"
    assert upstream.bodies[-1]["max_completion_tokens"] == 9
