"""The JSON graders: `fields` gives credit for each right field, and `json` needs the whole value."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Context, Decimal
from typing import Any

from clawloop.core.messages import json_values, shorten, storable
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text
from clawloop.grading.answers import (
    CORRECTION,
    Mention,
    NoAnswer,
    SeveralAnswers,
    still_offered,
    without_thinking,
)
from clawloop.grading.base import CORRECT, Grader, fold, verdict
from clawloop.grading.metrics import FIELD_SCORES
from clawloop.grading.selection import only

MAX_NAMED = 20
"""The most fields that feedback names for each kind of mistake."""
_NAME_CHARS = 200
_MAX_DIGITS = 200
_EXACT = Context(prec=_MAX_DIGITS)
_OBJECT_START = re.compile(r"""\{\s*(?:["'}]|\w+\s*:|//)""")
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?(?:e[-+]\d{1,3})?")
_PLACEHOLDERS = ("null", "none", "n/a")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class FieldsGrader(Grader):
    def check_answer(self, answer: Any) -> None:
        expected_fields(answer)

    def right_reply(self, task: Task) -> str:
        return as_text(value if isinstance(value := _parsed(task.answer), dict) else {})

    def answer_in(self, task: Task, reply: str) -> str:
        return as_text(_final_object(without_thinking(reply)))

    def mock_reply(self, task: Task) -> str:
        return '{"mock": 1}'

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        expected = expected_fields(task.answer)
        try:
            given = dict(_flatten(_final_object(without_thinking(reply))))
            right = {name for name in expected if _key(given.get(name)) == _key(expected[name])}
            extra = [
                name for name in given if name not in expected and _key(given[name]) not in _PLACEHOLDERS
            ]
        except (NoAnswer, RecursionError) as reason:
            feedback = str(reason) if isinstance(reason, NoAnswer) else "The reply's JSON nests too deeply."
            return Outcome(0, feedback, {"all_fields_right": 0, FIELD_SCORES: dict.fromkeys(expected, 0)})
        wrong = [
            f"{name} is {_quote(given[name])}, not {_quote(value)}"
            for name, value in expected.items()
            if name in given and name not in right
        ]
        mistakes = {
            "Wrong": wrong,
            "Missing": [name for name in expected if name not in given],
            "Extra": extra,
        }
        feedback = " ".join(f"{kind}: {_listed(names)}." for kind, names in mistakes.items() if names)
        scores = {name: int(name in right) for name in [*expected, *extra[:MAX_NAMED]]}
        return Outcome(
            len(right) / (len(expected) + len(extra)) if feedback else 1,
            storable(feedback) or CORRECT,
            {"all_fields_right": int(not feedback), FIELD_SCORES: scores},
        )


def _parsed(answer: Any) -> Any:
    """Return an answer parsed from text. A CSV cell holds JSON, or a Python dict if pandas wrote it."""
    value = answer
    if isinstance(answer, str) and answer.strip():
        try:
            value = json.loads(answer, strict=False)
        except _PARSE_ERRORS:
            with suppress(*_PARSE_ERRORS):
                value = ast.literal_eval(answer.strip()) if answer.lstrip().startswith("{") else answer
    return value


def expected_fields(answer: Any) -> dict[str, Any]:
    """Return the answer's fields that have a value."""
    value = _parsed(answer)
    with suppress(RecursionError, TypeError):
        if isinstance(value, dict) or _is_empty(value):
            fields = dict(_flatten(value if isinstance(value, dict) else {}))
            _key(fields)  # fails now on what could not be compared later
            return fields
    raise ValueError(
        f'the answer {shorten(as_text(answer), 60)!r} is not a JSON object like {{"key": 1}}; '
        "for another JSON value, use grader: json"
    )


def _final_object(text: str) -> Any:
    """Return the reply's final JSON object.

    An object on lines of its own outranks one within a sentence, unless that one corrects it.
    """
    objects: dict[str, Any] = {}
    found: list[Mention] = []
    is_block, position = False, 0
    for start, end in _object_spans(text):
        between, position = text[position:start], end
        starts_line = not between.rpartition("\n")[2].strip() or between.rstrip().endswith(("```json", "```"))
        if is_block and not starts_line and not CORRECTION.search(between) and len(between.split()) > 2:
            continue
        if starts_line and not is_block and not re.search(r"\bor\b", between[-20:]):
            found.clear()
        is_block = starts_line
        try:
            value = json.loads(text[start:end], strict=False)
        except ValueError:
            found.clear()  # a template before the answer does no harm, but a broken last object is the answer
            continue
        objects[key := repr(_key(value))] = value
        found.append(Mention(key, start, end))
    return objects[only(still_offered(text, found), "The reply holds no complete, valid JSON object.")]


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


def _key(value: Any) -> Any:
    """Return a comparison key. 2 equals "2" and 2.0; a list's order counts only if it is all numbers."""
    if isinstance(value, dict):
        return sorted((name, _key(field)) for name, field in dict(_flatten(value)).items())
    if isinstance(value, list):
        keys = [_key(item) for item in value]
        return keys if all(isinstance(key, Decimal) for key in keys) else sorted(keys, key=repr)
    if value is None:
        return None
    text = " ".join(fold(as_text(value)).split())
    text = text.rstrip(".,;!? ") or text
    if _NUMBER.fullmatch(text) and len(text) <= _MAX_DIGITS:
        return Decimal(text.replace(",", "")).normalize(_EXACT)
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
    try:
        return [json.loads(re.sub(r"\A```\w*\n|```\Z", "", reply.strip()), strict=False)]
    except (ValueError, RecursionError):
        return []


def _expected_json(answer: Any) -> Any:
    try:
        return json.loads(answer, strict=False) if isinstance(answer, str) else answer
    except (ValueError, RecursionError):
        raise ValueError(f'the answer {shorten(answer, 60)!r} is not JSON like {{"key": 1}}') from None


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
