"""The wiring that a training run, an evaluation and a server share."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager
from pathlib import Path

from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.train import AgentConfig
from clawloop.core.errors import BudgetExhausted, RunStopped, describe, require_extra
from clawloop.core.events import Listener, Notice
from clawloop.launch.validation import Setup
from clawloop.llm.default_budget import default_budget
from clawloop.llm.embedding import EmbeddingClient
from clawloop.llm.factory import Clients, open_clients
from clawloop.llm.ledger import Ledger
from clawloop.llm.prices import assumed_price_notice, usd_for
from clawloop.measure.comparison import Comparison
from clawloop.rollout.engine import Engine
from clawloop.rollout.local import open_local_engine
from clawloop.rollout.runner import Runner
from clawloop.runs.directory import RunDir
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal, Record, read_records
from clawloop.runs.layout import EMBEDDINGS
from clawloop.runs.result import Evaluation, Result
from clawloop.runs.writer import RunWriter, claim


class Invocation(AsyncExitStack):
    """One ledger, and all that is charged to it. What it opens is closed when its block ends."""

    def __init__(self, config: AgentConfig, emit: Listener) -> None:
        super().__init__()
        self.ledger, self.emit = Ledger(config.budget, default_budget(config)), emit
        self.clients: Clients = {}
        self._config = config

    def claim(self, path: Path, *, resume: bool) -> RunWriter:
        """Hold a run directory, and go on counting from its earlier calls."""
        run = self.enter_context(claim(path, resume=resume))
        earlier = (self._priced(record) for _, record in read_records(run.calls.path))
        self.ledger.attach(earlier, run.calls.append, run.episodes.calls)
        return run

    def expect(self, calls: int) -> None:
        """Size the default limit for a plan of this many calls."""
        self.ledger.default = default_budget(self._config, calls)

    async def open_clients(self, configs: Mapping[Role, LLMClientConfig]) -> None:
        self.clients = await self.enter_async_context(open_clients(configs, self.ledger))
        for notice in filter(None, dict.fromkeys(map(assumed_price_notice, configs.values()))):
            self.emit(Notice(notice))

    def reuse_embeddings(self, run: RunDir, lender: RunDir | None = None) -> None:
        """Let the embedder, if there is one, reuse a run's vectors, and add to them if the run is ours.

        A run of ours that has none yet takes a copy of the `lender`'s.
        """
        if not isinstance(client := self.clients.get("embedder"), EmbeddingClient) or client.is_mock:
            return
        vectors, journal = run.embeddings(), None
        if isinstance(run, RunWriter):
            journal = self.enter_context(closing(Journal(run.path / EMBEDDINGS))).append
            if lender and not vectors:
                journal(vectors := lender.embeddings())
        client.attach(vectors, journal)

    async def open_engine(self, setup: Setup, run_dir: Path) -> Engine:
        """Open the engine. Mocks always run here, so that a dry run starts no process and needs no extra."""
        builder, config, enter = setup.builder, setup.config, self.enter_async_context
        if config.rollout.engine == "local" or self.clients["task"].config.is_mock:
            return await enter(open_local_engine(builder, config, self.clients, run_dir))
        require_extra("dask", "rollout.engine: dask", "dask", "distributed")
        from clawloop.rollout.cluster.engine import open_cluster_engine

        return await enter(open_cluster_engine(builder, config, self.clients, self.ledger, run_dir))

    def runner(
        self,
        engine: Engine,
        log: EpisodeLog,
        *,
        warns_up_to: float = -math.inf,
        if_no_call: str | None = None,
    ) -> Runner:
        return Runner(engine, log, self.ledger, self.emit, warns_up_to=warns_up_to, if_no_call=if_no_call)

    def _priced(self, call: Record) -> Record:
        """Return the call, at today's price if it had none: one unknown cost would switch off `max_usd`."""
        if (usage := call["usage"]).get("usd", 0.0) is None:
            clients = self._config.llm_clients
            client = clients.get(call.get("role", "task"), clients["task"])
            usage["usd"] = usd_for(client, usage.get("input_tokens", 0), usage.get("output_tokens", 0))
        return call


@contextmanager
def recording_stops(result: Result | Evaluation | Comparison) -> Iterator[None]:
    """Say in `result` why the work ended early. Only a cancellation goes on to the caller."""
    try:
        yield
    except RunStopped as stop:
        result.status = "budget_exhausted" if isinstance(stop, BudgetExhausted) else "failed"
        result.message = describe(stop)
    except asyncio.CancelledError:
        result.status, result.message = "interrupted", None
        raise
    except Exception as error:
        result.status, result.message = "failed", describe(error)
        raise
