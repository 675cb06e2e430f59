"""The one thread that touches a model. It runs jobs between steps of sampling."""

import asyncio
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from clawloop.config.llm import ModelSpec
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ClawloopError, RunFailed, RunStopped, describe
from clawloop.llm.local.chat import PromptSettings
from clawloop.llm.local.request import BatchRow, Grammar, settle, stop_texts
from clawloop.llm.local.torchrun import has_joined
from clawloop.llm.protocol import Reply, Request

if TYPE_CHECKING:
    from clawloop.llm.local.model import LocalModel

T = TypeVar("T")

CLOSING_SECONDS = 3.0


def limit_spinning() -> None:
    """Have torch's idle threads sleep soon. It reads this once, when it is imported.

    By default they spin for milliseconds, and sampling is ten times slower if anything else needs a core.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


class Sampling(NamedTuple):
    temperature: float
    max_tokens: int
    prompt: PromptSettings
    grammar: Grammar | None = None


class InferenceEngine:
    """A model's thread, which loads it for the first job. Cancelled work is dropped at the next step."""

    def __init__(self, spec: ModelSpec, distributed: bool = False) -> None:
        self.spec = spec
        self._distributed = distributed
        self._jobs: queue.SimpleQueue[tuple[Callable[[LocalModel], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="clawloop-model", daemon=True)
        self._model: LocalModel | None = None
        self._failure: ClawloopError | None = None
        self._pending: set[Future[Any]] = set()

    async def generate(self, request: Request, sampling: Sampling) -> Reply:
        row = BatchRow(sampling.temperature, sampling.max_tokens, request.adapter, request.seed)
        row.stop_texts, row.grammar = stop_texts(request), sampling.grammar

        def start(model: "LocalModel") -> "LocalModel":
            ids, row.images = model.chat.encode(request.messages, request.tools, sampling.prompt)
            model.start(row, ids)
            return model

        try:
            model = await self.run(start)
            turn = await self._wait(row.future)
        finally:
            row.future.cancel()
        return model.chat.decode(turn, request.tools, row.stop_texts, is_held=bool(row.grammar))

    async def run(self, job: Callable[["LocalModel"], T]) -> T:
        """Call `job` on the model's thread."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        if self._thread.ident is None and not self._failure:
            self._thread.start()
        return await self._wait(future)

    async def close(self) -> None:
        self._fail(RunStopped("the run has ended"))
        self._jobs.put((lambda _: None, Future()))
        if model := self._model:  # a step ends soon, and a download may not
            if model.decoder:
                model.decoder.halted = True
            await in_thread(self._thread.join, CLOSING_SECONDS)

    async def _wait(self, future: Future[T]) -> T:
        self._pending.add(future)
        try:
            if self._failure:
                settle(future, self._failure)
            return await asyncio.wrap_future(future)
        finally:
            self._pending.discard(future)

    def _fail(self, error: ClawloopError) -> None:
        self._failure = self._failure or error
        for future in self._pending.copy():
            settle(future, self._failure)

    def _work(self) -> None:
        limit_spinning()
        try:
            from clawloop.llm.local.model import LocalModel

            self._model = model = LocalModel.load(self.spec, self._distributed and has_joined())
            while not self._failure:
                if model.sampler.busy and self._jobs.empty():
                    model.sampler.step()
                else:
                    self._do(model, *self._jobs.get())
        except ClawloopError as error:
            self._fail(error)
        except Exception as error:
            self._fail(RunFailed(f"the local model {self.spec.name} failed: {describe(error)}"))
        finally:
            self._model = None

    @staticmethod
    def _do(model: "LocalModel", job: Callable[["LocalModel"], T], future: Future[T]) -> None:
        if not future.done():
            try:
                settle(future, job(model))
            except Exception as error:
                settle(future, error)
