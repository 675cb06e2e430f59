"""Rebuilds a logged request in the shape of chat completions: all of it, or not at all.

Each field is either translated, or known not to bear on the reply. Any other stops the replay.
"""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from clawloop.core.messages import SYSTEM_ROLES, Json, Message, Tool, text_of
from clawloop.data.rows import fold_name
from clawloop.traces.importers.entries import (
    NO_CONTENT,
    Exchange,
    Lacking,
    Logged,
    Unusable,
    fields_of,
    first,
    is_filled,
    once_each,
    parsed,
    quotable,
)
from clawloop.traces.importers.messages import (
    HIDDEN,
    as_said,
    history_of,
    is_chat,
    is_parts,
    messages_in,
    reply_of,
)
from clawloop.traces.scales import number_of

NO_TOOLS = "a request whose tools were not logged"

_NUMBERS = (
    *("temperature", "top_p", "top_k", "seed", "max_tokens", "max_completion_tokens"),
    *("frequency_penalty", "presence_penalty"),
)
_SAME = (
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "stop", "logit_bias"),
    *("reasoning_effort", "verbosity", "thinking", *_NUMBERS),
)
_NAMES = {
    **{fold_name(name): name for name in _SAME},
    **dict.fromkeys(("system", "instructions", "systemprompt", "systeminstruction"), "system"),
    **dict.fromkeys(("format", "responsemimetype"), "response_format"),
    **dict.fromkeys(("responseschema", "responsejsonschema", "structuredoutputschema"), "schema"),
    **dict.fromkeys(("functioncall", "functioncallingconfig"), "tool_choice"),
    **dict.fromkeys(("effort", "thinkinglevel", "reasoninglevel"), "reasoning_effort"),
    "functions": "tools",
    "outputformat": "response_format",
    "maxoutputtokens": "max_tokens",
    "stopsequences": "stop",
}
"""The chat name of each field that is translated."""
_GROUPS = (
    *("config", "generationconfig", "inferenceconfig", "toolconfig", "outputconfig", "thinkingconfig"),
    *("modelconfig", "modelkwargs", "extrabody", "options", "text", "reasoning"),
)
"""The fields that only hold others."""
_INERT = re.compile(
    "model(name|id)?|.*provider|type|n|(candidate|choice)count|user|(client)?metadata|labels|tags|store"
    "|(request|session|trace|user|project)?id|timestamp|background|(disable)?stream.*|.*timeout|.*retries|retry"
    "|.*headers|httpoptions|baseurl|api(key|base|version)|(azure)?deployment.*|region(name)?|useresponsesapi"
    "|include.*|responseinclude|(top)?logprobs|.*cache(key|retention|options|control)|servicetier|safety.*"
    "|truncation|.*summary|prediction|finishreason|ls.*|litellm.*|liveconnectconfig|automaticfunctioncalling"
    "|maxsteps|maxtoolroundtrips"
)
"""The fields that say where and how a request travels, and not what is asked."""
_INERT_VALUES: dict[str, tuple[Any, ...]] = {
    "mode": ("standard", "auto", "json", "tool"),
    "modalities": (["text"],),
    "responsemodalities": (["TEXT"],),
    "context": ("auto", "current_turn", "all_turns"),  # of earlier reasoning, which is never replayed
}
_ECHOED = (
    *(
        "instructions",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "text",
        "reasoning",
        "temperature",
        "top_p",
    ),
    *("max_output_tokens", "previous_response_id", "conversation", "prompt"),
)
"""The fields of a request that the Responses API repeats in its response."""
_DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True, "temperature": 1, "top_p": 1}
_DEFAULTS |= {"frequency_penalty": 0, "presence_penalty": 0, "verbosity": "medium"}
"""What loggers and responses give for a field that the request left unset."""
_MESSAGES = ("messages", "contents", "input", "prompt", "prompts", "kwargs")
_SCHEMAS = ("parameters", "inputschema", "parametersjsonschema")
_TOOL_FIELDS = {"type", "name", "description", "strict", *_SCHEMAS, "function", "toolspec", "cachecontrol"}
_CUT = re.compile(r"""\s*[\[{].{0,300}?["'](role|messages|contents|parts|kwargs)\\?["']""", re.DOTALL)


def is_request_field(name: str, value: Any) -> bool:
    """Whether a column of a chat row is a field of its request, and not a note on it."""
    if name in ("format", "effort", "seed", "options"):  # in a table, these mostly mean something else
        return False
    if name in _GROUPS or name == "thinking":
        return isinstance(parsed(value), dict)
    return name in _NAMES or name in ("previousresponseid", "websearchoptions")


def is_cut(request: Any) -> bool:
    """Whether this is the start of a request's JSON, as a limit on an attribute's length leaves it."""
    return isinstance(request, str) and bool(_CUT.match(request)) and isinstance(parsed(request), str)


def echoed_in(response: Any) -> Json:
    """Return the fields of a request that stand on its response, if that is one of the Responses API."""
    found = parsed(response)
    if isinstance(found, dict) and (
        found.get("object") == "response" or "output_text" in found or is_chat(found.get("output"))
    ):
        return {name: found[name] for name in _ECHOED if name in found}
    return {}


