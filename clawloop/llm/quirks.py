"""Where servers differ: the fields that some refuse, and what to send them instead."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from clawloop.config.llm import Api
from clawloop.core.messages import Json, Message
from clawloop.llm.protocol import LENGTH_OPTIONS, Request
from clawloop.wire.roles import without_developer_role, without_system
from clawloop.wire.signatures import signatures_in, without_reasoning

if TYPE_CHECKING:
    from clawloop.llm.refusals import Refusal

log = logging.getLogger(__name__)


class Quirk(NamedTuple):
    field: str
    refusal: str
    """A pattern that matches the error of a server that refuses the field."""
    replace: Callable[[Any], Json] | None = None
    """A function that returns equivalent fields to send instead. Without it the field is left out."""
    warning: str = ""
    """The warning to log after the model's name, if the change may affect its replies."""


def _without_reasoning_fields(messages: list[Message]) -> Json:
    return {"messages": [{k: v for k, v in m.items() if not k.startswith("reasoning")} for m in messages]}


def _with_reasoning(messages: list[Message]) -> Json:
    """Add blank reasoning to assistant messages that have none, such as worked examples."""
    blank = {"reasoning_content": ""}
    return {"messages": [blank | m if m.get("role") == "assistant" else m for m in messages]}


def _with_signatures(messages: list[Message]) -> Json:
    """Give tool calls that Gemini did not sign the placeholder that Google documents for them."""
    placeholder = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}

    def signed(message: Message) -> Message:
        first, *others = message["tool_calls"]  # of parallel calls, only the first is signed
        return message | {
            "tool_calls": [first if first.get("extra_content") else first | placeholder, *others]
        }

    return {"messages": [signed(m) if m.get("tool_calls") else m for m in messages]}


TUNING_FIELDS = (
    *("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"),
    *("reasoning_effort", "verbosity", "parallel_tool_calls"),
)
"""The fields that only some models take. A request means the same without them."""
HOLD_FIELDS = ("response_format", "structured_outputs")
"""The fields of `Request.hold`. A caller's own are required, and so always stay."""
_NO_HOLD = r"response.?format|schema|structured.?output|output_config|text\.format|grammar|guided"
_WANTS_REASONING = r"reasoning_content.{0,60}(must be passed back|is missing)|missing .?reasoning_content"
_REFUSES = (
    r"(unsupported|not support|not allowed|not permitted|deprecated|unrecognized|unknown|only|\"param\")"
)
_NO_EFFORT_WITH_TOOLS = "tools with reasoning_effort"
_STALE = re.compile(rb"invalid.{0,3}(signature|data).{0,20}thinking|invalid_encrypted_content", re.IGNORECASE)
MAX_STALE = 50_000
"""The most refused signatures that are remembered for a model."""


def _refusal_of(field: str) -> str:
    name = field.replace("_", "[_.]")  # the Responses API has reasoning.effort
    return rf"^(?![\s\S]*{_NO_EFFORT_WITH_TOOLS})[\s\S]*({_REFUSES}.{{0,40}}{name}|{name}.{{0,40}}{_REFUSES})"


STOP = Quirk("stop", _refusal_of(r"\bstop\b"), lambda stop: {})
QUIRKS = (
    Quirk("messages", r"developer|\brole", lambda messages: {"messages": without_developer_role(messages)}),
    Quirk(
        "max_tokens",
        r"(?s)^(?=.*max_completion_tokens).*(support|instead|deprec)",
        lambda limit: {"max_completion_tokens": limit},
    ),
    *(
        Quirk(field, _refusal_of(field), warning=f"refuses {field}, so it is left out")
        for field in TUNING_FIELDS
    ),
    Quirk("top_p", "top_p.{0,20}cannot both", warning="refuses top_p beside temperature, so it is left out"),
    STOP,
    *(Quirk(field, _NO_HOLD, warning=f"refuses {field}, so its replies are free") for field in HOLD_FIELDS),
    Quirk(
        "tools",
        _NO_EFFORT_WITH_TOOLS,
        lambda tools: {"tools": tools, "reasoning_effort": "none"},
        "takes tools only with reasoning_effort none, so it gets that; with api: responses it can reason",
    ),
    Quirk(
        "messages",
        r"system.{0,40}\b(beginning|first|start|only|after)\b"
        r"|\b(only|unexpected)\b.{0,40}system|roles must alternate",
        lambda messages: {"messages": without_system(messages, keep_first=True)},
    ),
    Quirk("messages", r"missing.{0,10}thought_signature", _with_signatures),
    Quirk("messages", _WANTS_REASONING, _with_reasoning),
    Quirk(
        "messages",
        rf"(?s)^(?!.*({_WANTS_REASONING})).*"
        r"(reasoning(_content|_details)?\W{1,4}(is unsupported|extra inputs)|remove the reasoning_content)",
        _without_reasoning_fields,
    ),
    Quirk("stream_options", "stream_options"),
)


