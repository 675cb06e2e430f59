"""The `WireFormat` seam, with the errors, JSON parsing and stored histories that all formats share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import ClassVar, Literal, NamedTuple, NoReturn

from clawloop.config.llm import Api
from clawloop.core.messages import Json, Message

MAX_HISTORY_BYTES = 32 * 2**20


Headers = Sequence[tuple[str, str]]
KeyHeader = Literal["api-key", "x-api-key", "x-goog-api-key"]

NATIVE = "native"
"""The key under which a completion carries the reply that it was read from, if that passes through."""

MAX_DEPTH = 100
"""The deepest nesting allowed in a request. Whatever is within it can be redacted, stored and read back."""

_NOT_OPTIONS = frozenset({"model", "messages", "tools", "stream", "stream_options", "n"})
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. Clients retry a 5xx, so a permanent fault has a 4xx."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        self.body: Json = {"error": {"message": message, "type": kind, "param": None, "code": code}}
        self.headers: Headers = ()

    @property
    def as_openai(self) -> Json:
        """The body, which may be a Messages server's own, in OpenAI's shape."""
        return openai_error(self.body) if self.body.get("type") == "error" else self.body

    @property
    def code(self) -> object:
        return error.get("code") if isinstance(error := self.as_openai.get("error"), dict) else None


class History(NamedTuple):
    messages: list[Message]
    size: int


class Histories:
    """The conversations behind recent replies, for clients that send a reply's id in place of its history.

    The newest are kept in memory, and `recall` is asked for any other.
    """

    def __init__(self, recall: Callable[[str], list[Message] | None] = lambda id: None) -> None:
        self._recall = recall
        self._kept: dict[str, History] = {}
        self._size = 0

    def find(self, id: str) -> list[Message] | None:
        return kept.messages if (kept := self._kept.get(id)) else self._recall(id)

    def keep(self, id: str, messages: list[Message]) -> None:
        size = len(str(messages))
        self._size -= self._kept.pop(id, History([], 0)).size
        while self._kept and self._size + size > MAX_HISTORY_BYTES:
            self._size -= self._kept.pop(next(iter(self._kept))).size
        self._kept[id] = History(messages, size)
        self._size += size


class StreamReader(ABC):
    """Reads the events of an upstream's stream as chat completions chunks."""

    def __init__(self) -> None:
        self.is_done = False
        """Whether the stream's last event has been read."""
        self._frame: Json = {}

    @abstractmethod
    def chunks(self, event: Json) -> list[Json]:
        """Return the chat chunks for one event. A failure gives a chunk with an `error`."""

    def _begin(self, reply: Json) -> list[Json]:
        self._frame = {"id": reply.get("id"), "object": "chat.completion.chunk", "model": reply.get("model")}
        self._frame["created"] = int(time.time())
        return self._delta({"role": "assistant", "content": ""})

    def _delta(self, delta: Json, finish_reason: str | None = None) -> list[Json]:
        return [self._frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}]

    def _end(self, delta: Json, finish_reason: str | None, usage: Json | None) -> list[Json]:
        self.is_done = True
        counts = [self._frame | {"choices": [], "usage": usage}] if usage else []
        return (self._delta(delta) if delta else []) + self._delta({}, finish_reason) + counts


