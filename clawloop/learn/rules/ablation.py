"""Before the user's own text is changed, each edit must show that it is needed beside the others.

Edits that were mostly played together share the credit for a task. That would keep a rule beside the
replacement that makes it needless, and let an idle change to the user's words ride on a good one.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import TYPE_CHECKING

from clawloop.core.errors import BudgetExhausted
from clawloop.learn.comparison import FIRST_SAMPLE, Verdict
from clawloop.learn.experience import Experience
from clawloop.learn.rules.candidates import Candidate, prerequisites
from clawloop.learn.rules.schedule import FEWEST_COMPARED
from clawloop.rollout.engine import Job

if TYPE_CHECKING:
    from clawloop.learn.rules.search import Search

NEEDLESS_AT, NEEDED_AT, MAX_EPISODES = 3.5, -1.5, 12
"""Without an edit, its tasks are played two at a time until successes less failures reach one of these."""
TYPICAL_EPISODES = 4


class Ablation:
    def __init__(self, search: "Search", candidates: Sequence[Candidate]) -> None:
        self._search, self._candidates, self._needs = search, candidates, prerequisites(candidates)
        self.kept = set(search.best)
        self.needless: dict[int, Verdict] = {}
        self._replacements = {n for n, each in enumerate(candidates) if each.edit.op == "replace"}

    @property
    def episodes(self) -> int:
        """About how many it will play."""
        return (
            TYPICAL_EPISODES * len(self.kept) if len(self.kept) > 1 and self.kept & self._replacements else 0
        )

    async def run(self, experience: Experience) -> None:
        """Rules go first, so that of two edits that do the same, the replacement stays."""
        if not self._replacements:
            return
        with suppress(BudgetExhausted):
            for edit in sorted(self.kept - self._replacements):
                if self._candidates[edit].entry:
                    await self._try_without(edit, experience)
            for edit in sorted(self.kept & self._replacements, key=lambda n: self._search.credit(n).total()):
                await self._try_without(edit, experience)

    async def _try_without(self, edit: int, experience: Experience) -> None:
        others = self.kept - {edit}
        if any(edit in self._needs[other] for other in others):
            return
        options = [others] if others and self.kept & self._replacements else []
        if edit not in self._replacements:
            options += [others | {other} for other in self._alternatives(edit, others)[:1]]
        for option in options:
            if episodes := await self._episodes_to_match(option, edit, experience):
                self.kept = option
                self.needless[edit] = Verdict(finding="no gain", episodes=episodes, wins=0, losses=0)
                return

    def _alternatives(self, rule: int, others: set[int]) -> list[int]:
        """Replacements that were written for the rule's failures and did no harm, the likeliest first."""
        search, failures = self._search, set(self._candidates[rule].written_for)
        alternatives = [
            edit
            for edit in sorted(self._replacements - others)
            if failures.intersection(self._candidates[edit].written_for)
            if (verdict := search.verdict_on(edit, kept=False)).episodes and not verdict.losses
            if search.allows(others | {edit})
        ]
        return sorted(alternatives, key=lambda edit: -(search.credit(edit) & search.credit(rule)).total())

    async def _episodes_to_match(self, edits: set[int], left_out: int, experience: Experience) -> int | None:
        """How many showed that these do as well on the tasks of the one left out; None if they did not."""
        search, runner = self._search, experience.runner
        credit, policy = search.credit(left_out).most_common(MAX_EPISODES), search.policy_with(edits)
        tasks = {task.id: task for task in (*experience.train, *experience.val)}
        own = islice(cycle(tasks[id] for id, share in credit if share >= credit[0][1] / 2), MAX_EPISODES)
        jobs, balance = [Job(task, policy, 2 * FIRST_SAMPLE + n) for n, task in enumerate(own)], 0.0
        for start in range(0, len(jobs), 2):
            pair = jobs[start : start + 2]
            is_affordable = experience.budget.episodes_left(policy) >= len(pair) + FEWEST_COMPARED
            if balance <= NEEDED_AT or not (is_affordable or all(map(runner.has_run, pair))):
                break
            rewards = await runner.rewards(pair, trusted=search.baseline)
            balance += sum(map(search.relative_reward, (job.task.id for job in pair), rewards))
            if balance >= NEEDLESS_AT:
                return start + 2
        return None
