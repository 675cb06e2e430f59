"""Records each request as a turn. A failure to record never fails the request."""

import asyncio
import logging
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from aiohttp import web

from clawloop.core.digest import digest
from clawloop.core.errors import describe
from clawloop.core.messages import Json, Message
from clawloop.proxy.chat import ChatExchange
from clawloop.proxy.forwarding import SECRET_HEADERS
from clawloop.proxy.server import key_of
from clawloop.serve.assigning import Assigner
from clawloop.traces import turns
from clawloop.traces.store import Store
from clawloop.traces.turns import Earlier, LiveTurn
from clawloop.wire.completions import finish_of
from clawloop.wire.format import ApiError, new_id

SESSION_HEADERS = (
    "X-Session-Id",
    "session_id",
    "X-Session-Affinity",
    "session-id",
    "X-Claude-Code-Session-Id",
)
THREAD_HEADERS = ("thread-id", "X-Claude-Code-Agent-Id")
"""The headers that tell a subagent's conversation from the others of its session."""
STORE_TIMEOUT = 2.0
"""Seconds that the end of a reply waits for its record."""
MAX_UNSTORED = 2_000

_USABLE_ID = re.compile(r"[!-~]{1,200}")
_WARNING_SECONDS = 60

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, store: Store, assigner: Assigner, secrets: Sequence[str], idle_seconds: float) -> None:
        self.failures = 0
        self._store = store
        self._assigner = assigner
        self._secrets = secrets
        self._idle_seconds = idle_seconds
        self._unstored: dict[str, asyncio.Event] = {}
        self._openers: dict[str, LiveTurn] = {}
        """Each session's first turn, until it is stored. Turns sent beside it go to the same arm."""
        self._warned = -float("inf")

    @contextmanager
    def recording(self, exchange: ChatExchange, id_prefix: str) -> Iterator["Recording"]:
        """Yield the recording of a request. Its turn is stored however it ends, even if it is cancelled."""
        turn, earlier = self._turn_for(exchange)
        recording = Recording(self, turn, id_prefix)
        recording.follows_rollback = earlier is not None and not self._assigner.may_go_on(earlier.version)
        try:
            yield recording
        except ApiError as error:
            recording.fail(str(error))
            raise
        finally:
            recording.fail("aborted")

    def history(self, id: str) -> list[Message] | None:
        """Return a recorded turn's messages and reply, redacted as they were stored."""
        with suppress(sqlite3.Error):
            return turns.messages_of(self._store.reader, id)
        return None

    def secrets_of(self, request: web.Request) -> tuple[str, ...]:
        sent = [value for name, value in request.headers.items() if name.lower() in SECRET_HEADERS]
        return (*self._secrets, key_of(request), *sent)

    def reserve(self, offered: object, id_prefix: str) -> str:
        """Reserve and return a turn's id: the server's own, unless it was used before.

        Feedback must name one turn.
        """
        id = offered if isinstance(offered, str) and _USABLE_ID.fullmatch(offered) else None
        with suppress(sqlite3.Error):
            if id and turns.is_taken(self._store.reader, id):
                id = None
        if id is None or id in self._unstored:
            id = new_id(id_prefix)
        self._unstored[id] = asyncio.Event()
        return id

    def store(self, turn: LiveTurn) -> None:
        def release(writing: asyncio.Future[None]) -> None:
            self._release(turn)
            if error := writing.exception():
                self._note_failure(describe(error))

        if len(self._unstored) > MAX_UNSTORED:
            self._release(turn)
            self._note_failure("the disk is not keeping up")
        else:
            writing = self._store.submit(turns.record, turn, self._idle_seconds)
            asyncio.wrap_future(writing).add_done_callback(release)

    async def settled(self, id: str) -> None:
        if unstored := self._unstored.get(id):
            await unstored.wait()

    def _turn_for(self, exchange: ChatExchange) -> tuple[LiveTurn, Earlier | None]:
        request, body = exchange.request, exchange.body
        session = next(filter(None, map(request.headers.get, SESSION_HEADERS)), None)
        ends_session = request.headers.get("X-Session-Done", "").lower() in ("1", "true", "yes", "on")
        threads = [id for id in map(request.headers.get, THREAD_HEADERS) if id and id != session]
        turn = LiveTurn(body, session and digest(session, *threads), ends_session, self.secrets_of(request))
        turn.rater = digest(rater) if (rater := exchange.end_user or session) else None
        earlier = None
        with suppress(sqlite3.Error):
            earlier = turns.earlier(self._store.reader, turn, self._idle_seconds)
        opener = self._openers.setdefault(turn.session, turn) if turn.session and not earlier else turn
        if opener is turn or not self._assigner.may_go_on(opener.version):
            turn.version, turn.assignment = self._assigner.choose(earlier)
            turn.role = self._assigner.role_for(turn, earlier)
        else:
            turn.version, turn.assignment = opener.version, opener.assignment
            turn.role = opener.role
        return turn, earlier

    def _release(self, turn: LiveTurn) -> None:
        self._unstored.pop(turn.id).set()
        if turn.session and self._openers.get(turn.session) is turn:
            del self._openers[turn.session]

    def _note_failure(self, reason: str) -> None:
        self.failures += 1
        if time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning("Requests are served, but not recorded: %s", reason)


class Recording:
    """One turn's outcome: the first call of `finish` or `fail` sets it. Stored only with a recorder."""

    def __init__(self, recorder: Recorder | None, turn: LiveTurn, id_prefix: str) -> None:
        self.turn = turn
        self.id_prefix = id_prefix
        self.follows_rollback = False
        """Whether the previous turn was answered by a version that has since been rolled back."""
        self._recorder = recorder

    def completion_id(self, offered: object = None) -> str:
        """Return the completion's id, given the one that the model's server chose."""
        if not self.turn.id:
            offered = offered if str(offered).startswith(self.id_prefix) else None
            unrecorded = str(offered or new_id(self.id_prefix))
            self.turn.id = self._recorder.reserve(offered, self.id_prefix) if self._recorder else unrecorded
        return self.turn.id

    def finish(self, message: Message, finish_reason: str | None, usage: Json | None) -> None:
        if self._is_open:
            self.turn.reply = message | {"role": "assistant"}
            self.turn.finish_reason, self.turn.usage = finish_of(finish_reason), usage
            self._store()

    async def complete(self, completion: Json) -> Json:
        """Store a whole completion, and return it with the id that feedback can name."""
        completion["id"] = self.completion_id(completion.get("id"))
        first = completion["choices"][0]
        self.finish(first["message"], first.get("finish_reason"), completion.get("usage"))
        await self.stored()
        return completion

    def fail(self, error: str) -> None:
        if self._is_open:
            self.turn.error = error
            self._store()

    async def stored(self) -> None:
        """Wait until the turn is stored.

        Call it before a reply's last bytes, so that the reply survives `kill -9`.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(STORE_TIMEOUT):
                if self._recorder:
                    await self._recorder.settled(self.turn.id)

    @property
    def _is_open(self) -> bool:
        return self.turn.reply is None and self.turn.error is None

    def _store(self) -> None:
        if self._recorder:
            self.completion_id()
            self._recorder.store(self.turn)
