"""Finding and replacing passages in the user's texts, however their lines are wrapped."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from clawloop.core.messages import UNSPACED, Tool

Span = tuple[int, int]

_LETTER = rf"[^\W{UNSPACED}]"
_BULLET = re.compile(r"[ \t]*(?:[-*+•]|\d+[.)])?[ \t]*")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAX_DEPTH = 16


def spans_of(passage: str, text: str) -> list[Span]:
    """Return each place where `text` has the passage as whole words."""
    if not (words := passage.split()):
        return []
    is_letter = re.compile(_LETTER).fullmatch
    return [
        (start, end)
        for start, end in (match.span() for match in re.finditer(r"\s+".join(map(re.escape, words)), text))
        if not (start and is_letter(text[start - 1]) and is_letter(text[start]))
        if not (is_letter(text[end - 1]) and is_letter(text[end : end + 1]))
    ]


def overlap(first: str, second: str, text: str) -> bool:
    """Whether the two passages share a character of `text`."""
    return any(a < d and c < b for a, b in spans_of(first, text) for c, d in spans_of(second, text))


def lines_around(passage: str, text: str) -> str:
    """Return the whole lines that hold the passage's first occurrence."""
    start, end = spans_of(passage, text)[0]
    return text[text.rfind("\n", 0, start) + 1 : end] + text[end:].partition("\n")[0].rstrip("\r")


def replaced(text: str, changes: Iterable[tuple[str, str]]) -> str:
    """Replace each old passage with its new one. All are found first, so no change feeds another."""
    found: list[tuple[int, int, str]] = []
    for old, new in changes:
        # Where the new text holds the old and is there already, the user has pasted it in.
        taken = [*((a, b) for a, b, _ in found), *(spans_of(new, text) if spans_of(old, new) else ())]
        found += [(a, b, new) for a, b in spans_of(old, text) if not any(a < d and c < b for c, d in taken)]
    result, position = "", 0
    for start, end, new in sorted(found):
        result += text[position:start] + new
        position = end
        if not new:
            result, skipped = _closed_gap(result, text[end:])
            position += skipped
    return result + text[position:]


def _closed_gap(before: str, after: str) -> tuple[str, int]:
    """Return what stays of `before` and how much of `after` goes, so that no empty line or bullet is left."""
    line, (rest, newline, _) = before[before.rfind("\n") + 1 :], after.partition("\n")
    if rest.strip():
        return before, len(rest) - len(rest.lstrip()) if not line or line[-1].isspace() else 0
    if not _BULLET.fullmatch(line):
        return before.rstrip(" \t"), 0
    before = before.removesuffix(line)
    return before if newline else before.rstrip(), len(rest + newline)


def name_of(tool: Tool) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def with_descriptions(tool: Tool, change: Callable[[str, str], str]) -> Tool:
    """Return the tool with each description passed through `change(parameter, text)`. Its own is ""."""

    def described(schema: Any, path: str, depth: int) -> Any:
        if depth > _MAX_DEPTH or not isinstance(schema, dict | list):
            return schema
        if isinstance(schema, list):
            return [described(each, path, depth + 1) for each in schema]
        changed = dict(schema)
        for key, value in schema.items():
            if key == "description" and isinstance(value, str):
                changed[key] = change(path, value)
            elif key in _INNER_SCHEMAS or (key == "parameters" and not depth):
                changed[key] = described(value, path, depth + 1)
            elif key in _NAMED_SCHEMAS and isinstance(value, dict):
                changed[key] = {
                    name: described(each, f"{path}.{name}".removeprefix("."), depth + 1)
                    for name, each in value.items()
                }
        return changed

    return tool | {"function": described(tool["function"], "", 0)}


def descriptions_of(tool: Tool) -> dict[str, str]:
    """Return the descriptions by parameter, with the tool's own under ""."""
    found: dict[str, list[str]] = {}

    def note(parameter: str, text: str) -> str:
        found.setdefault(parameter, []).append(text)
        return text

    with_descriptions(tool, note)
    return {parameter: "\n".join(texts) for parameter, texts in found.items()}
