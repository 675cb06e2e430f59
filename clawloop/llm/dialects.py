"""The protocols that a model server may speak, each as a translation of chat completions."""

from collections.abc import Callable
from typing import NamedTuple

from clawloop.config.llm import ENDPOINTS, Api, LLMClientConfig
from clawloop.core.messages import Json
from clawloop.llm import anthropic_format, responses_format


class Dialect(NamedTuple):
    path: str
    to_request: Callable[[Json], Json]
    to_completion: Callable[[Json], Json]


DIALECTS: dict[Api, Dialect] = {
    "chat_completions": Dialect("/chat/completions", dict, dict),
    "messages": Dialect("/messages", anthropic_format.to_request, anthropic_format.to_completion),
    "responses": Dialect("/responses", responses_format.to_request, responses_format.to_completion),
}


def key_headers(config: LLMClientConfig, key: str) -> dict[str, str]:
    """The headers that the server needs. Other hosts of the Messages API want the key in either of two."""
    bearer = {"Authorization": f"Bearer {key}"} if key else {}
    if config.protocol != "messages":
        return bearer
    own = {"anthropic-version": anthropic_format.VERSION} | ({"x-api-key": key} if key else {})
    return own if config.endpoint == ENDPOINTS["anthropic"] else own | bearer
