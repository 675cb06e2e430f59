"""The Responses API as upstreams speak it: renders requests, and reads replies and streams.

The server stores nothing, so a reply's reasoning travels in the chat message as `reasoning_items`.
"""

from collections import defaultdict
from collections.abc import Iterator

from clawloop.core.messages import Json, Message, Tool, text_of
from clawloop.wire.completions import field_of
from clawloop.wire.format import StreamReader
from clawloop.wire.responses.tools import CALLS, is_clients, tool_call_of
from clawloop.wire.signatures import add_state
from clawloop.wire.translation import Untranslatable, translating

_SAME_FIELDS = ("model", "temperature", "top_p", "parallel_tool_calls", "service_tier", "user", "stream")
_TEXT_EVENTS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning_content",
    "response.reasoning_text.delta": "reasoning_content",
}


def to_request(chat: Json) -> Json:
    """Return the Responses request for a chat request.

    Mere hints, like `seed` and the penalties, are left out.
    """
    with translating(chat, "Responses", lacks=["stop"]):
        return _request(chat)


def to_completion(reply: Json) -> Json:
    """Return the chat completion for a response. An unknown status becomes the finish reason as it is."""
    usage = {"usage": to_usage(reply["usage"])} if reply.get("usage") else {}
    if reply.get("error"):
        return {"error": reply["error"]} | usage
    message = message_of(reply["output"])
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
    known = {"completed": "tool_calls" if "tool_calls" in message else "stop", "max_output_tokens": "length"}
    choice = {"index": 0, "message": message, "finish_reason": reason and known.get(reason, reason)}
    completion = {"id": reply.get("id"), "object": "chat.completion", "model": reply.get("model")}
    return completion | {"choices": [choice]} | usage


def message_of(items: list[Json]) -> Message:
    """Return the one chat message for the items that a model wrote in a turn.

    Commentary is the content only where it introduces tool calls. Otherwise it is kept with the reasoning,
    so that it is sent back but never taken for the answer.
    """
    calls = [tool_call_of(item) for item in items if item.get("type") in CALLS.values() and is_clients(item)]
    messages = [item for item in items if (item.get("type") or "message") == "message"]
    shown = [item for item in messages if not _is_commentary(item)] or (messages if calls else [])
    parts = [part for item in shown for part in _parts_of(item)]
    texts = [part["text"] for part in parts if "text" in part]
    hidden = [i for i in items if i.get("type") == "reasoning" or (_is_commentary(i) and i not in shown)]
    more = {
        "refusal": "".join(part.get("refusal", "") for part in parts),
        "phase": shown and shown[-1].get("phase"),
        "reasoning_items": hidden,
        "tool_calls": calls,
    }
    message = {"role": "assistant", "content": "".join(texts) if texts else None}
    return message | {name: value for name, value in more.items() if value}


def _is_commentary(item: Json) -> bool:
    return item.get("phase") == "commentary"


def _parts_of(item: Json) -> list[Json]:
    return [{"text": content}] if isinstance(content := item["content"], str) else content


def to_usage(usage: Json) -> Json:
    names = {"input": "prompt", "output": "completion"}
    renamed = {key: key.partition("_") for key in usage}
    return {names.get(head, head) + joint + rest: usage[key] for key, (head, joint, rest) in renamed.items()}


def _request(chat: Json) -> Json:
    request = {name: chat[name] for name in _SAME_FIELDS if chat.get(name) is not None}
    if limit := chat.get("max_completion_tokens") or chat.get("max_tokens"):
        request["max_output_tokens"] = limit
    if effort := chat.get("reasoning_effort"):
        request["reasoning"] = {"effort": effort}
    if chat.get("tools"):
        request["tools"] = [_tool(tool) for tool in chat["tools"]]
        if choice := chat.get("tool_choice"):
            request["tool_choice"] = _flattened(choice) if isinstance(choice, dict) else choice
    if format := chat.get("response_format"):
        request["text"] = {"format": _flattened(format)}
    items = [item for message in chat["messages"] for item in _items(message)]
    return request | {"input": items, "store": False, "include": ["reasoning.encrypted_content"]}


def _flattened(value: Json) -> Json:
    """Return an object with its fields at the top. Chat completions nest them under the name of its type."""
    return {"type": value["type"], **value.get(value["type"], {})}


