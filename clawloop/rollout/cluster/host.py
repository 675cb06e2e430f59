"""A worker's side of a run, and its channel to the coordinator. Both end with the connection."""

import asyncio
import itertools
import json
import pickle
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cloudpickle  # type: ignore[import-untyped]
from distributed import Worker
from distributed.comm.core import Comm

from clawloop.agent.nearest import NearestExamples
from clawloop.config.llm import Role
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import digest
from clawloop.core.episode import Usage
from clawloop.core.errors import ClawloopError, ConfigError, RunFailed, describe
from clawloop.core.imports import make_importable
from clawloop.core.task import Task
from clawloop.data.splits import collect_tasks
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Demand, Grant
from clawloop.rollout.engine import Job, ScoreContext
from clawloop.rollout.local import LocalEngine, open_local_engine
from clawloop.runs.journal import encode

Methods = Mapping[str, Callable[..., Awaitable[Any]]]

_RETURN, _RAISE, _HANG_UP = "=", "!", "."


class Connection(Protocol):
    """The part of Dask's `Comm` that a channel uses. Both raise `OSError` once it is lost."""

    async def read(self) -> Any: ...

    async def write(self, message: Any, /) -> object: ...


class ChannelClosed(RunFailed):
    def __init__(self, message: str = "the connection was lost") -> None:
        super().__init__(message)


class Channel:
    """Calls in both directions over one connection. Messages of one event loop turn share a write."""

    def __init__(self, comm: Connection) -> None:
        self.closed = False
        self._comm = comm
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._outbox: list[tuple[str, int, bytes]] = []
        self._has_output = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def call(self, method: str, *args: Any) -> Any:
        """Run one of the peer's methods. Its errors arrive as ours, or else as `RunFailed`."""
        if self.closed:
            raise ChannelClosed
        try:
            self._post(method, number := next(self._numbers), args)
        except Exception as error:
            raise ConfigError(
                f"rollout.engine: a task or env_config cannot be sent to workers ({describe(error)}); "
                "keep them to plain data, or use engine local"
            ) from None
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            return await answer
        finally:
            del self._answers[number]

    async def serve(self, methods: Methods) -> None:
        """Answer the peer until it hangs up or is lost. Then cancel whatever it had asked for."""
        self._start(self._write())
        try:
            with suppress(OSError):
                while True:
                    for kind, number, payload in await self._comm.read():
                        if kind == _HANG_UP:
                            return
                        if kind in methods:
                            self._start(self._answer(number, methods[kind], payload))
                        elif (answer := self._answers.get(number)) and not answer.done():
                            settle = answer.set_result if kind == _RETURN else answer.set_exception
                            settle(pickle.loads(payload))
        finally:
            self.closed = True
            for task in self._tasks:
                task.cancel()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(ChannelClosed())
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def hang_up(self) -> None:
        self._post(_HANG_UP, 0, None)

    async def _answer(self, number: int, method: Callable[..., Awaitable[Any]], payload: bytes) -> None:
        try:
            self._post(_RETURN, number, await method(*pickle.loads(payload)))
        except (Exception, asyncio.CancelledError, SystemExit) as error:  # no call may go unanswered
            # A subclass of the user's might not load on the other side.
            ours = isinstance(error, ClawloopError) and type(error).__module__.startswith("clawloop.")
            self._post(_RAISE, number, error if ours else RunFailed(describe(error)))

    async def _write(self) -> None:
        with suppress(OSError):  # the reader hears of it too
            while await self._has_output.wait():
                self._has_output.clear()
                batch, self._outbox = self._outbox, []
                await self._comm.write(batch)

    def _post(self, kind: str, number: int, value: object) -> None:
        self._outbox.append((kind, number, cloudpickle.dumps(value)))
        self._has_output.set()

    def _start(self, work: Awaitable[None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)


OPERATION = "clawloop_run"


class WorkerSpec(NamedTuple):
    """What a worker builds its environment from."""

    config: dict[str, Any]
    roles: Sequence[Role]
    builder: bytes
    """The pickled builder, kept apart since it may need `folders` to load."""
    folders: list[str]
    """Where the coordinator finds the user's modules."""
    fingerprint: str | None
    """The digest of the coordinator's tasks, or None if it has only those that the run stored."""


def fingerprint_of(tasks: Iterable[Task]) -> str:
    """Return a digest of tasks that ignores their order. An object that JSON cannot hold counts by type."""
    rows = ([task.id, task.input, task.answer] for task in tasks)
    texts = (json.dumps(row, default=lambda value: type(value).__name__, skipkeys=True) for row in rows)
    return digest(sorted(map(digest, texts)))


def install(dask_worker: Worker) -> None:
    dask_worker.handlers[OPERATION] = _host_run


async def _host_run(comm: Comm) -> None:
    """Serve a run on its own event loop. If episodes blocked the worker's, Dask would think it dead."""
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
    """A worker's engine, and its clients' `Meter`: no request is sent until the coordinator journals it."""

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
        """Run a job, and return the episode encoded as stored, since its metrics may not be picklable."""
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
            self._returns.add(task := asyncio.create_task(self._release(asking)))
            task.add_done_callback(self._returns.discard)
            raise

    async def charge(self, grant: Grant, usage: Usage | None) -> None:
        await self._channel.call("charge", grant, usage)

    async def _release(self, asking: asyncio.Future[Grant]) -> None:
        with suppress(ClawloopError):
            await self.charge(await asking, Usage(calls=-1))
