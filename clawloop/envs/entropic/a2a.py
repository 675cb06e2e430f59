"""The few shapes of A2A 0.3 over JSON-RPC that both sides use."""

import uuid
from typing import Any, Literal

CARD_PATH = "/.well-known/agent-card.json"


def text_message(role: Literal["user", "agent"], text: str) -> dict[str, Any]:
    parts = [{"kind": "text", "text": text}]
    return {"kind": "message", "role": role, "messageId": uuid.uuid4().hex, "parts": parts}


def text_in(message: Any) -> str:
    return "\n".join(part["text"] for part in message["parts"] if "text" in part)
