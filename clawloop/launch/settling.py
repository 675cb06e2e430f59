"""Settling what a config leaves open before it is stored: mocks for a dry run, dtypes, and the grader."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from clawloop.config.draft import read_draft
from clawloop.config.llm import LLMClientConfig, Role
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.core.errors import ConfigError, require_extra
from clawloop.envs.registry import spec_of
from clawloop.envs.stub import build_stub
from clawloop.grading.config import AUTO, Choice, GraderConfig
from clawloop.launch.validation import Setup, set_up, stored_draft
from clawloop.llm.local.engine import limit_spinning
from clawloop.runs.layout import CONFIG, is_run

NOTICE = "Dry run: every model is a mock, so the scores mean nothing. The plan is the real run's."


def as_dry_run(setup: Setup) -> Setup:
    mocks = {
        role: client.model_copy(update={"dry_run_role": role})
        for role, client in setup.config.llm_clients.items()
    }
    builder = setup.builder if spec_of(setup.builder).dry_run_safe else build_stub
    return replace(setup, config=setup.config.model_copy(update={"llm_clients": mocks}), builder=builder)


def uses_mocks(setup: Setup) -> bool:
    return any(client.is_mock for client in setup.clients().values())


def settle_dtypes(config: AgentConfig, run_dir: Path | None = None) -> None:
    """Fill in each unset `dtype`: as stored in `run_dir`, or else the fastest on its device.

    The first release stored none. Its runs still have none, which on a CPU loads as float32.
    """
    if isinstance(config, TrainConfig) and config.rollout.engine != "local":
        return  # the models run on the workers, whose devices are not known here
    stored = _stored_clients(run_dir)
    for role, client in config.llm_clients.items():
        if client.provider != "local" or role == "embedder" or client.dtype or client.is_mock:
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


def settle_examples(config: TrainConfig, run_dir: Path) -> None:
    """Give an unset `nearest_examples` the value stored in `run_dir`. Earlier releases' default was 0."""
    match stored_draft(run_dir).data:
        case {"playbook": {"nearest_examples": 0}} if (
            "nearest_examples" not in config.playbook.model_fields_set
        ):
            config.playbook.nearest_examples = 0


def settle_grader(setup: Setup, run_dir: Path | None = None) -> Setup:
    """Replace `auto` with the grader stored in `run_dir`, or else with the one that fits the answers.

    `setup.config` is changed in place. The setup that is returned has that grader's needs.
    """
    settings = setup.env_config
    if not (isinstance(settings, GraderConfig) and settings.grader == AUTO and setup.config.env_config):
        return setup
    try:
        choice = (run_dir and _stored_choice(run_dir)) or settings.auto_choice()
    except ConfigError:
        if setup.builder is build_stub:  # a dry run that needs no tasks
            return setup
        raise
    setup.config.env_config["grader"] = choice.grader
    try:
        settled = set_up(setup.config)
    except ConfigError as error:
        chosen = f"env_config.grader: auto chose {choice.grader} ({choice.reason}); name another, or fix this"
        raise ConfigError(chosen, *error.problems) from None
    return replace(setup, env_config=settled.env_config, needs=settled.needs, grader_reason=choice.reason)


def _stored_choice(run_dir: Path) -> Choice | None:
    match stored_draft(run_dir).data:
        case {"env_config": {"grader": str(grader)}} if grader != AUTO:
            return Choice(grader, "as stored with the run")
    return None
