"""How much of the budget a client's calls ask for, and which limit their requests carry."""

from dataclasses import dataclass

from clawloop.config.llm import LLMClientConfig
from clawloop.core.episode import Usage
from clawloop.core.errors import EpisodeError
from clawloop.llm.anthropic_format import DEFAULT_MAX_TOKENS
from clawloop.llm.bounds import Bounds, bounds_of
from clawloop.llm.ledger import GROWTH, Cost, Demand, Grant
from clawloop.llm.prices import Rates, context_of, dearest_rates
from clawloop.llm.protocol import CapRefused, ContextTooLong, Reply, Request

LONGEST_REPLY = 131_072
"""Taken as a model's own limit, until it writes more or refuses this much."""
SHORTEST_LIMIT = 16
"""The Responses API refuses a lower one."""


@dataclass
class Sizing:
    """What the tries of one request have shown."""

    bounds: Bounds
    cut_at: int = 0
    """The limit of ours that cut its last reply."""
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
        """Prompts are rounded up to a power of two, since a look-up takes as long as the rest of a call."""
        key = 2 ** (bounds.prompt + self._hidden_prompt).bit_length(), bounds.service_tier
        if key not in self._rates:
            self._rates[key] = dearest_rates(self.config, *key)
        return self._rates[key]
