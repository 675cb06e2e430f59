"""The A2A server that the green calls. Its messages name no run, so each assessment has its own URL."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from clawloop.config.serve import address_of
from clawloop.core.errors import ConfigError, EpisodeError, RunFailed
from clawloop.envs.entropic.green import CARD_PATH, text_in, text_message
from clawloop.proxy.server import Route, json_response, listening

MAX_QUESTION_MB = 16

_INVALID_REQUEST = -32600
_CARD = {
    "name": "clawloop",
    "description": "Answers the CRM questions of one assessment.",
    "version": "1.0.0",
    "protocolVersion": "0.3.0",
    "preferredTransport": "JSONRPC",
    "capabilities": {},
    "defaultInputModes": ["text"],
    "defaultOutputModes": ["text"],
    "skills": [],
}

Respond = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
"""A function from the green's question to an object with an `answer`, which makes it final."""


class Purple:
    """The agent's side of one assessment."""

    def __init__(self, task_ids: Collection[str], respond: Respond) -> None:
        self.url = ""
        self.replies: dict[str, asyncio.Future[dict[str, Any]]] = {}
        """The replies by task id. A task that is asked again gets the same reply, at no further cost."""
        self._task_ids = task_ids
        self._respond = respond
        self._wrong_task: EpisodeError | None = None

    def raise_failure(self) -> None:
        """Raise what failed on our side, which the green can only report as a failed call."""
        for reply in self.replies.values():
            if reply.done() and not reply.cancelled():
                reply.result()
        if self._wrong_task:
            raise self._wrong_task

    async def card(self, request: web.Request) -> web.Response:
        return json_response(_CARD | {"url": self.url})

    async def message(self, request: web.Request) -> web.Response:
        try:
            call = await request.json()
            call_id, message = call["id"], call["params"]["message"]
            text = text_in(message)
        except (ValueError, LookupError, TypeError, RecursionError):
            error = {"code": _INVALID_REQUEST, "message": "Expected message/send with a text part."}
            return json_response({"jsonrpc": "2.0", "id": None, "error": error})
        try:
            context_id, reply = await self._reply_to(text, message.get("contextId"))
            result = text_message("agent", json.dumps(reply)) | {"contextId": context_id}
        except Exception:  # any reply would be scored, and an empty one may even win
            status = {"state": "failed", "message": text_message("agent", "The agent could not answer.")}
            name = secrets.token_hex(8)
            result = {"kind": "task", "id": name, "contextId": name, "status": status}
        return json_response({"jsonrpc": "2.0", "id": call_id, "result": result})

    async def _reply_to(self, text: str, context_id: object) -> tuple[str, dict[str, Any]]:
        """Return the task's id, which serves as the id of its conversation, and the reply."""
        if isinstance(context_id, str) and context_id in self.replies:
            return context_id, await asyncio.shield(self.replies[context_id])
        question = json.loads(text)
        task_id = str(question["task_id"])
        if task_id not in self._task_ids:
            self._wrong_task = EpisodeError(f"the green asked for task {task_id}, outside this assessment")
            raise self._wrong_task
        if task_id not in self.replies:
            self.replies[task_id] = asyncio.ensure_future(self._respond(question))
        return task_id, await asyncio.shield(self.replies[task_id])


@asynccontextmanager
async def serve_purple(host: str, task_ids: Collection[str], respond: Respond) -> AsyncIterator[Purple]:
    purple = Purple(task_ids, respond)
    path = f"/{secrets.token_urlsafe(16)}"  # whoever knows it can spend this episode's model call
    routes = [Route("GET", path + CARD_PATH, purple.card), Route("POST", f"{path}/", purple.message)]
    async with listening(routes, host, max_body_mb=MAX_QUESTION_MB) as port:
        purple.url = f"{address_of(host, port)}{path}/"
        try:
            yield purple
        finally:
            for reply in purple.replies.values():
                reply.cancel()


async def check_agent_host(host: str) -> None:
    try:
        async with listening([], host):
            pass
    except RunFailed:
        raise ConfigError(
            f"env_config.agent_host: cannot listen on {host}; name an address of this machine"
        ) from None
