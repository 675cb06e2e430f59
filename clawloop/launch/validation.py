"""Checking a whole config: its own keys, its environment's, and how they fit together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from pydantic import BaseModel

from clawloop.config.check import as_draft, check
from clawloop.config.draft import Draft, Overrides, escape, listed, read_draft
from clawloop.config.llm import IMAGE_SETTINGS, TEMPLATE_SETTINGS, LLMClientConfig, Role
from clawloop.config.train import AgentConfig, SplitsConfig, TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.core.imports import make_importable
from clawloop.envs.protocol import Builder, Needs
from clawloop.envs.registry import find_builder, spec_of
from clawloop.grading.config import GraderConfig
from clawloop.grading.judge import missing_judge
from clawloop.learn.learner import Learner
from clawloop.learn.registry import (
    LEARNERS,
    all_learners,
    continual_learners,
    learners_of,
    training_roles,
)
from clawloop.llm.prices import has_price
from clawloop.llm.vectors import LOCAL_MODEL
from clawloop.runs.directory import RunDir, refuse_if_served
from clawloop.runs.evaluation import is_evaluation
from clawloop.runs.layout import CONFIG, is_run
from clawloop.runs.migrations import read_stored_config, upgrade_best_config


@dataclass(frozen=True)
class Setup:
    """A valid config, copied and with every default filled in, and the environment that it names."""

    config: TrainConfig
    builder: Builder
    env_config: BaseModel | None
    needs: Needs
    grader_reason: str | None = None
    """Why `grader: auto` stands for the grader that it does."""

    @property
    def grader(self) -> str | None:
        """The grader's name, if the environment takes one."""
        return str(self.env_config.grader) if isinstance(self.env_config, GraderConfig) else None

    @property
    def grader_line(self) -> str | None:
        """The line of a plan that names the grader."""
        reason = f" ({self.grader_reason})" if self.grader_reason else ""
        return self.grader and f"Grader: {self.grader}{reason}."

    def clients(self) -> dict[Role, LLMClientConfig]:
        return self.config.clients_for(training_roles(self.config, self.needs))


def validate_config(config: TrainConfig) -> None:
    """Raise a `ValueError` that lists every problem, also of a config changed after it was built."""
    set_up(config)


def load_config(path: str | PathLike[str], overrides: Overrides = ()) -> TrainConfig:
    """Return a valid config from a YAML or JSON file, or a run directory, with `key=value` overrides."""
    refuse_if_served(expand_home(path))
    return check_draft(draft_of(path, overrides)).config


def draft_of(path: str | PathLike[str], overrides: Overrides = ()) -> Draft:
    if (file := expand_home(path)).is_dir():
        file /= CONFIG
    if file.name == CONFIG and is_run(file.parent):  # the run may have been moved since it was written
        overrides = [f"output_dir={_quoted(str(file.parent))}", *listed(overrides)]
        for folder in RunDir(file.parent).manifest.module_folders:
            make_importable(Path(folder))
    if file.name == CONFIG and (is_run(file.parent) or is_evaluation(file.parent)):
        return stored_draft(file.parent, overrides)
    return upgrade_best_config(read_draft(file, overrides), file, roles_of)


def stored_draft(folder: Path, overrides: Overrides = ()) -> Draft:
    """Return the config that a directory holds, upgraded if an earlier release stored it."""
    return read_stored_config(folder, overrides, roles_of)


def roles_of(draft: Draft) -> tuple[Sequence[Role], Sequence[Role]]:
    """Return the roles that a config's environment needs, and its optional ones. Adds no problem to it."""
    _, _, needs = _check_environment(Draft(draft.data, draft.origin))
    return needs.roles, needs.optional_roles


def set_up(config: TrainConfig) -> Setup:
    if not isinstance(config, TrainConfig):
        raise ConfigError(f"expected a TrainConfig, not a {type(config).__name__}; load_config reads a file")
    return check_draft(as_draft(config))


