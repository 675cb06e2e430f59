import pytest


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("clawloop.llm.retry.FIRST_DELAY", 0.002)
    monkeypatch.setattr("clawloop.envs.remote.pool.START_PATIENCE", 0.02)
    monkeypatch.delenv("ENV_URL", raising=False)


@pytest.fixture
def serve():
    """Stops a stand-in after the test: `serve(Sleuth())`."""
    servers = []
    yield lambda server: servers.append(server) or server
    for server in servers:
        server.close()
