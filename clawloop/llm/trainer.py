"""The `Trainer` of a backend's weights: it turns samples or demonstrations into a new checkpoint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clawloop.core.concurrency import in_thread
from clawloop.core.episode import Turn
from clawloop.core.errors import RunFailed
from clawloop.core.messages import Message, Tool
from clawloop.llm.checkpoints import REPORT_FILE, write_checkpoint


@dataclass(frozen=True, slots=True)
class Sample:
    """The turns of one episode, and how much better it went than expected."""

    turns: Sequence[Turn]
    advantage: float

    @property
    def tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


class Exchange(NamedTuple):
    """A request as the model is sent it, with the reply to learn as its last message."""

    messages: list[Message]
    tools: list[Tool] | None = None


Demonstration = Sequence[Exchange | Turn]
"""The replies of one conversation."""


class SupervisedUpdate(NamedTuple):
    demonstrations: Sequence[Demonstration]
    learning_rate: float


@dataclass(frozen=True)
class TrainOutput:
    skipped: str | None = None
    """The reason why no checkpoint was made."""
    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)


class Trainer(ABC):
    """Trains a model's weights, one step at a time. The model keeps answering between micro-batches."""

    async def step(self, samples: Sequence[Sample], source: Path | None, target: Path) -> TrainOutput:
        """Train the checkpoint `source`, or the base model if None, into the new folder `target`.

        A `target` that exists was finished by an earlier invocation, and is left as it is.
        """
        return await _once(target, lambda: self._train(samples, source, target))

    async def imitate(
        self, updates: Sequence[SupervisedUpdate], source: Path | None, target: Path
    ) -> TrainOutput:
        """Train as `step` does, with updates that make the demonstrations' replies likelier."""
        return await _once(target, lambda: self._imitate(updates, source, target))

    @abstractmethod
    async def _train(self, samples: Sequence[Sample], source: Path | None, target: Path) -> TrainOutput: ...

    @abstractmethod
    async def _imitate(
        self, updates: Sequence[SupervisedUpdate], source: Path | None, target: Path
    ) -> TrainOutput: ...


async def _once(target: Path, train: Callable[[], Awaitable[TrainOutput]]) -> TrainOutput:
    if (report := target / REPORT_FILE).exists():
        try:
            return TrainOutput(metrics=dict(json.loads(report.read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            raise RunFailed(f"{report} is damaged; delete {target}, and it is trained again") from error
    output = await train()
    if not output.skipped:
        files = output.files | {REPORT_FILE: json.dumps(output.metrics).encode()}
        await in_thread(write_checkpoint, target, files)
    return TrainOutput(output.skipped, output.metrics)  # the files are large, and now on disk
