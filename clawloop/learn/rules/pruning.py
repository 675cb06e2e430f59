"""Leaving out one edit at a time. The model alone would let edits that do the same share the credit."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice
from statistics import fmean

import numpy as np

from clawloop.core.stats import grouped
from clawloop.learn.rules.candidates import Candidate, Choices, bits
from clawloop.learn.rules.memory import Observation
from clawloop.learn.rules.rewards import Scale
from clawloop.learn.rules.tables import ByTask
from clawloop.learn.rules.trials import Stakes

NOT_MISSED, MISSED, SPARE_AT = 3, -4, 10
"""What a check adds to an edit's balance, and the balance from which the edit goes."""
MAX_CHECKS = 12


class Checks:
    """The balance of each active edit. Of two that do the same, the later one is spare."""

    def __init__(self, by_task: ByTask, scale: Scale, active: Collection[int]) -> None:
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

    def wanted(
        self, candidates: Sequence[Candidate], stakes: Stakes, choices: Choices, *, is_thorough: bool
    ) -> Iterator[Observation]:
        """Yield the checks to run, the latest edit's first."""
        active, unsettled = self._active - self.spare, set()
        rewrites = {each.round for each in candidates if each.edit.op == "replace"}
        for edit in sorted(active, reverse=True):
            candidate, others, balance = candidates[edit], active - {edit}, self.balance[edit]
            is_due = is_thorough or not candidate.may_be_trusted or candidate.round in rewrites
            misses = 3 if candidate.round in rewrites else 1 + is_due  # one miss could be a slip
            is_due |= stakes.is_proven(edit) and (balance > 0 or self._has_twin(edit))
            if not is_due or balance <= misses * MISSED or len(self.done[edit]) >= MAX_CHECKS:
                continue
            # A later rule for the same failures may be standing in for a fix to the user's own text.
            if candidate.edit.op != "replace":
                unsettled.add(candidate.round)
            must_wait = candidate.edit.op == "replace" and candidate.round in unsettled
            if not must_wait and choices.allowed([*others], without={edit}) == others:
                for id in islice(self._tasks_for(edit, stakes), 3 if balance > 0 else misses):
                    yield Observation(id, bits(others), checks=edit)

    def is_needed(self, edit: int, *, is_proven: bool) -> bool:
        """Return whether an active edit has shown its worth. One that the model has proven needs less."""
        if edit not in self.balance or edit in self.spare:
            return False
        balance = self.balance[edit]
        if is_proven and (balance < 0 or (balance == 0 and not self._has_twin(edit))):
            return True
        return balance <= 2 * MISSED or self._is_often_missed(edit)

    def _tasks_for(self, edit: int, stakes: Stakes) -> Iterator[str]:
        """Yield the tasks that would miss the edit, the likeliest first."""
        ids = [*self._by_task]
        # A task that another edit explains is less likely to need this one too.
        rival_N = np.delete(stakes.needs_NE, edit, axis=1).max(1, initial=0)
        need_N = stakes.needs_NE[:, edit] * (1 - stakes.stuck_N) * (1 - 0.8 * rival_N)
        order = np.argsort(-need_N * (1 - 0.9 * np.isin(ids, self.done[edit])))
        order = order[need_N[order] >= 0.4 * need_N.max()]  # no other would miss it anyway
        return (ids[task] for task in order if self._has_run_with(edit, ids[task]))

    def _is_often_missed(self, edit: int) -> bool:
        """Return whether more tasks than would slip by chance missed it, with all other active edits on."""
        others, known = bits(self._active - self.spare - {edit}), bits(self._active)
        runs = [run for runs in self._by_task.values() for run in runs if run.edits & known == others]
        tried = {run.task_id for run in runs if self._has_run_with(edit, run.task_id)}
        missed = {run.task_id for run in runs if self._is_missed(edit, run)}
        return len(missed) >= max(2, 0.4 * len(tried)) and (len(missed) > 3 or len(missed) == len(tried))

    def _has_twin(self, edit: int) -> bool:
        """Return whether another active edit was on in just the same passes, and so shares its credit."""
        twins = bits(self._active - self.spare - {edit})
        for on in self._passing:
            twins &= on if on >> edit & 1 else ~on
        return bool(twins)

    @cached_property
    def _passing(self) -> set[int]:
        return {run.edits for runs in self._by_task.values() for run in runs if self._scale.share(run)}

    def _has_run_with(self, edit: int, task_id: str) -> bool:
        return any(run.edits >> edit & 1 for run in self._by_task[task_id])

    def _is_missed(self, edit: int, check: Observation) -> bool:
        runs = self._by_task[check.task_id]
        passes = self._scale.passes(runs)
        with_it = [each for each, run in zip(passes, runs, strict=True) if run.edits >> edit & 1]
        return passes[runs.index(check)] < fmean(with_it or [0]) / 2
