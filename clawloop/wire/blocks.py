"""Streams that send a reply as one block after another, as the Messages and Responses APIs do."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from clawloop.config.llm import Api
from clawloop.core.messages import Json, Message, json_or, text_of
from clawloop.wire.chat_completions import PartialCall, StreamAssembler
from clawloop.wire.completions import ToolCall
from clawloop.wire.format import ApiError, Histories, WireFormat
from clawloop.wire.signatures import add_state, as_signature, signed_id

Kind = Literal["reasoning", "text", "refusal"]


def texts_in(message: Message) -> Iterator[tuple[Kind, str]]:
    """Return the texts of a message, or of a chunk's delta."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if (reasoning := reasoning if isinstance(reasoning, str) else "") or message.get("thinking_blocks"):
        yield "reasoning", reasoning
    if text := text_of(message, markers=False):
        yield "text", text
    if message.get("refusal"):
        yield "refusal", str(message["refusal"])


def blocks_in(message: Message) -> list[tuple[Kind, str]]:
    """Return the texts of a whole reply. One that calls tools needs a reasoning block to carry its state."""
    texts = list(texts_in(message))
    needs_carrier = message.get("tool_calls") and add_state({}, message) and "reasoning" not in dict(texts)
    return [("reasoning", ""), *texts] if needs_carrier else texts


def is_whole(call: ToolCall) -> bool:
    """Whether a call's arguments are a complete JSON object."""
    return call.raw_arguments.rstrip().endswith("}") and isinstance(json_or(call.raw_arguments, None), dict)


class BlockFormat(WireFormat):
    """A format that streams a reply block by block.

    Texts and the arguments of tool calls are sent as they come. Calls may interleave in chunks while
    blocks may not, so whatever arrives during a call waits until that call's arguments are whole.
    """

    def __init__(self, target: Api = "chat_completions", histories: Histories | None = None) -> None:
        super().__init__(target, histories)
        self._reply = StreamAssembler()
        self._text: tuple[Kind, list[str]] | None = None
        self._call: PartialCall | None = None
        """The open block is this call, or that text, or neither."""
        self._calls_begun = self._pieces_sent = 0
        self._waiting: list[tuple[Kind, str]] = []
        self._state: Json = {}
        """The server's own fields that no reasoning block has carried yet."""

    def stream_chunk(self, chunk: Json, original: bytes | None) -> bytes:
        start = self.begin(chunk) if chunk.get("choices") and not self._reply.choices else b""
        self._reply.add(chunk)
        for choice in chunk.get("choices") or ():
            self._waiting += texts_in(delta := choice.get("delta") or {})
            add_state(self._state, delta)
        return start + b"".join(self._advance())

    def stream_end(self, error: ApiError | None) -> bytes:
        if error or not self._reply.choices:
            return self.fail(error or ApiError(502, "upstream_error", "the model's server sent no reply"))
        choice = self._reply.choices[min(self._reply.choices)]
        if self._call and (error := self.error_for(self._as_sent(self._call), choice.finish_reason)):
            return self.fail(error)
        events = [*(self._close() if self._call else ()), *self._texts()]
        events += self._make_way_for_call() if choice.calls else self._close()
        while self._calls_begun < len(choice.calls):
            self._calls_begun += 1
            call = self._as_sent(choice.calls[self._calls_begun - 1])
            events.append(self.add_call(replace(call, raw_arguments=call.raw_arguments or "{}")))
        return b"".join([*events, self.end(choice.message, choice.finish_reason, self._reply.usage)])

    def _advance(self) -> Iterator[bytes]:
        """Yield the events for all that can be sent now."""
        calls = self._reply.choices[min(self._reply.choices)].calls if self._reply.choices else []
        while True:
            following = calls[self._calls_begun] if self._calls_begun < len(calls) else None
            if self._call:
                if piece := "".join(self._call.arguments[self._pieces_sent :]):
                    yield self.add_arguments(piece)
                self._pieces_sent = len(self._call.arguments)
                if not ((following or self._waiting) and is_whole(self._as_sent(self._call))):
                    return
                yield from self._close()
            yield from self._texts()
            if not (following and following.name and self.streams(following.name)):
                return
            if not "".join(following.arguments).lstrip().startswith("{"):
                return
            yield from self._make_way_for_call()
            self._call, self._pieces_sent, self._calls_begun = following, 0, self._calls_begun + 1
            yield self.open_call(self._as_sent(following))

    def _texts(self) -> Iterator[bytes]:
        waiting, self._waiting = self._waiting, []
        for kind, text in waiting:
            if self._text is None or self._text[0] != kind:
                yield from self._close()
                self._text = kind, []
                yield self.open_block(kind)
            self._text[1].append(text)
            if text:
                yield self.add_text(kind, text)

    def _make_way_for_call(self) -> Iterator[bytes]:
        if self._state:
            self._waiting.append(("reasoning", ""))
            yield from self._texts()
        yield from self._close()

    def _close(self) -> Iterator[bytes]:
        if self._call:
            yield self.close_call(self._as_sent(self._call))
        elif self._text:
            (kind, pieces), signature = self._text, ""
            if kind == "reasoning":
                signature, self._state = as_signature(self._state), {}
            yield self.close_block(kind, "".join(pieces), signature)
        self._call = self._text = None

    def _as_sent(self, call: PartialCall) -> ToolCall:
        id = signed_id({"id": f"call_{self._calls_begun - 1}"} | call.fields)
        return ToolCall(id, call.name, "".join(call.arguments))

    def streams(self, tool: str) -> bool:
        """Whether the arguments of this tool can be sent in pieces."""
        return True

    def error_for(self, last: ToolCall, finish_reason: str | None) -> ApiError | None:
        """Return the error that must end a stream whose open call has no more pieces, if any."""
        return None

    @abstractmethod
    def begin(self, first_chunk: Json) -> bytes: ...

    @abstractmethod
    def open_block(self, kind: Kind) -> bytes: ...

    @abstractmethod
    def add_text(self, kind: Kind, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, kind: Kind, text: str, signature: str) -> bytes: ...

    @abstractmethod
    def open_call(self, call: ToolCall) -> bytes: ...

    @abstractmethod
    def add_arguments(self, piece: str) -> bytes: ...

    @abstractmethod
    def close_call(self, call: ToolCall) -> bytes: ...

    @abstractmethod
    def add_call(self, call: ToolCall) -> bytes:
        """Return the events for a call that is sent whole."""

    @abstractmethod
    def end(self, message: Message, finish_reason: str | None, usage: Json | None) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes: ...
