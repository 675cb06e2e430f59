"""Signed reasoning, which a server wants back unchanged: carrying it through a client, and dropping it."""

import base64
from collections.abc import Container, Iterator

from clawloop.core.messages import Json, Message, json_or
from clawloop.wire.format import encode

MESSAGE_STATE: dict[str, type] = {
    "thinking_blocks": list,  # Anthropic
    "reasoning_items": list,  # the Responses API
    "phase": str,
    "reasoning_details": list,  # OpenRouter
    "extra_content": dict,  # Gemini
}
"""The fields of a chat message that only its server reads, with their types."""

_CALL_STATE = ("extra_content", "thought_signature", "provider_specific_fields")
_PREFIX, _IN_ID = "clawloop:", "__signed__"
_LISTS = ("content", "thinking_blocks", "reasoning_details")


def add_state(state: Json, message: Message) -> Json:
    """Add the server's own fields of a message or a delta to `state`, and return it."""
    for name, kind in MESSAGE_STATE.items():
        if (value := message.get(name)) and isinstance(value, kind):
            state[name] = _joined(state.get(name, []), value) if isinstance(value, list) else value
    return state


def _joined(parts: list[Json], more: list[Json]) -> list[Json]:
    """Return both lists as one. OpenRouter streams a part's text in pieces that share an index."""
    parts = list(parts)
    for part in more:
        last = parts[-1] if parts else {}
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(part.get("type", ""))
        if field and all(last.get(key) == part.get(key) for key in ("type", "index")):
            text = (last.get(field) or "") + (part.get(field) or "")
            parts[-1] = last | {key: value for key, value in part.items() if value} | {field: text}
        else:
            parts.append(part)
    return parts


def as_signature(state: Json) -> str:
    """Return a message's state as a signature of our own, which clients send back unread."""
    return _PREFIX + _packed(state) if state else ""


def state_in(signature: str) -> Json:
    """Return the state that `as_signature` was given. Any other signature has none."""
    state = _unpacked(signature.removeprefix(_PREFIX)) if signature.startswith(_PREFIX) else {}
    return add_state({}, state)


def signed_id(call: Json) -> str:
    """Return a tool call's id with its signature inside. The id is all that every client sends back."""
    state = {name: call[name] for name in _CALL_STATE if call.get(name)}
    return str(call["id"]) + (_IN_ID + _packed(state) if state else "")


def call_fields(id: str) -> Json:
    """Return the id and the signature that `signed_id` joined."""
    own, _, packed = id.partition(_IN_ID)
    state = _unpacked(packed)
    return {"id": own} | {name: state[name] for name in _CALL_STATE if name in state}


def _packed(state: Json) -> str:
    return base64.urlsafe_b64encode(encode(state)).decode().rstrip("=")


def _unpacked(text: str) -> Json:
    try:
        state = json_or(base64.urlsafe_b64decode(text + "=="), None) if text else None
    except ValueError:
        return {}
    return state if isinstance(state, dict) else {}


def signatures_in(body: Json) -> Iterator[str]:
    """Yield the signature of each piece of reasoning in a request, in any API's format."""
    lists = [body.get("input"), *(m.get(name) for m in body.get("messages") or () for name in _LISTS)]
    for parts in lists:
        if isinstance(parts, list):
            yield from (signature for part in parts if (signature := _signature_of(part)) is not None)


def without_reasoning(body: Json, signatures: Container[str]) -> Json:
    """Return a request, in any API's format, without the reasoning that has one of these signatures."""

    def kept(owner: Json, *names: str) -> Json:
        lists = {name: owner[name] for name in names if isinstance(owner.get(name), list)}
        return owner | {k: [p for p in v if _signature_of(p) not in signatures] for k, v in lists.items()}

    if "messages" not in body:
        return kept(body, "input")
    messages = (kept(message, *_LISTS) for message in body["messages"])
    return body | {"messages": [m for m in messages if m.get("content") != [] or m.get("tool_calls")]}


def _signature_of(part: object) -> str | None:
    match part:
        case (
            {"type": "thinking" | "reasoning.text", "signature": str(signature)}
            | {"type": "redacted_thinking" | "reasoning.encrypted", "data": str(signature)}
            | {"type": "reasoning", "encrypted_content": str(signature)}
        ):
            return signature
    return None
