"""From a config to the engine that plays its episodes."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from clawloop.config.train import TrainConfig
from clawloop.core.errors import require_extra
from clawloop.envs.protocol import Builder
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.engine import Engine
from clawloop.rollout.local import open_local_engine


def open_engine(
    builder: Builder, config: TrainConfig, clients: Clients, ledger: Ledger, run_dir: Path
) -> AbstractAsyncContextManager[Engine]:
    """Mocks are always played here, so that a dry run starts no process and needs no extra."""
    if config.rollout.engine == "local" or clients["task"].config.dry_run_role is not None:
        return open_local_engine(builder, config, clients, run_dir)
    require_extra("dask", "rollout.engine: dask", "dask", "distributed")
    from clawloop.rollout.cluster.engine import open_cluster_engine

    return open_cluster_engine(builder, config, clients, ledger, run_dir)
