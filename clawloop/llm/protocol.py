"""The `Backend` protocol, with its requests, replies and errors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from clawloop.config.llm import Api
from clawloop.config.weights import WeightsConfig
from clawloop.core.episode import Turn
from clawloop.core.errors import ConfigError, EpisodeError
from clawloop.core.events import Listener
from clawloop.core.messages import Message, Tool
from clawloop.llm.trainer import Trainer
from clawloop.wire.completions import ToolCall, calls_in, for_history

LENGTH_OPTIONS = ("max_completion_tokens", "max_tokens")
LENGTH_FIELDS = (*LENGTH_OPTIONS, "max_output_tokens")
"""The names of the limit on a reply's length, in every API format."""


class NativeRequest(NamedTuple):
    """A request as a program wrote it, for a server that speaks the same protocol."""

    api: Api | None
    body: Callable[[dict[str, Any]], dict[str, Any]]
    """A function from the chat request that would be sent to the program's own, with the same changes."""
    headers: dict[str, str]


TRANSLATED = NativeRequest(None, dict, {})
"""Stands for a request that a program wrote in another protocol than its server's."""


@dataclass(frozen=True, slots=True)
class Request:
    messages: list[Message]
    tools: list[Tool] | None = None
    seed: int | None = None
    """The sampling seed. A local model draws the same reply from it, whatever else is in its batch."""
    adapter: Path | None = None
    """The PEFT folder that a local model answers with. Its contents never change."""
    options: dict[str, Any] = field(default_factory=dict)
    """The caller's other fields, like `response_format`. What the client's config sets comes first."""
    own_sampling: bool = False
    """Whether a local model prefers the temperature and length limit in `options`, as a server would."""
    shared: int = field(default=0, compare=False)
    """How many of the first messages other requests begin with too, and so are worth caching."""
    native: NativeRequest | None = None
    model: str | None = None
    """Another model on the client's server. A local model answers all the same."""
    cap: int | None = None
    """A limit on the reply that the client sets, in place of any other."""
    hold: dict[str, Any] = field(default_factory=dict)
    """The fields that hold the reply to a learned form. They are left out for a server that refuses them."""
    described: dict[str, Any] = field(default_factory=dict)
    """The field with the output schema, if its descriptions were edited. It wins over `extra_body`."""

    @property
    def max_tokens(self) -> int | None:
        limits = (self.options.get(key) for key in LENGTH_OPTIONS)
        return next((limit for limit in limits if type(limit) is int and limit > 0), None)


@dataclass(frozen=True, slots=True)
class Reply:
    content: str
    """The answer without any reasoning; empty if there is none."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "stop"
    message: Message = field(default_factory=dict)
    """The assistant message to append to the history."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    turn: Turn | None = None
    original: Message = field(default_factory=dict, repr=False, compare=False)
    """The message as the server sent it, for passing on."""
    cached_tokens: int = 0
    """The input tokens that the server read from its cache, at a lower price."""
    cache_write_tokens: int = 0
    """The input tokens that the server wrote to its cache, at a higher price."""
    hour_cache_write_tokens: int = 0
    """The written tokens that the cache keeps for an hour, at a higher price still."""
    usd: float | None = None
    """What the server says that the call cost."""
    logprobs: Any = field(default=None, repr=False)
    """The log probabilities as the server sent them, if the request asked for them."""
    native: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """The server's whole reply, if it was sent a `NativeRequest`."""

    @property
    def is_only_reasoning(self) -> bool:
        has_reasoned = any(self.original.get(key) for key in ("reasoning_content", "reasoning"))
        return has_reasoned and not (self.content or self.tool_calls)

    @classmethod
    def from_message(
        cls,
        message: Message,
        finish_reason: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        turn: Turn | None = None,
    ) -> "Reply":
        """Read an assistant message as servers really send it."""
        kept, calls = for_history(message), calls_in(message)
        if finish_reason in (None, "stop"):
            finish_reason = "tool_calls" if calls else "stop"
        return cls(
            kept["content"], calls, str(finish_reason), kept, input_tokens, output_tokens, turn, message
        )


class Backend(Protocol):
    async def complete(self, request: Request) -> Reply:
        """Make exactly one attempt.

        Raise `TransientError` if another may succeed, `EpisodeError` if this request never will, and
        `RunFailed` if no request will.
        """

    async def close(self) -> None: ...

    def refused_fields(self) -> set[str]:
        """Return the request fields that its server has refused."""
        return set()

    async def load(self, emit: Listener) -> None:
        """Do now whatever would delay the first request."""
        return

    def trainer(self, config: WeightsConfig, seed: int) -> Trainer:
        raise ConfigError("llm_clients.task.provider: an API model's weights cannot be trained; use local")


class ContextTooLong(EpisodeError):
    """The prompt does not fit. An agent that is told so may shorten its history."""


class TransientError(EpisodeError):
    """A failure that is worth another try."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.billed: Reply | None = None
        """What the server charged for, if the failure came with a count of tokens."""


class ReplyLost(TransientError):
    """The request was sent and no reply was read, so it may have been billed."""


class RateLimited(TransientError):
    """The server asks for fewer requests."""


class Unreachable(TransientError):
    """No connection opened, so nothing was sent. If it lasts, the server is down."""


class RequestAdapted(TransientError):
    """The server refused a field, and the backend has adapted its requests. Retry at once."""


class CapRefused(RequestAdapted):
    """`Request.cap` is more than the model can write. `most` is how much it can, if the server said."""

    def __init__(self, message: str, cap: int, most: int | None, counts_prompt: bool) -> None:
        super().__init__(message)
        self.cap, self.most, self.counts_prompt = cap, most, counts_prompt
