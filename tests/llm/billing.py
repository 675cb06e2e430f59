"""A stand-in that behaves and bills as a hosted model does."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from tests.model_server import completion, refusal

PRICES = {"input_price": 1, "output_price": 10}


@dataclass
class Provider:
    """Writes `length` tokens, unless the request's limit comes first: then it sends no text."""

    length: int | Callable[[dict], int] = 5
    text: Callable[[dict], str] = lambda body: "Hi"
    refuses: tuple[str, ...] = ()
    most: int = 128_000
    delay: float = 0.0
    bytes_per_token: float = 4
    tokens: int = 0
    usd: float = 0.0

    async def __call__(self, body):
        for name in self.refuses:
            if name in body:
                instead = " Use 'max_completion_tokens' instead." * (name == "max_tokens")
                return refusal(
                    400, f"Unsupported parameter: '{name}' is not supported with this model.{instead}"
                )
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or self.most
        if limit > self.most:
            return refusal(
                400,
                f"max_tokens too large: it supports at most {self.most} completion tokens.",
            )
        prompt, images = re.subn(
            r"data:image/[^\"]*", "", json.dumps([body["messages"], body.get("tools")], ensure_ascii=False)
        )
        sent = int(len(prompt.encode()) / self.bytes_per_token) + 25_000 * images
        wanted = self.length(body) if callable(self.length) else self.length
        written = min(wanted, limit) * body.get("n", 1)
        self.tokens += sent + written
        self.usd += (sent * PRICES["input_price"] + written * PRICES["output_price"]) / 1e6
        reply = completion(self.text(body)) if wanted <= limit else completion("", "length")
        await asyncio.sleep(self.delay)
        return web.json_response(reply | {"usage": {"prompt_tokens": sent, "completion_tokens": written}})