class WireFormat(ABC):
    """Translates one API to and from chat completions.

    Each client's request gets a new instance, and the static methods serve upstreams.
    """

    path: ClassVar[str]
    api: ClassVar[Api | None] = None
    """The format's name in `llm_clients.ROLE.api`, if a model's server may speak it."""
    key_header: ClassVar[KeyHeader | None] = None
    """The header in which its clients send the key, besides `Authorization: Bearer`."""
    id_prefix: ClassVar[str] = ""
    """The prefix that its clients expect on a reply's id."""
    stream_reader: ClassVar[type[StreamReader] | None] = None
    """The class that reads an upstream's stream. None if its events are chat chunks already."""

    def __init__(self, target: Api = "chat_completions", histories: Histories | None = None) -> None:
        self.target = target
        """The protocol in which the model will be asked."""
        self.histories = histories or Histories()
        self.untranslatable: list[str] = []
        """The names of the parts that `parse_request` had to leave out."""
        self.left_out: list[str] = []
        """The names of further such parts, which the request can do without."""

    @classmethod
    def target_among(cls, apis: Sequence[Api]) -> Api:
        return next((api for api in apis if api == cls.api), apis[0])

    @staticmethod
    def render_request(chat: Json) -> Json:
        """Return the request for an upstream that speaks this format. Raises `EpisodeError` if it cannot."""
        return dict(chat)

    @staticmethod
    def with_cache_markers(chat: Json, shared: int = 0) -> Json:
        """Return a chat request marked for the upstream's prompt cache, if this format needs markers."""
        return chat

    @staticmethod
    def parse_reply(reply: Json) -> Json:
        """Return the chat completion for an upstream's whole reply."""
        return dict(reply)

    @property
    def is_native(self) -> bool:
        return self.target == self.api

    @property
    def passes_through(self) -> bool:
        """Whether the client's request and the model's reply travel as they are, beside their chat forms."""
        return self.is_native and self.target != "chat_completions"

    @abstractmethod
    def parse_request(self, body: Json) -> Json:
        """Return the nearest chat completions request. Raises `ApiError` for a malformed one."""

    def native_request(self, changed: Json) -> Json:
        """Return the client's own request, with what a policy changed in the result of `parse_request`."""
        return changed

    def with_own_history(self) -> Json | None:
        """Return the client's request with its history written out, if it only names the upstream's copy."""
        return None

    def remember(self, id: str, reply: Message) -> None:
        """Remember a streamed reply that passed through, in case a later request names it."""
        return

    @abstractmethod
    def render_reply(self, completion: Json) -> Json: ...

    @abstractmethod
    def render_error(self, error: ApiError) -> Json: ...

    @abstractmethod
    def stream_chunk(self, chunk: Json, original: bytes | None) -> bytes:
        """Return the events for one chunk, if any.

        `original` is its JSON as the upstream sent it, if unchanged.
        """

    def stream_whole(self, completion: Json) -> bytes:
        """Return all the events for a reply that came in one piece, the last included."""
        events = [self.stream_chunk(chunk, None) for chunk in chunks_of(completion)]
        return b"".join([*events, self.stream_end(None)])

    @abstractmethod
    def stream_end(self, error: ApiError | None) -> bytes:
        """Return the last events. A stream that failed must say so, or it would look like a finished one."""


def malformed(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message)


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def parse_object(data: bytes) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        body = json.loads(data, parse_constant=refuse)
    except ValueError as error:
        raise malformed(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep() from None
    if not isinstance(body, dict):
        raise malformed("the body must be a JSON object")
    if is_too_deep(body):
        raise too_deep()
    return body


def too_deep() -> ApiError:
    return malformed(f"the body is nested more than {MAX_DEPTH} levels deep; flatten it")


def is_too_deep(value: Json) -> bool:
    level: list[Json | list[object]] = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for child in chain(*children) if isinstance(child, (dict, list))]):
            return False
    return True


def options_of(body: Json) -> Json:
    """Return the fields that shape the reply, besides the messages and tools."""
    return {key: value for key, value in body.items() if key not in _NOT_OPTIONS}


def new_id(prefix: str = "") -> str:
    return (prefix or "chatcmpl-") + secrets.token_hex(12)


def chunks_of(completion: Json) -> list[Json]:
    """Return a whole completion as the chunks of a stream."""
    frame = {key: value for key, value in completion.items() if key != "usage"}
    frame["object"] = "chat.completion.chunk"
    chunks = []
    for index, choice in enumerate(completion["choices"]):
        delta = dict(choice["message"])
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
        start = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        end = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason")}
        chunks += [frame | {"choices": [start]}, frame | {"choices": [end]}]
    if completion.get("usage"):
        chunks.append(frame | {"choices": [], "usage": completion["usage"]})
    return chunks


def openai_error(body: Json) -> Json:
    """Return the chat completions error body for a Messages one."""
    error = body["error"] if isinstance(body.get("error"), dict) else {"message": body.get("error")}
    message = str(error.get("message") or "no reason given")
    code = "context_length_exceeded" if message.startswith("prompt is too long") else None
    return {"error": {"message": message, "type": error.get("type"), "param": None, "code": code}}
