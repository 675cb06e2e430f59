"""The embedding model that an agent was measured with."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from clawloop.core.messages import Json
from clawloop.llm.vectors import Vector, as_input, encoder_of, vector_key, vectors_in

MAX_RECENT = 1_000
TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """A run or a server hands it the vectors that it will need. Anywhere else, it calls the model itself."""

    model: str
    address: str | None = None
    """The base URL of its API. None for a model that runs in this process."""
    key_variable: str | None = None
    extra_body: Json = field(default_factory=dict)

    def vector(self, text: str) -> Vector:
        """Return the text's vector, and block if that takes a call."""
        if (vector := self.known(text)) is None:
            vector = self._ask(text) if self.address else encoder_of(self.model).encode([as_input(text)])[0]
            self.remember({text: vector})
        return vector

    def known(self, text: str) -> Vector | None:
        return self.kept.get(key := self._key(text), self._recent.get(key))

    def remember(self, vectors: Mapping[str, Vector], *, keep: bool = False) -> None:
        """Remember the vectors of these texts: for good if `keep`, or else for the next requests."""
        if not keep and len(self._recent) >= MAX_RECENT:
            for key in [*self._recent][: MAX_RECENT // 2]:
                self._recent.pop(key, None)
        (self.kept if keep else self._recent).update({self._key(t): each for t, each in vectors.items()})

    @cached_property
    def kept(self) -> dict[str, Vector]:
        """The vectors of a run's own tasks, by key."""
        return {}

    @cached_property
    def _recent(self) -> dict[str, Vector]:
        return {}

    def _key(self, text: str) -> str:
        return vector_key(self.model, self.extra_body, text)

    def _ask(self, text: str) -> Vector:
        import urllib.request  # slow to import

        body = json.dumps({"model": self.model, "input": [as_input(text)], **self.extra_body}).encode()
        headers = {"Content-Type": "application/json", "User-Agent": "clawloop"}
        request = urllib.request.Request(f"{self.address}/embeddings", body, headers)
        if key := os.environ.get(self.key_variable or "", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
                return vectors_in(json.load(response), 1)[0]
        except (OSError, ValueError) as error:
            cause = str(error).replace(repr(key)[1:-1], "[key]") if key else error
            remedy = f"; export {self.key_variable}" if self.key_variable and not key else ""
            problem = f"the embedder {self.model} at {self.address} failed ({cause}){remedy}"
            raise ConnectionError(problem) from None
