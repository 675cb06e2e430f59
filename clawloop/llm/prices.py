"""What a model's tokens cost: the prices in its config, or else those in genai-prices' bundled table."""

import re
from functools import cache
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from clawloop.config.llm import LLMClientConfig

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_CLOSED_MODEL = re.compile(
    r"(?:openai/|anthropic/|google/)?((?:gpt-(?!oss)|chatgpt-|o\d|claude-|gemini-|text-embedding-(?:3|ada)).*)"
)
"""Matches models that only their maker hosts. Any other server that offers one is a gateway to the maker."""
_OWN_DEPLOYMENTS = ("azure", "databricks", "modal")
"""Providers at which the customer names the model, or rents the machine."""
_CACHE_READ, _CACHE_WRITE, _HOUR_CACHE_WRITE = 0.1, 1.25, 2
"""Anthropic's prices for cached tokens, as multiples of the input price."""


class Listing(NamedTuple):
    provider: "Provider"
    model: "ModelInfo"
    is_assumed: bool
    """Whether the price is assumed, because requests go to another address than the provider's."""


class Rates(NamedTuple):
    """US dollars per token."""

    input: float
    output: float


def usd_for(
    client: LLMClientConfig,
    sent: int,
    received: int,
    cached: int = 0,
    written: int = 0,
    for_an_hour: int = 0,
    service_tier: str | None = None,
) -> float | None:
    """Return the cost of one call, or None if the price is unknown.

    `cached` and `written` are the parts of `sent` that were read from a cache, and written to one.
    `for_an_hour` is the part of `written` that is kept that long.
    """
    cached = min(cached, sent)
    written = min(written, sent - cached)
    for_an_hour = min(for_an_hour, written)
    if price := client.price:
        if (read_price := client.cached_input_price) is None:
            read_price = price.input * (_CACHE_READ if client.provider == "anthropic" else 1)
        fresh = (
            sent - cached + written * (_CACHE_WRITE - 1) + for_an_hour * (_HOUR_CACHE_WRITE - _CACHE_WRITE)
        )
        return (fresh * price.input + cached * read_price + received * price.output) / 1e6
    if (listing := _listing_of(client)) is None:
        return None
    from genai_prices import Usage

    usage = Usage(
        input_tokens=sent,
        output_tokens=received,
        cache_read_tokens=cached,
        cache_write_tokens=written,
        cache_write_1h_tokens=for_an_hour or None,
    )
    context = {"service_tier": service_tier} if service_tier else None
    return float(listing.model.calc_price(usage, listing.provider, price_context=context).total_price)


def dearest_rates(client: LLMClientConfig, sent: int, service_tier: str | None = None) -> Rates:
    """Return the most that a token costs in a call with a prompt of this size. Unknown prices are 0."""

    def usd(received: int = 0, written: int = 0) -> float:
        for_an_hour = written if client.protocol == "messages" else 0
        return usd_for(client, sent, received, 0, written, for_an_hour, service_tier) or 0.0

    return Rates(max(usd(), usd(written=sent)) / sent, (usd(received=sent) - usd()) / sent)


def context_of(client: LLMClientConfig) -> int | None:
    """Return the longest prompt that a listed model takes."""
    return listing.model.context_window if (listing := _listing_of(client)) else None


def has_price(client: LLMClientConfig) -> bool:
    return usd_for(client, 0, 0) is not None


def assumed_price_notice(client: LLMClientConfig) -> str | None:
    if (listing := _listing_of(client)) is None or not listing.is_assumed:
        return None
    return (
        f"{client.model} at {client.endpoint.address} is counted at {listing.provider.name}'s list price; "
        "if that server charges otherwise, set input_price and output_price."
    )


def _listing_of(client: LLMClientConfig) -> Listing | None:
    if client.input_price is not None or client.provider in ("local", "ollama"):
        return None
    return _look_up(client.model.lower().removeprefix("models/"), client.endpoint.address)


@cache
def _look_up(model: str, address: str) -> Listing | None:
    closed = _CLOSED_MODEL.fullmatch(model)
    if not (closed or address.startswith("https://")):
        return None  # spares a user's own server the table's import, of half a second
    from genai_prices.data_snapshot import get_snapshot

    table = get_snapshot()
    host = next((provider for provider in table.providers if _is_at(provider, address)), None)
    if host is None and closed is None:
        return None
    name = closed[1] if closed and not host else model
    maker = "openai" if name.startswith("text-embedding-") and not host else None
    try:
        found = table.find_provider_model(name, host, maker, None)
    except LookupError:
        return None
    return Listing(*found, is_assumed=host is None)


def _is_at(provider: "Provider", address: str) -> bool:
    """Whether the address is the provider's own.

    The table's patterns also match a host that only starts like the provider's.
    """
    match = re.match(provider.api_pattern, address)
    is_whole_host = match is not None and urlsplit(match[0]).hostname == urlsplit(address).hostname
    return is_whole_host and provider.id not in _OWN_DEPLOYMENTS
