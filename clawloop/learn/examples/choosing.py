"""Choosing on val how many examples to show, and how, in few episodes.

A challenger can gain only where the best agent so far fails. So it runs those tasks first, and the rest
only while it leads: a layout that does not help costs about as many episodes as there were failures.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from clawloop.agent.nearest import Layout, NearestExamples
from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.comparison import paired
from clawloop.learn.examples.gathering import Likeness, fixed_examples
from clawloop.learn.experience import Experience
from clawloop.learn.form.learner import FormLearner
from clawloop.measure.intervals import sign_flip_z
from clawloop.rollout.engine import Job

FIRST = Layout(4)
NEAR_TIES = Layout(4, within=0.02)
"""Held to these examples' labels, a model decides only where the lookup is in doubt."""
FOR_COPYING = (Layout(12), Layout(1), Layout(8, in_one_turn=True))
"""What is tried while the agent does worse than the nearest example's answer would."""
FOR_JUDGING = Layout(16, per_answer=4)
"""What is tried on an agent that does better than that, and so may gain by seeing more answers."""
FOR_IMITATING = Layout(8)
"""What is tried in its place where the answers are not labels."""

INFORMATIVE = 0.1
"""The lead over chance at which neighbours say something of the answer. Otherwise they only teach a form."""
RARE_SHARE = 0.2
FIRST_BATCH, FEW_TASKS, MAX_TASKS = 12, 24, 96
FAIR_CHANCES = 8
"""The failures on which a challenger must show no lead, before it is given up."""
ANY_Z, LIKELY_Z, BETTER_Z, CLEAR_Z = 0.1, 0.9, 1.4, 2.3
PURPOSE = "examples"


class Chooser:
    """Finds the best layout, or none. Stored episodes count as run, so a resumed run decides the same."""

    def __init__(
        self, experience: Experience, policy: Policy, max_episodes: float | None, forms: FormLearner
    ) -> None:
        self.best, self._forms = policy, forms
        self.has_compared = False
        self._experience = experience
        self._max_episodes = math.inf if max_episodes is None else max_episodes
        self._jobs: set[tuple[str, str]] = set()
        self._reward = 0.0
        """The best agent's mean reward, as last seen."""

    @property
    def episodes(self) -> int:
        return len(self._jobs)

    async def choose(self, nearest: NearestExamples, likeness: Likeness, max_tokens: int) -> None:
        start, budget, tried = self.best, self._experience.budget, set()
        is_informative = likeness.agreement - likeness.chance >= INFORMATIVE
        tasks = self._experience.shuffled_val[: MAX_TASKS if is_informative else FEW_TASKS]
        most = min(len(nearest.examples), max_tokens // nearest.with_layout(Layout(1)).tokens)
        for wanted in self._layouts(likeness, _answers_recur(nearest)) if is_informative else [FIRST]:
            if not most or (layout := wanted._replace(k=min(wanted.k, most))) in tried:
                continue
            tried.add(layout)
            is_first, is_near_ties = self.best is start, layout.within is not None
            # Near ties take fewer tokens, so any lead will do.
            z = ANY_Z if is_near_ties else LIKELY_Z if is_informative and is_first else BETTER_Z
            # Where neighbours say nothing, a model copies them wrongly, and they spoil the prefix cache.
            shown = nearest.with_layout(layout) if is_informative else fixed_examples(nearest, layout.k)
            challenger = replace(start, nearest=shown, form=self.best.form)
            try:
                budget.reserve_for(self.best, challenger)
                if is_near_ties:
                    challenger = await self._forms.short_listed(self._experience, challenger)
                if (lead := await self._lead(challenger, tasks, z)) is not None:
                    budget.commit_to(challenger)
                    self.best, self._reward = challenger, self._reward + lead
                    if is_first:  # the best layout under a hold is not the best without
                        self.best = await self._forms.held(self._experience, challenger)
            except BudgetExhausted:
                if budget.ledger.unplanned_stop:
                    raise
            finally:
                budget.reserve_for(self.best)

    def _layouts(self, likeness: Likeness, do_answers_recur: bool) -> Iterator[Layout]:
        """Yield each layout that is worth a try, given how the earlier ones did."""
        start = self.best
        yield start.nearest.layout if start.nearest else FIRST
        are_labels = do_answers_recur or bool(self.best.form and self.best.form.labels)
        if are_labels and (before := self.best) is not start:
            is_worse_than_lookup = self._reward < likeness.agreement
            yield NEAR_TIES
            if is_worse_than_lookup and self.best is not before and self.best.form:
                return
        for layout in FOR_COPYING:
            if self._reward < likeness.agreement and (are_labels or self.best is start):
                yield layout
        if self.best is not start and (self._reward >= likeness.agreement or not are_labels):
            yield FOR_JUDGING if are_labels else FOR_IMITATING

    async def _lead(self, challenger: Policy, tasks: Sequence[Task], enough: float) -> float | None:
        """Return the challenger's mean lead, or None unless its z-score is `enough`."""
        size, lead = int(min(FIRST_BATCH, self._max_episodes / 2)), None
        while size > 0 and (jobs := self._allowed(self.best, tasks[:size])):
            scores = zip(tasks, await self._experience.runner.rewards(jobs), strict=False)
            if not (rewards := [(task, reward) for task, reward in scores if reward is not None]):
                break
            self._reward, top = fmean(r for _, r in rewards), max(FULL_REWARD, *(r for _, r in rewards))
            failed, solved = ([t for t, r in rewards if (r < top) == fails] for fails in (True, False))
            if (differences := await self._differences(challenger, failed, solved, enough)) is None:
                break
            z, self.has_compared = sign_flip_z(differences), True
            lead = sum(differences) / len(rewards) if z >= enough else None
            is_hopeless = z <= 0 and len(failed) >= FAIR_CHANCES
            is_solved = not (failed or self.best.nearest) and 4 * size >= len(tasks)
            if z >= CLEAR_Z or is_hopeless or is_solved or size >= len(tasks):
                break
            size *= 2
        return lead

    async def _differences(
        self, challenger: Policy, failed: list[Task], solved: list[Task], enough: float
    ) -> list[float] | None:
        """Return its lead on each task, until it cannot win. None if the allowance ends first."""
        differences: list[float] = []
        batches = [solved[start : start + FIRST_BATCH] for start in range(0, len(solved), FIRST_BATCH)]
        for batch in [failed, *batches]:
            if (jobs := self._allowed(challenger, batch)) is None:
                return None
            differences += [
                pair.difference for pair in await paired(self._experience.runner, self.best, jobs)
            ]
            if sign_flip_z(differences) < enough:
                break
        return differences

    def _allowed(self, policy: Policy, tasks: Sequence[Task]) -> list[Job] | None:
        """Count the jobs and return them, or None if they are more than the allowance has left."""
        if len(keys := self._jobs | {(policy.version, task.id) for task in tasks}) > self._max_episodes:
            return None
        self._jobs = keys
        return [Job(task, policy, purpose=PURPOSE) for task in tasks]


def _answers_recur(nearest: NearestExamples) -> bool:
    """Whether nearly every answer recurs, so that a neighbour's may be the right one."""
    counts = Counter(each.answer for each in nearest.examples)
    return sum(count == 1 for count in counts.values()) <= RARE_SHARE * len(nearest.examples)
