"""A real server on loopback, a scripted world behind it, and a plain HTTP client."""

import asyncio
import http.client
import json
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from clawloop.serve.config import load_live_config
from clawloop.serve.server import serving
from tests.commands import write_config

RULE = "End with a sign-off."


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        blocks = [block[6:] for block in self.data.split(b"\n\n") if block.startswith(b"data: ")]
        return [block.decode() if block == b"[DONE]" else json.loads(block) for block in blocks]


def user(text):
    return {"role": "user", "content": text}


class Client:
    """It sends `key` with each request that has no key of its own."""

    def __init__(self, address, key=None):
        self.address, self.key = address, key
        self.port = int(address.rpartition(":")[2])

    def open(self, path, body=None, headers=None):
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        link.request("GET" if body is None else "POST", path, data, key | (headers or {}))
        return link

    def call(self, path, body=None, headers=None):
        with closing(self.open(path, body, headers)) as link:
            response = link.getresponse()
            return Answer(response.status, response.headers, response.read())

    def chat(self, *messages, headers=None, **fields):
        messages = [user(m) if isinstance(m, str) else m for m in messages]
        return self.call("/v1/chat/completions", {"model": "m", "messages": messages, **fields}, headers)

    def say(self, *messages, **options):
        """The completion's id and message."""
        completion = self.chat(*messages, **options).json
        return completion["id"], completion["choices"][0]["message"]

    def rate(self, id, reward, text=None):
        return self.call("/v1/feedback", {"id": id, "reward": reward, "text": text})

    def complain(self, count=8, topic="Question"):
        for n in range(count):
            assert self.rate(self.say(f"{topic} {n}")[0], 0, "Sign off, please.").status == 200

    def step(self):
        return self.call("/v1/admin/train_step", {}).json

    def status(self):
        return self.call("/v1/admin/status").json


class LiveServer(Client):
    def __init__(self, config):
        self.events = []
        self._loop = asyncio.new_event_loop()
        loaded = load_live_config(Path(write_config(config)))
        self._serving = serving(loaded, self.events.append)
        address = self._loop.run_until_complete(self._serving.__aenter__())
        super().__init__(address, made_token(loaded.output_dir))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def stop(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._serving.__aexit__(None, None, None), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


def made_token(folder="live"):
    file = Path(folder, "serve.token")
    return file.read_text().strip() if file.exists() else None


def config_for(upstream, serve=None, task=None, **settings):
    """What it learns goes live at once, unless `serve` says otherwise."""
    clients = {role: upstream.client(role, max_retries=0) for role in ("judge", "reflector")}
    clients["task"] = upstream.client("m", max_retries=0) | (task or {})
    return {
        "llm_clients": clients,
        "output_dir": "live",
        "serve": {"port": 0, "require_approval": False, **(serve or {})},
        **settings,
    }


def world(body):
    """Users like a sign-off, the model gives one if told to or in a good mood, and the reflector knows."""
    first, last = (str(body["messages"][n]["content"]) for n in (0, -1))
    if body["model"] == "reflector":
        return json.dumps({"edits": [{"op": "add", "text": text} for text in ("Be vague.", RULE)]})
    if body["model"] == "judge":
        final = json.loads(last)["conversation"][-1]
        if final.startswith("assistant"):
            return json.dumps({"score": int("Regards" in final)})
        return json.dumps({"score": 1 if "Thanks" in final else 0 if "Wrong" in final else None})
    return f"On {last[:30]}." + (" Regards." if RULE in first or last.startswith("Good") else "")


def sent_to(upstream, model):
    return [body for body in upstream.bodies if body["model"] == model]


def chunk(delta=None, finish_reason=None):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish_reason}
    return {
        "id": "chatcmpl-s",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": [choice],
    }


def sse(*steps):
    """A streamed response. A step is a chunk, raw bytes, or a threading.Event to wait for."""

    async def produce():
        for step in steps:
            while isinstance(step, threading.Event) and not step.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            if isinstance(step, dict):
                yield b"data: " + json.dumps(step, ensure_ascii=False).encode() + b"\n\n"
            elif isinstance(step, bytes):
                yield step

    return web.Response(body=produce(), content_type="text/event-stream")


DONE = b"data: [DONE]\n\n"


def notices(server):
    return "\n".join(getattr(event, "text", "") for event in server.events)


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def stored(folder="live"):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


def turns(folder="live"):
    with closing(sqlite3.connect(f"{folder}/traffic.db")) as db:
        db.row_factory = sqlite3.Row
        return [dict(row) for row in db.execute("SELECT * FROM turns ORDER BY n")]
