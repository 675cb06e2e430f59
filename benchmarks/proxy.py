"""What `clawloop serve` adds to a call, beside calling its upstream directly.

python -m benchmarks.proxy

The upstream is simulated: a process that streams 50 tokens, 20 ms apart. The proxy is the real command, with
a playbook and recording on. Client, proxy and upstream share this machine. Memory is read from /proc.
"""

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
from pathlib import Path
from statistics import median, quantiles

import aiohttp
from aiohttp import web

TOKENS, TOKEN_SECONDS = 50, 0.02
STREAMS = 64
SYSTEM = {"role": "system", "content": "You are a careful assistant with files and a shell. " * 150}
TOOLS = [
    {"type": "function", "function": {"name": f"tool_{n}", "description": "Does it. " * 80}} for n in range(5)
]


async def stream_tokens(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    frame = {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": "chat.completion.chunk", "model": "m"}

    def event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return f"data: {json.dumps(frame | {'choices': choices})}\n\n".encode()

    token, started = event({"content": " word"}), time.monotonic()
    for n in range(body["max_tokens"]):
        await asyncio.sleep(started + n * body["pace"] - time.monotonic())
        await response.write(token)
    await response.write_eof(event({}, "stop") + b"data: [DONE]\n\n")
    return response


def run_upstream(listener: socket.socket) -> None:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", stream_tokens)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def servers() -> Iterator[tuple[str, str, int]]:
    """The upstream's address, the proxy's, and the proxy's process id."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        multiprocessing.Process(target=run_upstream, args=[listener], daemon=True).start()
        direct = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        Path(folder, "rules.txt").write_text("".join(f"Check the result of step {n}.\n" for n in range(20)))
        config = {
            "llm_clients": {"task": {"model": "m", "api_base": direct}},
            "playbook": {"start_from": "rules.txt"},
            "serve": {"port": 0, "max_stored_mb": 128},
        }
        Path(folder, "serve.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "clawloop", "serve", "serve.json"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as proxy:
            try:
                yield direct, re.search(r"http://\S+/v1", proxy.stderr.readline())[0], proxy.pid
            finally:
                proxy.terminate()


async def call(session: aiohttp.ClientSession, url: str, tokens: int, pace: float, turns: int = 0) -> float:
    """Seconds to the first token of a request that has `turns` earlier exchanges of 2 kB each."""
    history = [{"role": role, "content": "Some text. " * 90} for role in ("user", "assistant")] * turns
    messages = [SYSTEM, *history, {"role": "user", "content": f"Task {secrets.token_hex(8)}"}]
    body = {
        "model": "m",
        "messages": messages,
        "tools": TOOLS,
        "stream": True,
        "max_tokens": tokens,
        "pace": pace,
    }
    data, started = json.dumps(body).encode(), time.perf_counter()
    async with session.post(f"{url}/chat/completions", data=data) as response:
        first = await response.content.readline()
        seconds = time.perf_counter() - started
        whole = first + await response.read()
    assert whole.count(b" word") == tokens, whole
    assert whole.endswith(b"data: [DONE]\n\n"), whole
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


async def measure(direct: str, proxy: str, pid: int) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for label, turns in [("12 kB request", 0), ("112 kB request", 50)]:
            pairs = [
                [await call(session, url, 3, 0.001, turns) for url in (direct, proxy)] for _ in range(500)
            ]
            plain, proxied = ([1000 * pair[side] for pair in pairs] for side in (0, 1))
            added = median(proxied) - median(plain)
            print(
                f"First token, {label}: median {median(plain):.2f} ms direct, {median(proxied):.2f} proxied "
                f"(+{added:.2f}); 99th percentile {quantiles(proxied, n=100)[-1]:.1f} ms"
            )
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
    with servers() as addresses:
        asyncio.run(measure(*addresses))
