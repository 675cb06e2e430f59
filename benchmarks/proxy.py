"""What `clawloop serve` adds to a call, beside calling its upstream directly.

python -m benchmarks.proxy [--first-token]

The upstream is simulated: a process that streams 50 tokens, 20 ms apart. The proxy is the real command, with
a playbook and recording on. Client, proxy and upstream share this machine. Memory is read from /proc.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import aiohttp
from aiohttp import web

TOKENS, TOKEN_SECONDS = 50, 0.02
KEY = secrets.token_hex(16)
STREAMS = 64
SYSTEM = {"role": "system", "content": "You are a careful assistant with files and a shell. " * 150}
TOOLS = [
    {"type": "function", "function": {"name": f"tool_{n}", "description": "Does it. " * 80}} for n in range(5)
]
PATHS = {"chat_completions": "chat/completions", "messages": "messages", "responses": "responses"}
ENDS = {"chat_completions": b"[DONE]", "messages": b"message_stop", "responses": b"response.completed"}


def events_of(api: str, tokens: int) -> tuple[bytes, bytes, bytes]:
    """A stream's opening, one token, and its ending."""
    id = secrets.token_hex(12)

    def typed(kind: str, **fields: object) -> bytes:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        frame = {"id": f"chatcmpl-{id}", "object": "chat.completion.chunk", "model": "m"}
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return f"data: {json.dumps(frame | {'choices': choices})}\n\n".encode()

    if api == "messages":
        start = typed("message_start", message={"id": f"msg_{id}", "model": "m", "content": []})
        start += typed("content_block_start", index=0, content_block={"type": "text", "text": ""})
        end = typed("content_block_stop", index=0) + typed("message_delta", delta={"stop_reason": "end_turn"})
        token = typed("content_block_delta", index=0, delta={"type": "text_delta", "text": " word"})
        return start, token, end + typed("message_stop")
    if api == "responses":
        response = {"id": f"resp_{id}", "model": "m", "status": "in_progress", "output": []}
        output = [{"type": "message", "content": [{"type": "output_text", "text": " word" * tokens}]}]
        end = typed("response.completed", response=response | {"status": "completed", "output": output})
        return (
            typed("response.created", response=response),
            typed("response.output_text.delta", delta=" word"),
            end,
        )
    return b"", chunk({"content": " word"}), chunk({}, "stop") + b"data: [DONE]\n\n"


def request_in(api: str, messages: list[dict[str, str]], tokens: int) -> dict[str, object]:
    functions = [tool["function"] for tool in TOOLS]
    if api == "messages":
        system = [{"type": "text", "text": SYSTEM["content"], "cache_control": {"type": "ephemeral"}}]
        tools = [function | {"input_schema": {"type": "object"}} for function in functions]
        return {"system": system, "messages": messages, "tools": tools, "max_tokens": tokens}
    if api == "responses":
        tools = [function | {"type": "function"} for function in functions]
        return {
            "instructions": SYSTEM["content"],
            "input": messages,
            "tools": tools,
            "max_output_tokens": tokens,
        }
    return {"messages": [SYSTEM, *messages], "tools": TOOLS, "max_tokens": tokens}


async def stream_tokens(api: str, request: web.Request) -> web.StreamResponse:
    body = await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    tokens, pace = body.get("max_tokens") or body["max_output_tokens"], float(request.headers["X-Pace"])
    (start, token, end), started = events_of(api, tokens), time.monotonic()
    for n in range(tokens):
        await asyncio.sleep(started + n * pace - time.monotonic())
        await response.write(token if n else start + token)
    await response.write_eof(end)
    return response


