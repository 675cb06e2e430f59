"""The directory of `eval --output`: an evaluation's tasks and episodes, kept to be used again."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import Field

from clawloop.config.document import read_document
from clawloop.config.stored import to_yaml
from clawloop.config.train import TrainConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import ConfigError
from clawloop.core.files import write_atomically, writing
from clawloop.core.task import Task
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal, encode, read_as
from clawloop.runs.layout import CONFIG, EPISODES, RESULT, TASKS
from clawloop.runs.result import FORMAT, Evaluation, Stored
from clawloop.runs.stored import read_model
from clawloop.runs.writer import lock

MANIFEST = "evaluation.json"


class EvaluationManifest(Stored):
    """The description of the latest evaluation in the directory."""

    format: int = FORMAT
    conditions: dict[str, str] = Field(default_factory=dict)
    """Each task's conditions, by id. An episode with others is left from an earlier evaluation."""
    trained_on: list[str] = Field(default_factory=list)
    """The ids of the tasks that the agent has learned from."""
    graders_version: int = 1


def is_evaluation(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class SavedEvaluation:
    """A finished evaluation, for reading."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_model(path / MANIFEST, EvaluationManifest)
        if self.manifest.format > FORMAT:
            raise ConfigError(f"{path}: written by a newer clawloop; upgrade it")
        result = read_model(path / RESULT, Evaluation) if (path / RESULT).is_file() else None
        if result is None or result.reward is None:
            raise ConfigError(f"{path}: this evaluation did not finish; run its `clawloop eval` again")
        self.result = result
        self.config: dict[str, Any] = read_document(path / CONFIG, [])
        self.tasks = [task for _, task in read_as(path / TASKS, lambda record: Task(**record))]

    def episodes(self) -> Iterator[tuple[int, Episode]]:
        """Yield the episodes with their offsets. Of two for one sample, the later retries an error."""
        for offset, episode in read_as(self.path / EPISODES, Episode.model_validate):
            if episode.conditions == self.manifest.conditions.get(episode.task_id, ""):
                yield offset, episode


def check_output(path: Path) -> None:
    is_empty = path.is_dir() and all(child.name.startswith(".") for child in path.iterdir())
    if path.exists() and not (is_empty or is_evaluation(path)):
        raise ConfigError(f"--output: {path} holds other files; name a new or empty folder")


@contextmanager
def open_evaluation(path: Path, conditions: dict[str, str]) -> Iterator[EpisodeLog]:
    """Hold the directory. The log has the earlier episodes that had these conditions and a reward."""
    with lock(path, "--output"):
        if not is_evaluation(path):
            write_atomically(path / MANIFEST, [encode(EvaluationManifest().model_dump())])
        with closing(Journal(path / EPISODES)) as journal:
            yield EpisodeLog(journal, conditions=conditions)


@contextmanager
def saving(
    evaluation: Evaluation,
    path: Path,
    manifest: EvaluationManifest,
    config: TrainConfig,
    tasks: Sequence[Task],
) -> Iterator[None]:
    """Describe the evaluation that is about to run, and store its result however it ends."""
    with writing(path):
        (path / RESULT).unlink(missing_ok=True)
    write_atomically(path / MANIFEST, [encode(manifest.model_dump())])
    write_atomically(path / CONFIG, [to_yaml(config).encode()])
    rows = ({field.name: getattr(task, field.name) for field in fields(task)} for task in tasks)
    write_atomically(path / TASKS, map(encode, rows))
    try:
        yield
    finally:
        write_atomically(path / RESULT, [encode(evaluation.model_dump())])
