import asyncio
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from clawloop import ENV_BUILDERS
from clawloop.llm.protocol import Reply
from tests.model_server import ModelServer

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Rounding depends on the number of threads, and tests compare their own process with others.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run slow tests, and the files named *_slow.py")


def pytest_ignore_collect(collection_path, config):
    # Not even imported in a quick run: they may need torch or another extra.
    return True if collection_path.name.endswith("_slow.py") and not config.getoption("--slow") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.name.endswith("_slow.py"):
            item.add_marker(pytest.mark.slow)
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory and registry, and none of the developer's keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith("OPENAI_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("clawloop.llm.retry.OUTAGE_SECONDS", 0.0)  # a stand-in that is down stays down
    registered = dict(ENV_BUILDERS)
    yield
    ENV_BUILDERS.clear()
    ENV_BUILDERS.update(registered)


@pytest.fixture
def model_server():
    """Start loopback model servers: `model_server(lambda body: "reply")`."""
    servers = []

    def start(respond, port=0):
        servers.append(ModelServer(respond, port))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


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
