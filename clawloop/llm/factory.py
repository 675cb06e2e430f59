"""Creates the client and backend for each role's config."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from clawloop.config.llm import LLMClientConfig, Role
from clawloop.core.errors import require_extra
from clawloop.llm.client import LLMClient
from clawloop.llm.embedding import EmbeddingClient
from clawloop.llm.ledger import Meter
from clawloop.llm.mock import MockBackend
from clawloop.llm.protocol import Backend

Clients = Mapping[str, LLMClient]


@asynccontextmanager
async def open_clients(configs: Mapping[Role, LLMClientConfig], meter: Meter) -> AsyncIterator[Clients]:
    """Return a live client for each role. Makes no call, and loads no model before its first request."""
    clients: dict[str, LLMClient] = {}
    answered: set[str] = set()
    async with AsyncExitStack() as stack:
        for role, config in configs.items():
            if role == "embedder":
                clients[role] = EmbeddingClient(config, meter, answered)
            else:
                backend = make_backend(role, config, [client.backend for client in clients.values()])
                clients[role] = LLMClient(role, config, backend, meter, answered)
            stack.push_async_callback(clients[role].close)
        yield clients


def make_backend(role: str, config: LLMClientConfig, others: list[Backend]) -> Backend:
    """Return the backend for a client's config.

    Roles that name the same local model share its weights through `others`.
    """
    if config.dry_run_role is not None:
        return MockBackend(config.dry_run_role)
    if config.provider == "local":
        require_extra("local", "provider: local", "torch", "transformers")
        from clawloop.llm.local.backend import LocalBackend

        return LocalBackend(config, others)
    from clawloop.llm.api import ApiBackend

    return ApiBackend(role, config)
