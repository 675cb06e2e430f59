"""Reading a run directory, which may be another process's and still growing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TypeVar

from pydantic import AliasPath, Field

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import AgentRole, Policy
from clawloop.config.document import read_document
from clawloop.config.draft import CHECKSUMS, Draft, resolve_draft
from clawloop.config.secrets import omit_secrets
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.core.task import SPLITS, Split, Task
from clawloop.llm.ledger import Call
from clawloop.llm.quirks import as_accepted
from clawloop.runs import migrations
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.images import with_images_inline, with_input_images
from clawloop.runs.journal import Record, read_as, read_records
from clawloop.runs.layout import (
    AGENT,
    CALLS,
    CONFIG,
    EMBEDDINGS,
    MANIFEST,
    PLAYBOOK,
    RESULT,
    STATE,
    TASKS,
    VERSIONS,
)
from clawloop.runs.policies import PolicyRecord, PolicyStore
from clawloop.runs.result import FORMAT, Gain, Result, Stored
from clawloop.runs.stored import checked, read_json, read_model

M = TypeVar("M")

_REQUEST_KEYS = ("model", "temperature", "max_tokens", "extra_body")


class RunSummary(Stored):
    """One run in a line of runs."""

    name: str
    tasks: int
    tested: int | None = None
    baseline: float | None = None
    final: float | None = None
    gain: Gain | None = None


class Manifest(Stored):
    format: int = FORMAT
    module_folders: list[str] = Field(default_factory=list)
    """Where the user's own environment or grader was found, to look for it there again."""
    graders_version: int = 1
    """The version of the built-in graders that gave the stored rewards."""
    grader_source: str | None = None
    """A hash of the user's own grader, if that gave them."""
    regraded_after_step: int = 0
    """The logs of the steps up to this one hold rewards that have since changed."""
    refused_fields: dict[str, list[str]] = Field(default_factory=dict)
    """The request fields that each role's server refused, so that the run went on without them."""
    earlier_runs: list[RunSummary] = Field(default_factory=list)
    """The runs that it started from, oldest first. They may since have been moved or deleted."""


class Settings(Stored):
    """The part of config.yaml that can be used without the run's environment, data or keys."""

    model: str = Field(validation_alias=AliasPath("llm_clients", "task", "model"))
    system_prompt: str = ""
    mode: str = "harness_learning"
    env_type: str | None = None
    """The environment. A served directory has none."""
    start_from: str | None = Field(None, validation_alias=AliasPath("playbook", "start_from"))
    files: list[str] = Field([], validation_alias=AliasPath("playbook", "files"))


