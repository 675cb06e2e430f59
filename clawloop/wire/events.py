"""Writing and reading server-sent events."""

import codecs

from clawloop.core.messages import Json
from clawloop.wire.format import encode

KEEPALIVE = b": keepalive\n\n"


def event(data: bytes | Json) -> bytes:
    return b"data: %b\n\n" % (data if isinstance(data, bytes) else encode(data))


def typed_event(kind: str, fields: Json) -> bytes:
    """Return an event of the Messages or Responses API, which states its type twice."""
    return named_event(kind, encode({"type": kind, **fields}))


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (" ".join(name.split()).encode(), data)


class EventReader:
    """Splits a stream into server-sent events.

    Works on bytes: a read may end inside a character, and U+2028 inside JSON is no line break.
    """

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the data of each event that is now whole.

        Comments have none. Empty `data` ends the stream.
        """
        text = self._rest + (data or b"\n\n")
        held = b"\r" if text.endswith(b"\r") else b""  # perhaps half of a CRLF
        if b"\r" in text:
            text = text.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *blocks, rest = text.removeprefix(codecs.BOM_UTF8).split(b"\n\n")
        self._rest = rest + held
        return list(filter(None, map(_data_of, blocks)))


def _data_of(block: bytes) -> bytes:
    return b" ".join([line[5:] for line in block.split(b"\n") if line.startswith(b"data:")]).strip()
