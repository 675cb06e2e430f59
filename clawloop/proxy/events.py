"""Server-sent events: cutting a byte stream into them, and putting a reply together from its chunks."""

import codecs
from collections import defaultdict
from dataclasses import dataclass, field

from clawloop.core.messages import Message
from clawloop.proxy.wire import Json, encode, mend_finish_reason

DONE = b"[DONE]"
KEEPALIVE = b": keepalive\n\n"

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")


def event(data: bytes | Json) -> bytes:
    return b"data: %b\n\n" % (data if isinstance(data, bytes) else encode(data))


class EventReader:
    """Works on bytes: a read may end inside a character, and U+2028 inside JSON is no line break."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that is now whole. Comments have none. Empty `data` ends the stream."""
        text = self._rest + (data or b"\n\n")
        held = b"\r" if text.endswith(b"\r") else b""  # perhaps half of a CRLF
        if b"\r" in text:
            text = text.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *blocks, rest = text.removeprefix(codecs.BOM_UTF8).split(b"\n\n")
        self._rest = rest + held
        return list(filter(None, map(_data_of, blocks)))


def _data_of(block: bytes) -> bytes:
    return b" ".join([line[5:] for line in block.split(b"\n") if line.startswith(b"data:")]).strip()


@dataclass
class _Call:
    fields: Json = field(default_factory=dict)
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _Choice:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: dict[int, _Call] = {}
        self._renumbered: dict[int | None, int] = {}

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": None}
        message |= {name: "".join(pieces) for name, pieces in self._texts.items()}
        if self._calls:
            message["tool_calls"] = [
                call.fields | {"function": {"name": call.name, "arguments": "".join(call.arguments)}}
                for _, call in sorted(self._calls.items())
            ]
        return message

    def add(self, choice: Json) -> bool:
        delta, mended = choice.get("delta") or {}, False
        for name in _TEXT_FIELDS:
            if (piece := delta.get(name)) and isinstance(piece, str):
                self._texts[name].append(piece)
        for part in delta.get("tool_calls") or ():
            mended |= self._add_to_call(part)
        if choice.get("finish_reason"):
            mended |= mend_finish_reason(choice, self.message)
            self.finish_reason = str(choice["finish_reason"])
        return mended

    def _add_to_call(self, part: Json) -> bool:
        function, given = part.get("function") or {}, part.get("index")
        part["index"] = self._renumbered[given] = index = self._index_for(given, part.get("id"), function)
        call = self._calls.setdefault(index, _Call())
        call.fields = {k: v for k, v in part.items() if v and k not in ("index", "function")} | call.fields
        call.name = call.name or str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
        return index != given

    def _index_for(self, given: int | None, id: str | None, function: Json) -> int:
        """Some servers leave the index out, and some give every call the same one."""
        if given is None and id:
            for index, call in self._calls.items():
                if call.fields.get("id") == id:
                    return index
        unused = max(self._calls, default=-1) + 1
        if (current := self._renumbered.get(given)) is None:
            return unused if given is None or given in self._calls else int(given)
        is_another = id != self._calls[current].fields.get("id") if id else given is None
        return unused if function.get("name") and is_another else current


class Assembly:
    """The reply that a stream's chunks add up to."""

    def __init__(self) -> None:
        self.usage: Json | None = None
        self.choices: dict[int, _Choice] = defaultdict(_Choice)

    @property
    def finished(self) -> bool:
        return bool(self.choices) and all(choice.finish_reason for choice in self.choices.values())

    def add(self, chunk: Json) -> bool:
        """Take in a chunk, and mend it in place where an agent would trip. True if it was changed."""
        self.usage = chunk.get("usage") or self.usage
        mended = False
        for choice in chunk.get("choices") or ():
            mended |= self.choices[choice.get("index") or 0].add(choice)
        return mended

    def missing_ends(self) -> list[Json]:
        """For a stream that the server declared done: the ends of whole tool calls that it left open."""
        ends: list[Json] = [{"index": n, "delta": {}} for n, c in self.choices.items() if not c.finish_reason]
        return [end for end in ends if mend_finish_reason(end, self.choices[end["index"]].message)]
