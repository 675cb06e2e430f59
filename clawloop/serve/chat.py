"""The chat routes of `serve`: apply the current policy, get the model's reply, and record the turn."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from clawloop.agent.agent import as_read, with_policy
from clawloop.agent.embedding import embed_opening, embed_request
from clawloop.agent.policy import Policy
from clawloop.config.llm import Role
from clawloop.core.errors import ClawloopError
from clawloop.core.messages import Json, json_or
from clawloop.llm.client import LLMClient
from clawloop.llm.connection import Connection
from clawloop.llm.factory import Clients
from clawloop.llm.protocol import LENGTH_OPTIONS, Request
from clawloop.proxy.chat import ChatExchange, as_api_error, body_of, completion_of, model_routes, request_of
from clawloop.proxy.server import Route
from clawloop.runs.versions import label_of
from clawloop.serve.directory import ServeDirectory
from clawloop.serve.metrics import ServerMetrics
from clawloop.serve.recording import Recorder, Recording
from clawloop.serve.schedule import Activity
from clawloop.serve.upstream import Hold, Upstream
from clawloop.traces.turns import LiveTurn
from clawloop.wire.format import ApiError, Histories

VERSION_HEADER = "X-Clawloop-Version"


@dataclass
class LiveChat:
    """Answers users' chat requests.

    Users' requests bypass the ledger: a spent budget stops learning, never serving.
    """

    clients: Clients
    connections: Mapping[str, Connection]
    """The connections to models' servers, by role. A model that runs in this process has none."""
    directory: ServeDirectory
    recorder: Recorder
    activity: Activity
    metrics: ServerMetrics
    embedder: LLMClient | None

    def __post_init__(self) -> None:
        self.connection = self.connections.get("task")
        self._upstreams = {role: Upstream(connection) for role, connection in self.connections.items()}

    def routes(self, keys: Sequence[str]) -> list[Route]:
        name, histories = self.clients["task"].config.model, Histories(self.recorder.history)
        return model_routes(self, name, keys, histories, self._embed)

    async def _embed(self, body: Json, forward: Callable[[], Awaitable[web.Response]]) -> web.Response:
        """Count embeddings in the metrics. They are no turn of a conversation, so they are not recorded."""
        turn = LiveTurn(body, version=self.directory.versions.current.number)
        with self.metrics.request("embeddings", turn):
            response = await forward()
            answer = json_or(response.body, None) if isinstance(response.body, bytes) else None
            turn.reply = {"role": "assistant"}
            turn.usage = answer.get("usage") if isinstance(answer, dict) else None
            return response

    async def with_policy(self, body: Json) -> Json:
        return body_of(
            await self._applied(self.directory.versions.current.policy.for_role("task"), body), body
        )

    async def chat(self, exchange: ChatExchange) -> web.StreamResponse:
        request, body, versions = exchange.request, exchange.body, self.directory.versions
        prefix = _id_prefix(exchange)
        if request.headers.get("X-Turn-Type", "").lower() == "side":
            current = versions.current
            unrecorded = Recording(None, LiveTurn(body, version=current.number), prefix)
            return await self._answer(exchange, Policy(weights=current.policy.weights), unrecorded)
        for version in filter(None, (versions.current, versions.candidate)):  # recording picks the model
            with _as_api_errors():
                await embed_opening(self.embedder, version.policy.router, body["messages"])
        with self.activity.request(), self.recorder.recording(exchange, prefix) as recording:
            policy = versions.policy(recording.turn.version)
            if recording.follows_rollback:
                exchange = exchange.with_own_history()
            if (role := recording.turn.role) != "task":
                exchange = self._redirected(exchange, role)
                recording.id_prefix = _id_prefix(exchange)
            return await self._answer(exchange, policy.for_role(role), recording)

    def _redirected(self, exchange: ChatExchange, role: Role) -> ChatExchange:
        """Return the same request, addressed to another role's model."""
        config, connection = self.clients[role].config, self.connections.get(role)
        exchange = exchange.for_server(config.protocols if connection else ("chat_completions",))
        exchange.body = exchange.body | {"model": config.kept(exchange.body.get("model")) or config.model}
        if config.max_tokens:  # the caller chose its limit for the task's model
            limits = [name for name in LENGTH_OPTIONS if name in exchange.body]
            exchange.body |= dict.fromkeys(limits, config.max_tokens)
        return exchange

    async def _applied(self, policy: Policy, body: Json) -> Request:
        with _as_api_errors():
            await embed_request(self.embedder, policy, body["messages"])
        return with_policy(request_of(body), policy, self.directory.run.path)

    async def _answer(
        self, exchange: ChatExchange, policy: Policy, recording: Recording
    ) -> web.StreamResponse:
        exchange.headers = [(VERSION_HEADER, label_of(recording.turn.version))]
        client = self.clients[policy.role]
        try:
            with self.metrics.request(str(exchange.format.api), recording.turn):
                request = await self._applied(policy, body := exchange.body)
                if upstream := self._upstreams.get(client.role):
                    hold = Hold(request.hold, policy.read_reply)
                    return await upstream.answer(exchange, body_of(request, body), recording, hold)
                return await exchange.answer(
                    lambda: self._complete_here(client, request, body, recording, policy)
                )
        except ApiError as error:
            error.headers = [*error.headers, *exchange.headers]
            raise

    async def _complete_here(
        self, client: LLMClient, request: Request, body: Json, recording: Recording, policy: Policy
    ) -> Json:
        try:
            reply = as_read(await client.backend.complete(request), request, policy)
        except ClawloopError as error:
            recording.fail(str(error))
            raise as_api_error(error) from None
        return await recording.complete(completion_of(reply, body.get("model", client.config.model)))


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except ClawloopError as error:
        raise as_api_error(error) from None


def _id_prefix(exchange: ChatExchange) -> str:
    """Return the prefix that a reply's id must have.

    A server that keeps histories must get its own ids back, whatever they look like.
    """
    return "" if exchange.format.is_native else exchange.format.id_prefix
