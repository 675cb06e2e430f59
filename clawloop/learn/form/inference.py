"""The JSON schema that a dataset's answers fit, worked out from its train rows."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from string import ascii_uppercase
from typing import Any

from clawloop.agent.nearest import question_of
from clawloop.agent.quotes import Quote, gaps
from clawloop.agent.traits import TOKEN, plain
from clawloop.core.messages import Json, json_or
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.envs.dataset.chats import EXPECTS_CALL, TOOLS_KEY
from clawloop.grading.base import LABELS_KEY, messages_of
from clawloop.grading.config import GraderConfig

GRADERS = ("label", "choice", "labels", "fields", "json")
"""The graders whose answers have a form."""
MAX_KEYS, MAX_DEPTH = 100, 5
"""The limits of OpenAI's first strict mode, which other servers copied."""
MAX_VALUES, FEWEST_USES = 20, 5
"""A text field is closed if it has at most so many values, each seen at least so often."""
QUOTED_SHARE, FEWEST_QUOTES = 0.97, 10
"""A text field quotes the input if this share of its values stand in it, and it has at least so many."""
COMMON_INPUTS, EDGE_QUOTES = 20, 100
"""A token in so many inputs cannot begin or end a value, if it does neither in so many values."""
FEWEST_JOINS, JOINS_PER_CUT = 3, 8
"""A pair of tokens is not cut if so many values run through it, and so many for each that cuts it."""
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


class _Formless(Exception):
    """The answers have no schema that would also fit the rows that were not seen."""


def right_reply(task: Task) -> str:
    reply = task.answer if task.reply is None else task.reply
    return reply.strip() if isinstance(reply, str) else ""


def answer_schema(settings: GraderConfig, train: Sequence[Task]) -> Json | None:
    """Return the schema of the tasks' right replies, or None if they have none."""
    replies = list(filter(None, map(right_reply, train)))
    if not replies or any(task.metadata.keys() & {TOOLS_KEY, EXPECTS_CALL} for task in train):
        return None
    labels = _one_of(settings.labels or train[0].metadata.get(LABELS_KEY) or sorted(set(replies)))
    match settings.grader:
        case "label":
            return labels
        case "labels":
            return {"type": "array", "items": labels}
        case "choice" if set(replies) <= set(ascii_uppercase):
            return _one_of(ascii_uppercase[: ascii_uppercase.index(max(replies)) + 1])
    values = [json_or(reply, None) for reply in replies]
    try:
        return _schema_of(values) if {*map(type, values)} in ({dict}, {list}) else None
    except _Formless:
        return None


def quoted_fields(schema: Json, train: Sequence[Task]) -> dict[str, Quote]:
    """Return the text fields of an object whose values are passages of their tasks' inputs."""
    if "properties" not in schema:
        return {}
    rows = [(question_of(messages_of(task)), json_or(right_reply(task), None) or {}) for task in train]
    uses = Counter(token for text, _ in rows for token in set(_words(text)))
    common, quotes = {token for token, count in uses.items() if count >= COMMON_INPUTS}, {}
    for name, own in schema["properties"].items():
        if own not in ({"type": "string"}, {"anyOf": [{"type": "null"}, {"type": "string"}]}):
            continue
        values = [(value, text) for text, answer in rows if (value := answer.get(name)) and value.strip()]
        found = [_words(value) for value, text in values if value in text]
        if len(found) >= max(FEWEST_QUOTES, QUOTED_SHARE * len(values)):
            barred = common if len(found) >= EDGE_QUOTES else set()
            quotes[name] = Quote(
                max_tokens=max(map(len, found)) + 1,
                never_first=sorted(barred - {tokens[0] for tokens in found}),
                never_last=sorted(barred - {tokens[-1] for tokens in found}),
                joined=_joined(values),
                may_be_empty=any(answer.get(name) == "" for _, answer in rows),
            )
    return quotes


def _joined(values: Sequence[tuple[str, str]]) -> list[str]:
    joins, cuts = Counter[str](), Counter[str]()
    for value, text in values:
        before, found, after = map(_words, text.partition(value))
        if found:
            first, *inner, last = gaps([*before, *found, *after])[len(before) : len(before) + len(found) + 1]
            joins.update(inner)
            cuts.update([first, last])
    return sorted(pair for pair, n in joins.items() if n >= max(FEWEST_JOINS, JOINS_PER_CUT * cuts[pair]))


def _words(text: str) -> list[str]:
    return [*map(plain, TOKEN.findall(text))]


def _one_of(texts: Sequence[str]) -> Json:
    return {"type": "string", "enum": list(dict.fromkeys(texts))}


def _schema_of(values: Sequence[Any], depth: int = 0) -> Json:
    if depth > MAX_DEPTH:
        raise _Formless
    by_type = grouped((_TYPES.get(type(value), "null"), value) for value in values)
    if by_type.keys() <= {"null"}:  # nothing shows what else it could be
        by_type["string"] = []
    options = [_typed(kind, own, depth) for kind, own in sorted(by_type.items())]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _typed(kind: str, values: Sequence[Any], depth: int) -> Json:
    if kind == "object":
        return _object(values, depth)
    if kind == "array":
        return {"type": kind, "items": _schema_of([item for each in values for item in each], depth + 1)}
    if (
        kind == "string"
        and 1 < len(uses := Counter(values)) <= MAX_VALUES
        and min(uses.values()) >= FEWEST_USES
    ):
        return _one_of(sorted(uses))
    return {"type": kind}


def _object(objects: Sequence[Json], depth: int) -> Json:
    """Return a closed object. A hold fixes the order of its keys, so they are as they are mostly written."""
    values = grouped(entry for each in objects for entry in each.items())
    seen_once = sum(len(own) == 1 for own in values.values())
    if not 0 < len(values) <= MAX_KEYS or seen_once > max(1, len(objects) / 20):  # its keys are data
        raise _Formless
    keys = _usual_order(objects)
    return {
        "type": "object",
        "properties": {key: _schema_of(values[key], depth + 1) for key in keys},
        "required": [key for key in keys if len(values[key]) == len(objects)],
        "additionalProperties": False,
    }


def _usual_order(objects: Sequence[Json]) -> list[str]:
    """Return the keys, each next one being that which least often follows any of the rest."""
    before = Counter(pair for each in objects for pair in combinations(each, 2))
    left, order = list(dict.fromkeys(key for each in objects for key in each)), []
    while left:
        order.append(min(left, key=lambda key: sum(before[other, key] for other in left)))
        left.remove(order[-1])
    return order
