"""Bounds a request's tokens, sizes its share of the budget and its limit, and detects a cut prompt."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from clawloop.config.llm import LLMClientConfig
from clawloop.core.episode import Usage
from clawloop.core.errors import EpisodeError
from clawloop.core.messages import BYTES_PER_TOKEN, Json, text_of
from clawloop.llm.ledger import GROWTH, Cost, Demand, Grant
from clawloop.llm.prices import Rates, context_of, dearest_rates
from clawloop.llm.protocol import LENGTH_FIELDS, CapRefused, ContextTooLong, Reply, Request
from clawloop.wire.messages import DEFAULT_MAX_TOKENS

TEMPLATE_TOKENS = 64
TOOL_TEMPLATE_TOKENS = 800
"""The tokens that a server's template adds to a prompt, and to one with tools."""
IMAGE_TOKENS = 50_000
"""The most tokens that one image takes. OpenAI's mini models count up to 48,169."""
CONTEXT_TOKENS = 1_100_000
"""The bound on a prompt whose size the request does not show, if the model's context is not known."""

_IMAGES = ("image_url", "image", "input_image", "computer_screenshot")
_OF_ANY_SIZE = ("file", "input_file", "document", "input_audio", "video_url", "item_reference")
_SERVER_TOOLS = ("web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "mcp")
_SERVER_FIELDS = ("previous_response_id", "conversation", "web_search_options")
LONGEST_REPLY = 131_072
"""The output limit assumed for a model, until it writes more or refuses this much."""
SHORTEST_LIMIT = 16
"""The lowest output limit to send. The Responses API refuses a lower one."""
_SMALLEST_CONTEXT = 2048
_PLACEHOLDER = 32
"""The token count below which a server is taken not to count at all. None cuts a prompt this short."""
_PIECE = re.compile(r"[a-zA-Z]{1,12}|\w{1,4}|[^\w\s]{1,32}|\s{2,64}")
_TOKENS_PER_PIECE = 1.3


class Bounds(NamedTuple):
    prompt: int
    limit: int | None
    """The longest reply that the config or the caller allows."""
    replies: int
    thinking: int
    """The request's thinking budget. Anthropic refuses a limit that is not above it."""
    service_tier: str | None


def bounds_of(request: Request, config: LLMClientConfig, context: int | None = None) -> Bounds:
    """Return the request's bounds. `context` is the model's context length, if it is known."""
    chat = request.options | {"messages": request.messages, "tools": request.tools}
    own = request.native.body(chat) if request.native else chat
    fields: Json = own | config.extra_body
    whole = context or CONTEXT_TOKENS
    prompt = tokens_at_most(fields, whole)
    if own is not chat:  # either may be the one that is sent
        prompt = max(prompt, tokens_at_most(chat | config.extra_body, whole))
    prompt += TEMPLATE_TOKENS + TOOL_TEMPLATE_TOKENS * bool(fields.get("tools"))
    if any(map(fields.get, _SERVER_FIELDS)) or any(map(_runs_on_server, fields.get("tools") or ())):
        prompt = max(prompt, whole)
    thinking, tier = fields.get("thinking"), fields.get("service_tier")
    return Bounds(
        min(prompt, context or prompt),
        _largest(config.extra_body, *LENGTH_FIELDS) or config.max_tokens or _largest(own, *LENGTH_FIELDS),
        _largest(fields, "n", "best_of") or 1,
        (_largest(thinking, "budget_tokens") or 0) if isinstance(thinking, dict) else 0,
        tier if isinstance(tier, str) else None,
    )


def tokens_at_most(value: object, context: int = CONTEXT_TOKENS) -> int:
    """Return the most tokens that a JSON value can take. No tokenizer makes more than one of a byte."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            total += 2 + (len(item) if item.isascii() else len(item.encode(errors="replace")))
        elif isinstance(item, list | tuple):
            pending += item
            total += len(item)
        elif not isinstance(item, dict):
            total += len(str(item))
        elif (kind := item.get("type")) in _IMAGES:
            total += IMAGE_TOKENS
        elif kind in _OF_ANY_SIZE:
            total += context
        else:
            pending += [*item, *item.values()]
    return total


def _runs_on_server(tool: object) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_SERVER_TOOLS)


def _largest(fields: Json, *names: str) -> int | None:
    numbers = (fields.get(name) for name in names)
    return max((number for number in numbers if type(number) is int and number > 0), default=None)


@dataclass
class Sizing:
    """The sizing state of one request, kept across its attempts."""

    bounds: Bounds
    cut_at: int = 0
    """The client's own cap that cut off the last reply, or 0."""
    refused: CapRefused | None = None


class Sizer:
    """Learns one model's output limit, and what it bills beyond our bounds."""

    def __init__(self, config: LLMClientConfig) -> None:
        self.config = config
        self._context = context_of(config)
        self._rates: dict[tuple[int, str | None], Rates] = {}
        self._ceiling = LONGEST_REPLY
        self._needs_limit = config.provider != "local" and config.protocol == "messages"
        self._required_limit = DEFAULT_MAX_TOKENS
        self._hidden_prompt = self._hidden_reply = 0
        self._markup = 1.0

    def start(self, request: Request) -> Sizing:
        return Sizing(bounds_of(request, self.config, self._context))

    def demand(self, role: str, sizing: Sizing) -> Demand:
        bounds, most = sizing.bounds, self._most(sizing)
        least = max(SHORTEST_LIMIT, bounds.thinking + 1, 2 * sizing.cut_at)
        prompt, rates = bounds.prompt + self._hidden_prompt, self._rates_for(bounds)
        usd = prompt * rates.input + self._hidden_reply * rates.output
        return Demand(
            role,
            Cost(0, prompt + self._hidden_reply, usd * self._markup),
            Cost(0, bounds.replies, bounds.replies * rates.output * self._markup),
            most if sizing.refused else least,  # only a call with no cap shows that the cap was the reason
            most,
            was_cut=bool(sizing.cut_at),
        )

    def cap(self, sizing: Sizing, demand: Demand, grant: Grant) -> int | None:
        """Return the limit to send, or None to leave the request as it is."""
        is_required = self._needs_limit and not sizing.bounds.limit
        return grant.output if is_required or grant.output < demand.most else None

    def note(self, sizing: Sizing, usage: Usage) -> None:
        """Learn from what a reply cost."""
        bounds, rates = sizing.bounds, self._rates_for(sizing.bounds)
        self._hidden_prompt = max(self._hidden_prompt, usage.input_tokens - bounds.prompt)
        if listed := usage.input_tokens * rates.input + usage.output_tokens * rates.output:
            self._markup = max(self._markup, (usage.usd or 0.0) / listed)
        if refused := sizing.refused:
            self._ceiling, sizing.refused = min(self._ceiling, self._ceiling_shown(refused)), None
            if refused.counts_prompt:  # a shorter prompt leaves that much more room for its reply
                self._hidden_reply = max(self._hidden_reply, usage.input_tokens)
        self._ceiling = max(self._ceiling, usage.output_tokens // bounds.replies)

    def note_refusal(self, sizing: Sizing, refused: CapRefused) -> None:
        """Prepare a try with a lower cap or none, or raise if the cap cannot have been the reason."""
        has_lower = self._needs_limit and not refused.counts_prompt and refused.cap > 2 * SHORTEST_LIMIT
        if sizing.bounds.limit or (self._needs_limit and not has_lower):
            raise (ContextTooLong if refused.counts_prompt else EpisodeError)(str(refused))
        sizing.refused = refused

    def was_cut(self, sizing: Sizing, cap: int | None, reply: Reply) -> bool:
        """Whether a cap of ours ended the reply, and the model could have gone on. Prepares the next try."""
        if cap is None or cap >= (sizing.bounds.limit or self._ceiling):
            return False
        written = cap if reply.output_tokens is None else reply.output_tokens
        # A server whose own limit is lower stops well short of ours.
        if not (written >= 0.9 * cap if reply.finish_reason == "length" else reply.output_tokens == cap):
            return False
        sizing.cut_at = cap
        self._required_limit = max(self._required_limit, GROWTH * cap)
        return True

    def _most(self, sizing: Sizing) -> int:
        ceiling = self._ceiling_shown(sizing.refused) if sizing.refused else self._ceiling
        if self._needs_limit:
            ceiling = min(ceiling, self._required_limit + sizing.bounds.thinking)
        return sizing.bounds.limit or ceiling

    def _ceiling_shown(self, refused: CapRefused) -> int:
        return refused.most or (refused.cap // 2 if self._needs_limit else refused.cap)

    def _rates_for(self, bounds: Bounds) -> Rates:
        """Return the highest rates for a prompt of this size.

        Prompts are rounded up to a power of two, since a look-up takes as long as the rest of a call.
        """
        key = 2 ** (bounds.prompt + self._hidden_prompt).bit_length(), bounds.service_tier
        if key not in self._rates:
            self._rates[key] = dearest_rates(self.config, *key)
        return self._rates[key]


def was_prompt_cut(request: Request, reply: Reply) -> bool:
    """Whether the server's token counts show that it silently cut the prompt.

    Our count is rough, so it takes a wide gap, or a smaller one that ends at a round context length.
    """
    if (reply.input_tokens or 0) < _PLACEHOLDER or (reply.native or {}).get("context_management"):
        return False
    # Some servers leave cached tokens out of the prompt's.
    counted = (reply.input_tokens or 0) + reply.cached_tokens + reply.cache_write_tokens
    is_round = counted >= _SMALLEST_CONTEXT - 4 and (counted + 4) % _SMALLEST_CONTEXT <= 8
    suspect = max(_SMALLEST_CONTEXT, counted / (0.8 if is_round else 0.55))
    texts = [text_of(message) for message in request.messages]
    if sum(map(len, texts)) / BYTES_PER_TOKEN <= suspect:
        return False
    # Padding and rules of dashes take far fewer tokens than their length suggests.
    return sum(len(_PIECE.findall(text)) for text in texts) * _TOKENS_PER_PIECE > suspect
