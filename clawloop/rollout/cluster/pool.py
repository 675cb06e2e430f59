"""The coordinator's view of a cluster: which workers can run episodes, as they come and go."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import TypeVar

from distributed import Client
from distributed.comm.core import Comm, connect

from clawloop.agent.nearest import NearestExamples
from clawloop.core.episode import Usage
from clawloop.core.errors import ClawloopError, ConfigError, RunFailed, RunStopped, describe
from clawloop.llm.ledger import Demand, Grant, Meter
from clawloop.rollout.cluster.host import OPERATION, Channel, ChannelClosed, Methods, WorkerSpec, install

T = TypeVar("T")

POLL_SECONDS = 0.5
CLOSE_SECONDS = 30.0
MAX_DEATHS_IN_BUILD = 3

_VERSION = "clawloop:__version__"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RemoteWorker:
    name: str
    channel: Channel
    load: int = 0
    reserved: bool = False
    """Whether one episode has this worker to itself."""
    is_excluded: bool = False
    nearest: NearestExamples | None = None
    """The nearest examples that this worker was last sent."""
    grants: set[Grant] = field(default_factory=set)
    """The budget grants of its calls in flight."""

    def has_one_episode(self) -> bool:
        return self.load == 1


class WorkerPool:
    def __init__(self, client: Client, spec: WorkerSpec, meter: Meter, timeout: float) -> None:
        self.workers: list[RemoteWorker] = []
        self._client = client
        self._spec = spec
        self._meter = meter
        self._timeout = timeout
        self._managers: dict[str, asyncio.Task[None]] = {}
        self._joining: set[str] = set()
        self._unfit: dict[str, str] = {}
        self._deaths_in_build = 0
        self._failure: RunFailed | None = None
        self._meter_failure: RunFailed | None = None
        self._started = self._closing = False
        self._changed = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch())

    async def start(self) -> None:
        """Wait for the workers that are there, or else for the first. Any that is unfit stops the run."""
        await self._until(lambda: (self.workers or self._unfit) and not self._joining)
        if self._unfit:
            raise ConfigError(*sorted(self._unfit.values()))
        self._started = True

    @asynccontextmanager
    async def acquire(self, *, alone: bool) -> AsyncIterator[RemoteWorker]:
        """Yield the least busy worker. With `alone`, waits until it has nothing else to do."""
        while True:
            await self._until(self._available)
            worker = min(self._available(), key=attrgetter("load"))
            worker.load += 1
            worker.reserved = alone
            try:
                if alone:
                    await self._until(worker.has_one_episode)
                if not worker.channel.closed:
                    yield worker
                    return
            finally:
                worker.load -= 1
                worker.reserved &= not alone
                self._changed.set()

    def exclude(self, worker: RemoteWorker, problem: object) -> None:
        """Stop using a worker. Raises `RunFailed` if it is the last, or if the fault is the coordinator's."""
        if self._meter_failure:
            raise self._meter_failure
        if self.workers == [worker]:
            raise RunFailed(f"{worker.name}: {problem}")
        if self._remove(worker):
            worker.is_excluded = True
            self._leave_out(worker.name, problem)
            worker.channel.hang_up()

    async def close(self) -> None:
        """Have each worker cancel its episodes and close its environment."""
        self._closing = True
        self._watcher.cancel()
        for worker in self.workers:
            worker.channel.hang_up()
        for address in self._joining:
            self._managers[address].cancel()
        tasks = [self._watcher, *self._managers.values()]
        await asyncio.wait(tasks, timeout=CLOSE_SECONDS)
        for task in tasks:
            task.cancel()

    def _available(self) -> list[RemoteWorker]:
        return [worker for worker in self.workers if not (worker.reserved or worker.channel.closed)]

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()

    async def _watch(self) -> None:
        """Track the workers. Losing the scheduler, or having no worker for too long, fails all waiters."""
        empty_since: float | None = None
        try:
            while True:
                await self._sync_workers()
                if self.workers or self._joining:
                    empty_since = None
                elif empty_since is None:
                    empty_since = time.monotonic()
                    log.warning("The cluster has no worker; waiting up to %g s for one.", self._timeout)
                elif time.monotonic() - empty_since > self._timeout:
                    remedy = min(self._unfit.values(), default="start one, or raise rollout.worker_timeout")
                    raise RunFailed(f"the cluster had no fit worker for {self._timeout:g} s; {remedy}")
                if self._deaths_in_build >= MAX_DEATHS_IN_BUILD and not self.workers:
                    raise RunFailed("workers keep dying as they build the environment; see their logs")
                await asyncio.sleep(POLL_SECONDS)
        except RunFailed as failure:
            self._failure = failure
        except Exception as error:
            self._failure = RunFailed(f"the Dask scheduler was lost ({describe(error)}); start it again")
        for manager in self._managers.values():
            manager.cancel()
        self._changed.set()

    async def _sync_workers(self) -> None:
        if (await self._client.nthreads()).keys() == self._managers.keys():  # the cheaper question
            return
        assert self._client.scheduler
        known = (await self._client.scheduler.identity(n_workers=-1))["workers"]
        for address in self._managers.keys() - known.keys():  # silent for too long, or gone
            self._managers.pop(address).cancel()
            self._joining.discard(address)
        for address in known.keys() - self._managers.keys():
            name = known[address]["name"]
            label = f"worker {address}" if name == address else f"worker {name} ({address})"
            self._joining.add(address)
            self._managers[address] = asyncio.create_task(self._manage(address, label))

    async def _manage(self, address: str, name: str) -> None:
        """Connect to one worker, build its environment, and answer it until it leaves."""
        comm = worker = None
        try:
            worker = RemoteWorker(name, Channel(comm := await self._connect(address)))
            methods: Methods = {
                "admit": partial(self._admit, worker),
                "charge": partial(self._charge, worker),
            }
            serving = asyncio.create_task(worker.channel.serve(methods))
            await worker.channel.call("build", self._spec)
            self.workers.append(worker)
            self._joining.discard(address)
            self._deaths_in_build = 0
            self._changed.set()
            await asyncio.shield(serving)
        except ChannelClosed:
            self._deaths_in_build += 1
        except ClawloopError as problem:
            self._leave_out(name, problem)
        finally:
            self._joining.discard(address)
            self._changed.set()
            if worker and self._remove(worker) and not self._closing:
                log.warning("Lost %s; its episodes are run again.", name)
            if comm:
                comm.abort()
            if worker:
                worker.channel.closed = True
                while worker.grants:
                    await self._meter.charge(worker.grants.pop(), None)
        if name not in self._unfit:
            self._managers.pop(address, None)  # if only the connection broke, it is reconnected

    async def _connect(self, address: str) -> Comm:
        # The version is read by a function of Python's own, which any worker can load.
        try:
            theirs = (await self._client.run(resolve_name, _VERSION, workers=[address]))[address]
            if theirs != (ours := resolve_name(_VERSION)):
                raise ConfigError(f"has clawloop {theirs}, not {ours}; install the same version there")
            await self._client.run(install, workers=[address])
        except ConfigError:
            raise
        except (OSError, KeyError):
            raise ChannelClosed from None
        except Exception as error:
            raise ConfigError(f"cannot load clawloop ({describe(error)}); install it there") from None
        try:
            comm: Comm = await connect(address, **self._client.connection_args)
            await comm.write({"op": OPERATION, "reply": False})
        except OSError:
            raise ConfigError("cannot be reached from here; run clawloop on the cluster's network") from None
        return comm

    async def _admit(self, worker: RemoteWorker, demand: Demand) -> Grant:
        if self._closing:  # the result is written, and must count every call
            raise RunStopped("the run has ended")
        grant = await self._metered(self._meter.admit(demand))
        if worker.channel.closed:  # it was lost while this call waited
            await self._meter.charge(grant, Usage(calls=-1))
            raise ChannelClosed
        worker.grants.add(grant)
        return grant

    async def _charge(self, worker: RemoteWorker, grant: Grant, usage: Usage | None) -> None:
        if grant in worker.grants:
            worker.grants.remove(grant)
            await self._metered(self._meter.charge(grant, usage))

    async def _metered(self, journalling: Awaitable[T]) -> T:
        """Await a ledger call, and note its failure so that no worker is blamed for a full disk here."""
        try:
            return await journalling
        except RunFailed as failure:
            self._meter_failure = failure
            raise

    def _leave_out(self, name: str, problem: object) -> None:
        self._unfit[name] = f"{name}: {problem}"
        if self._started:
            log.error("Error: %s. The run goes on without this worker.", self._unfit[name])

    def _remove(self, worker: RemoteWorker) -> bool:
        if was_there := worker in self.workers:
            self.workers.remove(worker)
        return was_there