class RefusedLimit(NamedTuple):
    """A limit on a reply's length that is more than the model can write."""

    tokens: int
    most: int | None
    """How much it can write, if the server said. If not, the limit is left to the server."""

    def covers(self, limit: object) -> bool:
        return type(limit) is int and (limit > self.most if self.most else limit >= self.tokens)


@dataclass(frozen=True)
class Quirks:
    """What one model's server has refused so far. In each method, `required` names fields that must stay."""

    known: frozenset[Quirk] = frozenset()
    limit: RefusedLimit | None = None
    stale: tuple[int, ...] = ()
    """Hashes of the signatures that it has refused, the newest last."""

    @classmethod
    def of(cls, api: Api) -> "Quirks":
        """Return what is known of a server before its first refusal."""
        return cls(frozenset([STOP] if api == "responses" else []))

    def adapt(self, chat: Json, required: Collection[str] = ()) -> Json:
        """Return a chat request as this server takes it."""
        for name in LENGTH_OPTIONS:
            if self.limit and name not in required and self.limit.covers(chat.get(name)):
                chat = _without(chat, name) | ({name: self.limit.most} if self.limit.most else {})
        for field, _, substitute, _ in filter(self.known.__contains__, QUIRKS):
            if field in chat and (substitute or field not in required):
                others = _without(chat, field)
                kept = {name: others[name] for name in required if name in others}
                chat = others | (substitute(chat[field]) if substitute else {}) | kept
        return chat

    def without_stale(self, body: Json) -> Json:
        """Return a request, in any format, without the signed reasoning that this server has refused.

        Claude signs its thinking together with all that comes before it, which a new playbook changes.
        """
        if not self.stale:
            return body
        return without_reasoning(body, {each for each in signatures_in(body) if hash(each) in self._stale})

    def after(
        self,
        refusal: "Refusal",
        chat: Json,
        sent: Json,
        required: Collection[str],
        accepted: Collection[str] = (),
    ) -> "Quirks | None":
        """Return these quirks with any that explain a refusal, or None if a new try would be the same.

        `chat` is the result of `adapt`, and `sent` is that in the server's format. `accepted` are fields
        whose values the server has taken before: a refusal that names one is quoting the prompt.
        """
        if refusal.status not in (400, 422, 500):
            return None
        if _STALE.search(refusal.body[:10_000]) and (refused := tuple(map(hash, signatures_in(sent)))):
            return replace(self, stale=(*self.stale, *refused)[-max(MAX_STALE, len(refused)) :])
        shown = {
            quirk
            for quirk in QUIRKS
            if quirk.field not in accepted
            and re.search(quirk.refusal, refusal.text, re.IGNORECASE)
            and Quirks(frozenset([quirk])).adapt(chat, required) != chat
        }
        asked = Request([], options=chat).max_tokens
        limit = RefusedLimit(asked, refusal.highest_limit) if asked and refusal.is_of_limit(asked) else None
        learned = replace(self, known=self.known | shown, limit=limit or self.limit)
        return learned if (shown or limit) and learned.adapt(chat, required) != chat else None

    def warn_of_new(self, before: "Quirks", model: str) -> None:
        for warning in sorted(quirk.warning for quirk in self.known - before.known if quirk.warning):
            log.warning("%s %s.", model, warning)

    @cached_property
    def _stale(self) -> frozenset[int]:
        return frozenset(self.stale)


def _without(chat: Json, field: str) -> Json:
    return {name: value for name, value in chat.items() if name != field}


def as_accepted(settings: Json, refused: Collection[str]) -> Json:
    """Return a client's settings as they were sent to a server that refused those fields."""
    quirks = Quirks(frozenset(quirk for quirk in QUIRKS if quirk.field in refused))
    return _without(quirks.adapt(settings | {"tools": []}), "tools")


def end_at_stop(completion: Json, stop: object) -> None:
    """Cut each reply where its server would have, had it taken `stop`."""
    for choice, text in product(completion["choices"], stop if isinstance(stop, list) else [stop]):
        content = (message := choice["message"]).get("content")
        if text and isinstance(text, str) and isinstance(content, str) and text in content:
            message = _without(message, "tool_calls") | {"content": content.partition(text)[0]}
            choice |= {"message": message, "finish_reason": "stop"}
