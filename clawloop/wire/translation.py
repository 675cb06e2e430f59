"""Helpers for the Messages and Responses formats: translating requests, and writing changes back."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from clawloop.core.errors import EpisodeError
from clawloop.core.messages import SYSTEM_ROLES, Json, Message
from clawloop.wire.chat_completions import ChatCompletions
from clawloop.wire.format import malformed

_TEXT_KEYS = ("content", "output", "text", "source", "data")


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turn a wrong shape into an error that says where it is."""
    try:
        yield
    except KeyError as error:
        raise malformed(f"{place} lacks {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise malformed(f"{place} is not in the shape that this API takes") from None


def checked(chat: Json) -> Json:
    """Return the request without unset fields, once it is known to hold the types that clawloop reads."""
    return ChatCompletions().parse_request({name: value for name, value in chat.items() if value is not None})


def unknown_fields(body: Json, known: Collection[str]) -> list[str]:
    return [f"the field {name}" for name, value in body.items() if value and name not in known]


def text_part(text: object) -> Json:
    return {"type": "text", "text": _string(text)}


def flattened(parts: list[Json]) -> str | list[Json]:
    """Return the parts as one string if all are text. Only some servers take a list of texts."""
    return "\n\n".join(p["text"] for p in parts) if all(p["type"] == "text" for p in parts) else parts


def with_text_only_results(messages: list[Message]) -> list[Message]:
    """Move the images in tool results to a user message after them.

    Chat servers take no image from a tool.
    """
    result: list[Message] = []
    attached: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            result += [{"role": "user", "content": attached}] if attached else []
            attached = []
        elif isinstance(parts := message["content"], list):
            attached += [part for part in parts if part["type"] != "text"]
            texts = [part for part in parts if part["type"] == "text"]
            message = message | {"content": flattened(texts) or "The result is attached below."}
        result.append(message)
    return result + ([{"role": "user", "content": attached}] if attached else [])


def function_tool(native: Json, schema_key: str) -> Json:
    function = {"name": _string(native["name"]), "parameters": native.get(schema_key)}
    function |= {name: native.get(name) for name in ("description", "strict")}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


class Changes(NamedTuple):
    """What a policy did to a chat request, in terms that any protocol has."""

    prompts: dict[int, Any]
    """New contents of the request's system messages, by their position among those."""
    added_prompts: list[Message]
    examples: list[Message]
    """Turns that go before the dialogue."""
    functions: dict[str, Json]
    model: Json
    texts: dict[str, str]
    """The new wording of each text of the dialogue that shows one of the user's files."""

    @classmethod
    def between(cls, before: Json, after: Json) -> "Changes":
        """Return the changes from one request to the other.

        A policy rewrites messages in place, and adds messages only at the front.
        """
        (old, dialogue), (new, longer) = (_split(chat["messages"]) for chat in (before, after))
        added = len(new) - len(old)
        prompts = {n: m["content"] for n, m in enumerate(new[added:]) if m["content"] != old[n]["content"]}
        same = before.get("tools") or []
        tools = [] if (now := after.get("tools") or []) is same else [t for t in now if t not in same]
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        model = {"model": after["model"]} if "model" in after else {}
        examples, rewritten = longer[: (count := len(longer) - len(dialogue))], longer[count:]
        texts = {
            was: text
            for first, second in zip(dialogue, rewritten, strict=True)
            if first is not second and first["role"] != "assistant"
            for was, text in zip(_texts(first.get("content")), _texts(second.get("content")), strict=False)
            if was != text
        }
        return cls(prompts, new[:added], examples, functions, model, texts)

    def applied_to_content(self, content: Any) -> Any:
        """Return a native message, or a part of one, with the new wording of its texts."""
        if isinstance(content, list):
            return [*map(self.applied_to_content, content)]
        if not isinstance(content, dict):
            return self.texts.get(content, content) if isinstance(content, str) else content
        if not self.texts or content.get("role") == "assistant":
            return content
        return content | {
            name: self.applied_to_content(content[name]) for name in _TEXT_KEYS if name in content
        }

    def applied_to_tool(self, tool: Json, name: object, schema_key: str | None) -> Json:
        """Return a native tool with the new descriptions of the function `name`."""
        if not (function := self.functions.get(str(name))):
            return tool
        new = {"description": function.get("description")}
        new |= {schema_key: function.get("parameters")} if schema_key else {}
        return {k: v for k, v in (tool | new).items() if v is not None or k not in new}


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _texts(content: Any) -> list[str]:
    return [content] if isinstance(content, str) else [p["text"] for p in content or () if "text" in p]


def _split(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    system = [message for message in messages if message["role"] in SYSTEM_ROLES]
    return system, [message for message in messages if message["role"] not in SYSTEM_ROLES]


_CHAT_ONLY = ("audio", "functions", "logit_bias", "logprobs", "web_search_options")


class Untranslatable(Exception):
    """Raised for a part of a chat request that another API has no place for. The message names the part."""


@contextmanager
def translating(chat: dict[str, Any], api: str, lacks: Iterable[str] = ()) -> Iterator[None]:
    """Raise `EpisodeError` if `chat` cannot be translated. `lacks` are further fields that `api` lacks."""
    try:
        if refused := [name for name in (*_CHAT_ONLY, *lacks) if chat.get(name)]:
            raise Untranslatable(refused[0])
        if chat.get("n") not in (None, 1):
            raise Untranslatable("n above 1")
        yield
    except Untranslatable as part:
        remedy = "remove it, or set api: chat_completions"
        raise EpisodeError(f"{part} has no equivalent in the {api} API; {remedy}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise EpisodeError(f"the request is not in the shape of chat completions ({error!r})") from None
