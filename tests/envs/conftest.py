import asyncio

import pytest

from clawloop.llm.protocol import Reply


class Scripted:
    """Stands in for an agent or a client: gives one reply, and keeps what it was sent."""

    def __init__(self, content, finish_reason="stop"):
        self.reply = Reply(content, finish_reason=finish_reason)
        self.sent = []

    async def chat(self, messages):
        self.sent.append(messages)
        return self.reply


@pytest.fixture(scope="session")
def scripted():
    return Scripted


@pytest.fixture(scope="module")
def run():
    """Runs coroutines on one loop, which is quicker than a new loop for each."""
    with asyncio.Runner() as runner:
        yield runner.run
