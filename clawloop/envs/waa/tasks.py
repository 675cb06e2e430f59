"""WAA's task files, and which of their steps and checks can be carried out from here."""

import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from clawloop.config.fields import Text
from clawloop.core.errors import ConfigError
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.data.files import files_in, read_rows
from clawloop.data.rows import Row
from clawloop.envs.waa.config import WAAConfig

MAX_SLEEP = 600

Link = Annotated[str, Field(pattern=r"^https?://[^/\s]")]

log = logging.getLogger(__name__)


class _StrictModel(BaseModel):
    """A model that refuses unknown keys, since one might change what the task means."""

    model_config = ConfigDict(extra="forbid")


class Command(_StrictModel):
    command: Text | Annotated[list[str], Field(min_length=1)]
    shell: bool = False

    @model_validator(mode="after")
    def _split(self) -> Self:
        """Split a command into words. The server would split it as POSIX does, and lose its backslashes."""
        if isinstance(self.command, str) and not self.shell:
            words = shlex.shlex(self.command.replace('\\"', "\0"), posix=True)
            words.escape, words.commenters, words.whitespace_split = "", "", True
            self.command = [word.replace("\0", '"') for word in words]
        return self


class Target(_StrictModel):
    path: Text


class NewFile(Target):
    content: str = ""


class Window(_StrictModel):
    window_name: Text
    strict: bool = False
    by_class: bool = False


class Sleep(_StrictModel):
    seconds: float = Field(ge=0, le=MAX_SLEEP)


class Source(Target):
    url: Link


class Download(_StrictModel):
    files: list[Source]


class VmFile(Target):
    dest: str = ""


class CloudFile(_StrictModel):
    path: Link
    dest: str = ""


class Expected(_StrictModel):
    expected: str | None
    """The expected text, or None for a file that must not exist."""


class RuleGetter(_StrictModel):
    rules: Expected


Getter = Command | VmFile | CloudFile | RuleGetter

_STEPS: dict[str, type[_StrictModel]] = dict.fromkeys(("launch", "execute", "command"), Command) | {
    "open": Target,
    "create_folder": Target,
    "create_file": NewFile,
    "activate_window": Window,
    "sleep": Sleep,
    "download": Download,
    "close_all": _StrictModel,
    "clear_task_files": _StrictModel,
}
_GETTERS: dict[str, type[Getter]] = {
    "vm_command_line": Command,
    "vm_file": VmFile,
    "cloud_file": CloudFile,
    "rule": RuleGetter,
}


class SetupStep(BaseModel):
    type: str
    parameters: Any = None

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.type not in _STEPS:
            raise ValueError(f"the step {self.type!r} is not supported")
        self.parameters = _STEPS[self.type].model_validate(self.parameters or {})
        return self


class Evaluator(BaseModel):
    func: Text | Annotated[list[Text], Field(min_length=1)]
    postconfig: list[SetupStep] = Field(default_factory=list)
    result: Any = None
    expected: Any = None
    options: Any = None
    conj: Literal["and", "or"] = "and"

    @property
    def is_infeasible(self) -> bool:
        return self.func == "infeasible"

    def comparisons(self) -> list[tuple[Getter, Getter]]:
        """Return the pairs that must be equal, to score without a side server.

        Raises `ValueError` if it cannot.
        """
        funcs, results, expected, options = (
            part if isinstance(part, list) else [part]
            for part in (self.func, self.result, self.expected, self.options)
        )
        if other := next((func for func in funcs if func != "exact_match"), None):
            raise ValueError(f"the metric {other!r} needs env_config.evaluate_url")
        if any(options):
            raise ValueError("exact_match takes no options")
        if not len(funcs) == len(results) == len(expected):
            raise ValueError("func, result and expected differ in length")
        return list(zip(map(_getter, results), map(_getter, expected), strict=True))


def _getter(spec: object) -> Getter:
    if not isinstance(spec, dict):
        raise ValueError("exact_match needs a result and an expected value")
    if (kind := str(spec.get("type"))) not in _GETTERS:
        raise ValueError(f"the getter {kind!r} needs env_config.evaluate_url")
    return _GETTERS[kind].model_validate({key: value for key, value in spec.items() if key != "type"})


class TaskFile(BaseModel):
    id: Text | int
    instruction: Text
    config: list[SetupStep] = Field(default_factory=list)
    evaluator: Evaluator


def load_tasks(settings: WAAConfig) -> Iterator[Task]:
    """Yield the supported tasks. Each task's `answer` is its whole file, which the agent never sees."""
    refused = []
    for domain, row in _rows(Path(settings.tasks_path)):
        try:
            task_file = TaskFile.model_validate(row.values)
            if not (settings.evaluate_url or task_file.evaluator.is_infeasible):
                task_file.evaluator.comparisons()
        except ValueError as error:
            refused.append(f"{row.where}: task {row.values.get('id')}: {_explain(error)}")
        else:
            yield Task(str(task_file.id), task_file.instruction, row.values, category=domain)
    if refused and not settings.skip_unsupported:
        raise ConfigError(*(f"{each}; fix it, or set env_config.skip_unsupported" for each in refused))
    if refused:
        log.warning("Left out %s:\n  %s", counted(len(refused), "task"), "\n  ".join(refused))


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield each task's domain and row.

    An index file's tasks are in examples/; one in a folder is skipped.
    """
    if not path.is_dir():
        for row in read_rows(path, ["instruction"]):
            if not _is_index(row):
                yield path.parent.name, row
                continue
            for domain, ids in row.values.items():
                for file in (path.parent / "examples" / domain / f"{name}.json" for name in ids):
                    yield from ((domain, task) for task in read_rows(file, ["instruction"]))
        return
    if not (files := files_in(path, [".json"])):
        raise ConfigError(f"{path}: holds no JSON file; name WAA's folder of examples")
    for file in files:
        yield from ((file.parent.name, row) for row in read_rows(file, ["instruction"]) if not _is_index(row))


def _is_index(row: Row) -> bool:
    return all(
        isinstance(ids, list) and all(isinstance(id_, str) for id_ in ids) for ids in row.values.values()
    )


def _explain(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    problem = "is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return f"{'.'.join(map(str, first['loc']))}: {problem.removeprefix('Value error, ')}".removeprefix(": ")
