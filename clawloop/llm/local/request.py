"""A request to a local model: its options, like `stop` and `tool_choice`, and its row in a batch."""

import json
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from clawloop.core.episode import Turn
from clawloop.core.errors import EpisodeError
from clawloop.llm.local.tool_calls import function_of
from clawloop.llm.protocol import Request

if TYPE_CHECKING:
    from numpy.random import Generator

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


def with_options_in_words(request: Request) -> tuple[Request, list[str]]:
    """Return the request with its format options asked for in the prompt, and those options' names.

    Sampling itself is never constrained.
    """
    tools, asks = request.tools, {}
    match request.options.get("tool_choice"):
        case "none":
            tools = None
        case "required" if tools:
            asks["tool_choice"] = "Reply with a tool call."
        case {"function": {"name": str(name)}}:
            if not (tools := [tool for tool in tools or () if function_of(tool).get("name") == name]):
                raise EpisodeError(f"tool_choice names {name!r}, which is not among the tools")
            asks["tool_choice"] = f"Reply with a call of the tool {name}."
    match request.options.get("response_format"):
        case {"json_schema": {"schema": schema}}:
            shown = json.dumps(schema, ensure_ascii=False)
            asks["response_format"] = f"Reply with only JSON that fits this schema: {shown}"
        case {"type": "json_object" | "json_schema"}:
            asks["response_format"] = "Reply with only a JSON object."
    added = [{"role": "user", "content": "\n".join(asks.values())}] if asks else []
    return replace(request, messages=[*request.messages, *added], tools=tools), list(asks)


def settle(future: Future[T], result: T | BaseException) -> None:
    """Give a future its result, unless it was cancelled or failed first."""
    with suppress(InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)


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
