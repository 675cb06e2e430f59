"""Comparing two agents on the same tasks: which is better, and whether a drop is too large."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Literal

from pydantic import Field

from clawloop.core.episode import Usage
from clawloop.core.messages import counted, shorten, text_of
from clawloop.core.task import FULL_REWARD, Task
from clawloop.measure.intervals import paired_interval
from clawloop.measure.scores import Measurement
from clawloop.runs.result import FORMAT, ConstraintScore, Gain, Score, Status, Stored


class Latency(Stored):
    """Seconds for a whole episode, with its retries, tools and grading."""

    median: float
    p95: float


class Side(Score):
    """One agent's score on the tasks that both have a reward for, and the usage of all its episodes."""

    name: str
    usage: Usage = Usage()
    latency: Latency | None = None


class Flip(Stored):
    """A task on which the rewards differ."""

    task_id: str
    input: str
    """The task's input, shortened."""
    a: float
    b: float


class DropCheck(Stored):
    """The outcome of `max_drop`."""

    max_drop: float
    passed: bool
    gain: Gain
    """The gain that was checked: in it, an error of B has the lowest reward, and one of A the highest."""
    conclusive: bool
    """Whether the whole interval is on one side of the limit."""
    tasks_needed: int | None = None
    """About how many tasks like these would make it conclusive. None if it is, or if no number would."""


class Comparison(Stored):
    format: int = FORMAT
    status: Status = "completed"
    message: str | None = None
    dry_run: bool = False
    a: Side | None = None
    b: Side | None = None
    gain: Gain | None = None
    """B less A."""
    verdict: Literal["better", "worse", "unclear"] | None = None
    """Whether B is better or worse. Neither side wins if its lead could come from its errors."""
    check: DropCheck | None = None
    constraints: list[ConstraintScore] = Field(default_factory=list)
    """Each limit of either side's config, for B. A is the baseline."""
    flipped: list[Flip] = Field(default_factory=list)
    """The tasks whose rewards differ, with B's largest losses first."""
    notes: list[str] = Field(default_factory=list)
    """What was left out, and what else to know before trusting the gain."""
    usage: Usage = Usage()
    """What this comparison paid for."""
    page: str | None = None


MAX_TASKS_NEEDED = 100_000

_SAME = 1e-9
_INPUT_CHARS = 200


def side_of(name: str, own: Measurement, other: Measurement) -> Side:
    paired = other.rewards
    score = own.on([task for task in own.tasks if task.id in paired]).score
    score.errors = sum(each.reward is None for each in own.episodes)
    seconds = sorted(each.seconds for each in own.episodes if each.reward is not None)
    latency = Latency(median=median(seconds), p95=seconds[math.ceil(0.95 * len(seconds)) - 1])
    return Side(
        **dict(score), name=name, usage=sum((p.usage for p in own.episodes), Usage()), latency=latency
    )


def flips(a: Measurement, b: Measurement) -> list[Flip]:
    before, after = a.rewards, b.rewards
    moved = [
        Flip(task_id=task.id, input=shorten(input_text(task), _INPUT_CHARS), a=old, b=new)
        for task in a.tasks
        if (old := before.get(task.id)) is not None and abs((new := after.get(task.id, old)) - old) > _SAME
    ]
    return sorted(moved, key=lambda flip: flip.b - flip.a)


def input_text(task: Task) -> str:
    match task.input:
        case str(text):
            return text
        case [*_, {"role": _} as message]:
            return text_of(dict(message))
    return json.dumps(task.input, ensure_ascii=False, default=str)


def extra_errors(own: Measurement, other: Measurement) -> Counter[str]:
    """Return, by task, how many more of its episodes errored than of the other's."""
    ours, theirs = (Counter(p.task_id for p in each.episodes if p.reward is None) for each in (own, other))
    return ours - theirs


def with_errors_as_losses(own: Measurement, other: Measurement) -> Measurement:
    """Return it with the lowest reward, at most 0, for its extra errors. For decisions, never a score."""
    lowest, _ = reward_range(own, other)
    extra, episodes = extra_errors(own, other), []
    for each in own.episodes:
        is_extra = each.reward is None and extra[each.task_id] > 0
        extra[each.task_id] -= is_extra
        episodes.append(each._replace(reward=lowest) if is_extra else each)
    return replace(own, episodes=episodes)


def with_errors_as(measurement: Measurement, reward: float) -> Measurement:
    """Return it with that reward for each error. This is for checks, never for a score."""
    episodes = [
        each._replace(reward=reward) if each.reward is None else each for each in measurement.episodes
    ]
    return replace(measurement, episodes=episodes)


def reward_range(*measurements: Measurement) -> tuple[float, float]:
    """Return 0 and 1, or the lowest and the highest reward where those are beyond them."""
    rewards = [each.reward or 0.0 for measurement in measurements for each in measurement.episodes]
    return min(0.0, *rewards), max(FULL_REWARD, *rewards)


def verdict_on(a: Measurement, b: Measurement) -> Literal["better", "worse", "unclear"]:
    def leads(own: Measurement, other: Measurement) -> bool:
        gains = own.gain_over(other), with_errors_as_losses(own, other).gain_over(other)
        return all(gain and gain.low > 0 for gain in gains)

    return "better" if leads(b, a) else "worse" if leads(a, b) else "unclear"


def error_note(name: str, own: Measurement, other: Measurement) -> str | None:
    if not (extra := extra_errors(own, other)):
        return None
    gain = with_errors_as_losses(own, other).gain_over(other)
    assert gain
    return (
        f"Only {name} errored on {counted(len(extra), 'task')}. Errors are in no score; counted as {name}'s "
        f"losses, they make the gain {gain.mean if name == 'B' else -gain.mean:+z.3f}."
    )


def check_drop(a: Measurement, b: Measurement, max_drop: float) -> DropCheck:
    """Check the gain, with every error counted against B. The interval says how far to trust that."""
    lowest, highest = reward_range(a, b)
    clusters = with_errors_as(b, lowest).differences_from(with_errors_as(a, highest))
    gain = Gain(**paired_interval(clusters)._asdict())
    conclusive = _is_conclusive(clusters, max_drop)
    return DropCheck(
        max_drop=max_drop,
        passed=gain.mean >= -max_drop - _SAME,
        gain=gain,
        conclusive=conclusive,
        tasks_needed=None if conclusive else _tasks_needed(clusters, max_drop),
    )


def _is_conclusive(clusters: Sequence[Sequence[float]], max_drop: float) -> bool:
    interval = paired_interval(clusters)
    return not interval.low < -max_drop <= interval.high


def _tasks_needed(clusters: list[list[float]], max_drop: float) -> int | None:
    """Return the tasks needed, by repeating the differences until their interval clears the limit."""
    tasks, times = sum(map(len, clusters)), 2
    while tasks * times <= MAX_TASKS_NEEDED:
        if _is_conclusive(clusters * times, max_drop):
            return tasks * times
        times = math.ceil(times * 1.2)
    return None
