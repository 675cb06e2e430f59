"""Settling `grader: auto` before the config is stored, so that a run keeps to one grader."""

from dataclasses import replace
from pathlib import Path

from clawloop.core.errors import ConfigError
from clawloop.envs.stub import build_stub
from clawloop.grading.config import AUTO, Choice, GraderConfig
from clawloop.launch.validation import Setup, set_up, stored_draft


def settle_grader(setup: Setup, run_dir: Path | None = None) -> Setup:
    """Replace `auto` with the grader stored in `run_dir`, or else with the one that fits the answers.

    `setup.config` is changed in place. The setup that is returned has that grader's needs.
    """
    settings = setup.env_config
    if not (isinstance(settings, GraderConfig) and settings.grader == AUTO and setup.config.env_config):
        return setup
    try:
        choice = (run_dir and _stored_choice(run_dir)) or settings.choose_grader()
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
