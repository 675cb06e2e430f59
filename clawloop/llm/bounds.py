"""Upper bounds on a request: the tokens of its prompt, and the length and number of its replies."""

from typing import NamedTuple

from clawloop.config.llm import LLMClientConfig
from clawloop.core.messages import Json
from clawloop.llm.protocol import LENGTH_FIELDS, Request

TEMPLATE_TOKENS = 64
TOOL_TEMPLATE_TOKENS = 800
"""What a server's own wording adds to a prompt, and to one with tools."""
IMAGE_TOKENS = 50_000
"""OpenAI's mini models count the most for one image: up to 48,169."""
CONTEXT_TOKENS = 1_100_000
"""Bounds a prompt whose size the request does not show, if the model's context is not known."""

_IMAGES = ("image_url", "image", "input_image", "computer_screenshot")
_OF_ANY_SIZE = ("file", "input_file", "document", "input_audio", "video_url", "item_reference")
_SERVER_TOOLS = ("web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "mcp")
_SERVER_FIELDS = ("previous_response_id", "conversation", "web_search_options")


class Bounds(NamedTuple):
    prompt: int
    limit: int | None
    """The longest reply that the config or the caller allows."""
    replies: int
    thinking: int
    """Anthropic refuses a limit that is not above this."""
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
