"""Runs lists of jobs concurrently, each at most once, and stops at an outage."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from operator import attrgetter
from typing import TypeVar

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode, Usage
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import EpisodeFinished, Listener, Notice
from clawloop.core.messages import render, shorten
from clawloop.llm.ledger import Cost, Ledger
from clawloop.rollout.engine import Engine, Job
from clawloop.runs.episodes import EpisodeLog, episode_key

FEWEST_REWARDS = 4
PATIENCE = 60.0
"""Seconds after which equal rewards are reported without waiting for the rest of their list."""
MAX_TRANSCRIPT_CHARS = 2000


class RewardWatch:
    """Warns once if every reward is the same, which is more often a broken setup than a hard task."""

    def __init__(self, log: EpisodeLog, emit: Listener, up_to: float) -> None:
        self._log, self._emit, self._up_to = log, emit, up_to
        self._started = time.monotonic()
        self._latest: Episode | None = None
        self._has_warned = False

    def see(self, rewarded: Episode) -> None:
        if (rewarded.reward or 0) <= self._up_to:
            self._latest = rewarded
        if time.monotonic() - self._started > PATIENCE:
            self.check()

    def check(self) -> None:
        episode, count = self._latest, self._log.own_rewards
        if self._has_warned or self._log.rewards_differ or not episode or count < FEWEST_REWARDS:
            return
        self._has_warned = True
        self._emit(
            Notice(
                f"Warning: all {count:,} rewards so far are the same, {episode.reward:g}. If that is a "
                f"surprise, look for the cause in this episode of task {episode.task_id}:\n"
                + _transcript(episode)
            )
        )


def _transcript(episode: Episode) -> str:
    lines = [*map(render, episode.messages), *([f"feedback: {episode.feedback}"] if episode.feedback else [])]
    text = shorten(
        "\n".join(shorten(line, MAX_TRANSCRIPT_CHARS // 4) for line in lines), MAX_TRANSCRIPT_CHARS
    )
    return "  | " + text.replace("\n", "\n  | ")


T = TypeVar("T")

MAX_ERRORS_IN_A_ROW = 20
MAX_ERRORS_SHOWN = 3
MAX_EMPTY_ROUNDS = 3
FEWEST_FOR_A_MEAN = 3


def _key(job: Job) -> int:
    return episode_key(job.policy.version, job.task.id, job.sample, job.attempt)


class Runner:
    """Runs jobs concurrently, and returns their results in order. A stored episode is read, not run again."""

    def __init__(
        self,
        engine: Engine,
        log: EpisodeLog,
        ledger: Ledger,
        emit: Listener,
        *,
        warns_up_to: float = math.inf,
        if_no_call: str | None = None,
    ) -> None:
        """Equal rewards get a warning if they are at most `warns_up_to`. `if_no_call` is as in `Needs`."""
        self.engine = engine
        self.last_error: str | None = None
        self.skipped_groups = 0
        self.log = log
        self._ledger = ledger
        self._emit = emit
        self._watch = RewardWatch(log, emit, warns_up_to)
        self._if_no_call = if_no_call
        self._errors_in_a_row = 0
        self._errors_shown = 0
        self._empty_rounds = 0

    async def episodes(self, jobs: Sequence[Job], group_size: int | None = None) -> list[Episode]:
        """Run a round of practice in groups (unset, one). A group without a reward counts as skipped."""
        size, jobs = group_size or len(jobs) or 1, [job._replace(purpose="practice") for job in jobs]
        episodes = await self.run(jobs, lambda episode: episode, group_size=size)
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        skipped = sum(all(episode.reward is None for episode in group) for group in groups)
        self._empty_rounds = self._empty_rounds + 1 if 0 < skipped == len(groups) else 0
        if self._empty_rounds >= MAX_EMPTY_ROUNDS:
            raise self.failure(f"{self._empty_rounds} rounds of practice in a row had no finished rollout")
        if skipped:
            self.skipped_groups += skipped
            self._emit(Notice(f"Skipped {skipped} of {len(groups)} groups, in which no rollout finished."))
        return episodes

    async def rewards(self, jobs: Sequence[Job], *, trusted: Policy | None = None) -> list[float | None]:
        return await self.run(jobs, attrgetter("reward"), trusted=trusted)

    async def run(
        self,
        jobs: Sequence[Job],
        keep: Callable[[Episode], T],
        *,
        trusted: Policy | None = None,
        group_size: int | None = None,
    ) -> list[T]:
        """Run the jobs, and return only what `keep` takes from each episode, so that memory stays flat.

        If one policy is `trusted`, the others may be at fault themselves, so their errors are no outage.
        Health is checked before the jobs begin, and again before each group that begins later.
        """
        kept: dict[int, T] = {}
        if fresh := self._not_yet_run(jobs):
            self.require(jobs)
            self._ledger.mark(self.log.calls)
            await self.engine.check()
        queue = iter(fresh.items())
        begin_later = list(fresh)[self.engine.max_concurrency :] if group_size else []
        check_before = (
            {_key(job) for job in jobs[::group_size]}.intersection(begin_later) if begin_later else ()
        )
        out_of_budget: list[BudgetExhausted] = []

        async def work() -> None:
            while self._errors_in_a_row < MAX_ERRORS_IN_A_ROW:
                if out_of_budget or (entry := next(queue, None)) is None:
                    return
                key, job = entry
                try:
                    if key in check_before:
                        await self.engine.check()
                    episode = await self.engine.run(job)
                except BudgetExhausted as stop:  # the others in flight are paid for: let them finish
                    out_of_budget.append(stop)
                    return
                episode.purpose = job.purpose
                self._record(episode, is_trusted=trusted is None or job.policy is trusted)
                kept[key] = keep(episode)

        # Quick errors can outrun slow successes, so a streak only pauses the workers until all are in.
        while len(kept) < len(fresh):
            await _run_workers(work, min(self.engine.max_concurrency, len(fresh) - len(kept)))
            if out_of_budget:
                self._ledger.mark(self.log.calls)
                raise out_of_budget[0]
            if self._errors_in_a_row >= MAX_ERRORS_IN_A_ROW:
                raise self.failure(f"{self._errors_in_a_row} episodes in a row errored")
        self._watch.check()
        keys = [*map(_key, jobs)]
        kept |= {key: keep(self._read(job)) for key, job in zip(keys, jobs, strict=True) if key not in kept}
        return [kept[key] for key in keys]

    def has_run(self, job: Job) -> bool:
        return _key(job) in self.log

    def stored(self, job: Job) -> Episode | None:
        return self.log[key] if (key := _key(job)) in self.log else None

    def typical_cost(self, policy: Policy) -> Cost:
        """Return the mean cost of the policy's episodes, or of all the agent's until it has several."""
        usage, count = self.log.usage.get(policy.version, (Usage(), 0))
        if count < (1 if policy.by_teacher else FEWEST_FOR_A_MEAN):
            usage, count = self.log.usage.get(None, (Usage(), 1))
        return Cost.of(usage, 1 / count)

    def require(self, jobs: Sequence[Job]) -> None:
        """Raise `BudgetExhausted` if the jobs cannot finish without the budget that is set aside.

        Jobs that are all on disk are never refused.
        """
        if any(self._ledger.reserve) and (fresh := self._not_yet_run(jobs)):
            episodes, each = len(fresh), self.typical_cost(jobs[-1].policy)
            self._ledger.require(
                episodes * int(each.calls + 0.01), episodes * each.tokens, episodes * each.usd
            )

    def require_a_call(self) -> None:
        """Raise `RunFailed` if no episode so far has called the model. Any one of them may do without it."""
        if self._if_no_call and self.log.own_rewards and not self.log.has_called_model:
            raise RunFailed(f"the program never called the model that it was given; {self._if_no_call}")

    def failure(self, what: str) -> RunFailed:
        return RunFailed(f"{what}; the last error: {self.last_error}")

    def _not_yet_run(self, jobs: Sequence[Job]) -> dict[int, Job]:
        return {key: job for job in jobs if (key := _key(job)) not in self.log}

    def _read(self, job: Job) -> Episode:
        episode = self.log[_key(job)]
        episode.split = job.task.split or episode.split  # one fold's test task is another's train task
        self.last_error = self.last_error or episode.error
        return episode

    def _record(self, episode: Episode, *, is_trusted: bool) -> None:
        self.log.add(episode)
        self._emit(EpisodeFinished(episode, self._ledger.usage))
        if episode.error is None:
            self._errors_in_a_row = 0
            if not episode.by_teacher:
                self._watch.see(episode)
            return
        self._errors_in_a_row += is_trusted
        if episode.error != self.last_error and self._errors_shown < MAX_ERRORS_SHOWN:
            self._errors_shown += 1
            self._emit(Notice(f"An episode errored and is left out of every score: {episode.error}"))
        self.last_error = episode.error


async def _run_workers(work: Callable[[], Coroutine[None, None, None]], count: int) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
