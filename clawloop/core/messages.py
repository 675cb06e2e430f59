"""OpenAI chat messages, and the text in them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]
Message = dict[str, Any]
Tool = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
BYTES_PER_TOKEN = 4
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""The character ranges of Thai, Lao, Japanese and Chinese, which put no spaces between words."""
_TOKENS_PER_MESSAGE = 4
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_JSON_START = re.compile(r'\{\s*["}]|\[')
_MAX_JSON_FAILURES = 200


def text_of(message: Message, *, markers: bool = True) -> str:
    """Return a message's content as text. An image or other part becomes a marker, or is left out."""
    if not isinstance(content := message.get("content"), list):
        return str(content or "")
    texts = []
    for part in content:
        match part:
            case {"text": str(text)} | str(text):
                texts.append(text)
            case {"type": kind} if markers:
                texts.append(f"[{kind}]")
    return "\n".join(texts)


def calls_of(message: Message) -> Iterator[str]:
    """Yield each tool call, as `name(arguments)`."""
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        match call:
            case {"function": dict(function)}:
                yield f"{function.get('name')}({function.get('arguments')})"


def render(message: Message) -> str:
    """Return a message as a line of a transcript, tool calls included."""
    calls = [f"[calls {call}]" for call in calls_of(message)]
    return f"{message.get('role')}: " + " ".join(filter(None, [text_of(message), *calls]))


def count_tokens(text: str) -> int:
    """Estimate a text's tokens without a tokenizer. Counting bytes keeps it fair to other scripts."""
    return -(-len(text.encode(errors="replace")) // BYTES_PER_TOKEN)


def count_message_tokens(messages: Iterable[Message]) -> int:
    return sum(count_tokens(render(message)) + _TOKENS_PER_MESSAGE for message in messages)


def storable(text: str) -> str:
    """Replace lone surrogates, which models and scraped data produce and UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def shorten(text: str, limit: int) -> str:
    """Return `text` cut to `limit` characters by removing its middle, since both ends matter most."""
    if len(text) <= limit:
        return text
    gap = " […] "
    half = max(1, (limit - len(gap)) // 2)
    return text[:half] + gap + text[-half:]


def one_line(text: str, limit: int) -> str:
    """Return `text` shortened, with each run of white space as one space."""
    return shorten(" ".join(text.split()), limit)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, like "1 task" or "1,200 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def split_thinking(text: str) -> tuple[str, str]:
    """Split a reply into (reasoning, answer). Some templates put the opening tag in the prompt."""
    for start, end in _THINKING_TAGS:
        before, closed, after = text.partition(end)
        if before.lstrip().startswith(start) or (closed and start not in before):
            return before.strip().removeprefix(start).strip(), after.strip()
    return "", text


def json_or(text: str | bytes, default: object, *, strict: bool = True) -> Any:
    """Return `text` parsed as JSON, or else `default`. Unless `strict`, strings may hold raw line breaks."""
    try:
        return json.loads(text, strict=strict)
    except (ValueError, RecursionError):
        return default


def json_values(text: str) -> Iterator[Any]:
    """Yield each outermost JSON object or array in a model's text, whatever prose or fence is around it."""
    decoder = json.JSONDecoder(strict=False)
    position = failures = 0
    while failures < _MAX_JSON_FAILURES and (start := _JSON_START.search(text, position)):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position, failures = start.start() + 1, failures + 1
        else:
            yield value
