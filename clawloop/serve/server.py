"""Putting a server together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from clawloop.config.serve import address_of
from clawloop.core.digest import seed_from
from clawloop.core.events import Listener, Notice
from clawloop.llm.api import find_key
from clawloop.proxy.connection import Connection
from clawloop.proxy.server import listening
from clawloop.serve.access import announced, configured_keys, describe_keys, settle_keys
from clawloop.serve.assigning import Assigner
from clawloop.serve.background import Background
from clawloop.serve.chat import LiveChat
from clawloop.serve.config import LiveConfig
from clawloop.serve.metrics import ServerMetrics
from clawloop.serve.recording import Recorder
from clawloop.serve.routes import admin_routes
from clawloop.serve.trainer import open_trainer
from clawloop.traces import turns

CLOSING_SECONDS = 2.0
"""How long requests in flight get to finish."""


@asynccontextmanager
async def serving(config: LiveConfig, emit: Listener) -> AsyncIterator[str]:
    """Serve until the block ends. Gives the server's address."""
    settings = config.serve
    configured = configured_keys(settings)
    model_keys = {
        role: find_key(role, client)
        for role, client in config.clients.items()
        if client.provider != "local" and client.dry_run_role is None
    }
    async with AsyncExitStack() as stack:
        learning = await stack.enter_async_context(aclosing(Background()))
        trainer = await stack.enter_async_context(learning.entered(open_trainer(config, emit)))
        directory = trainer.directory
        keys = settle_keys(directory.run.path, configured)
        connections: dict[str, Connection] = {
            role: Connection(config.llm_clients[role], key, role)
            for role, key in model_keys.items()
            if role in ("task", "teacher")
        }
        for connection in connections.values():
            stack.push_async_callback(connection.close)
        secrets = [secret for secret in (*keys, *model_keys.values()) if secret]
        seed = seed_from(config.seed, "arms", await directory.store.run(turns.count_ever))
        assigner = Assigner(settings, directory.versions, seed, has_teacher="teacher" in trainer.clients)
        metrics = ServerMetrics()
        recorder = Recorder(directory.store, assigner, secrets, 60 * settings.conversation_minutes)
        chat = LiveChat(trainer.clients, connections, directory, recorder, trainer.activity, metrics)
        port = await stack.enter_async_context(
            listening(
                chat.routes(keys) + admin_routes(trainer, learning, recorder, metrics, keys.token),
                settings.host,
                settings.port,
                max_body_mb=settings.max_body_mb,
                closing_seconds=CLOSING_SECONDS,
                allowed_hosts=settings.allowed_hosts,
            )
        )
        address, model = address_of(settings.host, port), config.llm_clients["task"].model
        stack.enter_context(announced(directory.run.path, address, port))
        advice = "make that your agent's base URL, without /v1 for Anthropic's SDK"
        emit(Notice(f"Serving {model} at {address}/v1: {advice}."))
        emit(Notice(describe_keys(directory.run.path, configured)))
        again = "" if config.output_dir else f" To go on later: clawloop serve {directory.run.path}"
        emit(Notice(f"Version {directory.versions.current.number}, stored in {directory.run.path}.{again}"))
        if (router := directory.versions.current.policy.router) and router.uses_teacher:
            emit(Notice(f"The router gives some conversations to {router.teacher_model}."))
        trainer.remind()
        yield address