def _tool(tool: Tool) -> Json:
    if "function" not in tool:
        raise Untranslatable(f"a tool of type {tool.get('type')}")
    defaults = {"strict": False, "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", **defaults, **tool["function"]}


def _items(message: Message) -> Iterator[Json]:
    if (role := message["role"]) == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": _content(message),
        }
    elif role == "assistant":
        text, calls = text_of(message, markers=False), message.get("tool_calls") or ()
        if text or calls:  # reasoning that nothing follows is refused
            yield from message.get("reasoning_items") or ()
        if text:
            yield {"role": role, "content": text} | phase_of(message)
        for call in calls:
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}
    else:
        yield {"role": role, "content": _content(message)}


def phase_of(message: Message) -> Json:
    return {"phase": message["phase"]} if message.get("phase") else {}


def _content(message: Message) -> str | list[Json]:
    content = message.get("content")
    return [_part(part) for part in content] if isinstance(content, list) else str(content or "")


def _part(part: Json | str) -> Json:
    match part:
        case {"type": "text", "text": text} | str(text):
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url, **more}}:
            return {"type": "input_image", "image_url": url, "detail": more.get("detail", "auto")}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    raise Untranslatable(f"a content part of type {part['type']}")


class ResponsesReader(StreamReader):
    """Reads a Responses stream as chat chunks.

    The answer and the arguments of calls are passed on as they come, and commentary once a call follows it.
    The last event has the whole reply, and gives whatever the others have not.
    """

    def __init__(self) -> None:
        super().__init__()
        self._items: dict[object, Json] = {}
        """The items that have begun, by their position in the output."""
        self._texts: dict[str, str] = defaultdict(str)
        self._arguments: list[str] = []
        """What has been passed on so far: the texts by their field, and each call's arguments."""

    def chunks(self, event: Json) -> list[Json]:
        kind = event.get("type", "")
        place = event.get("output_index", event.get("item_id") or field_of(event.get("item"), "id"))
        item = self._items.get(place, {})
        if field := _TEXT_EVENTS.get(kind):
            return [] if _is_commentary(item) else self._text(field, event["delta"])
        match kind.removeprefix("response."):
            case "created":
                return self._begin(event["response"])
            case "output_item.added" if event["item"]["type"] == "message":
                self._items[place] = event["item"] | {"content": []}
            case "output_item.added" if event["item"]["type"] == "function_call":
                return self._update(place, event["item"] | {"arguments": ""})
            case "function_call_arguments.delta" if item:
                return self._update(place, item | {"arguments": item["arguments"] + event["delta"]})
            case "output_item.done":
                return self._update(place, event["item"])
            case "completed" | "incomplete" | "failed":
                reply = event["response"]
                output = reply.get("output") or list(self._items.values())
                return self._whole(to_completion(reply | {"output": output}))
        if kind == "error" or event.get("error"):
            return [{"error": event.get("error") or {k: event.get(k) for k in ("message", "code", "param")}}]
        return []

    def _update(self, place: object, item: Json) -> list[Json]:
        self._items[place] = item
        return self._unsent(message_of(list(self._items.values())))

    def _unsent(self, message: Message) -> list[Json]:
        """Return the chunks for the texts and calls of a message that have not been passed on."""
        chunks = []
        for field in ("content", "refusal"):
            chunks += self._text(field, _rest_of(message.get(field) or "", self._texts[field]))
        for index, call in enumerate(message.get("tool_calls") or ()):  # some servers end with other ids
            if index == len(self._arguments):
                self._arguments.append("")
                start = call | {"index": index, "function": call["function"] | {"arguments": ""}}
                chunks += self._delta({"tool_calls": [start]})
            if piece := _rest_of(call["function"]["arguments"], self._arguments[index]):
                self._arguments[index] += piece
                chunks += self._delta({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        return chunks

    def _text(self, field: str, piece: str) -> list[Json]:
        self._texts[field] += piece
        return self._delta({field: piece}) if piece else []

    def _whole(self, completion: Json) -> list[Json]:
        if "error" in completion:
            return [completion]
        start, choice = [] if self._frame else self._begin(completion), completion["choices"][0]
        rest, state = self._unsent(choice["message"]), add_state({}, choice["message"])
        return start + rest + self._end(state, choice["finish_reason"], completion.get("usage"))


def _rest_of(text: str, start: str) -> str:
    return text[len(start) :] if text.startswith(start) else ""