def refuse_if_served(path: Path) -> None:
    if (path / VERSIONS).exists():
        raise ConfigError(
            f"{path} belongs to `clawloop serve` and has no tasks; to train or score its playbook, "
            f"use a config with playbook.start_from={path} and another output_dir"
        )


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        if (manifest := self._read(MANIFEST, Manifest)) is None:
            raise ConfigError(f"{path}: not a run directory (it has no {MANIFEST}); check the path")
        if manifest.format > FORMAT:
            raise ConfigError(f"{path}: written in format {manifest.format} by a newer clawloop; upgrade it")
        self.manifest = manifest

    def settings(self) -> Settings:
        if not (file := self.path / CONFIG).is_file():
            raise ConfigError(f"{self.path}: the run has not stored its {CONFIG} yet; let it start first")
        return checked(resolve_draft(Draft(read_document(file, []))).data, Settings, file)

    def with_settings(self, policy: Policy) -> Policy:
        """Return the policy with the request fields that its models were sent, without any secret."""
        draft = resolve_draft(Draft(read_document(file := self.path / CONFIG, [])))
        roles: list[AgentRole] = ["task", "teacher"] if policy.needs_teacher else ["task"]
        clients, settings = draft.data["llm_clients"], {}
        for role in filter(clients.__contains__, roles):
            keys = tuple(f"llm_clients.{role}.{name}" for name in _REQUEST_KEYS)
            if problem := next((each for each in draft.problems if each.startswith(keys)), None):
                raise ConfigError(f"{file}: {problem}")
            fields = {name: v for name in _REQUEST_KEYS if (v := clients[role].get(name)) not in (None, {})}
            settings[role] = as_accepted(omit_secrets(fields), self.manifest.refused_fields.get(role, ()))
        return replace(policy, settings=settings)

    def tasks(self, split: Split | None = None, name: str = TASKS) -> list[Task]:
        stored = (task for _, task in read_as(self.path / name, _task) if split in (None, task.split))
        return [with_input_images(task, with_images_inline, self.path) for task in stored]

    def embeddings(self) -> dict[str, str]:
        """Return the vectors that the run has cached, by key."""
        return {key: each for _, batch in read_records(self.path / EMBEDDINGS) for key, each in batch.items()}

    def read_calls(self) -> Iterator[Call]:
        return (call for _, call in read_as(self.path / CALLS, Call.model_validate))

    @cached_property
    def prompt_reference(self) -> str | None:
        """The system prompt as it is written, if it is read from the environment. It is never stored."""
        written: str = read_document(self.path / CONFIG, []).get("system_prompt", "")
        return written if "oc.env" in written else None

    @cached_property
    def policies(self) -> PolicyStore:
        if not (file := self.path / CONFIG).is_file():
            return PolicyStore(self.path, "")
        stored = read_document(file, [])
        draft = resolve_draft(
            Draft({key: stored[key] for key in ("system_prompt", CHECKSUMS) if key in stored})
        )
        if draft.problems:
            raise ConfigError(f"{file}: {draft.problems[0]}")
        return PolicyStore(self.path, str(draft.data.get("system_prompt", "")))

    def checkpoint(self) -> Checkpoint:
        if not (file := self.path / STATE).is_file():
            return Checkpoint()
        return checked(migrations.checkpoint(read_json(file), self.path), Checkpoint, file, self.policies)

    def result(self) -> Result | None:
        return self._read(RESULT, Result)

    def policy(self) -> Policy:
        """Return the agent that the run returned, whole, or as far as it has learned."""
        self.settings()
        stored, copy = self.result(), self._read(PLAYBOOK, Playbook)
        record = self._read(AGENT, PolicyRecord) or migrations.agent(self.path, copy, stored)
        # A run that is under way, or a server, may be between writing the one and the other.
        if stored and copy not in (None, record.playbook) and not (self.path / VERSIONS).exists():
            raise ConfigError(
                f"{self.path / PLAYBOOK}: has been edited, so it is not the playbook that was measured; "
                "move it out of the run, and measure it with playbook.start_from=FILE n_iterations=0"
            )
        if record.system_prompt is not None:
            return PolicyStore(self.path, record.system_prompt).get(record)
        return self.policies.get(record)

    def with_absolute_weights(self, policy: Policy) -> Policy:
        """Return the policy with a path to its weights that holds outside this directory."""
        return replace(policy, weights=policy.weights and str((self.path / policy.weights).absolute()))

    def _read(self, name: str, model: type[M]) -> M | None:
        return read_model(file, model) if (file := self.path / name).is_file() else None


def _task(record: Record) -> Task:
    task = Task(**record)
    if not isinstance(task.id, str) or task.split not in SPLITS:
        raise ValueError("a stored task has an id and a split")
    return task


def load(run_dir: str | PathLike[str]) -> Policy:
    """Return the agent that a run learned. `.apply(messages)` gives exactly the messages that training sent.

    `.weights` is the path of the PEFT folder, if the run returned one.
    If it learned a router, `.model_for(messages)` names the model to send them to.
    """
    run = RunDir(expand_home(run_dir))
    policy = run.with_absolute_weights(run.policy())
    return run.with_settings(policy) if policy.needs_teacher else policy
