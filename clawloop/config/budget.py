"""What a command may spend."""

from pydantic import PositiveFloat

from clawloop.config.fields import PositiveInt, Section


class BudgetConfig(Section):
    """Caps on the whole run, over all its invocations. With none, a hosted model gets a default limit."""

    max_calls: PositiveInt | None = None
    """Requests sent, retries included. Never passed."""
    max_tokens: PositiveInt | None = None
    """Input and output tokens. Never passed."""
    max_usd: PositiveFloat | None = None
    """US dollars, at each client's input_price and output_price, or else at its list price. Never passed."""
    max_minutes: PositiveFloat | None = None
    """Minutes of running."""
