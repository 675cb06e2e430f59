"""From a config to the engine that plays its episodes."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from clawloop.config.train import TrainConfig
from clawloop.envs.protocol import Builder
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.engine import Engine
from clawloop.rollout.local import open_local_engine


def open_engine(
    builder: Builder, config: TrainConfig, clients: Clients, ledger: Ledger, run_dir: Path
) -> AbstractAsyncContextManager[Engine]:
    return open_local_engine(builder, config, clients, run_dir)
