"""The `env_config` of environments that run a program."""

import os
from operator import methodcaller
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator

from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Text, anchor
from clawloop.data.columns import Column
from clawloop.data.sources import FileOptions, surveyed_columns
from clawloop.envs.fields import SPLIT_INTO_WORDS
from clawloop.envs.protocol import Needs
from clawloop.grading.auto import Choice, choose_grader
from clawloop.grading.config import GraderConfig

COLUMNS = ("instruction", "files", "answer", "expected_files", "check")
INSTRUCTION = "{instruction}"
TYPICAL_CALLS = 4


def anchored(word: str, info: ValidationInfo) -> str:
    """Programs start in the task's workspace, so a word that names a file of the user's is made absolute."""
    path = anchor(word, info)
    looks_like_path = "/" in word or "." in word.strip(".")
    return path if looks_like_path and not word.startswith("/") and os.path.exists(path) else word  # noqa: PTH110


Word = Annotated[str, AfterValidator(anchored)]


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
    sandbox: Annotated[list[Word], SPLIT_INTO_WORDS, MAY_CHANGE] = Field(default_factory=list)
    """A command that the program and the check are run through. {root} stands for the episode's folder."""

    def needs(self) -> Needs:
        calls = min(self.max_calls, TYPICAL_CALLS) + len(self.roles)
        return Needs(self.roles, calls_per_episode=calls, optional_roles=self.optional_roles)

    @property
    def tasks_path(self) -> str:
        raise NotImplementedError

    def choose_grader(self) -> Choice:
        answers, inputs = surveyed_columns(
            self.tasks_path, self, COLUMNS, methodcaller("get", "answer"), methodcaller("get", "instruction")
        )
        return choose_grader(Column("answer", answers), Column("instruction", inputs))


class CommandConfig(ProgramConfig):
    """The program, and its tasks."""

    command: Annotated[list[Word], Field(min_length=1), SPLIT_INTO_WORDS]
    """Run without a shell. It gets the instruction on stdin or as {instruction}, and prints its answer."""
    path: InputPath
    """A JSONL, JSON or CSV file of tasks, or a folder of them."""

    @property
    def tasks_path(self) -> str:
        return self.path

    @field_validator("command")
    @classmethod
    def _keeps_instruction_apart(cls, words: list[str]) -> list[str]:
        if words[0] == INSTRUCTION or any(INSTRUCTION in word and word != INSTRUCTION for word in words):
            raise ValueError(
                f"{INSTRUCTION} must be an argument of its own, so that a task cannot become code"
            )
        return words
