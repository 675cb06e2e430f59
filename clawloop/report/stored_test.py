"""A finished run's own test of its final agent, read as a saved evaluation."""

from collections.abc import Iterator
from pathlib import Path

from clawloop.core.episode import Episode
from clawloop.report.run_data import RunData
from clawloop.runs.directory import RunDir
from clawloop.runs.evaluation import EvaluationManifest, SavedEvaluation
from clawloop.runs.journal import record_at
from clawloop.runs.layout import EPISODES, is_run
from clawloop.runs.result import Evaluation


def has_stored_test(path: Path, split: str) -> bool:
    """Whether `path` is a run that scored its final agent on the whole of this split."""
    result = RunDir(path).result() if is_run(path) else None
    return bool(result and result.final and result.split == split and not result.partial)


class StoredTest(SavedEvaluation):
    def __init__(self, path: Path) -> None:
        run, stored = RunData(path), RunDir(path)
        assert run.result
        self.path, self.config, self.run_result = path, run.config, run.result
        self.tasks, self.scored = stored.tasks(), run.tasks
        self.result = Evaluation(split=run.split, dry_run=run.result.dry_run)
        self.manifest = EvaluationManifest(
            trained_on=[] if run.split == "test" else [task.id for task in run.tasks],
            graders_version=stored.manifest.graders_version,
        )
        self._trials = run.after

    def episodes(self) -> Iterator[tuple[int, Episode]]:
        """Yield the episodes with their offsets, and an error for each trial that has no reward."""
        samples = {sample for trials in self._trials.values() for sample in trials}
        for task in self.scored:
            for sample in sorted(samples):
                if found := self._trials.get(task.id, {}).get(sample):
                    yield found[1], Episode.model_validate(record_at(self.path / EPISODES, found[1]))
                else:
                    yield 0, Episode(task_id=task.id, split="test", sample=sample, policy="", playbook="")
