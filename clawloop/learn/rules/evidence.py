"""What the episodes so far say: the best playbook, the open failures, and what was seen of each edit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice

import numpy as np

from clawloop.agent.policy import Policy
from clawloop.config.train import PlaybookConfig
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.learn.rules.candidates import Choices, bits, positions_in
from clawloop.learn.rules.memory import Observation, PlaybookMemory
from clawloop.learn.rules.model import Array, Model
from clawloop.learn.rules.pool import TaskPool
from clawloop.learn.rules.pruning import Checks
from clawloop.learn.rules.regression import odds_of_a_rise
from clawloop.learn.rules.rewards import Scale
from clawloop.learn.rules.tables import clues_of, histories_of
from clawloop.learn.rules.trials import PROVEN, Stakes

TOKEN_PRICE = 0.002 / 15
"""The reward that a token in every prompt must earn."""
HOPE = 1.5
"""The odds that a playbook helps, before its episodes are counted."""
CONTROLS = 6
OPEN_FROM = 0.3
"""The probability of a cause that no active edit fixes, from which a failure is worth a reflection."""
OUTDATED_FROM = 0.45
"""The probability that a failed episode lacked a fix that is now active, from which it is not shown."""


class Evidence:
    """One fit of the model. N is the axis of the tasks that have been run, in the order of `task_ids`."""

    def __init__(self, memory: PlaybookMemory, pool: TaskPool, base: Policy, config: PlaybookConfig) -> None:
        self._memory, self._pool, self._candidates = memory, pool, [*memory.candidates]
        self.base, self._times_shown = base, dict(memory.times_shown)
        self._choices = Choices(self.base.playbook, self._candidates, config)
        self.scale = Scale(memory.observations)
        self._recorded_failures = {id: None for id, each in pool.recorded.items() if not each.is_success}
        scored = (each for each in memory.observations if each.reward is not None or each.is_loss)
        self._by_task = grouped((each.task_id, each) for each in scored)
        self._by_task |= {id: [] for id in self._recorded_failures if id not in self._by_task}
        self.task_ids = [*self._by_task]
        self.model = self.stakes = None
        self.active: set[int] = set()
        if self._candidates and self.task_ids:
            histories, task_H = histories_of(
                self._by_task, self.scale, len(self._candidates), self._recorded_failures, base.weights
            )
            clues = clues_of(self._candidates, self._by_task, self.scale, pool, task_H)
            self.model = Model(histories, clues._replace(is_stalled=memory.is_stalled), memory.beliefs)
            cost_E = TOKEN_PRICE * np.array([each.added_tokens for each in self._candidates])
            may_harm_E = np.array([not each.is_merge for each in self._candidates])
            self.stakes = Stakes(self.model, histories.is_latest_H, cost_E, may_harm_E)
            self.active = self._allowed(self.stakes.is_active_E)
        self._checks = Checks(self._by_task, self.scale, self.active)
        if self.stakes and self._checks.spare:
            self.stakes.rule_out([*self._checks.spare])
            self.active = self._allowed(self.stakes.is_active_E)

    @cached_property
    def kept(self) -> set[int]:
        """The edits to return if learning ends now. Only new rules and merges may be kept on trust."""
        if not self.stakes:
            return set()
        may_keep_E = np.array([self._may_keep(edit) for edit in range(len(self._candidates))])
        return self._allowed((self.stakes.value_E > 0) & may_keep_E)

    @cached_property
    def kept_or_repeated(self) -> set[int]:
        """The kept edits, and the rules that the reflector repeats. Another order may make them work."""
        return self._kept_with(edit for edit, each in enumerate(self._candidates) if each.is_repeated)

    @cached_property
    def kept_or_plausible(self) -> set[int]:
        """The kept edits, and all new rules that may work. A real model often needs them all."""
        likely = np.flatnonzero(self.stakes.works_E > 1 - PROVEN).tolist() if self.stakes else []
        return self._kept_with([*self.kept_or_repeated, *likely])

    @property
    def expected_gain(self) -> float:
        """The value of the proven edits, as a share of the rewards' range."""
        stakes = self.stakes
        return float(stakes.value_E[stakes.works_E > PROVEN].clip(0).sum()) if stakes else 0.0

    @property
    def open_share(self) -> float:
        """The share of the tasks with a cause of failure that still have one."""
        return (
            float(self.stakes.stuck_N.mean() / self.model.rates.hard) if self.stakes and self.model else 1.0
        )

    def policy_with(self, edits: Iterable[int]) -> Policy:
        return self._memory.policy_with(self.base, edits)

    def checks(self, *, is_thorough: bool) -> Iterator[Observation]:
        """Yield episodes that each leave out one edit that may not be trusted, or if thorough any edit."""
        if self.stakes:
            yield from self._checks.wanted(
                self._candidates, self.stakes, self._choices, is_thorough=is_thorough
            )

    def controls(self) -> Iterator[Observation]:
        """Yield open failures to run with no edit. A task that an edit breaks looks like a hard one."""
        if self.kept:
            done = sum(not run.edits for runs in self._by_task.values() for run in runs[1:])
            ids = (id for id in self.failures[0] if all(run.edits for run in self._by_task[id]))
            yield from (Observation(id, 0) for id in islice(ids, max(0, CONTROLS - done)))

    def trials(self, least: float, seed: int) -> Iterator[Observation]:
        """Yield the episodes to run, the most telling first."""
        if not self.stakes:
            return
        runs_N = np.array([len({each.edits for each in runs}) for runs in self._by_task.values()])
        for task, on_E in self.stakes.trials(runs_N, least, np.random.default_rng(seed)):
            yield Observation(self.task_ids[task], bits(self._allowed(on_E, is_trial=True)))

    @cached_property
    def failures(self) -> tuple[dict[str, Observation | None], list[str]]:
        """The open failures, the likeliest first with an episode to show, and the outdated ones."""
        found = []
        for task, (id, runs) in enumerate(self._by_task.items()):
            failed = [each for each in runs if each.reward is not None and not self.scale.is_success(each)]
            if id not in self._pool.readable or not (failed or id in self._recorded_failures):
                continue
            chance = self._chance_of_open_cause(task, runs)
            if chance >= OPEN_FROM:
                # The latest of the episodes that come closest to the active playbook.
                shown = min(
                    reversed(failed), key=lambda each: round(self._lacks(task, each.edits), 1), default=None
                )
                is_outdated = self._lacks(task, shown.edits if shown else 0) >= OUTDATED_FROM
                rank = chance / 2 ** self._times_shown.get(id, 0)
                rank *= 2 if id in self._recorded_failures and self._pool.recorded[id].feedback else 1
                # A recorded failure is shown as it happened, since it holds what the user said of it.
                found.append((-rank, task, id, None if id in self._recorded_failures else shown, is_outdated))
        found.sort()
        return (
            {id: shown for *_, id, shown, is_outdated in found if not is_outdated},
            [id for *_, id, _, is_outdated in found if is_outdated],
        )

    def tasks_that_need(self, edit: int) -> list[str]:
        return self._above_half(self.stakes.needs_NE[:, edit]) if self.stakes else []

    def tasks_broken_by(self, edit: int) -> list[str]:
        return self._above_half(self.stakes.breaks_NE[:, edit]) if self.stakes else []

    def is_proven(self, edit: int) -> bool:
        return bool(self.stakes and self.stakes.is_proven(edit))

    def is_written_off(self, edit: int) -> bool:
        is_dud = bool(self.stakes and self.stakes.works_E[edit] < 1 - PROVEN)
        return edit not in self.active and (is_dud or edit in self._checks.spare)

    @cached_property
    def odds_of_a_gain(self) -> float:
        """The odds that the kept edits help."""
        return self.odds_given([], is_kept=True)

    def odds_given(self, rewards: Sequence[float], *, is_kept: bool) -> float:
        """Return the odds that a playbook helps, from its rewards on tasks that nothing picked.

        Each task's first episode is such a one: for the baseline, or else for the kept edits.
        """
        if self._memory.start:  # the baseline's episodes are gone
            return 1.0
        firsts = [runs[0] for runs in self._by_task.values() if runs and runs[0].is_practice]
        firsts = [each for each in firsts if each.weights == self.base.weights]
        before, after = (
            [self.scale.worst if o.reward is None else o.reward for o in firsts if bool(o.edits) == is_on]
            for is_on in (False, True)
        )
        after = after[len(after) // 3 :] if self.kept and is_kept else []
        odds = HOPE * odds_of_a_rise(before, [*after, *rewards])
        return max(odds, math.sqrt(odds))  # a few lucky first episodes must not outweigh the comparison

    def comparison_tasks(self, seed: int) -> list[Task]:
        """Return the tasks for the last comparison. Three in four are those that the playbook should fix."""
        promise = dict.fromkeys(self._pool.tasks, 0.0)
        if self.stakes:
            fixed_N = self.stakes.needs_NE[:, sorted(self.kept)].sum(1).clip(0, 1 - self.stakes.stuck_N)
            promise |= dict(zip(self.task_ids, fixed_N.tolist(), strict=True))
        # At temperature 0 the baseline would only repeat its failure.
        for each in chain(*self._by_task.values()):
            promise[each.task_id] *= 1 if each.edits else 0.7
        shuffled = np.random.default_rng(seed).permutation(len(promise)).tolist()
        ids = [*promise]
        best = sorted(shuffled, key=lambda n: -promise[ids[n]])
        mixed = (
            ids[n] for turn, drawn in enumerate(shuffled) for n in (*best[3 * turn : 3 * turn + 3], drawn)
        )
        examples = {example.task_id for example in self.policy_with(self.kept).playbook.examples}
        return [self._pool.tasks[id] for id in dict.fromkeys(mixed) if id not in examples]

    def _kept_with(self, edits: Iterable[int]) -> set[int]:
        """Return the kept edits with those of these that are new rules, and were not seen to do harm."""
        rules = (edit for edit in edits if self._candidates[edit].is_new_rule and self._may_keep(edit))
        safe = [edit for edit in rules if self.model and self.model.breaking_E[edit] < 0.5]
        return self._choices.allowed([*self.kept, *safe])

    def _may_keep(self, edit: int) -> bool:
        """Return whether an edit is more than one row's answer, and is proven unless it may be trusted."""
        candidate, needing = self._candidates[edit], self.tasks_that_need(edit)
        if (
            candidate.is_new_rule
            and len(needing) == 1
            and self._pool.singles_out(candidate.subject, needing[0])
        ):
            return False
        is_proven = bool(needing) and self.is_proven(edit)
        return candidate.may_be_trusted or self._checks.is_needed(edit, is_proven=is_proven)

    def _allowed(self, on_E: Array, *, is_trial: bool = False) -> set[int]:
        """Return as many of these edits as fit, by their value for their length. A trial's own come first."""
        assert self.stakes
        value_E, active_E = self.stakes.value_E, self.stakes.is_active_E

        def priority(edit: int) -> tuple[bool, float]:
            worth = value_E[edit] / max(1, self._candidates[edit].added_tokens)
            return is_trial and edit in self.active, -worth

        left_out = set(np.flatnonzero(active_E & ~on_E).tolist()) if is_trial else ()
        return self._choices.allowed(sorted(np.flatnonzero(on_E).tolist(), key=priority), left_out)

    def _chance_of_open_cause(self, task: int, runs: Sequence[Observation]) -> float:
        if not self.stakes:
            return 1.0
        chance = float(self.stakes.stuck_N[task] + self.stakes.needs_NE[task] @ ~self.stakes.is_active_E)
        best = max(map(self.scale.share, runs), default=0.0)
        # To the model, a task's best episode is a pass, though it may be short of full marks.
        is_partial = best > 0 and not any(map(self.scale.is_success, runs))
        return max(chance, OPEN_FROM + (1 - best) / 2) if is_partial else chance

    def _lacks(self, task: int, edits: int) -> float:
        """Return the chance that the edits' differing from what the task needs explains a failure."""
        if not self.stakes:
            return 0.0
        missing = [edit for edit in self.active if not edits >> edit & 1]
        needs_E, breaks_E = self.stakes.needs_NE[task], self.stakes.breaks_NE[task]
        return float(needs_E[missing].sum() + breaks_E[positions_in(edits)].sum())

    def _above_half(self, chance_N: Array) -> list[str]:
        return [self.task_ids[task] for task in np.flatnonzero(chance_N > 0.5)]
