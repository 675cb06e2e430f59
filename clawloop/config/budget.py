"""What a command may spend."""

from pydantic import PositiveFloat

from clawloop.config.fields import PositiveInt, Section


class BudgetConfig(Section):
    """Caps on the whole run, over all its invocations. With none, a hosted model gets a default limit."""

    max_calls: PositiveInt | None = None
    """The most requests to send, retries included. Never exceeded."""
    max_tokens: PositiveInt | None = None
    """The most input and output tokens. Never exceeded."""
    max_usd: PositiveFloat | None = None
    """The most US dollars, at each client's own prices or else its list price. Never exceeded."""
    max_minutes: PositiveFloat | None = None
    """The most minutes of running time."""
