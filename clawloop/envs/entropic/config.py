"""Settings of the entropic environment."""

from clawloop.config.fields import Section, Url


class EntropicConfig(Section):
    green_url: Url = "http://127.0.0.1:9009"
    """A running assessor."""
