"""Holding replies to the answers that exist: one of the labels, or JSON that fits a schema."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

from clawloop.agent.quotes import Quote
from clawloop.agent.schemas import fits, schema_of
from clawloop.core.digest import digest
from clawloop.core.messages import Json, json_or

ANSWER = "answer"
"""The property that carries a label or a list, since APIs enforce only a schema of an object."""
MAX_PASSAGES, MAX_PASSAGE_CHARS = 1_000, 15_000
"""What OpenAI's strict mode takes in a schema's enums. The values of a longer request stay free."""
_OWN_CONSTRAINTS = ("tools", "structured_outputs", "guided_choice", "guided_regex", "grammar")
_NO_JSON = object()


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    """The form that replies are held to.

    It adds one field to a request and leaves the messages alone. So where a server refuses that field,
    the agent is as it would be without it.
    """

    schema: Json
    """The JSON schema of an answer. A label's is a string with an `enum`."""
    is_bare: bool = False
    """Whether the answer is decoded as it is, by `structured_outputs`, as a local model and vLLM can."""
    is_short_list: bool = False
    """Whether a request may get only the labels, or the fields, of the nearest examples that it is shown."""
    quotes: dict[str, Quote] = field(default_factory=dict)
    """The fields whose values must be passages of the request."""

    @cached_property
    def version(self) -> str:
        quotes = [(name, astuple(quote)) for name, quote in self.quotes.items()]
        schema = json.dumps(self.schema)  # the keys' order counts
        return digest(schema, self.is_bare, self.is_short_list, *quotes)

    @property
    def labels(self) -> list[str]:
        return list(self.schema.get("enum", ()))

    def __str__(self) -> str:
        if self.is_short_list:
            text = f"the {'labels' if self.labels else 'fields'} of the nearest examples"
        else:
            text = f"the {len(self.labels):,} labels" if self.labels else "the answers' JSON schema"
        return text + ", with values from the request" * bool(self.quotes)

    @staticmethod
    def applies_to(request: Mapping[str, Any]) -> bool:
        """Whether a request leaves the form open: it offers no tool and has no constraint of its own."""
        fields = {**request, **(request.get("extra_body") or {})}
        return schema_of(request) is None and not any(map(fields.get, _OWN_CONSTRAINTS))

    def narrowed(self, shown: Sequence[str], asked: str) -> "AnswerForm":
        """Return the form of one request, given its text and its examples' answers, the nearest last."""
        schema = _short_listed(self.schema, shown) if self.is_short_list else self.schema
        return replace(self, schema=self._quoting(schema, asked) if self.quotes else schema)

    def fields(self) -> Json:
        """Return the fields of a request's body."""
        schema = self.schema
        if self.is_bare:
            return {"structured_outputs": {"choice": schema["enum"]} if self.labels else {"json": schema}}
        if self._is_wrapped:
            schema = {"type": "object", "properties": {ANSWER: schema}, "required": [ANSWER]}
        named = {"name": ANSWER, "strict": True, "schema": _strict(schema)}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def read(self, text: str) -> str:
        """Return a held reply as the train rows spell their answers. Any other text is returned as it is."""
        if self.is_bare or not isinstance(value := json_or(text, None), dict):
            return text
        if self._is_wrapped and value.keys() != {ANSWER}:
            return text
        answer = _without_padding(value[ANSWER] if self._is_wrapped else value, self.schema)
        if isinstance(answer, str):
            return answer
        return text if answer == value else json.dumps(answer, ensure_ascii=False)

    def allows(self, text: str) -> bool:
        """Whether a held reply could read as `text`."""
        value = text.strip() if self.labels else json_or(text, _NO_JSON)
        return value is not _NO_JSON and fits(value, self.schema)

    @property
    def _is_wrapped(self) -> bool:
        return self.schema.get("type") != "object"

    def _quoting(self, schema: Json, asked: str) -> Json:
        if len(asked) > MAX_PASSAGE_CHARS:
            return schema
        properties = dict(schema["properties"])
        passages = {name: self.quotes[name].passages(asked) for name in properties if name in self.quotes}
        every = [each for own in passages.values() for each in own]
        if len(every) > MAX_PASSAGES or sum(map(len, every)) > MAX_PASSAGE_CHARS:
            return schema
        for name in filter(passages.get, passages):
            text = {"type": "string", "enum": passages[name] + [""] * self.quotes[name].may_be_empty}
            properties[name] = _or_null(text) if fits(None, properties[name]) else text
        return schema | {"properties": properties}


def _short_listed(schema: Json, shown: Sequence[str]) -> Json:
    """Return the schema with only the labels or the fields that these answers have."""
    if "enum" in schema:
        near = {answer.strip() for answer in shown}
        return schema | {"enum": [label for label in schema["enum"] if label in near] or schema["enum"]}
    objects = [value for answer in shown[::-1] if isinstance(value := json_or(answer, None), dict)]
    if not (objects and (known := schema.get("properties"))):
        return schema
    # A model mostly follows the order of the nearest example.
    names = [name for each in [*objects, schema["required"]] for name in each if name in known]
    properties = {name: known[name] for name in names}
    required = [n for n in properties if n in schema["required"] or all(n in each for each in objects)]
    return schema | {"properties": properties, "required": required}


def _strict(schema: Json) -> Json:
    """Return a schema as strict mode takes it: each property is required, and an optional one may be null."""
    if "anyOf" in schema:
        return {"anyOf": [_strict(option) for option in schema["anyOf"]]}
    if "items" in schema:
        return schema | {"items": _strict(schema["items"])}
    if "properties" not in schema:
        return schema
    properties = {
        name: _strict(own if name in schema["required"] else _or_null(own))
        for name, own in schema["properties"].items()
    }
    return schema | {"properties": properties, "required": list(properties), "additionalProperties": False}


def _or_null(schema: Json) -> Json:
    return schema if fits(None, schema) else {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}


def _without_padding(value: Any, schema: Json) -> Any:
    """Return a value without the nulls that strict mode made the model write for optional properties."""
    for option in schema.get("anyOf", [schema]):
        if isinstance(value, list) and "items" in option:
            return [_without_padding(item, option["items"]) for item in value]
        if isinstance(value, dict) and "properties" in option:
            kept = (name for name in value if value[name] is not None or name in option["required"])
            return {name: _without_padding(value[name], option["properties"].get(name, {})) for name in kept}
    return value
