"""The limit that stops a runaway when a config has a hosted model and no budget."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from clawloop.config.budget import BudgetConfig
from clawloop.config.llm import LLMClientConfig
from clawloop.config.serve import is_loopback
from clawloop.config.train import AgentConfig
from clawloop.llm.prices import has_price, usd_for

DEFAULT_USD = 50
DEFAULT_TOKENS = 100_000_000
"""The limit on tokens, which replaces the one on dollars where a price is unknown."""
DEFAULT_CALLS = 50_000
CALLS_PER_EXPECTED = 10


def default_budget(config: AgentConfig, expected_calls: int = 0) -> BudgetConfig | None:
    """Return the caps on one command, or None if the config has a budget or no model that may cost money."""
    hosted = [client for client in config.llm_clients.values() if _is_hosted(client)]
    if not hosted or any(cap for _, cap in config.budget):
        return None
    priced = [has_price(client) for client in hosted]
    return BudgetConfig(
        max_calls=max(DEFAULT_CALLS, CALLS_PER_EXPECTED * expected_calls),
        max_tokens=None if all(priced) else DEFAULT_TOKENS,
        max_usd=DEFAULT_USD if any(priced) else None,
    )


def default_budget_notice(config: AgentConfig, expected_calls: int = 0) -> str | None:
    """Return the plan's line on the default caps, if they apply."""
    if (budget := default_budget(config, expected_calls)) is None:
        return None
    caps = " or ".join(_in_words(budget))
    key = "max_tokens" if budget.max_tokens else "max_usd"
    return f"With no budget set, a default limit stops this command at {caps}. Set budget.{key} to change it."


def _in_words(budget: BudgetConfig) -> Iterable[str]:
    if budget.max_usd:
        yield f"${budget.max_usd:,g}"
    if budget.max_tokens:
        yield f"{budget.max_tokens:,} tokens"
    yield f"{budget.max_calls:,} calls"


def _is_hosted(client: LLMClientConfig) -> bool:
    """Whether it has a price above 0, or an unknown one on another machine."""
    if (usd := usd_for(client, 1, 1)) is not None:
        return usd > 0
    return not is_loopback(urlsplit(client.endpoint.address).hostname or "")
