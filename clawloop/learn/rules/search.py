"""Tasks, edits and episodes as the evidence model's arrays, and its answers as jobs and verdicts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from statistics import fmean

import numpy as np

from clawloop.agent.playbook import Playbook
from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.core.digest import seed_from
from clawloop.core.stats import grouped
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.comparison import Finding, Verdict
from clawloop.learn.rules.arrays import Array, positions
from clawloop.learn.rules.candidates import Candidate, fits, playbook_with, prerequisites
from clawloop.learn.rules.design import Designer, Trial
from clawloop.learn.rules.evidence import EditFeatures, Evidence
from clawloop.learn.rules.explanations import TaskHistory
from clawloop.learn.rules.forecast import Forecast, best_forecast
from clawloop.learn.rules.memory import Observation
from clawloop.learn.rules.relevance import Relevance
from clawloop.rollout.engine import Job

COST_OF_A_RULE, TOKENS_OF_A_RULE = 0.002, 15
"""What an entry must add to the reward to earn its place. A longer one must add more, by the square root."""
OPEN_BELOW = 0.6
"""A task is open to reflection while its expected reward is under this share of the way to success."""
MAX_PLAYS = 24
MIN_ERRORS = 0.5
"""An edit is handed back only if its expected gain is this many of its standard errors."""
MARGIN = 1.96 * 2.25
"""The model is surer of an edit's effect than it should be, so its interval is widened, by simulation."""

PlannedEpisode = tuple[Job, Observation]


