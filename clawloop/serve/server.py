"""Assembles a server, with its health, feedback, metrics and admin routes."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from aiohttp import web

from clawloop.agent.embedding import embed_with
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.config.llm import AGENT_ROLES, EMBEDDER
from clawloop.config.serve import address_of
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import seed_from
from clawloop.core.errors import RunFailed
from clawloop.core.events import Listener, Notice
from clawloop.core.messages import Json, shorten
from clawloop.llm.client import LLMClient
from clawloop.llm.connection import Connection, find_key
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.proxy.server import Route, json_response, listening
from clawloop.serve.access import announced, configured_keys, describe_keys, settle_keys
from clawloop.serve.assigning import Assigner
from clawloop.serve.chat import LiveChat
from clawloop.serve.config import LiveConfig
from clawloop.serve.metrics import ServerMetrics
from clawloop.serve.recording import Recorder
from clawloop.serve.schedule import Background
from clawloop.serve.trainer import LiveTrainer, open_trainer
from clawloop.traces import turns
from clawloop.traces.redaction import redact
from clawloop.wire.format import ApiError, malformed, parse_object

MAX_FEEDBACK_CHARS = 20_000
CLOSING_SECONDS = 2.0
"""How long requests in flight get to finish."""


def admin_routes(
    trainer: LiveTrainer, learning: Background, recorder: Recorder, metrics: ServerMetrics, token: str
) -> list[Route]:
    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def feedback(request: web.Request) -> web.Response:
        body = parse_object(await request.read())
        id, reward, text = body.get("id"), body.get("reward"), body.get("text")
        if not (id and isinstance(id, str) and id.isascii()):
            raise malformed("id must be the id of a completion")
        if isinstance(reward, bool) or not isinstance(reward, int | float) or not 0 <= reward <= 1:
            raise malformed("reward must be a number from 0 to 1")
        if not isinstance(text, str | None):
            raise malformed("text must be a string")
        text = shorten(await in_thread(redact, text or "", recorder.secrets_of(request)), MAX_FEEDBACK_CHARS)
        await recorder.settled(id)
        try:
            await trainer.directory.store.run(turns.give_feedback, id, reward, text)
        except RunFailed as error:
            raise ApiError(503, "not_stored", str(error)) from None
        metrics.feedback.observe(reward)
        if trainer.directory.versions.candidate:
            await learning.run(trainer.review_canary())
        return json_response({"status": "ok", "id": id})

    async def train_step(request: web.Request) -> web.Response:
        parse_object(await request.read() or b"{}")
        return json_response(await learning.run(trainer.step()))

    async def rollback(request: web.Request) -> web.Response:
        return json_response(await learning.run(trainer.roll_back(await _version_in(request))))

    async def approve(request: web.Request) -> web.Response:
        return json_response(await learning.run(trainer.approve(await _version_in(request))))

    async def state() -> Json:
        return await learning.run(trainer.status()) | {"unrecorded_requests": recorder.failures}

    async def status(request: web.Request) -> web.Response:
        return json_response(await state())

    async def scrape(request: web.Request) -> web.Response:
        return metrics.response(await state())

    keys = [token]
    return [
        Route("GET", "/health", health),
        Route("POST", "/v1/feedback", feedback, keys),
        Route("POST", "/v1/admin/train_step", train_step, keys),
        Route("POST", "/v1/admin/rollback", rollback, keys),
        Route("POST", "/v1/admin/approve", approve, keys),
        Route("GET", "/v1/admin/status", status, keys),
        Route("GET", "/metrics", scrape, keys),
    ]


async def _version_in(request: web.Request) -> int | None:
    number = parse_object(await request.read() or b"{}").get("version")
    if number is not None and type(number) is not int:
        raise malformed("version must be a whole number")
    return number


@asynccontextmanager
async def _live_embedder(config: LiveConfig, policy: Policy) -> AsyncIterator[LLMClient | None]:
    """Open the embedder of users' requests: it is outside the budget, and waits out no outage."""
    embedder = config.llm_clients.get(EMBEDDER)
    hurried = {EMBEDDER: embedder.model_copy(update={"max_retries": 1})} if embedder else {}
    async with open_clients(hurried, Ledger(BudgetConfig())) as clients:
        if policy.embedder and not policy.embedder.address:  # or the first request would wait for it to load
            await embed_with(clients.get(EMBEDDER), policy.embedder, ["Hello"])
        yield clients.get(EMBEDDER)


@asynccontextmanager
async def serving(config: LiveConfig, emit: Listener) -> AsyncIterator[str]:
    """Serve until the block ends, and yield the server's address."""
    settings = config.serve
    configured = configured_keys(settings)
    model_keys = {
        role: find_key(role, client)
        for role, client in config.clients.items()
        if client.provider != "local" and not client.is_mock
    }
    async with AsyncExitStack() as stack:
        learning = await stack.enter_async_context(aclosing(Background()))
        trainer = await stack.enter_async_context(learning.entered(open_trainer(config, emit)))
        directory = trainer.directory
        keys = settle_keys(directory.run.path, configured)
        connections: dict[str, Connection] = {
            role: Connection(config.llm_clients[role], key, role)
            for role, key in model_keys.items()
            if role in AGENT_ROLES
        }
        for connection in connections.values():
            stack.push_async_callback(connection.close)
        secrets = [secret for secret in (*keys, *model_keys.values()) if secret]
        seed = seed_from(config.seed, "arms", await directory.store.run(turns.count_ever))
        assigner = Assigner(settings, directory.versions, seed, trainer.clients)
        metrics = ServerMetrics()
        recorder = Recorder(directory.store, assigner, secrets, 60 * settings.conversation_minutes)
        embedder = await stack.enter_async_context(_live_embedder(config, directory.versions.current.policy))
        chat = LiveChat(
            trainer.clients, connections, directory, recorder, trainer.activity, metrics, embedder
        )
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
