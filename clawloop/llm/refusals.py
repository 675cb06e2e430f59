"""Classifies a server's refusal: retry, give up on this request, or end the run."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from clawloop.core.errors import ClawloopError, EpisodeError, RunFailed
from clawloop.llm.connection import error_message
from clawloop.llm.protocol import CapRefused, ContextTooLong, RateLimited, TransientError
from clawloop.llm.retry import parse_retry_after
from clawloop.wire.messages import DEFAULT_MAX_TOKENS


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# A refusal may quote the prompt, so a phrase that ends a working run must open the message, or be a code.
_IN_FLIGHT = _any_of(r"in.flight")
_NO_CREDIT = _any_of(
    "insufficient_quota|credit balance is too low|enforced_spend_limit_reached|billing_hard_limit_reached",
    "^you have reached your specified (workspace )?api usage limits",
    r"^your (project|billing account) has exceeded its (monthly )?spending cap",
    "^key limit exceeded|^budget has been exceeded",
)
_DEAD_KEY = _any_of('"API_KEY_INVALID"', "^api key (expired|not valid)|^please pass a valid api key")
_BAD_KEY = _any_of(
    "(invalid|incorrect|a valid|missing).(x.)?api.key|api.key.(is.)?(not.valid|invalid|missing|expired)",
    "(missing|invalid) authorization",
)
_NO_MODEL = _any_of(
    r"model_not_found|(invalid|unknown|not a valid) model|\bmodel\b.{0,100}(not found|does not exist)"
)
_NO_TOOLS = _any_of(
    "^function tools with reasoning_effort", r"^unsupported value: 'reasoning_effort' does not support 'none'"
)
_CUT_OFF = _any_of("^could not finish the (message|tool call) because max_tokens")
_TOO_LONG = _any_of(
    "context_length_exceeded|exceed_context_size|maximum context length|^prompt is too long",
    r"exceeds? the (available |model's )?context (size|window|length)|input token count.{0,30} exceeds",
)
_LIMIT_TOO_HIGH = _any_of(
    r"(max_(completion_|output_|new_)?tokens|maxOutputTokens).{0,100}"
    r"(too (large|big|high)|maximum|at most|less than|range|exceed|[<>])"
)
_LIMIT_TOO_LOW = _any_of("below minimum|must be greater than|at least")
_HIGHEST_LIMIT = _any_of(
    r"max_tokens: \d+ > (\d{1,9}), which is the max",
    r"supports at most (\d{1,9}) completion",
    r"range of max_tokens (?:is|should be) \[1, ?(\d{1,9})\]",
    r"tokens\W{1,3}must be less than or equal to \W?(\d{1,9})",
)
_WAIT = _any_of(
    r'(?:retryDelay[\\": ]+|(?:retry|try again) (?:in|after) )(?:(\d+)m(?=\d))?(\d+(?:\.\d+)?) ?(ms|s)'
)


class Refusal(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str] = {}

    @property
    def is_cut_off(self) -> bool:
        """Whether the model reached its output limit, which OpenAI reports as a 400."""
        return self.status == 400 and self._says(_CUT_OFF)

    @property
    def is_too_long(self) -> bool:
        """Whether the request does not fit the model's context."""
        return self._says(_TOO_LONG)

    @property
    def retry_after(self) -> float | None:
        """The seconds to wait before a retry, from the headers or else the body."""
        if (milliseconds := parse_retry_after(self.headers.get("retry-after-ms"))) is not None:
            return milliseconds / 1000
        if (seconds := parse_retry_after(self.headers.get("retry-after"))) is not None:
            return seconds
        waits = [
            60 * float(minutes or 0) + float(number) / (1000 if unit.lower() == "ms" else 1)
            for minutes, number, unit in _WAIT.findall(self.text)
        ]
        return max(waits, default=None)

    @property
    def highest_limit(self) -> int | None:
        """The most tokens that the model can write, if the refusal states that."""
        stated = _HIGHEST_LIMIT.search(error_message(self.body))
        return int(stated[stated.lastindex or 0]) if stated else None

    def is_of_limit(self, limit: int) -> bool:
        """Whether the reason is that the request's own limit on the reply is too high.

        A server may count it against the context. Then only a limit that stands for none is at fault.
        """
        if self.is_too_long:
            return limit > DEFAULT_MAX_TOKENS and str(limit) in self.text
        return self._says(_LIMIT_TOO_HIGH) and not self._says(_LIMIT_TOO_LOW)

    def of_cap(self, cap: int, problem: str) -> CapRefused | None:
        """Return the refusal as one of our cap on the reply, if that may be its reason."""
        counts_prompt = self.is_too_long
        if self.status not in (400, 422) or not (counts_prompt or self._says(_LIMIT_TOO_HIGH)):
            return None
        most = min(cap - 1, stated) if (stated := self.highest_limit) else None
        return CapRefused(problem, cap, most, counts_prompt)

    def as_error(self, problem: str, role: str, *, has_answered: bool) -> ClawloopError:
        """Return `problem` with its remedy.

        Once the server `has_answered`, a doubtful case is this request's.
        """
        status, key = self.status, f"llm_clients.{role}"
        if status == 402 and self._says(_IN_FLIGHT):
            return RateLimited(problem, self.retry_after)
        if status == 402 or self._says(_NO_CREDIT):
            return RunFailed(f"{problem}; add credit to the account, or raise its spending limit")
        if status in (408, 409, 429) or status >= 500:
            return (RateLimited if status in (429, 529) else TransientError)(problem, self.retry_after)
        may_be_key = status == 403 or self._says(_BAD_KEY)  # some gateways moderate with a 403
        if status == 401 or self._says(_DEAD_KEY) or (may_be_key and not has_answered):
            return RunFailed(f"{problem}; check the API key ({key}.api_key)")
        if status in (404, 405) or (self._says(_NO_MODEL) and not has_answered):
            return RunFailed(f"{problem}; check {key}.model, and that api_base ends as it should (often /v1)")
        if self._says(_NO_TOOLS):
            return RunFailed(f"{problem}; set {key}.api to responses, or change its reasoning_effort")
        return (ContextTooLong if self.is_too_long else EpisodeError)(problem)

    @property
    def text(self) -> str:
        return self.body[:10_000].decode(errors="replace")

    def _says(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(error_message(self.body)) or pattern.search(self.text))
