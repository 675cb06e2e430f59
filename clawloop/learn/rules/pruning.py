"""Leaving out one edit at a time. The model alone would let edits that do the same share the credit."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from clawloop.core.stats import grouped
from clawloop.learn.rules.candidates import bits
from clawloop.learn.rules.memory import Observation
from clawloop.learn.rules.rewards import Scale

NOT_MISSED, MISSED, SPARE_AT = 3, -4, 10
"""What a check adds to an edit's balance, and the balance from which the edit goes."""
MAX_CHECKS = 12


class Checks:
    """The balance of each active edit. Of two that do the same, the later one is spare."""

    def __init__(
        self, by_task: Mapping[str, Sequence[Observation]], scale: Scale, active: Collection[int]
    ) -> None:
        self._by_task, self._scale, self._active = by_task, scale, set(active)
        checks = grouped((run.checks, run) for runs in by_task.values() for run in runs)
        self.spare: set[int] = set()
        self.balance: dict[int, int] = {}
        self.done: dict[int, list[str]] = {}
        for edit in sorted(active, reverse=True):
            # A spare edit that was on may have stood in for this one.
            runs = [run for run in checks.get(edit, ()) if not any(run.edits >> n & 1 for n in self.spare)]
            self.balance[edit] = sum(MISSED if self._is_missed(edit, run) else NOT_MISSED for run in runs)
            self.done[edit] = [run.task_id for run in runs]
            if self.balance[edit] >= SPARE_AT and not self._is_often_missed(edit):
                self.spare.add(edit)

    def is_open(self, edit: int, misses: int) -> bool:
        """Return whether the edit needs another check. It needs none once it is this many misses ahead."""
        return misses * MISSED < self.balance[edit] < SPARE_AT and len(self.done[edit]) < MAX_CHECKS

    def is_needed(self, edit: int) -> bool:
        """Return whether an active edit was missed twice more than not, or often enough outside checks."""
        return self.balance[edit] <= 2 * MISSED or (self._is_often_missed(edit) and edit not in self.spare)

    def _is_often_missed(self, edit: int) -> bool:
        """Return whether more tasks than would slip by chance missed it, with all other active edits on."""
        others, known = bits(self._active - self.spare - {edit}), bits(self._active)
        runs = [run for runs in self._by_task.values() for run in runs if run.edits & known == others]
        tried = {run.task_id for run in runs if self.has_run_with(edit, run.task_id)}
        missed = {run.task_id for run in runs if self._is_missed(edit, run)}
        return len(missed) >= max(2, 0.4 * len(tried)) and (len(missed) > 3 or len(missed) == len(tried))

    def has_twin(self, edit: int) -> bool:
        """Return whether another active edit was on in just the same passes, and so shares its credit."""
        passes = [run.edits for runs in self._by_task.values() for run in runs if self._scale.share(run)]
        others = self._active - self.spare - {edit}
        return any(all(on >> edit & 1 == on >> other & 1 for on in passes) for other in others)

    def has_run_with(self, edit: int, task_id: str) -> bool:
        return any(run.edits >> edit & 1 for run in self._by_task.get(task_id, ()))

    def _is_missed(self, edit: int, check: Observation) -> bool:
        runs = self._by_task[check.task_id]
        passes = self._scale.passes(runs)
        with_it = [each for each, run in zip(passes, runs, strict=True) if run.edits >> edit & 1]
        return passes[runs.index(check)] < fmean(with_it or [0]) / 2
