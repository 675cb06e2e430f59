"""The JSON graders: `fields` gives credit for each right field, and `json` needs the whole value."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from clawloop.core.messages import json_or, json_values, shorten, storable
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text, parsed
from clawloop.grading.answers import Mention, NoAnswer, SeveralAnswers, last_offered, only, without_thinking
from clawloop.grading.base import CORRECT, Grader, fold, verdict
from clawloop.grading.metrics import FIELD_SCORES

MAX_NAMED = 20
"""The most fields that feedback names for each kind of mistake."""
_NAME_CHARS = 200
_MAX_DIGITS = 200
_OBJECT_START = re.compile(r"""\{\s*(?:["'}]|\w+\s*:|//)""")
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?(?:e[-+]\d{1,3})?")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d[t ])?\d\d:\d\d[\d:.]*(?:z|[-+][\d:]+)?")
_PLACEHOLDERS = ("null", "none", "n/a")


class FieldsGrader(Grader):
    form = "Reply with one JSON object, and nothing else."

    def check_answer(self, answer: Any) -> None:
        expected_fields(answer)

    def right_reply(self, task: Task) -> str:
        return as_text(value if isinstance(value := parsed(task.answer), dict) else {})

    def answer_in(self, task: Task, reply: str) -> str:
        return as_text(_final_object(without_thinking(reply)))

    def mock_reply(self, task: Task) -> str:
        return '{"mock": 1}'

    def metrics_for_no_answer(self, task: Task) -> dict[str, Any]:
        return {"all_fields_right": 0, FIELD_SCORES: dict.fromkeys(expected_fields(task.answer), 0)}

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        expected = expected_fields(task.answer)
        try:
            given = dict(_flatten(_final_object(without_thinking(reply))))
            right = {name for name in expected if _is_same(given.get(name), expected[name], name)}
        except RecursionError:
            raise NoAnswer("The reply's JSON nests too deeply.") from None
        extra = [name for name in given if name not in expected and _text(given[name]) not in _PLACEHOLDERS]
        wrong = [
            f"{name} is {_quote(given[name])}, not {_quote(value)}"
            for name, value in expected.items()
            if name in given and name not in right
        ]
        missing = [name for name in expected if name not in given]
        mistakes = {"Wrong": wrong, "Missing": missing, "Extra": extra}
        feedback = " ".join(f"{kind}: {_listed(names)}." for kind, names in mistakes.items() if names)
        scores = {name: int(name in right) for name in [*expected, *extra[:MAX_NAMED]]}
        return Outcome(
            len(right) / (len(expected) + len(extra)) if feedback else 1,
            storable(feedback) or CORRECT,
            {"all_fields_right": int(not feedback), FIELD_SCORES: scores},
        )


def expected_fields(answer: Any) -> dict[str, Any]:
    """Return the answer's fields that have a value."""
    value = parsed(answer)
    with suppress(RecursionError, TypeError):
        if isinstance(value, dict) or _is_empty(value):
            fields = dict(_flatten(value if isinstance(value, dict) else {}))
            json.dumps(fields)  # fails now on what could not be compared later
            return fields
    raise ValueError(
        f'the answer {shorten(as_text(answer), 60)!r} is not a JSON object like {{"key": 1}}; '
        "for another JSON value, use grader: json"
    )


def _final_object(text: str) -> Any:
    """Return the reply's JSON object. A template or an empty one counts only if there is no other."""
    found: list[Mention] = []
    for start, end in _object_spans(text):
        if (value := json_or(text[start:end], None, strict=False)) is None:
            found.clear()  # a template before the answer does no harm, but a broken last object is the answer
        else:
            found.append(Mention(json.dumps(dict(_flatten(value)) and value, sort_keys=True), start, end))
    filled = [each for each in found if each.name != "{}"]
    return json.loads(last_offered(text, filled or found, "The reply holds no complete, valid JSON object."))


def _object_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield each outermost pair of braces, so that a piece of a broken object is never read as the whole."""
    position = 0
    while start := _OBJECT_START.search(text, position):
        depth, position = 0, len(text)
        for token in _STRING_OR_BRACE.finditer(text, start.start()):
            if not (depth := depth + {"{": 1, "}": -1}.get(token[0], 0)):
                position = token.end()
                break
        yield start.start(), position


def _flatten(fields: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        name = storable(shorten(f"{prefix}{key}", _NAME_CHARS))
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        elif not _is_empty(value):
            yield name, value


def _is_empty(value: Any) -> bool:
    return value in (None, [], {}) or value != value or (isinstance(value, str) and not value.strip())


def _is_same(given: Any, expected: Any, name: str) -> bool:
    """Whether a field is right. A list's order counts only if it is all numbers."""
    if isinstance(given, dict) and isinstance(expected, dict):
        mine, theirs = dict(_flatten(given)), dict(_flatten(expected))
        return mine.keys() == theirs.keys() and all(_is_same(mine[key], theirs[key], key) for key in mine)
    if isinstance(given, list) and isinstance(expected, list) and len(given) == len(expected):
        is_ordered, left = all(_NUMBER.fullmatch(_text(item)) for item in expected), list(given)
        for item in expected:
            places = range(1 if is_ordered else len(left))
            if (place := next((n for n in places if _is_same(left[n], item, name)), None)) is None:
                return False
            del left[place]
        return True
    # Only as text can 3.10 differ from 3.1, and a version does even if one side is a JSON number.
    is_text = (isinstance(given, str) and isinstance(expected, str)) or "version" in name.lower()
    return _value(_text(given), is_text) == _value(_text(expected), is_text)


def _text(value: Any) -> str:
    text = " ".join(fold(as_text(value)).split())
    return text.rstrip(".,;!? ") or text


def _value(text: str, is_text: bool) -> object:
    """Return what a field's text stands for: a number, a time in ISO 8601, or itself."""
    if _NUMBER.fullmatch(text) and len(text) <= _MAX_DIGITS:
        return re.sub(r",|\.0+$", "", text) if is_text else Decimal(text.replace(",", ""))
    if moment := _TIME.fullmatch(text):
        with suppress(ValueError):
            return (datetime if moment[1] else time).fromisoformat(text.upper())
    return text


def _quote(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 80)


def _listed(items: list[str]) -> str:
    more = f"; and {len(items) - MAX_NAMED:,} more" if len(items) > MAX_NAMED else ""
    return "; ".join(items[:MAX_NAMED]) + more


class JsonGrader(Grader):
    def check_answer(self, answer: Any) -> None:
        _expected_json(answer)

    def right_reply(self, task: Task) -> str:
        return as_text(task.answer)

    def answer_in(self, task: Task, reply: str) -> str:
        text = super().answer_in(task, reply)
        values = _whole_value(text) or json_values(text)
        return only({json.dumps(value, ensure_ascii=False) for value in values}, "The reply holds no JSON.")

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        expected = _expected_json(task.answer)
        # A complete value inside a cut-off reply may be a fragment of a larger one.
        if not (values := _whole_value(reply)) and not cut_off:
            values = [value for value in json_values(reply) if type(value) is type(expected)]
        if not values:
            raise NoAnswer("The reply holds no complete JSON value of the expected kind.")
        differences = [json_difference(value, expected) for value in values]
        if None in differences and any(differences):
            raise SeveralAnswers
        return verdict(differences[-1] is None, f"The JSON is wrong at {differences[-1]}.")


def _whole_value(reply: str) -> list[Any]:
    """Return a list of the one JSON value that is the whole reply, bare or fenced; else an empty list."""
    value = json_or(re.sub(r"\A```\w*\n|```\Z", "", reply.strip()), ..., strict=False)
    return [] if value is ... else [value]


def _expected_json(answer: Any) -> Any:
    if (value := json_or(answer, ..., strict=False) if isinstance(answer, str) else answer) is ...:
        raise ValueError(f'the answer {shorten(answer, 60)!r} is not JSON like {{"key": 1}}')
    return value


def json_difference(value: Any, expected: Any, path: str = "$") -> str | None:
    """Return the first place where two JSON values differ. 1 equals 1.0, but not true."""
    if isinstance(value, dict) and isinstance(expected, dict):
        if odd := value.keys() ^ expected.keys():
            return storable(f"{path}.{shorten(min(odd), 60)}")
        parts = (json_difference(value[key], expected[key], f"{path}.{key}") for key in expected)
    elif isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        parts = (json_difference(value[n], expected[n], f"{path}[{n}]") for n in range(len(value)))
    else:
        return None if value == expected and isinstance(value, bool) == isinstance(expected, bool) else path
    return next(filter(None, parts), None)
