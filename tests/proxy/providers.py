"""The stand-ins, made as strict as hosted APIs are. Each refusal is in its provider's words."""

import json

from aiohttp import web

from clawloop.core.digest import digest
from tests.model_server import refusal
from tests.proxy import stand_ins

STALE = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different "
    "conversation."
)
UNSIGNED = "Function call is missing a thought_signature in functionCall parts."
EFFORT = "Function tools with reasoning_effort are not supported for gpt-6 in /v1/chat/completions."
MOST = 16_384
SIGNED = {"extra_content": {"google": {"thought_signature": "CiQB+/x0=="}}}
REASONING = {"id": "rs_1", "type": "reasoning", "summary": [], "encrypted_content": "gAAAA-sealed"}


def _plain(value):
    """A prompt as the API compares it: without cache markers, and with every content as blocks."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("content"), str):
        value = value | {"content": [{"type": "text", "text": value["content"]}]}
    return {key: _plain(value[key]) for key in sorted(value) if key != "cache_control"}


def claude(body, said=None):
    """Signs its thinking together with all that comes before it."""
    tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]

    def signature(end):
        return digest(_plain([body.get("system"), tools, body["messages"][:end]]))

    for position, message in enumerate(_plain(body["messages"])):
        if any(
            block.get("signature", signature(position)) != signature(position) for block in message["content"]
        ):
            error = {"type": "invalid_request_error", "message": STALE}
            return web.json_response({"type": "error", "error": error}, status=400)
    return stand_ins.messages(body, said=said, signature=signature(None))


def gemini(body, said=None):
    """Signs its first call, and needs a signature on each turn's first."""
    if any("extra_content" not in m["tool_calls"][0] for m in body["messages"] if m.get("tool_calls")):
        return web.json_response([{"error": {"code": 400, "message": UNSIGNED}}], status=400)
    return stand_ins.chat_completions(body, said, **SIGNED)


def picky_chat(body, said=None):
    """Refuses all that some chat completions server does."""
    if (limit := body.get("max_tokens", 0)) > MOST:
        return refusal(
            400, f"max_tokens is too large: {limit}. This model supports at most {MOST} completion tokens."
        )
    if body.get("tools") and body.get("reasoning_effort") != "none":
        return refusal(400, EFFORT)
    if "verbosity" in body:
        return refusal(400, "Unknown parameter: 'verbosity'.")
    if any(message["role"] in ("system", "developer") for message in body["messages"][1:]):
        return refusal(400, "System message must be at the beginning.")
    asked = [call["id"] for message in body["messages"] for call in message.get("tool_calls", ())]
    if asked != [message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"]:
        return refusal(400, "Each tool call must be followed by one tool message.")
    return gemini(body, said)


def gpt(body, said=None):
    """Reasons first, and marks what it says before a call as commentary."""
    for name in ("top_p", "stop"):
        if name in body:
            return refusal(400, f"Unsupported parameter: '{name}' is not supported with this model.")
    calls = said[1] if said else body.get("tools") and '"output"' not in json.dumps(body["input"])
    return stand_ins.responses(body, said, [REASONING], phase="commentary" if calls else "final_answer")


PROVIDERS = {"chat_completions": picky_chat, "messages": claude, "responses": gpt}
