"""A wire format is one class and one entry in FORMATS, for `serve` and an episode's endpoint alike."""

import asyncio
import json

import pytest

from clawloop.config.llm import LLMClientConfig
from clawloop.core.errors import EpisodeError
from clawloop.llm.protocol import Reply
from clawloop.proxy.episode import open_endpoint
from clawloop.wire.events import event
from clawloop.wire.format import WireFormat, malformed
from clawloop.wire.registry import FORMATS
from tests.model_server import refusal
from tests.serve.live import DONE, Client, LiveServer, chunk, config_for, sse, turns, user


class Toy(WireFormat):
    path = "/v1/toy"
    key_header = "x-api-key"

    def parse_request(self, body):
        if "say" not in body:
            raise malformed("say something")
        return {"messages": [user(body["say"])], "stream": body.get("live", False)}

    def render_reply(self, completion):
        return {"id": completion["id"], "said": completion["choices"][0]["message"]["content"]}

    def render_error(self, error):
        return {"oops": str(error)}

    def stream_chunk(self, chunk, original):
        texts = [choice["delta"].get("content") for choice in chunk["choices"]]
        return b"".join(event({"piece": text}) for text in texts if text)

    def stream_end(self, error):
        return event(self.render_error(error) if error else {"end": True})


@pytest.fixture(autouse=True)
def _registered():
    FORMATS.append(Toy)
    yield
    FORMATS.remove(Toy)


def check_toy_protocol(client, key):
    """The model behind `client` shouts, and refuses "no". Returns the first reply's id."""

    def call(**body):
        return client.call("/v1/toy", body, {"X-Api-Key": key})

    reply = call(say="hi").json
    assert reply["said"] == "HI"
    assert call(say="ho", live=True).events == [{"piece": "HO"}, {"end": True}]
    assert (call().status, call().json) == (400, {"oops": "say something"})
    refused = call(say="no")
    assert (refused.status, "too long" in refused.json["oops"]) == (400, True)
    stranger = client.call("/v1/toy", {"say": "hi"}, {"X-Api-Key": "wrong"})
    assert (stranger.status, list(stranger.json)) == (401, ["oops"])
    assert client.say("hi", headers={"Authorization": f"Bearer {key}"})[1]["content"] == "HI"
    return reply["id"]


def test_an_episodes_endpoint_speaks_a_registered_format():
    class Shouter:
        client_config = LLMClientConfig(model="m")

        async def chat(self, messages, tools, options, model, native):
            if messages == [user("no")]:
                raise EpisodeError("too long")
            return Reply.from_message({"content": messages[0]["content"].upper()})

    async def main():
        async with open_endpoint(Shouter(), 9) as endpoint:
            await asyncio.to_thread(
                check_toy_protocol, Client(endpoint.url.removesuffix("/v1")), endpoint.key
            )

    asyncio.run(main())


def test_serve_speaks_a_registered_format_and_records_it(model_server):
    def shout(body):
        text = body["messages"][-1]["content"]
        if text == "no":
            return refusal(400, "too long")
        ending = [] if text == "cut" else [chunk(None, "stop"), DONE]
        return sse(chunk({"content": text.upper()}), *ending) if body.get("stream") else text.upper()

    upstream, token = model_server(shout), "a-long-secret-token"
    server = LiveServer(config_for(upstream, serve={"token": token}))
    try:
        id = check_toy_protocol(server, token)
        rated = server.call("/v1/feedback", {"id": id, "reward": 1}, {"Authorization": f"Bearer {token}"})
        first, last = server.call("/v1/toy", {"say": "cut", "live": True}, {"X-Api-Key": token}).events
    finally:
        server.stop()
    assert (rated.status, first, list(last)) == (200, {"piece": "CUT"}, ["oops"])
    assert [bool(turn["error"]) for turn in turns()] == [False, False, True, False, True]
    assert token not in json.dumps([dict(headers) for headers in upstream.headers])
