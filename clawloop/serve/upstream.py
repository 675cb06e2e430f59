"""Forwards a chat request to the model's server, and its answer back as it arrives."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from aiohttp import web

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import Json
from clawloop.llm.connection import CONNECTION_ERRORS, Connection, no_completion
from clawloop.llm.protocol import ContextTooLong
from clawloop.llm.quirks import HOLD_FIELDS, Quirks, end_at_stop
from clawloop.llm.refusals import Refusal
from clawloop.proxy.chat import ChatExchange, as_api_error
from clawloop.proxy.forwarding import passed_on, relay_post, upstream_failure, upstream_refusal
from clawloop.serve.recording import Recording
from clawloop.wire.chat_completions import DONE, StreamAssembler, fix_finish_reason, problem_with
from clawloop.wire.completions import embedded_error, fault_in, is_empty
from clawloop.wire.events import EventReader, named_event
from clawloop.wire.format import NATIVE, ApiError, WireFormat, encode
from clawloop.wire.registry import UPSTREAM_FORMATS
from clawloop.wire.roles import for_translation

_CUT_SHORT = "the model's server ended its stream before the reply was whole"
_GARBLED = "the model's server sent an event that is no part of a reply"


class Relay:
    """Relays one upstream stream to the client, and records its reply.

    A chunk that needs no correction reaches the format with its original bytes.

    An event of the client's own protocol is sent on as it came, and read only to be recorded.
    """

    def __init__(self, recording: Recording, format: WireFormat, connection: Connection) -> None:
        self.is_over = False
        self.early_end = ApiError(502, "upstream_error", _CUT_SHORT)
        """The error for the client if the stream ends early."""
        self._recording = recording
        self._format = format
        self._connection = connection
        self._decoder = reader() if (reader := UPSTREAM_FORMATS[format.target].stream_reader) else None
        self._last_event = b""
        self._renamed: tuple[bytes, bytes] | None = None
        self._reader = EventReader()
        self._reply = StreamAssembler()
        self._last_chunk: Json = {}
        self._declared_done = False
        self._error: ApiError | None = None

    def feed(self, data: bytes) -> bytes:
        """Return the events to send for this read. An empty read is the stream's end."""
        events = []
        for payload in self._reader.feed(data):
            if self.is_over:
                break
            try:
                events.append(self._finish() if payload == DONE else self._read(payload))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.is_over = True
                self.early_end = ApiError(502, "upstream_error", _GARBLED) if data else self.early_end
        self.is_over |= not data
        return b"".join(events)

    def ending(self) -> bytes:
        """Return the last events of a stream that went well. They wait until its turn is stored."""
        return self._last_event if self._format.passes_through else self._format.stream_end(None)

    def error(self) -> ApiError | None:
        choices = self._reply.choices.values() if self._declared_done else ()
        is_whole = self._reply.finished or any(not is_empty(choice.message) for choice in choices)
        return self._error or (None if is_whole else self.early_end)

    def record(self) -> None:
        """Record how the stream ended. If the client left in mid-reply, the turn stays aborted."""
        if self.error() is None:
            first = self._reply.choices[min(self._reply.choices)]
            self._recording.finish(first.message, first.finish_reason, self._reply.usage)
            if self._format.passes_through:
                self._format.remember(self._recording.completion_id(), first.message)
        elif self.is_over:
            self._recording.fail("the upstream failed in mid-stream")

    def _read(self, payload: bytes) -> bytes:
        event = json.loads(payload.decode(errors="replace"))
        if self._decoder is None:
            return self._pass(event, payload)
        events = [self._pass(chunk, None) for chunk in self._decoder.chunks(event) if not self.is_over]
        if self._error:
            return b""
        if self._decoder.is_done:
            events.append(self._finish())
        if not self._format.passes_through:
            return b"".join(events)
        own = named_event(
            event.get("type", ""), payload.replace(*self._renamed) if self._renamed else payload
        )
        if self.is_over:
            self._last_event, own = own, b""
        return own

    def _pass(self, chunk: Json, payload: bytes | None) -> bytes:
        if error := embedded_error(chunk):
            if "error" in chunk or not self._format.passes_through:
                self.is_over, self._error = (
                    True,
                    upstream_refusal(self._connection, error[0], encode(error[1])),
                )
                return b""
            self._recording.fail("the model did not finish its reply")  # its client knows such ends
        changed = self._reply.add(chunk)
        if chunk.get("choices") or chunk.get("id"):  # some servers open with a chunk that has neither
            self._last_chunk = chunk
            if (id := self._recording.completion_id(chunk.get("id"))) != chunk.get("id"):
                self._renamed = (encode(chunk["id"]), encode(id)) if chunk.get("id") else None
                chunk["id"], changed = id, True
        return self._events_for(chunk, None if changed else payload)

    def _events_for(self, chunk: Json, payload: bytes | None) -> bytes:
        return b"" if self._format.passes_through else self._format.stream_chunk(chunk, payload)

    def _finish(self) -> bytes:
        self.is_over = self._declared_done = True
        if not (ends := self._reply.missing_ends()):
            return b""
        chunk = self._last_chunk | {"choices": ends, "usage": None}
        self._reply.add(chunk)
        return self._events_for(chunk, None)


