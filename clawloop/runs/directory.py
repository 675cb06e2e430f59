"""Reading a run directory, which may be another process's and still growing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasPath, Field

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.document import read_document
from clawloop.config.draft import CHECKSUMS, Draft, resolve_draft
from clawloop.core.errors import ConfigError
from clawloop.core.files import expand_home
from clawloop.core.task import SPLITS, Split, Task
from clawloop.llm.ledger import Call
from clawloop.runs import migrations
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.images import with_images_inline, with_input_images
from clawloop.runs.journal import Record, read_as
from clawloop.runs.layout import AGENT, CALLS, CONFIG, MANIFEST, PLAYBOOK, RESULT, STATE, TASKS, VERSIONS
from clawloop.runs.policies import PolicyRecord, PolicyStore
from clawloop.runs.result import FORMAT, Result, Stored
from clawloop.runs.stored import checked, read_json, read_model

M = TypeVar("M")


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


class Settings(Stored):
    """The part of config.yaml that can be used without the run's environment, data or keys."""

    model: str = Field(validation_alias=AliasPath("llm_clients", "task", "model"))
    system_prompt: str = ""
    temperature: float | str | None = Field(
        None, validation_alias=AliasPath("llm_clients", "task", "temperature")
    )
    max_tokens: int | str | None = Field(
        None, validation_alias=AliasPath("llm_clients", "task", "max_tokens")
    )
    mode: str = "harness_learning"
    env_type: str | None = None
    """The environment. A served directory has none."""
    start_from: str | None = Field(None, validation_alias=AliasPath("playbook", "start_from"))

    @property
    def request(self) -> dict[str, Any]:
        """The fields that the task client added to each request, but for any whose variable is not set."""
        fields = self.model_dump(include={"model", "temperature", "max_tokens"}, exclude_none=True)
        return {name: value for name, value in fields.items() if "${" not in str(value)}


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

    def tasks(self, split: Split | None = None) -> list[Task]:
        stored = (task for _, task in read_as(self.path / TASKS, _task) if split in (None, task.split))
        return [with_input_images(task, with_images_inline, self.path) for task in stored]

    def read_calls(self) -> Iterator[Call]:
        return (call for _, call in read_as(self.path / CALLS, Call.model_validate))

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
    policy = RunDir(path := expand_home(run_dir)).policy()
    return replace(policy, weights=policy.weights and str((path / policy.weights).absolute()))
