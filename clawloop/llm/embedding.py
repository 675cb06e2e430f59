"""The client of `llm_clients.embedder`, which embeds each text once."""

import asyncio
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from clawloop.config.llm import EMBEDDER, LLMClientConfig
from clawloop.config.secrets import reveal_within
from clawloop.core.concurrency import gather, in_thread
from clawloop.core.errors import RunFailed, describe, require_extra
from clawloop.core.messages import Json, one_line
from clawloop.llm.client import LLMClient
from clawloop.llm.ledger import Meter
from clawloop.llm.mock import MockBackend
from clawloop.llm.protocol import Backend, Reply, Request
from clawloop.llm.vectors import (
    LOCAL_MODEL,
    LOCAL_PACKAGES,
    Vector,
    as_input,
    encoder_of,
    vector_key,
    vectors_in,
)

BATCH = 96
"""The texts in one call. Some providers take no more."""
IN_FLIGHT = 8
MAX_UNSTORED = 20_000
"""The most vectors that a client with no file remembers."""


class EmbeddingClient(LLMClient):
    """A server's calls are counted, retried and priced like any role's. A local model costs only time."""

    def __init__(self, config: LLMClientConfig, meter: Meter, answered: set[str] | None = None) -> None:
        self.is_mock = config.is_mock
        kind = _LocalBackend if config.provider == "local" else _ServerBackend
        super().__init__(
            EMBEDDER, config, MockBackend(EMBEDDER) if self.is_mock else kind(config), meter, answered
        )
        self._cache: dict[str, Vector] = {}
        self._journal: Callable[[Json], object] | None = None

    def attach(self, earlier: Mapping[str, Vector], journal: Callable[[Json], object] | None = None) -> None:
        """Reuse the vectors of earlier invocations, and write new ones to `journal`."""
        self._cache, self._journal = {**earlier}, journal

    async def vectors(self, texts: Sequence[str]) -> list[Vector]:
        """Return each text's vector. A mock's are empty."""
        if self.is_mock:
            return [""] * len(texts)
        if not self._journal and len(self._cache) > MAX_UNSTORED:
            self._cache = {}
        cache, missing = self._cache, self.missing(texts)

        async def embed(batch: list[str]) -> None:
            new = dict(zip(map(self._key, batch), await self._embed(batch), strict=True))
            if self._journal:
                self._journal(new)
            cache.update(new)

        batches = [missing[start : start + BATCH] for start in range(0, len(missing), BATCH)]
        at_once = 1 if self.config.provider == "local" else IN_FLIGHT
        for start in range(0, len(batches), at_once):
            await gather(map(embed, batches[start : start + at_once]))
        return [cache[self._key(text)] for text in texts]

    async def _embed(self, texts: list[str]) -> list[Vector]:
        request = Request(
            [{"role": "user", "content": as_input(text)} for text in texts], options={"max_tokens": 1}
        )
        reply = await (self.backend.complete if self.config.provider == "local" else self.send)(request)
        return reply.content.split()

    def missing(self, texts: Iterable[str]) -> list[str]:
        """Return the texts with no vector, by length, so that a local model runs many together."""
        by_key = {self._key(text): text for text in texts}
        return sorted((text for key, text in by_key.items() if key not in self._cache), key=len)

    def _key(self, text: str) -> str:
        return vector_key(self.config.model, self.config.extra_body, text)

    def _check_reply(self, request: Request, reply: Reply) -> None:
        """Accept every reply: an embedder may cut a text that is too long for it."""


def calls_to_embed(config: LLMClientConfig, texts: int) -> int:
    """Return how many of the budget's calls it takes to embed this many texts."""
    return 0 if config.provider == "local" else math.ceil(texts / BATCH)


class _LocalBackend(Backend):
    """Answers with the vector of each message, as the server's backend does, separated by spaces."""

    def __init__(self, config: LLMClientConfig) -> None:
        require_extra("embed", f"llm_clients.{EMBEDDER}", *LOCAL_PACKAGES)
        self._model, self._lock = config.model, asyncio.Lock()

    async def complete(self, request: Request) -> Reply:
        try:
            async with self._lock:
                vectors = await in_thread(lambda: encoder_of(self._model).encode(_texts_of(request)))
            return Reply(" ".join(vectors))
        except Exception as error:  # the Hub's, the tokenizer's and ONNX Runtime's share no other base
            cause = one_line(describe(error), 200)
            raise RunFailed(
                f"llm_clients.{EMBEDDER}.model: {self._model} cannot be run ({cause}); "
                f"name a folder or a Hub model that is in ONNX form, like {LOCAL_MODEL}"
            ) from None

    async def close(self) -> None:
        pass


class _ServerBackend(Backend):
    def __init__(self, config: LLMClientConfig) -> None:
        from clawloop.llm.connection import Connection, find_key  # aiohttp is slow to import

        self._config, self._key = config, find_key(EMBEDDER, config)
        self._connection = Connection(config, self._key, EMBEDDER)
        self._name = f"the {EMBEDDER} {config.model} at {self._connection.address}"
        self._extra_body = reveal_within(config.extra_body, f"llm_clients.{EMBEDDER}.extra_body")
        self._has_answered = False

    async def complete(self, request: Request) -> Reply:
        from clawloop.llm.api import with_usage
        from clawloop.llm.connection import CONNECTION_ERRORS, connection_error, error_message
        from clawloop.llm.refusals import Refusal

        texts, timeout = _texts_of(request), self._config.timeout
        data = json.dumps({"model": self._config.model, "input": texts, **self._extra_body}).encode()
        try:
            async with (
                asyncio.timeout(timeout),
                await self._connection.post("/v1/embeddings", data, []) as got,
            ):
                status, body, headers = got.status, await got.read(), got.headers
        except CONNECTION_ERRORS as error:
            raise connection_error(error, self._name, timeout, role=EMBEDDER) from None
        if not 200 <= status < 300:
            problem = f"{self._name} answered {status}: {error_message(body, filter(None, [self._key]))}"
            if status == 501:
                raise RunFailed(f"{problem}; name a server that embeds, or remove llm_clients.{EMBEDDER}")
            raise Refusal(status, body, headers).as_error(problem, EMBEDDER, has_answered=self._has_answered)
        try:
            vectors = vectors_in(answer := json.loads(body), len(texts))
        except ValueError as error:
            remedy = f"check llm_clients.{EMBEDDER}.model and api_base"
            raise RunFailed(f"{self._name} sent no usable embeddings ({error}); {remedy}") from None
        self._has_answered = True
        return replace(with_usage(Reply(" ".join(vectors)), answer.get("usage")), output_tokens=0)

    async def close(self) -> None:
        await self._connection.close()


def _texts_of(request: Request) -> list[str]:
    return [message["content"] for message in request.messages]
