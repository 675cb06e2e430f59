"""The registry of formats. `serve` and each episode's endpoint offer all of them."""

from clawloop.wire.chat_completions import ChatCompletions
from clawloop.wire.format import WireFormat
from clawloop.wire.messages.format import Messages
from clawloop.wire.responses.format import Responses

FORMATS: list[type[WireFormat]] = [ChatCompletions, Messages, Responses]


UPSTREAM_FORMATS = {format.api: format for format in FORMATS if format.api}
"""The formats that a model's server may speak, by their name in `llm_clients.ROLE.api`."""
