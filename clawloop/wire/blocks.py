"""Streams that send a reply as one block after another, as the Messages and Responses APIs do."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Literal

from clawloop.core.messages import Json, Message, text_of
from clawloop.wire.chat_completions import StreamAssembler
from clawloop.wire.completions import ToolCall, calls_in
from clawloop.wire.format import ApiError, WireFormat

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


class BlockFormat(WireFormat):
    """A format that streams a reply block by block.

    Text is sent as it comes. Tool calls may interleave in chunks, so each is sent whole at the end.
    """

    _reply: StreamAssembler | None = None
    _open: tuple[Kind, list[str]] | None = None

    def stream_chunk(self, chunk: Json, original: bytes | None) -> bytes:
        events = []
        if self._reply is None:
            if not chunk.get("choices"):
                return b""
            self._reply = StreamAssembler()
            events.append(self.begin(chunk))
        self._reply.add(chunk)
        for choice in chunk.get("choices") or ():
            for kind, text in texts_in(choice.get("delta") or {}):
                if self._open is None or self._open[0] != kind:
                    events += [self._close(self._reply), self.open_block(kind)]
                    self._open = kind, []
                self._open[1].append(text)
                events.append(self.add_text(kind, text) if text else b"")
        return b"".join(events)

    def stream_end(self, error: ApiError | None) -> bytes:
        if error or self._reply is None:
            return self.fail(error or ApiError(502, "upstream_error", "the model's server sent no reply"))
        choice = self._reply.choices[min(self._reply.choices)]
        events = [self._close(self._reply), *map(self.add_call, calls_in(choice.message))]
        return b"".join([*events, self.end(choice.message, choice.finish_reason, self._reply.usage)])

    def _close(self, reply: StreamAssembler) -> bytes:
        if self._open is None:
            return b""
        kind, pieces = self._open
        return self.close_block(kind, "".join(pieces), reply.choices[min(reply.choices)].message)

    @abstractmethod
    def begin(self, first_chunk: Json) -> bytes: ...

    @abstractmethod
    def open_block(self, kind: Kind) -> bytes: ...

    @abstractmethod
    def add_text(self, kind: Kind, text: str) -> bytes: ...

    @abstractmethod
    def close_block(self, kind: Kind, text: str, so_far: Message) -> bytes: ...

    @abstractmethod
    def add_call(self, call: ToolCall) -> bytes: ...

    @abstractmethod
    def end(self, message: Message, finish_reason: str | None, usage: Json | None) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes: ...
