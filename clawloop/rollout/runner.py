"""Playing lists of jobs: concurrently, each at most once, and not into an outage."""

import asyncio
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

T = TypeVar("T")

MAX_ERRORS_IN_A_ROW = 20
MAX_ERRORS_SHOWN = 3
MAX_EMPTY_ROUNDS = 3
FEWEST_SAME_REWARDS = 4
SAME_REWARD_PATIENCE = 60.0
"""Seconds after which equal rewards are reported without waiting for the rest of their list."""
MAX_TRANSCRIPT_CHARS = 2000


def _key(job: Job) -> int:
    return episode_key(job.policy.version, job.task.id, job.sample, job.attempt)


class Runner:
    """Results come in the order of the jobs. An episode already on disk is read, not played."""

    def __init__(self, engine: Engine, log: EpisodeLog, ledger: Ledger, emit: Listener) -> None:
        self.engine = engine
        self.last_error: str | None = None
        self.skipped_groups = 0
        self.watches_rewards = True
        """Until it has warned, once, that every reward is the same."""
        self._usage: dict[str, tuple[Usage, int]] = {}
        self._log = log
        self._ledger = ledger
        self._emit = emit
        self._errors_in_a_row = 0
        self._errors_shown = 0
        self._empty_rounds = 0
        self._last_rewarded: Episode | None = None
        self._started = time.monotonic()

    async def episodes(self, jobs: Sequence[Job], group_size: int | None = None) -> list[Episode]:
        """A round of practice, in groups (unset, one). A group without a reward is counted as skipped."""
        size = group_size or len(jobs) or 1
        episodes = await self.play(jobs, lambda episode: episode, group_size=size)
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        skipped = sum(all(episode.reward is None for episode in group) for group in groups)
        self._empty_rounds = self._empty_rounds + 1 if 0 < skipped == len(groups) else 0
        if self._empty_rounds >= MAX_EMPTY_ROUNDS:
            raise self.failure(f"{self._empty_rounds} rounds of practice in a row had no finished rollout")
        if skipped:
            self.skipped_groups += skipped
            self._emit(Notice(f"Skipped {skipped} of {len(groups)} groups, in which no rollout finished."))
        return episodes

    async def rewards(self, jobs: Sequence[Job], *, errors_expected: bool = False) -> list[float | None]:
        return await self.play(jobs, attrgetter("reward"), errors_expected=errors_expected)

    async def play(
        self,
        jobs: Sequence[Job],
        keep: Callable[[Episode], T],
        *,
        errors_expected: bool = False,
        group_size: int | None = None,
    ) -> list[T]:
        """Hold only what `keep` takes from each episode, so that memory does not grow with transcripts.

        With `errors_expected` the jobs may be at fault themselves, so their errors are no sign of an outage.
        Health is checked before the jobs begin, and again before each group that begins later.
        """
        kept: dict[int, T] = {}
        fresh = {key: job for job in jobs if (key := _key(job)) not in self._log}
        if fresh:
            self.require(len(fresh), jobs[0].policy)
            await self.engine.check()
        queue = iter(fresh.items())
        begin_later = list(fresh)[self.engine.max_concurrency :] if group_size else []
        check_before = (
            {_key(job) for job in jobs[::group_size]}.intersection(begin_later) if begin_later else ()
        )
        out_of_budget: list[BudgetExhausted] = []

        async def work() -> None:
            while errors_expected or self._errors_in_a_row < MAX_ERRORS_IN_A_ROW:
                if out_of_budget or (entry := next(queue, None)) is None:
                    return
                try:
                    if entry[0] in check_before:
                        await self.engine.check()
                    episode = await self.engine.play(entry[1])
                except BudgetExhausted as stop:  # the others in flight are paid for: let them finish
                    out_of_budget.append(stop)
                    return
                self._record(episode, errors_expected)
                kept[entry[0]] = keep(episode)

        # Quick errors can outrun slow successes, so a streak only pauses the workers until all are in.
        while len(kept) < len(fresh):
            await _run_workers(work, min(self.engine.max_concurrency, len(fresh) - len(kept)))
            if out_of_budget:
                raise out_of_budget[0]
            if not errors_expected and self._errors_in_a_row >= MAX_ERRORS_IN_A_ROW:
                raise self.failure(f"{self._errors_in_a_row} episodes in a row errored")
        self._warn_of_same_rewards()
        return [kept[key] if key in kept else keep(self._read(key)) for key in map(_key, jobs)]

    def typical_cost(self, policy: Policy) -> Cost:
        """The mean cost of its episodes; before it has any, of the newest policy that has."""
        usage, count = self._usage.get(policy.version) or next(reversed(self._usage.values()), (Usage(), 1))
        return Cost.of(usage, 1 / count)

    def require(self, episodes: int, policy: Policy) -> None:
        """While budget is set aside for later, begin nothing that the rest of it cannot finish."""
        if any(self._ledger.reserve):
            each = self.typical_cost(policy)
            self._ledger.require(
                episodes * int(each.calls + 0.01), episodes * each.tokens, episodes * each.usd
            )

    def failure(self, what: str) -> RunFailed:
        return RunFailed(f"{what}; the last error: {self.last_error}")

    def _read(self, key: int) -> Episode:
        self._note_usage(episode := self._log[key])
        self.last_error = self.last_error or episode.error
        return episode

    def _record(self, episode: Episode, errors_expected: bool) -> None:
        self._log.add(episode)
        self._note_usage(episode)
        self._emit(EpisodeFinished(episode, self._ledger.usage))
        if episode.error is None:
            self._errors_in_a_row, self._last_rewarded = 0, episode
            if not self._log.rewards_differ and time.monotonic() - self._started > SAME_REWARD_PATIENCE:
                self._warn_of_same_rewards()
            return
        self._errors_in_a_row += not errors_expected
        if episode.error != self.last_error and self._errors_shown < MAX_ERRORS_SHOWN:
            self._errors_shown += 1
            self._emit(Notice(f"An episode errored and is left out of every score: {episode.error}"))
        self.last_error = episode.error

    def _note_usage(self, episode: Episode) -> None:
        usage, count = self._usage.get(episode.policy, (Usage(), 0))
        self._usage[episode.policy] = usage + episode.usage, count + 1

    def _warn_of_same_rewards(self) -> None:
        episode, count = self._last_rewarded, self._log.count.total - self._log.count.errors
        if self.watches_rewards and episode and count >= FEWEST_SAME_REWARDS and not self._log.rewards_differ:
            self.watches_rewards = False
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


async def _run_workers(work: Callable[[], Coroutine[None, None, None]], count: int) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
