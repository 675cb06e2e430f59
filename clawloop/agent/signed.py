"""Claude's signed thinking in a conversation. A signature is void once anything before it changes."""

from collections.abc import Sequence
from itertools import takewhile

from clawloop.core.messages import Message


def before_thinking(messages: Sequence[Message]) -> list[Message]:
    """Return the messages before the first signed thinking, or all of them."""
    return list(takewhile(lambda message: not _has_thinking(message), messages))


def without_thinking(messages: Sequence[Message]) -> list[Message]:
    """Return copies of the messages that can follow any prompt."""
    return [{name: value for name, value in m.items() if name != "thinking_blocks"} for m in messages]


def _has_thinking(message: Message) -> bool:
    """Whether a message has signed thinking: in our form, in OpenRouter's, or in Anthropic's own."""
    lists = (message.get(name) for name in ("thinking_blocks", "reasoning_details", "content"))
    parts = (part for each in lists if isinstance(each, list) for part in each if isinstance(part, dict))
    return any(part.get("signature") or part.get("type") == "redacted_thinking" for part in parts)
