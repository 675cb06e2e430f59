"""Storing whole policies: the returned agent, a checkpoint's, and each version of a server's."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from clawloop.agent.files import SourceFile
from clawloop.agent.form import AnswerForm
from clawloop.agent.nearest import NearestExamples
from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router
from clawloop.core.errors import ConfigError
from clawloop.runs.result import Stored
from clawloop.runs.stored import read_model, write_model

Part = TypeVar("Part", NearestExamples, Router)

ROUTER_FILES = "checkpoints/router-*.json"


class PolicyRecord(Stored):
    """A policy on disk. Paths are relative to the run directory."""

    system_prompt: str | None = None
    """None stands for the one in config.yaml."""
    playbook: Playbook = Field(default_factory=Playbook)
    weights: str | None = None
    nearest_file: str | None = None
    router_file: str | None = None
    form: AnswerForm | None = Field(default=None, exclude_if=lambda form: form is None)
    files: tuple[SourceFile, ...] = Field(default=(), exclude_if=lambda files: not files)


def part_file(part: NearestExamples | Router) -> str:
    return f"checkpoints/{'router' if isinstance(part, Router) else 'nearest'}-{part.version}.json"


class PolicyStore:
    """Nearest examples and routers are large, so each is stored once, in a file named by its content."""

    def __init__(self, path: Path, system_prompt: str) -> None:
        self._path, self.system_prompt = path, system_prompt
        self._parts: dict[str, Any] = {}

    def put(self, policy: Policy) -> PolicyRecord:
        return PolicyRecord(
            system_prompt=None if policy.system_prompt == self.system_prompt else policy.system_prompt,
            playbook=policy.playbook,
            weights=policy.weights,
            nearest_file=policy.nearest and self._put(policy.nearest),
            router_file=policy.router and self._put(policy.router),
            form=policy.form,
            files=policy.files,
        )

    def get(self, record: PolicyRecord) -> Policy:
        """Return the whole policy. The config's system prompt, if any, replaces an inherited one."""
        return Policy(
            self.system_prompt or record.system_prompt or "",
            record.playbook,
            record.weights,
            self._get(record.nearest_file, NearestExamples),
            router=self._get(record.router_file, Router),
            form=record.form,
            files=record.files,
        )

    def _put(self, part: NearestExamples | Router) -> str:
        if (name := part_file(part)) not in self._parts:
            write_model(self._path / name, part, indent=None)
            self._parts[name] = part
        return name

    def _get(self, name: str | None, kind: type[Part]) -> Part | None:
        if name is None:
            return None
        if name not in self._parts:
            if not (file := self._path / name).is_file():
                raise ConfigError(f"{file}: no such file, yet the agent needs it; restore it")
            self._parts[name] = read_model(file, kind)
        part: Part = self._parts[name]
        return part


def _load(value: object, info: ValidationInfo[PolicyStore]) -> Policy:
    return value if isinstance(value, Policy) else info.context.get(PolicyRecord.model_validate(value))


def _dump(policy: Policy, info: SerializationInfo[PolicyStore]) -> PolicyRecord:
    return info.context.put(policy)


StoredPolicy = Annotated[Policy, PlainValidator(_load), PlainSerializer(_dump)]
"""A field of a model that is read and written with a `PolicyStore` as its context."""