class TaskPool:
    """The tasks that a learner plays, and what their words say of each edit."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.index = {task.id: position for position, task in enumerate(tasks)}
        self._relevance = Relevance(tasks)
        self.similarity_NN = self._relevance.similarity_NN
        self._rows: dict[tuple[str, ...], tuple[Array, Array]] = {}

    def features(self, candidates: Sequence[Candidate]) -> EditFeatures:
        rows = np.zeros((2, len(candidates), len(self.tasks)), np.float32)
        replaces_EE = np.zeros((len(candidates),) * 2, np.float32)
        for position, (candidate, needed) in enumerate(
            zip(candidates, prerequisites(candidates), strict=True)
        ):
            if (key := (candidate.subject, *candidate.written_for)) not in self._rows:
                shown = [self.index[id] for id in candidate.written_for if id in self.index]
                self._rows[key] = self._relevance.affinity(key[0]), self._relevance.sources(key[0], shown)
            rows[:, position] = self._rows[key]
            replaces_EE[position, [*needed]] = 1
        return EditFeatures(rows[0], rows[1], replaces_EE)


class Search:
    """Where learning stands after the episodes so far. Make a new one when there are more."""

    def __init__(
        self,
        pool: TaskPool,
        baseline: Policy,
        candidates: Sequence[Candidate],
        observations: Sequence[Observation],
        config: AgentConfig,
        min_errors: float = 0.0,
    ) -> None:
        self._pool, self._config, self.baseline = pool, config, baseline
        self._candidates, self._observations = list(candidates), observations
        self._needs = prerequisites(candidates)
        self._repeats = Counter((each.task_id, each.policy) for each in self._observations)
        self._seed = config.seed, len(observations), len(candidates)
        self.plays_N = np.bincount(self._rows_of(self._observations), minlength=len(pool.tasks))
        self._lowest, self._span = _range_of(self._observations)
        self._evidence = Evidence(self._histories(), pool.features(candidates), pool.similarity_NN)
        tokens_E = np.array([candidate.added_tokens for candidate in candidates], float)
        self._cost_E = COST_OF_A_RULE * np.sign(tokens_E) * np.sqrt(abs(tokens_E) / TOKENS_OF_A_RULE)
        self._forecast = best_forecast(self._evidence, self._cost_E, self._fitting, min_errors)
        self.best = positions(self._forecast.on_E)
        self.policy = self.policy_with(self.best)

    @cached_property
    def undecided(self) -> tuple[int, ...]:
        return positions(self._designer("undecided").active_E & ~self._forecast.on_E)

    @property
    def expected_gain(self) -> float:
        """Of the best playbook, on the tasks that were played."""
        forecast = self._forecast
        return float((forecast.reward_N - forecast.base_N)[self._evidence.played].mean() * self._span)

    @property
    def odds_of_a_gain(self) -> float:
        """For the last comparison. The best of many edits is overestimated, so the odds are shrunk."""
        forecast = self._forecast
        if (self._cost_E[forecast.on_E] < 0).all():  # a shorter playbook need only be no worse
            return 4.0
        doubt = math.prod(1 - forecast.carries_over_E[forecast.on_E].clip(0, 1 - 1e-6).astype(float))
        by_chance = 2 * self._evidence.scenario.levels[0]
        return math.exp(min(3.0, -0.25 * math.log(doubt + 1e-30)) - 2.1 - by_chance)

    def policy_with(self, edits: Iterable[int]) -> Policy:
        return replace(self.baseline, playbook=self._playbook(edits) or Playbook())

    def without_doubtful(self) -> "Search":
        """For the end. While learning, a doubtful edit stays in force, since that is how it gets tested."""
        return Search(
            self._pool, self.baseline, self._candidates, self._observations, self._config, MIN_ERRORS
        )

    def keeping(self, edits: set[int]) -> "Search":
        """With these as the best, and the credit of the other best ones passed on to them."""
        gone, kept = (sum(1 << edit for edit in each) for each in (set(self.best) - edits, edits))
        observations = [
            each._replace(edits=each.edits & ~gone)
            for each in self._observations
            if not each.edits & gone or each.edits & kept == kept
        ]
        search = Search(self._pool, self.baseline, self._candidates, observations, self._config)
        search.best, search.policy = tuple(sorted(edits)), self.policy_with(edits)
        search._forecast = Forecast(search._evidence, np.isin(np.arange(len(self._candidates)), search.best))
        return search

    def allows(self, edits: Iterable[int]) -> bool:
        return fits(self._playbook(edits), self._config.playbook)

    def credit(self, edit: int) -> Counter[str]:
        """For each task that was played, the hundredths of reward that the edit is expected to add."""
        effect_N, tasks = self._forecast.effect_EN[edit], self._pool.tasks
        return +Counter({tasks[n].id: round(100 * effect_N[n]) for n in positions(self.plays_N > 0)})

    def relative_reward(self, task_id: str, reward: float | None) -> float:
        """From -1 for the worst reward that the task has had, to 1 for its best."""
        scaled = [self._scaled(each) for each in self._readable() if each.task_id == task_id]
        low, high = (min(scaled), max(scaled)) if len(set(scaled)) > 1 else (0.0, 1.0)
        share = (self._scaled(Observation(task_id, 0, reward)) - low) / (high - low)
        return min(1.0, max(-1.0, 2 * share - 1))

    def practice(self, count: int, max_plays: float) -> list[PlannedEpisode]:
        """The tasks that have been played least, in a random order."""
        designer, jitter = self._designer("practice"), self._rng("order").random(len(self.plays_N))
        order = [
            task for task in np.argsort(self.plays_N + jitter).tolist() if self.plays_N[task] < max_plays
        ]
        count = count if math.isinf(max_plays) else min(count, len(order))
        return self._jobs(designer.practice(order[n % len(order)]) for n in range(count))

    def trials(self, count: int) -> list[PlannedEpisode]:
        errors = [each for each in self._observations if each.reward is None and not each.is_loss]
        always_errors_N = np.bincount(self._rows_of(errors), minlength=len(self.plays_N)) == self.plays_N
        playable_N = (self.plays_N < MAX_PLAYS) & ~(always_errors_N & (self.plays_N > 0))
        return self._jobs(self._designer("trials").trials(count, playable_N))

    @cached_property
    def open_failures(self) -> dict[str, tuple[float, Observation | None]]:
        """Tasks that no promising edit is expected to mend: a rank, lowest first, and a failure to show."""
        forecast, levels = self._forecast, self._evidence.scenario.levels
        is_promising_E = (forecast.carries_over_E > 0.5) & (forecast.gain_E > self._cost_E)
        expected_N = forecast.rewards(forecast.on_E | is_promising_E)
        bar = levels[0] + OPEN_BELOW * (levels[-1] - levels[0]) + 0.15 * self._evidence.is_graded
        if self._lowest >= 0 and self._lowest + self._span < 0.95 * FULL_REWARD:
            bar = math.inf  # even the best so far fall short
        best, weight_EN = sum(1 << edit for edit in self.best), abs(forecast.effect_EN)
        found: dict[str, tuple[float, Observation | None]] = {
            self._pool.tasks[task].id: (0.0, None) for task in positions(self.plays_N == 0)
        }
        for each in self._readable():
            if expected_N[task := self._pool.index[each.task_id]] < bar and not self._is_success(each):
                # The episode that was played most as the best playbook would play it.
                rank = expected_N[task] + 0.5 * weight_EN[[*_bits(each.edits ^ best)], task].sum()
                if rank <= found.get(each.task_id, (math.inf,))[0]:
                    found[each.task_id] = float(rank), each
        return found

    def successes_near(self, task_ids: Sequence[str]) -> list[Observation]:
        """The latest success on each other task, those most like these tasks first."""
        likeness_N = self._pool.similarity_NN[[self._pool.index[id] for id in task_ids]].max(0)
        latest = {each.task_id: each for each in self._readable() if self._is_success(each)}
        others = [each for id, each in latest.items() if id not in task_ids]
        return sorted(others, key=lambda each: -likeness_N[self._pool.index[each.task_id]])

    def comparison_tasks(self) -> list[Task]:
        """For the last comparison: those that the playbook should mend, though not written for them."""
        forecast, evidence = self._forecast, self._evidence
        is_source_N = (evidence.is_source_EN * forecast.mends_EN)[forecast.on_E].sum(0).clip(0, 1)
        promise_N = (forecast.reward_N - forecast.base_N) * (1 - is_source_N)
        # At temperature 0 the baseline would only repeat the failure for which the task was chosen.
        promise_N[self._rows_of(each for each in self._observations if not each.edits)] -= 0.3
        jitter_N = self._rng("comparison").random(len(promise_N))
        by_promise = np.argsort(-promise_N - 0.05 * jitter_N).tolist()
        shuffled = np.argsort(jitter_N).tolist()
        # Every fourth is drawn at random, to show what the playbook breaks.
        mixed = (n for turn, n in enumerate(shuffled) for n in (*by_promise[3 * turn : 3 * turn + 3], n))
        examples = {example.task_id for example in self.policy.playbook.examples}
        tasks = (self._pool.tasks[n] for n in dict.fromkeys(mixed))
        return [task for task in tasks if task.id not in examples]

    def verdict_on(self, edit: int, *, kept: bool) -> Verdict:
        forecast = self._forecast
        gain, margin = float(forecast.gain_E[edit]), MARGIN * float(forecast.error_E[edit])
        is_seen_N, effect_N = self._evidence.tried_EN[edit], forecast.effect_EN[edit]
        mended, broke = (
            [self._pool.tasks[task].id for task in positions(is_seen_N & (chance_N > 0.5) & (change_N > 0.1))]
            for chance_N, change_N in (
                (forecast.mends_EN[edit], effect_N),
                (forecast.breaks_EN[edit], -effect_N),
            )
        )
        finding: Finding = "unproven" if gain > self._cost_E[edit] else "no gain"
        if kept or gain + margin < 0:
            finding = "better" if kept else "worse"
        return Verdict(
            finding=finding,
            episodes=sum(each.edits >> edit & 1 for each in self._observations),
            wins=len(mended),
            losses=len(broke),
            gain=gain * self._span,
            low=(gain - margin) * self._span,
            high=(gain + margin) * self._span,
            mended=mended,
            broke=broke,
        )

    def _histories(self) -> dict[int, TaskHistory]:
        """Repeats of one task with the same edits count once: at temperature 0 they are no new evidence."""
        scored = [each for each in self._observations if each.reward is not None or each.is_loss]
        repeats = grouped(((each.task_id, each.edits), self._scaled(each)) for each in scored)
        histories: dict[int, TaskHistory] = {}
        for (id, edits), rewards in repeats.items():
            task = self._pool.index[id]
            histories[task] = (*histories.get(task, ()), (_bits(edits), fmean(rewards)))
        return histories or {0: ()}

    def _scaled(self, each: Observation) -> float:
        return 0.0 if each.reward is None else min(1.0, max(0.0, (each.reward - self._lowest) / self._span))

    def _is_success(self, each: Observation) -> bool:
        is_bounded = self._lowest >= 0 and self._lowest + self._span <= FULL_REWARD
        return each.reward == FULL_REWARD if is_bounded else self._scaled(each) == 1

    def _readable(self) -> Iterator[Observation]:
        """An error reaches no reflector, and an episode under earlier weights is out of date."""
        weights = self.baseline.weights
        return (each for each in self._observations if each.reward is not None and each.weights == weights)

    def _jobs(self, trials: Iterable[Trial]) -> list[PlannedEpisode]:
        jobs, repeats = [], self._repeats.copy()
        for row, on_E in trials:
            task = self._pool.tasks[row]
            on_E = on_E.copy()
            on_E[[needed for edit in positions(on_E) for needed in self._needs[edit]]] = True
            on_E &= np.array([each.edit.task_id != task.id for each in self._candidates], bool)
            priority_E = self._forecast.mends_EN[:, row] + ~self._forecast.on_E
            edits = positions(self._fitting(on_E, priority_E))
            policy, bits = self.policy_with(edits), sum(1 << edit for edit in edits)
            sample = repeats[task.id, policy.version]
            repeats[task.id, policy.version] += 1
            played = Observation(task.id, bits, weights=policy.weights, policy=policy.version, sample=sample)
            jobs.append((Job(task, policy, sample), played))
        return jobs

    def _fitting(self, on_E: Array, priority_E: Array) -> Array:
        """Those of the edits that can be in one playbook, taken in order of priority."""
        if fits(self._playbook(offered := positions(on_E)), self._config.playbook):
            return on_E
        taken: set[int] = set()
        for edit in sorted(offered, key=lambda edit: -priority_E[edit]):
            more = taken | {edit} | self._needs[edit]
            if more.issubset(offered) and fits(self._playbook(more), self._config.playbook):
                taken = more
        return np.isin(np.arange(len(on_E)), [*taken])

    def _playbook(self, edits: Iterable[int]) -> Playbook | None:
        return playbook_with(self.baseline.playbook, (self._candidates[edit] for edit in sorted(edits)))

    def _rows_of(self, observations: Iterable[Observation]) -> Array:
        return np.array([self._pool.index[each.task_id] for each in observations], int)

    def _designer(self, purpose: str) -> Designer:
        return Designer(self._forecast, self._cost_E, self._rng(purpose))

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_from(*self._seed, purpose))


@lru_cache(maxsize=8192)
def _bits(number: int) -> tuple[int, ...]:
    return tuple(n for n, bit in enumerate(reversed(f"{number:b}")) if bit == "1")


def _range_of(observations: Iterable[Observation]) -> tuple[float, float]:
    """The lowest reward and the span to the highest, without the 2% at either end where that leaves one."""
    rewards = [each.reward for each in observations if each.reward is not None] or [0.0]
    for ends in ([0.02, 0.98], [0, 1]):
        lowest, highest = np.quantile(rewards, ends, method="nearest").tolist()
        if highest > lowest:
            return lowest, highest - lowest
    return (0.0 if lowest == FULL_REWARD else lowest), FULL_REWARD
