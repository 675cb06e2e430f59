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
            if self.balance[edit] >= SPARE_AT:
                self.spare.add(edit)

    def is_open(self, edit: int, misses: int) -> bool:
        """Return whether the edit needs another check. It needs none once it is this many misses ahead."""
        return misses * MISSED < self.balance[edit] < SPARE_AT and len(self.done[edit]) < MAX_CHECKS

    def is_needed(self, edit: int) -> bool:
        """Return whether an active edit was missed twice: in checks, or for want of those in any episode."""
        if len(self.done[edit]) > 2:
            return self.balance[edit] < MISSED
        others, known = bits(self._active - self.spare - {edit}), bits(self._active)
        runs = (run for runs in self._by_task.values() for run in runs if run.edits & known == others)
        missed = {run.task_id for run in runs if self._is_missed(edit, run)}
        return self.balance[edit] <= 0 and len(missed) > 1

    def has_run_with(self, edit: int, task_id: str) -> bool:
        return any(run.edits >> edit & 1 for run in self._by_task.get(task_id, ()))

    def _is_missed(self, edit: int, check: Observation) -> bool:
        runs = self._by_task[check.task_id]
        passes = self._scale.passes(runs)
        with_it = [each for each, run in zip(passes, runs, strict=True) if run.edits >> edit & 1]
        return passes[runs.index(check)] < fmean(with_it or [0]) / 2
