"""How an agent's episodes stand to the limits in `constraints`."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from clawloop.config.constraints import COSTS, Limit
from clawloop.core.messages import counted, one_line
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.data.splits import clusters_of
from clawloop.measure.intervals import Interval, mean_interval, paired_interval
from clawloop.measure.scores import EpisodeSummary, Measurement
from clawloop.runs.result import ConstraintScore, Gain

SAME = 1e-9
MAX_LISTED = 20


def value_of(metric: str, episode: EpisodeSummary) -> float | None:
    """Return the episode's metric, or None if it errored or does not report it."""
    value = getattr(episode.cost, metric) if metric in COSTS else episode.metrics.get(metric)
    return value if episode.reward is not None and isinstance(value, int | float) else None


def unreported(metric: str, episodes: Sequence[EpisodeSummary]) -> str:
    """Return the problem with a metric that none of these episodes reports, with those that they do."""
    names = {name for each in episodes for name in each.metrics if value_of(name, each) is not None}
    listed = ", ".join([*(one_line(name, 40) for name in sorted(names)[:MAX_LISTED]), *COSTS])
    return f"none of {counted(len(episodes), 'episode')} reports {metric!r}; the metrics are {listed}"


class Case(NamedTuple):
    """An agent's episodes on one task, and the baseline's."""

    task: Task
    own: Sequence[EpisodeSummary]
    baseline: Sequence[EpisodeSummary] = ()


class Reading(NamedTuple):
    task: Task
    value: float
    baseline: float


class Readings:
    """A limit's metric in each case that reports it. A failure to report never helps the limit to hold.

    An error counts as the worst value, and one of the baseline's as the best. So does an episode that earns
    nothing and lacks the metric, as a crash does, on a task that is known to report it.
    """

    def __init__(self, limit: Limit, cases: Iterable[Case], *, all_report: bool = False) -> None:
        self.limit, cases = limit, list(cases)
        seen = [value for case in cases for value in self._values([*case.own, *case.baseline])]
        usual = [0.0, 1.0] if limit.metric not in COSTS and all(0 <= each <= 1 for each in seen) else []
        self.range = min([*seen, *usual], default=0.0), max([*seen, *usual], default=0.0)
        worst, best = self.range[:: limit.sign]
        self.each: list[Reading] = []
        for task, own, baseline in cases:
            both, before = [*own, *baseline], self._values(baseline)
            if not (all_report or self._values(both) or all(each.reward is None for each in both)):
                continue
            failed = (e for e in own if value_of(limit.metric, e) is None and (e.reward or 0) <= 0)
            after = [*self._values(own), *(worst for _ in failed)]
            has_baseline = before or any(each.reward is None for each in baseline)
            if after and (has_baseline or not limit.is_relative):
                self.each.append(Reading(task, fmean(after), fmean(before or [best])))

    @property
    def margins(self) -> list[float]:
        """How far each value is on the safe side of the limit."""
        return [self.limit.sign * (each.value - self.limit.given(each.baseline)) for each in self.each]

    @property
    def holds(self) -> bool:
        return bool(self.each) and fmean(self.margins) >= -SAME

    def margin(self, clusters: Iterable[Sequence[int]]) -> Interval:
        """Return the mean margin with its interval. `clusters` are positions in `each`."""
        limit, margins = self.limit, self.margins
        grouped_margins = [[margins[n] for n in cluster] for cluster in clusters]
        if limit.is_relative:
            return paired_interval(grouped_margins, scale=self.range[1] - self.range[0])
        lowest, highest = sorted(limit.sign * (end - limit.given(0)) for end in self.range)
        return mean_interval(grouped_margins, lowest, highest)

    def _values(self, episodes: Iterable[EpisodeSummary]) -> list[float]:
        return [value for each in episodes if (value := value_of(self.limit.metric, each)) is not None]


def score_limit(limit: Limit, agent: Measurement, baseline: Measurement | None = None) -> ConstraintScore:
    """Return the metric's mean, which no error is in, and a verdict that counts errors against the agent."""
    score = ConstraintScore(metric=limit.metric, side=limit.side, bound=limit.bound)
    own, before = (
        grouped((e.task_id, e) for e in each.episodes) if each else {} for each in (agent, baseline)
    )
    cases = [Case(task, own[task.id], before.get(task.id, [])) for task in agent.tasks if task.id in own]
    at_worst = Readings(limit, cases)
    scored = Readings(limit, (Case(task, *map(_scored, both)) for task, *both in cases if _scored(both[0])))
    values = _means(limit.metric, own)
    if not values:
        score.problem = unreported(limit.metric, agent.episodes)
        return score
    tasks = [task for task in agent.tasks if task.id in values]
    clusters = [[values[task.id] for task in cluster] for cluster in clusters_of(tasks)]
    score.n, (score.mean, score.low, score.high) = len(values), mean_interval(clusters, *at_worst.range)
    if earlier := _means(limit.metric, before):
        score.baseline = fmean(earlier.values())
    if not scored.each:
        score.problem = "the baseline reports it on none of these tasks"
        return score
    position = {each.task.id: n for n, each in enumerate(scored.each)}
    groups = clusters_of([each.task for each in scored.each])
    score.margin = Gain(**scored.margin([position[task.id] for task in group] for group in groups)._asdict())
    score.holds = scored.holds and at_worst.holds
    if scored.holds and not at_worst.holds:
        score.problem = "episodes that errored could hide a breach; fix the errors"
    return score


def _scored(episodes: Sequence[EpisodeSummary]) -> list[EpisodeSummary]:
    return [each for each in episodes if each.reward is not None]


def _means(metric: str, by_task: dict[str, list[EpisodeSummary]]) -> dict[str, float]:
    values = {id: [v for e in each if (v := value_of(metric, e)) is not None] for id, each in by_task.items()}
    return {id: fmean(each) for id, each in values.items() if each}


def failure_of(scores: Iterable[ConstraintScore]) -> str | None:
    """Return why these fail a check for CI, or None if none does."""
    return "; and ".join(f"the limit {each}" for each in scores if not each.holds) or None
