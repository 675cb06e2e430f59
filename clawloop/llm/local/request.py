"""A request to a local model: its options, like `stop` and `tool_choice`, and its row in a batch."""

import json
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError
from clawloop.core.messages import Json, storable
from clawloop.llm.local.tool_calls import function_of
from clawloop.llm.protocol import Request

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray

T = TypeVar("T")

MAX_STOPS = 16
MAX_STOP_CHARS = 200


def stop_texts(request: Request) -> tuple[str, ...]:
    stop = request.options.get("stop") or []
    texts = stop if isinstance(stop, list | tuple) else [stop]
    if len(texts) > MAX_STOPS or not all(isinstance(t, str) and len(t) <= MAX_STOP_CHARS for t in texts):
        raise EpisodeError(
            f"stop must be up to {MAX_STOPS} texts, each of at most {MAX_STOP_CHARS} characters"
        )
    return tuple(filter(None, texts))


class Grammar(NamedTuple):
    lark: str
    """The replies that are allowed, in llguidance's dialect of Lark."""
    has_calls: bool


_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
"""JSON is written on one line, since a small model can fill its whole reply with free whitespace."""


def with_format(request: Request) -> tuple[Request, Grammar | None]:
    """Return the request as its prompt shows it, and the grammar that holds its reply.

    A caller's `tool_choice` and `response_format` are also asked for in words, since a model that is forced
    into a schema that it has not seen fills it badly.
    """
    tools, asks, answers = request.tools, [], []
    options = request.options | request.hold
    match options.get("tool_choice"):
        case "none":
            tools = None
        case "required" if tools:
            asks.append("Reply with a tool call.")
        case {"function": {"name": str(name)}}:
            if not (tools := [tool for tool in tools or () if function_of(tool).get("name") == name]):
                raise EpisodeError(f"tool_choice names {name!r}, which is not among the tools")
            asks.append(f"Reply with a call of the tool {name}.")
    must_call = bool(asks)
    match {} if must_call else options:
        case {"structured_outputs": {"choice": [_, *_] as choices}}:
            answers = [_literal(str(choice)) for choice in choices]
        case {"structured_outputs": {"json": dict(schema)}}:
            answers = [_json(schema)]
        case {"response_format": {"json_schema": {"schema": dict(schema)}}}:
            asks.append(
                f"Reply with only JSON that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
            )
            answers = [_json(schema)]
        case {"response_format": {"type": "json_object" | "json_schema"}}:
            asks.append("Reply with only a JSON object.")
            answers = [_json({"type": "object"})]
    added = [{"role": "user", "content": "\n".join(asks)}] if asks else []
    request = replace(request, messages=[*request.messages, *added], tools=tools)
    if not (answers or must_call):
        return request, None
    replies = " | ".join([*answers, *(_call(function_of(tool)) for tool in tools or ())])
    return request, Grammar(f"start: /[ \\n]{{1,2}}/? ({replies})", bool(tools))


def _literal(text: str) -> str:
    return json.dumps(storable(text), ensure_ascii=False)


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _call(function: Json) -> str:
    """Return the rule for a call of one tool, as the JSON that `tool_calls.parse` reads from any model."""
    name, schema = json.dumps(function.get("name"), ensure_ascii=False), function.get("parameters")
    arguments = _json({"type": "object"} | (schema if isinstance(schema, dict) else {}))
    opening = f'{{"name": {name}, "arguments": '
    return f"{_literal(opening)} {arguments} {_literal('}')}"


def settle(future: Future[T], result: T | BaseException) -> None:
    """Give a future its result, unless it was cancelled or failed first."""
    with suppress(InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)


class TokenFilter(Protocol):
    def forbidden(self, size: int) -> "NDArray[Any]": ...

    def advance(self, token: int) -> None: ...


@dataclass(eq=False)
class BatchRow:
    temperature: float
    max_tokens: int
    adapter: Path | None
    seed: int | None
    stop_ids: frozenset[int] = frozenset()
    ids: list[int] = field(default_factory=list)
    """The prompt, then what has been sampled."""
    images: dict[int, str] = field(default_factory=dict)
    stop_texts: tuple[str, ...] = ()
    spell: Callable[[list[int]], str] = str
    """Decodes tokens, to look for the stop texts."""
    grammar: Grammar | None = None
    guide: TokenFilter | None = None
    """Enforces the grammar, in the process that samples the row."""
    logprobs: list[float] = field(default_factory=list)
    future: Future[Turn] = field(default_factory=Future)

    @cached_property
    def rng(self) -> "Generator":
        """The row's own generator, so that its reply does not depend on the other rows."""
        from numpy.random import default_rng

        return default_rng(self.seed and self.seed % 2**64)

    @property
    def done(self) -> bool:
        """Whether the row has finished, failed or been cancelled."""
        return self.future.done()

    @property
    def longest(self) -> int:
        """The length that `ids` may reach."""
        return len(self.ids) - len(self.logprobs) + self.max_tokens

    def append(self, token: int, logprob: float) -> None:
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self.guide:
            self.guide.advance(token)
        sampled = len(self.logprobs)
        if (
            token in self.stop_ids
            or sampled == self.max_tokens
            or any(map(self._has_written, self.stop_texts))
        ):
            settle(self.future, Turn(self.ids[:-sampled], self.ids[-sampled:], self.logprobs, self.images))

    def _has_written(self, text: str) -> bool:
        # A token is at least a byte. One more, since decoding may drop a leading space.
        return text in self.spell(
            self.ids[-min(len(self.logprobs), len(text.encode(errors="replace")) + 1) :]
        )
