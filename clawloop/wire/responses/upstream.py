"""The Responses API as upstreams speak it: renders requests, and reads replies and streams.

The server stores nothing, so a reply's reasoning travels in the chat message as `reasoning_items`.
"""

from collections.abc import Iterator

from clawloop.core.messages import Json, Message, Tool, text_of
from clawloop.wire.format import StreamReader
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
    items = reply["output"]
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    texts = [part["text"] for part in parts if part["type"] == "output_text"]
    message: Message = {"role": "assistant", "content": "".join(texts) if texts else None}
    if refusal := "".join(part["refusal"] for part in parts if part["type"] == "refusal"):
        message["refusal"] = refusal
    if reasoning := [item for item in items if item["type"] == "reasoning"]:
        message["reasoning_items"] = reasoning
    if calls := [tool_call_of(item) for item in items if item["type"] == "function_call"]:
        message["tool_calls"] = calls
    reason = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
    known = {"completed": "tool_calls" if calls else "stop", "max_output_tokens": "length"}
    choice = {"index": 0, "message": message, "finish_reason": reason and known.get(reason, reason)}
    completion = {"id": reply.get("id"), "object": "chat.completion", "model": reply.get("model")}
    return completion | {"choices": [choice]} | usage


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


def tool_call_of(item: Json) -> Json:
    function = {"name": item["name"], "arguments": item["arguments"]}
    return {"id": item["call_id"], "type": "function", "function": function}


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
            yield {"role": role, "content": text}
        for call in calls:
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}
    else:
        yield {"role": role, "content": _content(message)}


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

    Texts are passed on as they come. All else is taken from the last event, which has the whole reply.
    """

    def __init__(self) -> None:
        super().__init__()
        self._streamed = {"role"}

    def chunks(self, event: Json) -> list[Json]:
        kind = event.get("type", "")
        if field := _TEXT_EVENTS.get(kind):
            self._streamed.add(field)
            return self._delta({field: event["delta"]})
        if kind == "response.created":
            return self._begin(event["response"])
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            return self._whole(to_completion(event["response"]))
        if kind == "error" or event.get("error"):
            return [{"error": event.get("error") or {k: event.get(k) for k in ("message", "code", "param")}}]
        return []

    def _whole(self, completion: Json) -> list[Json]:
        if "error" in completion:
            return [completion]
        start, choice = [] if self._frame else self._begin(completion), completion["choices"][0]
        rest = {k: v for k, v in choice["message"].items() if v and k not in self._streamed}
        return start + self._end(rest, choice["finish_reason"], completion.get("usage"))
