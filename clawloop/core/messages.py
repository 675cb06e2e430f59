"""OpenAI chat messages, and the text in them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
_JSON_START = re.compile(r'\{\s*["}]|\[')
_MAX_JSON_FAILURES = 200


def text_of(message: Message) -> str:
    """A message's content as text, with a marker in place of each image or other part."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    return str(content or "")


def render(message: Message) -> str:
    """A message as a line of a transcript, tool calls included."""
    functions = [call.get("function", {}) for call in message.get("tool_calls") or []]
    calls = [f"[calls {function.get('name')}({function.get('arguments')})]" for function in functions]
    return f"{message.get('role')}: " + " ".join(filter(None, [text_of(message), *calls]))


def count_tokens(text: str) -> int:
    """An estimate that needs no tokenizer. Counting bytes keeps it fair to other scripts."""
    return -(-len(text.encode(errors="replace")) // BYTES_PER_TOKEN)


def count_message_tokens(messages: Iterable[Message]) -> int:
    return sum(count_tokens(render(message)) + _TOKENS_PER_MESSAGE for message in messages)


def shorten(text: str, limit: int) -> str:
    """Cut the middle out: a trace's start says what was asked, and its end how that went."""
    if len(text) <= limit:
        return text
    gap = " […] "
    half = max(1, (limit - len(gap)) // 2)
    return text[:half] + gap + text[-half:]


def split_thinking(text: str) -> tuple[str, str]:
    """Part a reply into (reasoning, answer). Some templates put the opening tag in the prompt."""
    before, closed, after = text.partition("</think>")
    opened = before.lstrip().startswith("<think>")
    if opened or (closed and "<think>" not in before):
        return before.strip().removeprefix("<think>").strip(), after.strip()
    return "", text


def json_values(text: str) -> Iterator[Any]:
    """Each outermost JSON object or array in a model's text, whatever prose or fence is around it."""
    decoder = json.JSONDecoder(strict=False)
    position = failures = 0
    while failures < _MAX_JSON_FAILURES and (start := _JSON_START.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position, failures = start.start() + 1, failures + 1
        else:
            yield value