class Hold(NamedTuple):
    """The fields that hold a reply to the agent's form, if any, and the function that reads such a reply."""

    fields: Json
    read: Callable[[str], str]

    def unwrap(self, completion: Json) -> None:
        for message in (choice["message"] for choice in completion["choices"]):
            if isinstance(held := message.get("content"), str) and (text := self.read(held)) != held:
                message["content"] = text
                completion.pop(NATIVE, None)


class Upstream:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._quirks: dict[str, Quirks] = {}
        """The known quirks by model, since one gateway may serve several."""

    async def answer(
        self, exchange: ChatExchange, body: Json, recording: Recording, hold: Hold
    ) -> web.StreamResponse:
        """Forward a request and send its answer to the client.

        `body` is the exchange's own, with the policy applied. A held reply is read whole before it is sent.
        """
        request = exchange.request
        try:
            response, applies_stop = await self._post(exchange, body, hold.fields)
            async with response:
                is_whole = hold.fields or response.content_type in ("application/json", "text/html")
                if response.status == 200 and body.get("stream") and not (is_whole or applies_stop):
                    return await self._relay(response, exchange, recording)
                data = await response.read()
        except CONNECTION_ERRORS as error:
            if request.transport is None or request.transport.is_closing():
                raise ConnectionResetError("it was the client that left") from None
            raise upstream_failure(self.connection, error) from None
        headers = passed_on(response.headers)
        if response.status >= 400:
            recording.fail(f"the upstream answered {response.status}")
            refused = upstream_refusal(self.connection, response.status, data, headers)
            if not exchange.format.is_native and Refusal(response.status, data).is_too_long:
                raise as_api_error(ContextTooLong(str(refused)))  # in the words on which the client compacts
            raise refused
        completion = self._completion_in(data, exchange.format, recording)
        if applies_stop:
            end_at_stop(completion, body["stop"])
        if hold.fields:
            hold.unwrap(completion)
        return await exchange.send(await recording.complete(completion), headers)

    async def _post(
        self, exchange: ChatExchange, body: Json, hold: Json
    ) -> tuple[aiohttp.ClientResponse, bool]:
        """Send a request upstream. Return the response, and whether it is left to us to apply `stop`.

        A request that is refused because of a known quirk is adapted and sent again. A client that has
        chosen both the model and its API keeps all its fields, and sees the refusal.
        """
        full: Json = {"model": self.connection.config.model} | body | hold
        format, path = exchange.format, UPSTREAM_FORMATS[exchange.format.target].path
        if not format.is_native:
            full["messages"] = for_translation(body["messages"], format.target)
        if not format.passes_through:
            options = full.pop("stream_options", None) or {}
            full |= {"stream_options": options | {"include_usage": True}} if body.get("stream") else {}
        keeps_all = format.is_native and self.connection.role == "task"
        required = {name for name in body if keeps_all or name in HOLD_FIELDS} - hold.keys()
        model = str(full["model"])
        quirks = before = self._quirks.get(model) or Quirks.of(format.target)
        while True:
            chat = {} if format.passes_through else quirks.adapt(full, required)
            if applies_stop := bool(chat and full.get("stop") and "stop" not in chat):
                chat = _unstreamed(chat)
            held = quirks.adapt(hold)
            sent = _translated(chat, format) if chat else _with(format.native_request(full), held, format)
            sent = quirks.without_stale(_unstreamed(sent) if hold else sent)
            response = await relay_post(self.connection, path, encode(sent), exchange.request)
            if response.status == 200:
                if quirks is not before:
                    quirks.warn_of_new(before, model)
                    self._quirks[model] = quirks
                return response, applies_stop
            refusal = Refusal(response.status, await response.read())
            if not (learned := quirks.after(refusal, chat or held, sent, required)):
                return response, applies_stop
            quirks = learned

    async def _relay(
        self, upstream: aiohttp.ClientResponse, exchange: ChatExchange, recording: Recording
    ) -> web.StreamResponse:
        relay = Relay(recording, exchange.format, self.connection)
        async with exchange.stream(passed_on(upstream.headers), relay.ending) as response:
            try:
                while not relay.is_over:
                    data = b""
                    try:
                        data = await upstream.content.readany()
                    except CONNECTION_ERRORS as error:
                        relay.early_end = upstream_failure(self.connection, error)
                    if events := relay.feed(data):
                        await response.write(events)
            finally:
                relay.record()  # a client may leave as soon as it has seen the finish_reason
            await recording.stored()
            if failure := relay.error():
                raise failure
        if not upstream.content.is_eof():  # a connection that is read to its end can be used again
            with suppress(*CONNECTION_ERRORS):
                await asyncio.wait_for(upstream.content.read(), 0.05)
        return response

    def _completion_in(self, data: bytes, format: WireFormat, recording: Recording) -> Json:
        status = 502
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            reply = json.loads(data.decode(errors="replace"))
            completion = UPSTREAM_FORMATS[format.target].parse_reply(reply)
            completion |= {} if format.target == "chat_completions" else {"created": int(time.time())}
            choices, fault = completion.get("choices"), fault_in(completion)
            if format.passes_through and choices:  # its client knows ends that we do not, like pause_turn
                if fault:
                    recording.completion_id(completion.get("id"))
                    recording.fail("the model did not finish its reply")
                return completion | {NATIVE: reply}
            if fault:
                status, data = fault[0], encode(fault[1])
            elif choices and not any(problem_with({"role": "assistant"} | c["message"]) for c in choices):
                for choice in choices:
                    fix_finish_reason(choice, choice["message"])
                return completion
        problem = no_completion(self.connection.name, self.connection.role, self.connection.without_key(data))
        raise ApiError(status, "upstream_error", problem)


def _unstreamed(request: Json) -> Json:
    return {name: value for name, value in request.items() if not name.startswith("stream")}


def _with(native: Json, fields: Json, format: WireFormat) -> Json:
    """Return a client's own request with these chat fields, translated, beside what it has in their place."""
    if not fields:
        return native
    bare = {"model": "", "messages": [{"role": "user", "content": "Hi"}]}
    before, after = _translated(bare, format), _translated(bare | fields, format)
    return native | {name: (native.get(name) or {}) | after[name] for name in after.keys() - before.keys()}


def _translated(chat: Json, format: WireFormat) -> Json:
    target = UPSTREAM_FORMATS[format.target]
    try:
        return target.render_request(target.with_cache_markers(chat))
    except EpisodeError as error:
        raise as_api_error(error) from None
