"""Telling from a reply's token counts that its server cut the prompt without saying so."""

import re

from clawloop.core.messages import BYTES_PER_TOKEN, text_of
from clawloop.llm.protocol import Reply, Request

_SMALLEST_CONTEXT = 2048
_PLACEHOLDER = 32
"""No server cuts a prompt to less. Such a count means that it does not count."""
_PIECE = re.compile(r"[a-zA-Z]{1,12}|\w{1,4}|[^\w\s]{1,32}|\s{2,64}")
_TOKENS_PER_PIECE = 1.3


def was_prompt_cut(request: Request, reply: Reply) -> bool:
    """Our count is rough, so it takes a wide gap, or a smaller one that ends at a round context length."""
    if (reply.input_tokens or 0) < _PLACEHOLDER or (reply.native or {}).get("context_management"):
        return False
    # Some servers leave cached tokens out of the prompt's.
    counted = (reply.input_tokens or 0) + reply.cached_tokens + reply.cache_write_tokens
    is_round = counted >= _SMALLEST_CONTEXT - 4 and (counted + 4) % _SMALLEST_CONTEXT <= 8
    suspect = max(_SMALLEST_CONTEXT, counted / (0.8 if is_round else 0.55))
    texts = [text_of(message) for message in request.messages]
    if sum(map(len, texts)) / BYTES_PER_TOKEN <= suspect:
        return False
    # Padding and rules of dashes take far fewer tokens than their length suggests.
    return sum(len(_PIECE.findall(text)) for text in texts) * _TOKENS_PER_PIECE > suspect
