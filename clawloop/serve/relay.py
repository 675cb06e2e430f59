"""One upstream stream, from its bytes to the events that the client is sent."""

import json

from clawloop.proxy.events import DONE, Assembly, EventReader, event
from clawloop.proxy.wire import ApiError, Json
from clawloop.serve.recording import Recording

_CUT_SHORT = ApiError(502, "upstream_error", "the model's server ended its stream before the reply was whole")
_GARBLED = ApiError(502, "upstream_error", "the model's server sent an event that is no chat chunk")


class Relay:
    """A chunk that needs no mending is passed on as its very bytes."""

    def __init__(self, recording: Recording, with_usage: bool) -> None:
        self.is_over = False
        self.cut_by = _CUT_SHORT
        """What to tell the client if the stream ends early."""
        self._recording = recording
        self._with_usage = with_usage
        self._reader = EventReader()
        self._assembly = Assembly()
        self._frame: Json = {}
        self._declared_done = False
        self._error: Json | None = None

    def feed(self, data: bytes) -> bytes:
        """The events to send for this read. An empty read is the stream's end."""
        events = []
        for payload in self._reader.feed(data):
            if self.is_over:
                break
            try:
                events.append(self._finish() if payload == DONE else self._pass(payload))
            except (ValueError, TypeError, AttributeError, RecursionError):
                self.is_over, self.cut_by = True, _GARBLED if data else self.cut_by
        self.is_over |= not data
        return b"".join(events)

    def error_event(self) -> Json | None:
        is_whole = self._assembly.finished or (self._declared_done and self._assembly.choices)
        return self._error or (None if is_whole else self.cut_by.body)

    def record(self) -> None:
        """Note how the stream ended. One that the client left in mid-reply stays aborted."""
        if self.error_event() is None:
            first = self._assembly.choices[min(self._assembly.choices)]
            self._recording.finish(first.message, first.finish_reason, self._assembly.usage)
        elif self.is_over:
            self._recording.fail("the upstream failed in mid-stream")

    def _pass(self, payload: bytes) -> bytes:
        chunk = json.loads(payload.decode(errors="replace"))
        choices = chunk.get("choices") or ()
        if chunk.get("error") or chunk.get("object") == "error":
            self.is_over, self._error = True, chunk if chunk.get("error") else {"error": chunk}
            return b""
        if any(choice.get("finish_reason") == "error" for choice in choices):
            self.is_over, self._error = True, _CUT_SHORT.body
            return b""
        mended = self._assembly.add(chunk)
        if not choices and chunk.get("usage") and not self._with_usage:
            return b""
        if choices or chunk.get("id"):  # some servers open with a chunk that has neither
            self._frame = chunk
            if (id := self._recording.name(chunk.get("id"))) != chunk.get("id"):
                chunk["id"], mended = id, True
        return event(chunk if mended else payload)

    def _finish(self) -> bytes:
        self.is_over = self._declared_done = True
        if not (ends := self._assembly.missing_ends()):
            return b""
        chunk = self._frame | {"choices": ends, "usage": None}
        self._assembly.add(chunk)
        return event(chunk)
