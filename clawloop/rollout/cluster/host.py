"""A worker's side of a run. It lasts as long as the connection, so a dead coordinator leaves nothing."""

import asyncio
import json
import pickle
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Worker
from distributed.comm.core import Comm

from clawloop.agent.nearest import NearestExamples
from clawloop.config.llm import Role
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import digest
from clawloop.core.episode import Usage
from clawloop.core.errors import ClawloopError, ConfigError, describe
from clawloop.core.imports import make_importable
from clawloop.core.task import Task
from clawloop.data.splits import collect_tasks
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Demand, Grant
from clawloop.rollout.cluster.channel import Channel, Connection
from clawloop.rollout.engine import Job, ScoreContext
from clawloop.rollout.local import LocalEngine, open_local_engine
from clawloop.runs.journal import encode

OPERATION = "clawloop_run"


class WorkerSpec(NamedTuple):
    """What a worker builds its environment from."""

    config: dict[str, Any]
    roles: Sequence[Role]
    builder: bytes
    """Pickled apart, since it may need `folders` to load."""
    folders: list[str]
    """Where the coordinator finds the user's modules."""
    fingerprint: str | None
    """Of the coordinator's tasks, unless it has only those that the run stored."""


def fingerprint_of(tasks: Iterable[Task]) -> str:
    """The same for the same tasks in any order. An object that JSON cannot hold counts by its type."""
    rows = ([task.id, task.input, task.answer] for task in tasks)
    texts = (json.dumps(row, default=lambda value: type(value).__name__, skipkeys=True) for row in rows)
    return digest(sorted(map(digest, texts)))


def install(dask_worker: Worker) -> None:
    dask_worker.handlers[OPERATION] = _host_run


async def _host_run(comm: Comm) -> None:
    """On an event loop of its own: if episodes blocked the worker's, Dask would take it for dead."""
    try:
        await in_thread(asyncio.run, _serve(_Bridge(comm, asyncio.get_running_loop())))
    finally:
        comm.abort()


async def _serve(connection: Connection) -> None:
    async with AsyncExitStack() as stack:
        host = _Host(channel := Channel(connection), stack)
        await channel.serve(
            {name: getattr(host, name) for name in ("build", "run", "check", "score_context")}
        )


@dataclass(frozen=True)
class _Bridge:
    """A connection that belongs to another thread's event loop."""

    comm: Comm
    loop: asyncio.AbstractEventLoop

    async def read(self) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.comm.read(), self.loop))

    async def write(self, message: Any) -> None:
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.comm.write(message), self.loop))


class _Host:
    """Also the `Meter` of its clients: no request is sent until the coordinator has journalled it."""

    _engine: LocalEngine

    def __init__(self, channel: Channel, stack: AsyncExitStack) -> None:
        self._channel = channel
        self._stack = stack
        self._returns: set[asyncio.Task[None]] = set()
        self._nearest: NearestExamples | None = None

    async def build(self, spec: WorkerSpec) -> None:
        for folder in (Path.cwd(), *map(Path, spec.folders)):
            make_importable(folder)
        try:
            builder = pickle.loads(spec.builder)
        except Exception as error:
            raise ConfigError(f"env_type: cannot be loaded ({describe(error)}); install it there") from None
        config = TrainConfig.model_validate(spec.config)
        enter = self._stack.enter_async_context
        clients = await enter(open_clients(config.clients_for(spec.roles), self))
        self._engine = await enter(open_local_engine(builder, config, clients, Path()))
        expected = spec.fingerprint
        if expected and fingerprint_of(collect_tasks(self._engine.tasks)) != expected:
            raise ConfigError(
                "env_config: its tasks are not the coordinator's; copy the same data there, or if the "
                "builder draws them at random, seed it"
            )

    async def run(self, job: Job, with_last_nearest: bool) -> bytes:
        """The episode as it is stored: its metrics may hold objects that cannot be pickled."""
        self._nearest = job.policy.nearest or self._nearest
        if with_last_nearest:
            job = job._replace(policy=replace(job.policy, nearest=self._nearest))
        return encode((await self._engine.run(job)).model_dump())

    async def check(self) -> None:
        await self._engine.check()

    async def score_context(self, tasks: Sequence[Task]) -> ScoreContext:
        return await self._engine.score_context(tasks)

    async def admit(self, demand: Demand) -> Grant:
        asking: asyncio.Future[Grant] = asyncio.ensure_future(self._channel.call("admit", demand))
        try:
            return await asyncio.shield(asking)
        except asyncio.CancelledError:  # or the coordinator would hold its reservation for ever
            self._returns.add(task := asyncio.create_task(self._give_back(asking)))
            task.add_done_callback(self._returns.discard)
            raise

    async def charge(self, grant: Grant, usage: Usage | None) -> None:
        await self._channel.call("charge", grant, usage)

    async def _give_back(self, asking: asyncio.Future[Grant]) -> None:
        with suppress(ClawloopError):
            await self.charge(await asking, Usage(calls=-1))