def check_draft(draft: Draft) -> Setup:
    config = check(TrainConfig, draft.data, draft)
    builder, env_config, needs = _check_environment(draft)
    if config is not None:
        if named := [role for role in needs.optional_roles if role in config.llm_clients]:
            needs = replace(needs, roles=[*dict.fromkeys([*needs.roles, *named])])
        if env_config is not None:
            config.env_config = env_config.model_dump(by_alias=True)
        has_cap = any(cap for _, cap in config.budget)
        if not (has_cap and all(learner.plans_own_steps for learner in LEARNERS[config.mode])):
            config.model_fields_set.update(("n_iterations", "episodes_per_iter"))
        if not needs.examples:
            config.playbook.max_examples = 0
        roles = [role for role in training_roles(config, needs) if ("llm_clients", role) not in draft.faulty]
        draft.problems += agent_conflicts(config, roles, learners_of(config))
        draft.problems += _training_conflicts(config, needs)
    if draft.problems or config is None or builder is None:
        raise ConfigError(*dict.fromkeys(draft.problems))
    return Setup(config, builder, env_config, needs)


def _check_environment(draft: Draft) -> tuple[Builder | None, BaseModel | None, Needs]:
    name, settings = draft.data.get("env_type"), draft.data.get("env_config")
    if not isinstance(name, str) or ("env_type",) in draft.faulty:
        return None, None, Needs()
    try:
        builder = find_builder(name)
    except ConfigError as error:
        draft.problems.append(f"env_type: {error}")
        return None, None, Needs()
    spec = spec_of(builder)
    if settings is None and spec.requires_config:
        draft.problems.append(f"env_config: {name} requires one; `clawloop init {name}` writes an example")
    if spec.config_model is None:
        return builder, None, spec.needs(settings)
    env_config = check(spec.config_model, {} if settings is None else settings, draft, ("env_config",))
    return builder, env_config, Needs() if env_config is None else spec.needs(env_config)


def agent_conflicts(
    config: AgentConfig, roles: Sequence[Role], learners: Sequence[type[Learner]] = ()
) -> Iterator[str]:
    """Yield the problems with the settings that a run and a server share. By default, for a server."""
    for learner in learners or continual_learners(config.mode):
        yield from learner.problems(config)
    for learner in all_learners():
        if learner not in LEARNERS[config.mode]:
            yield from learner.unused_settings(config)
    if "judge" in roles and "judge" not in config.llm_clients:
        yield missing_judge(config.llm_clients["task"])
    for role, client in config.llm_clients.items():
        key = f"llm_clients.{role}"
        if role == "embedder" and client.provider != "local" and client.protocol == "messages":
            yield f"{key}: Anthropic's API has no embeddings; use {{provider: local, model: {LOCAL_MODEL}}}"
        if client.provider == "local" and client.api_base:
            yield f"{key}.api_base: provider local runs in this process; remove one of the two"
        for name, value in client.extra_body.items() if client.provider == "local" else ():
            if name not in (TEMPLATE_SETTINGS, IMAGE_SETTINGS) or not isinstance(value, dict):
                yield (
                    f"{key}.extra_body.{name}: provider local takes only the mappings "
                    f"{TEMPLATE_SETTINGS} and {IMAGE_SETTINGS}"
                )
        if (client.input_price is None) != (client.output_price is None):
            yield f"{key}: has only one of input_price and output_price; give both"
        elif config.budget.max_usd and role in ("task", "embedder", *roles):
            for model in (client.model, *client.keep_models):
                if not has_price(client.for_model(model)):
                    remedy = f"set {key}.input_price and output_price"
                    yield f"budget.max_usd: {model} has no known price; {remedy}"


def _training_conflicts(config: TrainConfig, needs: Needs) -> Iterator[str]:
    val, test = config.splits.val, config.splits.test
    if config.splits.folds:
        yield from fold_conflicts(config)
        if test not in (0, SplitsConfig().test):
            yield "splits.test: with splits.folds every task is tested; remove one of the two"
    elif isinstance(val, float) and isinstance(test, float) and val + test >= 1:
        yield f"splits: val {val} and test {test} leave nothing to train on; lower them"
    for learner in learners_of(config):
        yield from learner.run_problems(config, needs)
    if needs.one_process and config.rollout.engine != "local":
        yield f"rollout.engine: {config.env_type} cannot be spread ({needs.one_process}); use engine local"


def fold_conflicts(config: TrainConfig) -> Iterator[str]:
    for key in ("val_path", "test_path"):
        if (config.env_config or {}).get(key):
            yield f"splits.folds: tests every row in turn, but env_config.{key} sets some aside; remove one"
    for learner in learners_of(config):
        yield from learner.fold_problems(config)


def _quoted(text: str) -> str:
    return "'" + escape(text).replace("'", "''") + "'"
