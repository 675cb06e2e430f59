"""A cluster on this machine, which binds and connects to 127.0.0.1 only.

Whoever reaches a scheduler can run code on it, so this one takes only a certificate made for the run.

It has a process of its own. Dask's settings, variables and logging stay out of the caller's, a script
needs no `__main__` guard, and the cluster ends when its pipe to the caller closes, however that ends.
"""

import json
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryDirectory

import dask
from distributed import LocalCluster, Security

from clawloop.core.errors import RunFailed
from clawloop.core.processes import Subprocess

HOST = "127.0.0.1"
CLOSE_SECONDS = 30.0

_CREDENTIALS = ("tls_ca_file", "tls_client_cert", "tls_client_key")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@asynccontextmanager
async def loopback_cluster(workers: int) -> AsyncIterator[tuple[str, Security]]:
    """Start a cluster, and yield its scheduler's address and the credentials for it."""
    command = [sys.executable, "-m", __name__, str(workers)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    async with Subprocess(command, env=env, grace=CLOSE_SECONDS) as process:
        while not (line := await process.exchange()).startswith('["tls://'):
            if not line:
                raise RunFailed("rollout.workers: the cluster did not start; Dask's own error is above")
        address, credentials = json.loads(line)
        yield address, Security(require_encryption=True, **credentials)


def _main(workers: int) -> None:
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an environment prints must not fill the pipe, or reach `--json`
    security = Security.temporary()
    share = str(max(1, (os.cpu_count() or 1) // workers))
    settings = {
        "distributed.scheduler.worker-ttl": "60 s",
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.daemon": False,  # or an environment could start no multiprocessing child
        "distributed.worker.profile.enabled": False,
        "distributed.admin.system-monitor.gil.enabled": False,
        **{f"distributed.nanny.pre-spawn-environ.{v}": os.environ.get(v, share) for v in _THREAD_VARIABLES},
    }
    with (
        TemporaryDirectory() as scratch,
        dask.config.set(settings | {"temporary-directory": scratch}),
        # Every address is named: left to Dask, some bind all interfaces or probe a public host.
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            host=HOST,
            security=security,
            scheduler_port=0,
            dashboard_address=f"{HOST}:0",
            worker_dashboard_address=f"{HOST}:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        with suppress(OSError), pipe:
            credentials = {name: getattr(security, name) for name in _CREDENTIALS}
            print(json.dumps([cluster.scheduler_address, credentials]), file=pipe)
        sys.stdin.read()


if __name__ == "__main__":
    _main(int(sys.argv[1]))
