"""Finds a request's output schema, and fits worked examples to it.

An export needs no dependency, so the check is our own. It knows the keywords that providers enforce,
and a schema with any other constraint fits nothing.
"""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from clawloop.core.messages import Json, Message, Tool, json_or, text_of

_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}
_BOUNDS = {
    "minimum": (operator.ge, "number"),
    "maximum": (operator.le, "number"),
    "exclusiveMinimum": (operator.gt, "number"),
    "exclusiveMaximum": (operator.lt, "number"),
    "minLength": (operator.ge, "string"),
    "maxLength": (operator.le, "string"),
    "minItems": (operator.ge, "array"),
    "maxItems": (operator.le, "array"),
}
_NOTES = re.compile(
    r"title|description|default|examples|format|definitions|discriminator|deprecated|nullable"
    r"|propertyOrdering|\$(defs|schema|id|comment)|x-.*"
)
_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)
_NO_JSON = object()
_SCHEMA_PATHS = (
    ("response_format", "json_schema", "schema"),
    ("response_format", "schema"),
    ("output_config", "format", "schema"),
    ("output_format", "schema"),
    ("text", "format", "schema"),
    ("structured_outputs", "json"),
    ("guided_json",),
)

SCHEMA_FIELDS = frozenset(path[0] for path in _SCHEMA_PATHS)
OUTPUT = "output:"
"""The start of the name of an output schema that stands among tools. No tool's name has a colon."""


def schema_of(request: Mapping[str, Any]) -> Json | None:
    """Return the JSON schema that the reply to a request must fit, in whichever API's field it stands."""
    if path := _schema_path(request):
        return dict(_at(request, path))
    match {**request, **(request.get("extra_body") or {})}:
        case {"response_format": {"type": "json_object" | "json_schema"}} | {
            "text": {"format": {"type": "json_object"}}
        }:
            return {"type": "object"}
    return None


def output_of(request: Mapping[str, Any]) -> Tool | None:
    """Return a request's output schema in the shape of a tool, so that its descriptions are edited alike.

    It is known by its title, since only some APIs give it a name.
    """
    if not (path := _schema_path(request)):
        return None
    schema, description = _at(request, path), _at(request, (*path[:-1], "description"))
    function = {"name": f"{OUTPUT}{schema.get('title') or 'reply'}", "parameters": schema}
    return {"type": "function", "function": function | ({"description": description} if description else {})}


def with_output(request: Mapping[str, Any], output: Tool) -> Json:
    """Return the field of the request that holds its output schema, with `output` in its place."""
    *holders, key = _schema_path(request)
    function = output["function"]
    changed = {key: function["parameters"]} | {k: v for k, v in function.items() if k == "description"}
    for depth in reversed(range(len(holders))):
        changed = {holders[depth]: _at(request, holders[: depth + 1]) | changed}
    return changed


def _schema_path(request: Mapping[str, Any]) -> tuple[str, ...]:
    extra = request.get("extra_body") or {}
    paths = (("extra_body", *path) if path[0] in extra else path for path in _SCHEMA_PATHS)
    return next((path for path in paths if isinstance(_at(request, path), dict)), ())


def _at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def fitted(example: Sequence[Message], schema: Json) -> list[Message]:
    """Return an example with each of its answers as JSON that fits `schema`, or nothing if one cannot be."""
    turns = []
    for message in example:
        if message.get("role") == "assistant" and not message.get("tool_calls"):
            if (answer := _fitted_answer(text_of(message), schema)) is None:
                return []
            message = message | {"content": answer}
        turns.append(message)
    return turns


def _fitted_answer(text: str, schema: Json) -> str | None:
    """Return the answer as it is, or else as the value of the schema's only property, if either fits."""
    text = fenced[1].strip() if (fenced := _FENCE.fullmatch(text)) else text
    parsed = json_or(text, _NO_JSON)
    try:
        if parsed is not _NO_JSON and fits(parsed, schema):
            return text
        values = [] if isinstance(parsed, (dict, list)) else [text]  # JSON of another shape is no string
        values += [] if parsed is _NO_JSON else [parsed]
        if len(names := schema.get("properties") or ()) == 1:
            values = [dict.fromkeys(names, value) for value in values]
        fitting = (value for value in values if fits(value, schema))
        return next((json.dumps(value, ensure_ascii=False) for value in fitting), None)
    except (LookupError, TypeError, AttributeError, RecursionError, re.error):
        return None  # the server will say what is wrong with the schema


def fits(value: Any, schema: Json) -> bool:
    return _fits(value, schema, schema)


def _fits(value: Any, schema: Any, root: Json) -> bool:
    if isinstance(schema, bool):
        return schema
    return all(_keeps(value, keyword, schema, root) for keyword in schema)


def _keeps(value: Any, keyword: str, schema: Json, root: Json) -> bool:
    """Whether a value keeps one constraint of a schema. Most say nothing about values of other types."""
    rule, fields = schema[keyword], value if isinstance(value, dict) else {}
    match keyword:
        case "type":
            return any(type(value) in _TYPES[name] for name in ([rule] if isinstance(rule, str) else rule))
        case "enum" | "const":
            options = rule if keyword == "enum" else [rule]
            return any(
                value == each and isinstance(value, bool) == isinstance(each, bool) for each in options
            )
        case "properties":
            return all(_fits(fields[name], rule[name], root) for name in fields.keys() & rule.keys())
        case "additionalProperties":
            return all(
                _fits(fields[name], rule, root) for name in fields.keys() - schema.get("properties", ())
            )
        case "required":
            return not isinstance(value, dict) or all(name in value for name in rule)
        case "items":
            return not isinstance(value, list) or all(_fits(item, rule, root) for item in value)
        case "uniqueItems":
            return not (rule and isinstance(value, list)) or all(value.count(item) == 1 for item in value)
        case "pattern":
            return not isinstance(value, str) or bool(re.search(rule, value))
        case "anyOf" | "oneOf" | "allOf":
            count = sum(_fits(value, option, root) for option in rule)
            return {"anyOf": count > 0, "oneOf": count == 1, "allOf": count == len(rule)}[keyword]
        case "$ref":
            return _fits(value, reduce(operator.getitem, rule.split("/"), {"#": root}), root)
        case _ if keyword in _BOUNDS:
            holds, kind = _BOUNDS[keyword]
            return type(value) not in _TYPES[kind] or holds(value if kind == "number" else len(value), rule)
    return bool(_NOTES.fullmatch(keyword))
