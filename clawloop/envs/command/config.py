"""The `env_config` of environments that run a program."""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from operator import methodcaller
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Text, anchor
from clawloop.core.errors import did_you_mean
from clawloop.core.imports import SourceFinder, paths_in
from clawloop.core.processes import which
from clawloop.data.rows import Column
from clawloop.data.sources import FileOptions, surveyed_columns
from clawloop.envs.protocol import SPLIT_INTO_WORDS, Needs
from clawloop.grading.config import Choice, GraderConfig, choose_grader

COLUMNS = ("instruction", "files", "answer", "expected_files", "check")
INSTRUCTION = "{instruction}"
READ_BASE_URL = "it must read OPENAI_BASE_URL or ANTHROPIC_BASE_URL"
TYPICAL_CALLS = 4

_INTERPRETER = re.compile(
    r"(python|pypy|node|deno|bun|ruby|perl|lua|php|java|(ba|da|z)?sh|env|uvx?|npx)[\d.]*"
)


def anchored(word: str, info: ValidationInfo) -> str:
    """Return a word as an absolute path if it names a user's file, since programs start in the workspace."""
    path = anchor(word, info)
    looks_like_path = "/" in word or "." in word.strip(".")
    return path if looks_like_path and not word.startswith("/") and os.path.exists(path) else word  # noqa: PTH110


Word = Annotated[str, AfterValidator(anchored)]
SandboxName = Literal["auto", "bubblewrap", "none"]


def _name_or_words(value: object) -> object:
    """Parse `sandbox` as a name or a command's words. An empty list, as stored configs hold, means auto."""
    words = shlex.split(value) if isinstance(value, str) else value
    if isinstance(value, str) and words == [value] and "/" not in value:
        if value not in get_args(SandboxName):
            raise ValueError(f"{value!r} is not a choice; {did_you_mean(value, get_args(SandboxName))}")
        return value
    return "auto" if words == [] else words


Sandbox = Annotated[
    SandboxName | list[Word],
    BeforeValidator(_name_or_words, json_schema_input_type=SandboxName | str | list[str]),
]


class ProgramConfig(GraderConfig, FileOptions):
    """How long a program may run, and what it can reach. `grader` is for tasks that have an `answer`."""

    timeout: Annotated[PositiveFloat, MAY_CHANGE] = 600.0
    """The time limit in seconds for one episode, and separately for its check."""
    max_calls: PositiveInt = 50
    """The most model calls in one episode. The program is then stopped, and graded on what it has done."""
    max_concurrency: Annotated[PositiveInt, MAY_CHANGE] = 4
    """How many copies of the program run at once."""
    pass_env: Annotated[list[Text], MAY_CHANGE] = Field(default_factory=list)
    """Names of your environment variables that the program gets. It gets no others but PATH and locale."""
    sandbox: Annotated[Sandbox, MAY_CHANGE] = "auto"
    """The sandbox: bubblewrap, none, or a command that wraps the program. auto confines only openclaw."""

    def needs(self) -> Needs:
        calls = min(self.max_calls, TYPICAL_CALLS) + self.judge_calls
        return Needs(self.roles, calls, optional_roles=self.optional_roles, if_no_call=READ_BASE_URL)

    @property
    def tasks_path(self) -> str:
        raise NotImplementedError

    @property
    def answer_paths(self) -> list[str]:
        return [self.tasks_path, *map(str, self.held_out.values())]

    def choose_grader(self) -> Choice:
        answers, inputs = surveyed_columns(
            self.tasks_path, self, COLUMNS, methodcaller("get", "answer"), methodcaller("get", "instruction")
        )
        return choose_grader(Column("answer", answers), Column("instruction", inputs))


class CommandConfig(ProgramConfig):
    """The program, and its tasks."""

    command: Annotated[list[Word], Field(min_length=1), SPLIT_INTO_WORDS]
    """The program, run without a shell.

    Gets the instruction on stdin or as {instruction}; prints its answer.
    """
    path: InputPath
    """A JSONL, JSON or CSV file of tasks, or a folder of them."""

    @property
    def tasks_path(self) -> str:
        return self.path

    def entry_files(self) -> Iterator[Path]:
        """Yield the user's files that the command names. One that it will write may not exist yet."""
        program, *arguments = self.command
        if not _INTERPRETER.fullmatch(Path(program).name) and (path := which(program)):
            yield Path(path)
        for word in (word for argument in arguments for word in (argument, *sorted(paths_in(argument)))):
            if word.startswith("/") and not os.path.isdir(word):  # noqa: PTH112
                yield Path(word)
        folders = os.environ.get("PYTHONPATH", "").split(os.pathsep) if "PYTHONPATH" in self.pass_env else []
        for flag, module in pairwise(arguments):
            if flag == "-m":
                yield from SourceFinder().module_files(
                    f"{module}.__main__", [*map(Path, filter(None, folders))]
                )

    @model_validator(mode="after")
    def _passes_no_answers(self) -> Self:
        if given := [word for word in self.command if word.rpartition("=")[2] in self.answer_paths]:
            raise ValueError(f"command gives the program {given[0]}, which holds the answers; take it out")
        return self

    @field_validator("command")
    @classmethod
    def _keeps_instruction_apart(cls, words: list[str]) -> list[str]:
        if words[0] == INSTRUCTION or any(INSTRUCTION in word and word != INSTRUCTION for word in words):
            raise ValueError(
                f"{INSTRUCTION} must be an argument of its own, so that a task cannot become code"
            )
        return words
