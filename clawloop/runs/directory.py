"""Reading a run directory, which may be another process's and still growing."""

import json
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.draft import read_draft
from clawloop.core.errors import ConfigError
from clawloop.core.files import read_text
from clawloop.core.task import Task
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.journal import read_records
from clawloop.runs.result import FORMAT, Result, Stored

M = TypeVar("M", bound=BaseModel)

MANIFEST = "run.json"
CONFIG = "config.yaml"
TASKS = "tasks.jsonl"
EPISODES = "episodes.jsonl"
CALLS = "calls.jsonl"
EDITS = "edits.jsonl"
METRICS = "metrics.jsonl"
PLAYBOOK = "playbook.json"
CHECKPOINTS = "checkpoints"
STATE = f"{CHECKPOINTS}/state.json"
RESULT = "result.json"
VERSIONS = "versions.jsonl"
REPORT = "report.html"

_MAX_JSON_BYTES = 2**28


class Manifest(Stored):
    format: int = FORMAT
    module_folders: list[str] = Field(default_factory=list)
    """Where the user's own environment or grader was found, to look for it there again."""


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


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

    def tasks(self) -> list[Task]:
        return [Task(**record) for _, record in read_records(self.path / TASKS)]

    def checkpoint(self) -> Checkpoint:
        return self._read(STATE, Checkpoint) or Checkpoint()

    def result(self) -> Result | None:
        return self._read(RESULT, Result)

    def policy(self) -> Policy:
        """The agent that the run hands back."""
        system_prompt = read_draft(self.path / CONFIG).data.get("system_prompt", "")
        weights = (self.result() or Result()).weights
        return Policy(system_prompt, self._read(PLAYBOOK, Playbook) or Playbook(), weights)

    def _read(self, name: str, model: type[M]) -> M | None:
        return read_model(file, model) if (file := self.path / name).is_file() else None


def read_model(file: Path, model: type[M]) -> M:
    try:
        return model.model_validate(json.loads(read_text(file, _MAX_JSON_BYTES)))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file}, line {error.lineno}: damaged; restore or mend it") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(f"{file}: damaged at {where} ({first['msg']}); restore or mend it") from None


def load(run_dir: str | PathLike[str]) -> Policy:
    """What a run learned. `.apply(messages)` gives exactly the messages that training sent.

    `.weights` is the path of the PEFT folder, if the run handed one back.
    """
    policy = RunDir(Path(run_dir)).policy()
    return replace(policy, weights=policy.weights and str(Path(run_dir, policy.weights).absolute()))
