"""The engine that spreads episodes over a cluster's workers."""

import asyncio
import json
import logging
import site
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle  # type: ignore[import-untyped]
from distributed import Client, Security

from clawloop.config.check import as_data
from clawloop.config.draft import dotted
from clawloop.config.llm import ROLES
from clawloop.config.secrets import env_reference, secrets_in, without_secrets
from clawloop.config.train import TrainConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import ClawloopError, ConfigError, RunFailed, describe, require_extra
from clawloop.core.task import Task
from clawloop.data.splits import collect_tasks
from clawloop.envs.protocol import Builder
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Meter
from clawloop.rollout.cluster.host import ChannelClosed, WorkerSpec, fingerprint_of
from clawloop.rollout.cluster.loopback import loopback_cluster
from clawloop.rollout.cluster.pool import RemoteWorker, WorkerPool
from clawloop.rollout.engine import Job, ScoreContext
from clawloop.rollout.local import LocalEngine, open_local_engine
from clawloop.runs.layout import TASKS

CONNECT_SECONDS = 10
SHARED_TRIES = 2

log = logging.getLogger(__name__)


class ClusterEngine:
    def __init__(self, pool: WorkerPool, tasks: list[Task] | Exception, local: LocalEngine) -> None:
        self.max_concurrency = local.max_concurrency
        self.account = local.account
        self._has_score_context = any(hasattr(local.adapter, name) for name in ScoreContext._fields)
        self._pool = pool
        self._tasks = tasks

    @property
    def tasks(self) -> Iterator[Task]:
        if isinstance(self._tasks, Exception):
            raise self._tasks
        yield from self._tasks

    async def run(self, job: Job) -> Episode:
        """Run an episode on a worker. Its last try runs alone, so one that kills workers harms no other."""
        if job.policy.weights:
            raise ConfigError("rollout.engine: workers cannot read this run's weights; use engine local")
        deaths = 0
        while deaths <= SHARED_TRIES:
            async with self._pool.acquire(alone=deaths == SHARED_TRIES) as worker:
                try:
                    return Episode.model_validate(json.loads(await _run_on(worker, job)))
                except ChannelClosed:
                    deaths += not worker.is_excluded
                except RunFailed as failure:  # perhaps only this worker's key or network is bad
                    self._pool.exclude(worker, failure)
        return Episode(
            task_id=job.task.id,
            split=job.task.split or "test",
            sample=job.sample,
            attempt=job.attempt,
            policy=job.policy.version,
            playbook=job.policy.playbook_version,
            error=f"{SHARED_TRIES + 1} workers died running it, and the last ran nothing else",
        )

    async def check(self) -> None:
        async def check_one(worker: RemoteWorker) -> None:
            try:
                with suppress(ChannelClosed):
                    await worker.channel.call("check")
            except ClawloopError as problem:
                self._pool.exclude(worker, problem)

        for failure in await asyncio.gather(*map(check_one, self._pool.workers), return_exceptions=True):
            if failure:
                raise failure

    async def score_context(self, tasks: Sequence[Task]) -> ScoreContext:
        for worker in list(self._pool.workers) if self._has_score_context else []:
            with suppress(ClawloopError):
                return ScoreContext(*await worker.channel.call("score_context", tasks))
        return ScoreContext()


async def _run_on(worker: RemoteWorker, job: Job) -> bytes:
    """Run a job on a worker.

    Only a worker's first job carries the nearest examples. It starts its jobs in the order sent.
    """
    nearest = job.policy.nearest
    has_them = nearest is not None and nearest is worker.nearest
    if has_them:
        job = job._replace(policy=replace(job.policy, nearest=None))
    worker.nearest = nearest or worker.nearest
    episode: bytes = await worker.channel.call("run", job, has_them)
    return episode


@asynccontextmanager
async def open_cluster_engine(
    builder: Builder, config: TrainConfig, clients: Clients, meter: Meter, run_dir: Path
) -> AsyncIterator[ClusterEngine]:
    # Built here too, for its tasks and its limit: bad data is then found before any worker hears of it.
    async with open_local_engine(builder, config, clients, run_dir) as local:
        try:
            tasks: list[Task] | Exception = collect_tasks(local.tasks)
        except Exception as error:  # raised when they are read: a run with stored tasks can do without
            if isinstance(error, ClawloopError) and not (run_dir / TASKS).exists():
                raise
            tasks = error
    fingerprint = fingerprint_of(tasks) if isinstance(tasks, list) else None
    spec = _worker_spec(builder, config, clients, fingerprint)
    rollout = config.rollout
    async with AsyncExitStack() as stack:
        address, security = rollout.address, None
        if address is None:
            require_extra("dask", "rollout.workers", "cryptography")
            address, security = await stack.enter_async_context(loopback_cluster(rollout.workers or 1))
        client = await stack.enter_async_context(_connect(address, security))
        pool = WorkerPool(client, spec, meter, rollout.worker_timeout)
        stack.push_async_callback(pool.close)
        await pool.start()
        yield ClusterEngine(pool, tasks, local)


def _worker_spec(
    builder: Builder, config: TrainConfig, clients: Clients, fingerprint: str | None
) -> WorkerSpec:
    data = as_data(config) | {"serve": None, "sweep": None}
    if config.rollout.address:
        for path, secret in secrets_in(data):
            if not env_reference(secret) and "reflector" not in path:
                log.warning("%s: a literal key is not sent to workers; write ${oc.env:NAME}.", dotted(path))
        data = without_secrets(data)
    try:
        pickled = cloudpickle.dumps(builder)
    except Exception as error:
        raise ConfigError(
            f"env_type: its builder cannot be sent to workers ({describe(error)}); move it into a module"
        ) from None
    pythons_own = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    folders = [str(Path(entry).absolute()) for entry in sys.path if not entry.startswith(pythons_own)]
    roles = [role for role in ROLES if role in clients and role != "reflector"]
    return WorkerSpec(data, roles, pickled, folders, fingerprint)


@asynccontextmanager
async def _connect(address: str, security: Security | None) -> AsyncIterator[Client]:
    try:
        client = await Client(
            address, security=security, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS
        )
    except (OSError, TypeError) as error:  # the second is Dask's word for TLS without certificates
        raise RunFailed(
            f"no Dask scheduler answers at {address} ({describe(error)}); start one, or fix rollout.address"
        ) from None
    try:
        yield client
    finally:
        await client.close()