def messages_among(request: Any) -> tuple[Any, Json]:
    """Return a logged request's messages or prompt, and its other fields."""
    if not isinstance(body := parsed(request), dict) or is_chat([body]):
        return [body] if isinstance(body, dict) else body, {}
    key = next((key for key in _MESSAGES if body.get(key)), "")
    said, others = body.get(key), {name: value for name, value in body.items() if name != key}
    if key in ("messages", "prompts") and isinstance(said, list) and len(said) == 1:
        said = said[0] if isinstance(said[0], list | str) else said  # LangChain logs a batch of one
    inner, more = messages_among(said)
    return (inner, more | others) if is_chat(inner) else (said, others)


class RequestReader:
    """Turns logged calls into exchanges. `without` names the parts that a replay may lack."""

    def __init__(self, without: Iterable[str] = ()) -> None:
        self._without = frozenset(map(fold_name, without))
        self._convert = once_each(partial(messages_in, without=self._without))

    def lack(self, problem: str, part: str) -> None:
        """Raise `Lacking`, unless a replay may lack this part."""
        if fold_name(part) not in self._without:
            raise Lacking(problem, part)

    def exchange_of(self, logged: Logged) -> Exchange:
        said, body = messages_among(logged.request)
        messages = self._messages(said, body)
        options: Json = {}
        for fields in (echoed_in(logged.response), *logged.beside):
            options |= {name: value for name, value in self._options(fields) if value != _DEFAULTS.get(name)}
        own = [*self._options(body)]
        for name in ("system", "tools"):
            if len({str(value) for each, value in own if each == name}) > 1:
                raise Unusable(f"a request with two different fields for its {name}")
        options |= own
        messages = self._with_system(messages, options.pop("system", None))
        if not any(message["role"] == "user" for message in messages):
            raise Unusable("a request with no user message")
        reply = reply_of(logged.response)
        tools = [*self._tools(options.pop("tools", None))]
        self._check_tools(tools, messages, reply)
        choice, parallel = options.pop("tool_choice", None), options.pop("parallel_tool_calls", None)
        if tools:
            options |= {"tool_choice": choice and self._choice(choice), "parallel_tool_calls": parallel}
        options["response_format"] = self._format(options.get("response_format"), options.pop("schema", None))
        if not (options["response_format"] or logged.is_whole) and _is_unasked_json(messages, reply):
            self.lack("a reply in JSON whose schema was not logged", "response_format")
        return Exchange(messages, reply, tools or None, {k: v for k, v in options.items() if v is not None})

    def _messages(self, said: Any, body: Json) -> list[Message]:
        if isinstance(said, list) and len(said) == 1 and is_chat(said[0]):
            said = said[0]
        if is_chat(said):
            return history_of(said, self._convert)
        if said == HIDDEN or not (said or any(fold_name(name) not in _NAMES for name in fields_of(body))):
            raise Unusable(NO_CONTENT)
        if is_cut(said):
            raise Unusable("a request whose JSON was cut short")
        if not (isinstance(said, str | int | float) or is_parts(said)):
            raise Unusable("a request in no known shape")
        return messages_in({"role": "user", "content": said if is_parts(said) else as_said(said)})

    def _options(self, logged: Any) -> Iterator[tuple[str, Any]]:
        """Yield a request's fields under their chat names."""
        if not isinstance(fields := parsed(logged) or {}, dict):
            raise Unusable("a request whose JSON was cut short")
        for key, value in fields.items():
            name = fold_name(key).replace(".", "")
            if name in _NAMES:
                if (
                    is_filled(value)
                    or (name == "paralleltoolcalls" and value is False)
                    or name == "toolchoice"
                ):
                    yield _NAMES[name], _setting(_NAMES[name], value)
            elif name in _GROUPS and isinstance(parsed(value), dict):
                yield from self._options(value)
            elif value in _INERT_VALUES.get(name, ()):
                continue
            elif not _INERT.fullmatch(name) and (
                is_filled(value) or (value == {} and name.endswith("options"))
            ):
                self.lack(f"a request with the field {quotable(key)}, which cannot be replayed", key)

    def _with_system(self, messages: list[Message], system: Any) -> list[Message]:
        """Return the messages under a system prompt that was logged apart, unless they hold it already."""
        if not system:
            return messages
        match found := parsed(system):
            case {"parts": list(parts)} | list(parts) if is_parts(parts):
                added = messages_in({"role": "system", "content": parts})
            case [str(), *_] if isinstance(system, list):
                added = messages_in({"role": "system", "content": system})
            case _:
                added = history_of(found if is_chat(found) else [{"role": "system", "content": system}])
        own = [text_of(message) for message in messages if message["role"] in SYSTEM_ROLES]
        return messages if "\n".join(map(text_of, added)) in (*own, "\n".join(own)) else [*added, *messages]

    def _tools(self, logged: Any) -> Iterator[Tool]:
        if isinstance(logged := parsed(logged), dict):  # Langfuse lists them by name
            logged = [{"name": name, **parsed(tool)} for name, tool in logged.items()]
        for tool in map(parsed, logged or ()):
            fields = {fold_name(name): value for name, value in tool.items() if value is not None}
            if declared := fields.pop("functiondeclarations", None):
                yield from self._tools(declared)
            fields |= fields_of(fields.get("function")) | fields_of(fields.get("toolspec"))
            schema = parsed(first(fields, *_SCHEMAS))
            kind = fields.get("type") or ("function" if "name" in fields else next(iter(fields), ""))
            if "name" in fields and (kind == "function" or (kind == "custom" and schema)):
                schema = _json_schema(schema["json"] if schema and [*schema] == ["json"] else schema)
                function = {name: fields.get(name) for name in ("name", "description", "strict")}
                function["parameters"] = schema
                for name in sorted(fields.keys() - _TOOL_FIELDS):
                    if is_filled(fields[name]):
                        self.lack(f"a tool with the field {quotable(name)}, which cannot be replayed", name)
                yield {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
            elif kind not in ("", "cachepoint"):
                self.lack(f"a request with the provider's own tool {quotable(kind)}", kind)

    def _check_tools(self, tools: list[Tool], messages: list[Message], reply: Message) -> None:
        """Raise if the calls that were made show that the log lacks the tools, or their schemas."""
        if "tool_calls" in reply and not tools:
            self.lack(NO_TOOLS, "tools")
        if bare := {tool["function"]["name"] for tool in tools if "parameters" not in tool["function"]}:
            calls = (call["function"] for each in (*messages, reply) for call in each.get("tool_calls", ()))
            if any(call["name"] in bare and parsed(call["arguments"]) for call in calls):
                self.lack("a request whose tools were logged without their parameters", "parameters")

    def _choice(self, logged: Any) -> Any:
        fields = fields_of(logged)
        fields |= fields_of(fields.get("function")) | fields_of(fields.get("tool"))
        names = fields.get("allowedfunctionnames") or [*filter(None, [first(fields, "name", "toolname")])]
        mode = str(first(fields, "type", "mode") or next(iter(fields), logged)).lower()
        if len(names) == 1 and mode in ("function", "tool", "any", "name"):
            return {"type": "function", "function": {"name": names[0]}}
        if not names and mode in ("auto", "none", "required", "any"):
            return "required" if mode == "any" else mode
        self.lack("a request with an unknown kind of tool_choice", "tool_choice")
        return None

    def _format(self, logged: Any, schema: Any) -> Json | None:
        fields = fields_of(logged)
        fields |= fields_of(fields.get("jsonschema"))
        kind = fields.get("type") or logged
        if kind in (None, "text", "text/plain") and not schema:
            return None
        if schema := parsed(schema or fields.get("schema")):
            kept: Json = {name: fields[name] for name in ("name", "description", "strict") if name in fields}
            described = {"name": "response", "schema": _json_schema(schema)} | kept
            return {"type": "json_schema", "json_schema": described}
        if kind in ("json_object", "json", "application/json"):
            return {"type": "json_object"}
        self.lack(
            "a request whose response schema was not logged, or is of an unknown kind", "response_format"
        )
        return None


def _setting(name: str, value: Any) -> Any:
    """Return a setting in its own type. Tables and some loggers hold numbers and lists as text."""
    if name == "max_tokens" and str(value).lower().startswith("inf"):  # Langfuse's word for no limit
        return None
    if name in _NUMBERS and value is not None:
        if (number := number_of(value)) is None:
            raise Unusable(f"a request whose {name} is no number")
        return value if isinstance(value, int) else int(number) if number.is_integer() else number
    if not isinstance(value, str) or name == "system":
        return value
    if name == "parallel_tool_calls":
        return value.lower() == "true"
    return value.lower() if name == "reasoning_effort" else parsed(value)


def _json_schema(schema: Any) -> Any:
    """Return a schema as JSON Schema. Gemini's own kind has its types in capitals, and `nullable`."""
    if not (
        isinstance(schema, dict) and str(schema.get("type", "ANY" if "any_of" in schema else "")).isupper()
    ):
        return schema
    converted: Json = {}
    for key, value in schema.items():
        name = re.sub("_(.)", lambda match: match[1].upper(), key)
        if name == "properties":
            converted[name] = {each: _json_schema(inner) for each, inner in (value or {}).items()}
        elif name == "type":
            converted[name] = [value.lower(), "null"] if schema.get("nullable") else value.lower()
        elif value is not None and name not in ("nullable", "propertyOrdering"):
            converted[name] = [*map(_json_schema, value)] if name == "anyOf" else _json_schema(value)
    return converted


def _is_unasked_json(messages: list[Message], reply: Message) -> bool:
    """Whether the reply is a JSON object although no message speaks of JSON or shows any."""
    asked = (text_of(message) for message in messages if message["role"] in ("user", *SYSTEM_ROLES))
    is_json = isinstance(parsed(reply["content"]), dict)
    return is_json and not any("{" in text or "json" in text.lower() for text in asked)