def run_upstream(listener: socket.socket) -> None:
    app = web.Application()
    for api, path in PATHS.items():
        app.router.add_post(f"/v1/{path}", partial(stream_tokens, api))
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def servers(api: str) -> Iterator[tuple[str, str, int]]:
    """The upstream's address, the proxy's, and the proxy's process id."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        multiprocessing.Process(target=run_upstream, args=[listener], daemon=True).start()
        direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        Path(folder, "rules.txt").write_text("".join(f"Check the result of step {n}.\n" for n in range(20)))
        config = {
            "llm_clients": {
                "task": {"model": "m", "api_base": direct, "api": api},
                "judge": "${llm_clients.task}",
            },
            "playbook": {"start_from": "rules.txt"},
            "serve": {"port": 0, "max_stored_mb": 128, "api_key": KEY},
        }
        Path(folder, "serve.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "clawloop", "serve", "serve.json"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as proxy:
            try:
                yield direct, re.search(r"http://\S+/v1", proxy.stderr.readline())[0], proxy.pid
            finally:
                proxy.terminate()


async def call(
    session: aiohttp.ClientSession,
    url: str,
    tokens: int,
    pace: float,
    turns: int = 0,
    api: str = "chat_completions",
) -> float:
    """Seconds to the first token of a request that has `turns` earlier exchanges of 2 kB each."""
    history = [{"role": role, "content": "Some text. " * 90} for role in ("user", "assistant")] * turns
    messages = [*history, {"role": "user", "content": f"Task {secrets.token_hex(8)}"}]
    body = {"model": "m", "stream": True} | request_in(api, messages, tokens)
    data, started = json.dumps(body).encode(), time.perf_counter()
    headers = {"X-Pace": str(pace), "Authorization": f"Bearer {KEY}"}
    async with session.post(f"{url}/{PATHS[api]}", data=data, headers=headers) as response:
        first = b""
        while b" word" not in first and not response.content.at_eof():
            first += await response.content.readany()
        seconds = time.perf_counter() - started
        whole = first + await response.read()
    assert whole.count(b'" word"') == tokens, whole
    assert ENDS[api] in whole.split(b"\n\n")[-2], whole
    return seconds


async def per_second(
    session: aiohttp.ClientSession, url: str, requests: int, tokens: int, pace: float
) -> float:
    async def stream() -> None:
        for _ in range(requests // STREAMS):
            await call(session, url, tokens, pace)

    started = time.perf_counter()
    await asyncio.gather(*(stream() for _ in range(STREAMS)))
    return requests // STREAMS * STREAMS / (time.perf_counter() - started)


def resident_mb(pid: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def first_token(direct: str, proxy: str, client: str, upstream: str) -> None:
    async with aiohttp.ClientSession() as session:
        for label, turns in [("12 kB request", 0), ("112 kB request", 50)]:
            sides = [(direct, upstream), (proxy, client)]
            pairs = [
                [await call(session, url, 3, 0.001, turns, api) for url, api in sides] for _ in range(500)
            ]
            plain, proxied = ([1000 * pair[side] for pair in pairs] for side in (0, 1))
            added = median(proxied) - median(plain)
            print(
                f"First token, {client} to {upstream}, {label}: median {median(plain):.2f} ms direct, "
                f"{median(proxied):.2f} proxied (+{added:.2f}); "
                f"99th percentile {quantiles(proxied, n=100)[-1]:.1f} ms"
            )


async def load(direct: str, proxy: str, pid: int) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for label, pace, rounds in [("20 ms", TOKEN_SECONDS, 5), ("5 ms", 0.005, 12), ("no time", 0, 20)]:
            plain, proxied = [
                await per_second(session, u, STREAMS * rounds, TOKENS, pace) for u in (direct, proxy)
            ]
            print(
                f"{STREAMS} streams, tokens {label} apart: {plain * TOKENS:,.0f} tokens/s direct, "
                f"{proxied * TOKENS:,.0f} proxied ({proxied / plain:.0%})"
            )
        sizes = [resident_mb(pid)]
        for _ in range(5):
            await per_second(session, proxy, 4032, 3, 0)
            sizes.append(resident_mb(pid))
        print(f"Memory over 20,160 more requests: {', '.join(f'{size:.1f}' for size in sizes)} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-token", action="store_true", help="leave out throughput and memory")
    arguments = parser.parse_args()
    for upstream in PATHS:
        with servers(upstream) as (direct, proxy, pid):
            is_chat = upstream == "chat_completions"
            for client in PATHS if is_chat else [upstream]:
                asyncio.run(first_token(direct, proxy, client, upstream))
            if is_chat and not arguments.first_token:
                asyncio.run(load(direct, proxy, pid))
