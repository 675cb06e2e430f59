import pytest

from tests.serve.live import LiveServer, config_for, world


@pytest.fixture
def upstream(model_server):
    return model_server(world)


@pytest.fixture
def serve(upstream):
    """Start servers in front of `upstream`: `serve(serve={"token": "…"}, budget={…})`."""
    servers = []

    def start(**settings):
        servers.append(LiveServer(config_for(upstream, **settings)))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
