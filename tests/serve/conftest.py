import sys

import pytest

from clawloop.cli.app import main
from tests.serve.live import LiveServer, config_for, world


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process: (exit code, stdout, stderr)."""
    monkeypatch.delenv("CLAWLOOP_TOKEN", raising=False)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["clawloop", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def upstream(model_server):
    return model_server(world)


@pytest.fixture
def serve(upstream):
    """Start servers in front of `upstream`: `serve(serve={"token": "…"}, budget={…})`."""
    servers = []

    def start(config=None, **settings):
        servers.append(LiveServer(config or config_for(upstream, **settings)))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
