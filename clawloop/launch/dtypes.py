"""Giving local models a number type before the config is stored, so that a run keeps to it anywhere."""

from collections.abc import Mapping
from pathlib import Path

from clawloop.config.draft import read_draft
from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.core.errors import require_extra
from clawloop.llm.local.engine import limit_spinning
from clawloop.runs.layout import CONFIG, is_run


def settle_dtypes(config: AgentConfig, run_dir: Path | None = None) -> None:
    """Fill in each unset `dtype`: as stored in `run_dir`, or else the fastest on its device.

    The first release stored none. Its runs still have none, which on a CPU loads as float32.
    """
    if isinstance(config, TrainConfig) and config.rollout.engine != "local":
        return  # the models run on the workers, whose devices are not known here
    stored = _stored_clients(run_dir)
    for role, client in config.llm_clients.items():
        if client.provider != "local" or client.dtype or client.dry_run_role is not None:
            continue
        if (earlier := stored.get(role)) and earlier.provider == "local":
            client.dtype = earlier.dtype
        else:
            require_extra("local", "provider: local", "torch", "transformers")
            limit_spinning()
            from clawloop.llm.local.model import choose_device, fastest_dtype

            client.dtype = fastest_dtype(choose_device(client.device))


def _stored_clients(run_dir: Path | None) -> Mapping[Role, LLMClientConfig]:
    if not (run_dir and is_run(run_dir) and (run_dir / CONFIG).is_file()):
        return {}
    match read_draft(run_dir / CONFIG).data:
        case {"llm_clients": dict(clients)}:
            return {role: LLMClientConfig.model_construct(**settings) for role, settings in clients.items()}
    return {}
