"""Choosing a round: trials while much is in doubt, and otherwise a reflection, or practice to feed one."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

from clawloop.config.train import AgentConfig
from clawloop.core.digest import seed_from
from clawloop.learn.comparison import CLEAR_ODDS
from clawloop.learn.experience import Experience
from clawloop.learn.rules import race, schedule
from clawloop.learn.rules.briefing import failures_per_reflection
from clawloop.learn.rules.candidates import bits
from clawloop.learn.rules.memory import Observation, PlaybookMemory, Round, Step
from clawloop.learn.rules.pool import TaskPool

if TYPE_CHECKING:  # numpy is imported once learning starts
    from clawloop.learn.rules.evidence import Evidence

CANDIDATES, TASKS_PER_CANDIDATE, MAX_OBSERVATIONS = (40, 100), 10, 2500
"""Past these, the edits are settled and the model starts afresh, so that a round's work is bounded.

Few tasks cannot tell many edits apart, since those that do the same hide each other's effect.
"""
MAX_TIMES_SHOWN, FEWEST_TO_TEST = 6, 8
MAX_RUNS, MAX_REPEATS = 24, 2
"""The most episodes of one task, and of one task with the same edits."""
ENOUGH_FAILURES = 24
"""While this many wait for the reflector, more practice would be wasted."""
QUIET_EPISODES = 150
"""Practice ends after this many have turned up no new failure."""


class Planner:
    """Plans from one fit. `busy` is a round whose results that fit lacks, so its tasks are left out."""

    def __init__(
        self,
        config: AgentConfig,
        memory: PlaybookMemory,
        experience: Experience,
        pool: TaskPool,
        evidence: "Evidence",
        busy: Round | None = None,
    ) -> None:
        self._config, self._memory, self._pool, self._evidence = config, memory, pool, evidence
        self._experience, self._busy = experience, busy or Round(active=0)
        self._runs = Counter(each.task_id for each in memory.observations)
        self._repeats = Counter((each.task_id, each.edits, each.weights) for each in memory.observations)
        self._spare = self._spare_episodes()
        self._horizon = max(
            min(memory.episodes + self._spare, MAX_RUNS * len(pool.tasks), schedule.HORIZON),
            memory.episodes,
            1,
        )
        self._size = schedule.round_size(self._horizon, experience.runner.engine.max_concurrency)
        self._room = self._spare - self._held_for_race()
        most = min(max(CANDIDATES[0], len(pool.tasks) // TASKS_PER_CANDIDATE), CANDIDATES[1])
        self._is_full = len(memory.candidates) >= most or len(memory.observations) >= MAX_OBSERVATIONS

    @property
    def has_work(self) -> bool:
        """Whether another round would be worth its calls, if the budget had them."""
        return bool(self._round(schedule.SMALLEST_ROUND, may_explore=True, begins_step=True))

    @property
    def is_ending(self) -> bool:
        is_last_step = self._memory.steps + 1 >= self._experience.max_iterations
        return is_last_step or self._is_late or not self.has_work

    @property
    def race_episodes(self) -> int:
        """The episodes that a race of whole playbooks gets if learning ends now."""
        most = self._memory.episodes * race.SHARE_IF_STUCK / (1 - race.SHARE_IF_STUCK)
        episodes = int(min(self._spare, most, self._config.gate.max_episodes // 2))
        return episodes if episodes >= race.FEWEST_EPISODES and self._is_worth_a_race else 0

    def next_step(self) -> tuple[Step, Round | None]:
        experience = self._experience
        size = schedule.step_size(
            room=self._room,
            steps_left=max(1, experience.max_iterations - self._memory.steps),
            round=self._size,
            n_tasks=len(self._pool.tasks),
            practice=experience.episodes_per_step if experience.is_step_size_fixed else None,
        )
        step, planned = Step(self._memory.episodes, size), None
        if experience.is_step_size_fixed and self._memory.may_reflect and not self._is_late:
            practice = self._practice(set(), int(min(experience.episodes_per_step, self._room)))
            planned = Round(active=bits(self._evidence.active), episodes=practice) if practice else None
        return step, planned or self.next_round(step)

    def next_round(self, step: Step | None = None) -> Round | None:
        start, length = step or self._memory.step or Step(0, 0)
        left = start + length - self._memory.episodes
        most = min(self._size, max(schedule.LARGE_ROUND // 2, self._memory.episodes))  # little is known yet
        size = int(min(most, max(schedule.SMALLEST_ROUND, length // 4), left, self._room + 1e-6))
        # Where the number of steps is given, any may be the last, so each leaves room to test its own edits.
        is_late = self._is_late or (math.isfinite(self._experience.max_iterations) and left < length / 3)
        return self._round(size, may_explore=not is_late, begins_step=bool(step)) if size > 0 else None

    @property
    def _is_late(self) -> bool:
        return self._room <= max(
            schedule.LATE * self._horizon, FEWEST_TO_TEST * (1 + bool(self._evidence.kept))
        )

    def _round(self, size: int, *, may_explore: bool, begins_step: bool) -> Round | None:
        memory, evidence = self._memory, self._evidence
        is_exploring = may_explore and memory.may_reflect
        least = schedule.least_worth(self._horizon, is_exploring=is_exploring)
        is_all_well = not any(evidence.failures) and len(self._runs) == len(self._pool.tasks)
        wanted = chain(
            evidence.checks(is_thorough=not memory.may_reflect),
            evidence.controls() if memory.is_stalled else (),
            evidence.trials(least, seed_from(self._config.seed, "trials", memory.rounds)),
            evidence.checks(is_thorough=True) if is_all_well or not is_exploring else (),
        )
        is_free = begins_step or not self._experience.is_step_size_fixed  # else practice opens the step
        practice = max(2, round(schedule.LEAST_PRACTICE * size)) * (is_exploring and is_free)
        taken = {each.task_id for each in self._busy.episodes}
        episodes = [*islice(self._episodes(wanted, taken), max(1, size - practice))]
        has_few_trials, groups = len(episodes) < size / 2, []
        if self._is_full and is_exploring and has_few_trials:
            return Round(active=bits(evidence.active), settles=True)
        if is_exploring:
            new = sum(id not in memory.times_shown for id in evidence.failures[0])
            count = size - len(episodes) if new < ENOUGH_FAILURES else min(practice, size - len(episodes))
            episodes += self._practice(taken, count, only_outdated=not is_free)
        has_news = begins_step or memory.episodes > memory.episodes_at_last_reflection
        if is_exploring and has_news and not (self._is_full or self._busy.groups):
            has_waited = has_few_trials and memory.episodes - memory.episodes_at_last_reflection >= 2 * size
            groups = self._groups(size, is_pressing=has_waited or not episodes)
        if groups and size < schedule.LARGE_ROUND // 2:
            episodes = []  # they could not test what the reflector writes, and each of so few counts
        promise = min(1.0, evidence.open_share + 0.02) ** 0.3
        planned = Round(active=bits(evidence.active), episodes=episodes, groups=groups, promise=promise)
        return planned if episodes or groups else None

    def _practice(self, taken: set[str], count: int, *, only_outdated: bool = False) -> list[Observation]:
        """Return episodes with the active edits: first on outdated failures, then on the least run tasks."""
        memory, active = self._memory, bits(self._evidence.active)
        if memory.episodes - memory.episodes_at_last_failure >= QUIET_EPISODES:
            return []
        tasks = deque(() if only_outdated else self._pool.tasks)
        tasks.rotate(-memory.settled_episodes)
        outdated = (id for id in self._evidence.failures[1] if id not in memory.times_shown)
        wanted = (
            Observation(id, active, is_practice=True)
            for id in chain(outdated, sorted(tasks, key=self._runs.__getitem__))
        )
        return [*islice(self._episodes(wanted, taken), count)]

    def _groups(self, round_size: int, *, is_pressing: bool) -> list[dict[str, Observation | None]]:
        """Return the failures for each reflection. Unless it is pressing, they wait until several are new."""
        shown, size = self._memory.times_shown, failures_per_reflection(self._config.playbook)
        failures = [
            each for each in self._evidence.failures[0].items() if shown.get(each[0], 0) < MAX_TIMES_SHOWN
        ]
        if not failures or not (is_pressing or sum(id not in shown for id, _ in failures) >= 0.4 * size):
            return []
        # Reflections that run at once cannot see each other, so there are several only once causes are many.
        entries = len(self._evidence.base.playbook.entries) + len(self._evidence.active)
        count = max(1, min(len(failures) // size, round_size // 16, 1 + entries // 8))
        return [dict(failures[n * size : (n + 1) * size]) for n in range(count)]

    def _episodes(self, wanted: Iterable[Observation], taken: set[str]) -> Iterator[Observation]:
        """Yield those that are still worth running, one for each task."""
        for each in wanted:
            repeats = self._repeats[each.task_id, each.edits, self._evidence.base.weights]
            if each.task_id not in taken and self._runs[each.task_id] < MAX_RUNS and repeats < MAX_REPEATS:
                taken.add(each.task_id)
                yield each._replace(sample=repeats)

    def _spare_episodes(self) -> float:
        """Return the episodes that are left, less the last comparison's if the gain is still in doubt."""
        experience, memory, most = self._experience, self._memory, self._config.gate.max_episodes
        left = experience.budget.episodes_left(self._evidence.policy_with(self._evidence.active))
        if self._evidence.odds_of_a_gain < CLEAR_ODDS and math.isfinite(left):
            left -= min(max(schedule.FEWEST_COMPARED, (memory.episodes + left) // 16), most)
        return min(left, experience.max_episodes - memory.episodes)

    def _held_for_race(self) -> float:
        evidence, repeats = self._evidence, self._memory.reflector.nothing_new_in_a_row
        is_stuck = repeats > 1 or (
            repeats == 1 and not all(map(evidence.is_proven, evidence.kept_or_repeated))
        )
        share = self._horizon * (race.SHARE_IF_STUCK if is_stuck else race.SHARE)
        is_held = min(share, self._spare) >= race.FEWEST_EPISODES and self._is_worth_a_race
        return min(share, self._config.gate.max_episodes // 2) if is_held else 0

    @cached_property
    def _is_worth_a_race(self) -> bool:
        """Whether the playbook is long, or has several rules and the agent still fails often."""
        evidence = self._evidence
        practice = [each for each in self._memory.observations if each.is_practice and each.edits][-50:]
        failed = sum(1 - evidence.scale.share(each) for each in practice)
        rules = len(evidence.policy_with(evidence.kept).playbook.rules)
        return rules >= race.LONG or (
            len(evidence.kept_or_plausible) >= race.FEWEST_RULES and failed > race.FAILING * len(practice)
        )
