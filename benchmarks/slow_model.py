"""A loopback model server in its own process, which answers every call after a fixed delay."""

import asyncio
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from tests.model_server import ModelServer

STRAGGLER = "straggler"
"""A prompt with this word in it is answered 20 times as slowly."""


def _serve(pipe: Connection, delay: float, script: Callable | None) -> None:
    async def respond(body: dict) -> object:
        server.bodies.clear()
        server.headers.clear()
        await asyncio.sleep(delay * (20 if STRAGGLER in body["messages"][-1]["content"] else 1))
        return script(body) if script else "yes"

    server = ModelServer(respond)
    pipe.send(server.url)
    pipe.recv()


@contextmanager
def slow_model(delay: float, script: Callable | None = None) -> Iterator[str]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, delay, script))
    process.start()
    try:
        yield ours.recv()
    finally:
        ours.send("stop")
        process.join()
