"""Settings of the openclaw environment."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Text
from clawloop.envs.command.config import ProgramConfig, anchored
from clawloop.envs.protocol import Needs

TASKS = Path(__file__).with_name("tasks.jsonl")
PACKAGED_TASKS = 24

ProgramName = Annotated[Text, AfterValidator(anchored), MAY_CHANGE]


class OpenClawConfig(ProgramConfig):
    """Which OpenClaw runs, with which tools, on which tasks."""

    path: InputPath | None = None
    """A JSONL, JSON or CSV file of tasks, or a folder of them. Unset, the packaged ones."""
    openclaw: ProgramName = "openclaw"
    """The program's name on PATH, or its path."""
    node: ProgramName | None = None
    """The Node.js executable. Unset, the one beside openclaw, or else the one on PATH."""
    tools: list[Text] = Field(default_factory=lambda: ["read", "write", "edit", "exec"], min_length=1)
    """OpenClaw's tools that the agent has. exec is a shell, inside the sandbox."""
    context_window: PositiveInt = 128_000
    """The model's context window, in tokens. OpenClaw compacts its history to fit."""
    max_concurrency: Annotated[PositiveInt, MAY_CHANGE] = 2
    """Concurrent OpenClaw processes. Each needs most of a gigabyte of memory."""

    @property
    def tasks_path(self) -> str:
        return self.path or str(TASKS)

    def needs(self) -> Needs:
        return replace(super().needs(), tasks=None if self.path else PACKAGED_TASKS)
