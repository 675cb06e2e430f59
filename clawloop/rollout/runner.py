"""Playing lists of jobs: concurrently, each at most once, and not into an outage."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from operator import attrgetter
from typing import TypeVar

from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import EpisodeFinished, Listener, Notice
from clawloop.llm.ledger import Ledger
from clawloop.rollout.engine import Engine, Job
from clawloop.runs.episodes import EpisodeLog, episode_key

T = TypeVar("T")

MAX_ERRORS_IN_A_ROW = 20
MAX_ERRORS_SHOWN = 3


def _key(job: Job) -> int:
    return episode_key(job.policy.version, job.task.id, job.sample, job.attempt)


class Runner:
    """Results come in the order of the jobs. An episode already on disk is read, not played."""

    def __init__(self, engine: Engine, log: EpisodeLog, ledger: Ledger, emit: Listener) -> None:
        self.engine = engine
        self.last_error: str | None = None
        self.calls_per_episode = 0.0
        """Once set, a list that the budget cannot finish is not begun."""
        self._log = log
        self._ledger = ledger
        self._emit = emit
        self._errors_in_a_row = 0
        self._errors_shown = 0

    async def episodes(self, jobs: Sequence[Job]) -> list[Episode]:
        return await self.play(jobs, lambda episode: episode)

    async def rewards(self, jobs: Sequence[Job], *, errors_expected: bool = False) -> list[float | None]:
        return await self.play(jobs, attrgetter("reward"), errors_expected=errors_expected)

    async def play(
        self, jobs: Sequence[Job], keep: Callable[[Episode], T], *, errors_expected: bool = False
    ) -> list[T]:
        """Hold only what `keep` takes from each episode, so that memory does not grow with transcripts.

        With `errors_expected` the jobs may be at fault themselves, so their errors are no sign of an outage.
        """
        kept: dict[int, T] = {}
        fresh = {key: job for job in jobs if (key := _key(job)) not in self._log}
        if fresh:
            self._ledger.require(calls=len(fresh) * self.calls_per_episode)
            await self.engine.check()
        queue = iter(fresh.items())
        out_of_budget: list[BudgetExhausted] = []

        async def work() -> None:
            while errors_expected or self._errors_in_a_row < MAX_ERRORS_IN_A_ROW:
                if out_of_budget or (entry := next(queue, None)) is None:
                    return
                try:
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
        return [kept[key] if key in kept else keep(self._read(key)) for key in map(_key, jobs)]

    def failure(self, what: str) -> RunFailed:
        return RunFailed(f"{what}; the last error: {self.last_error}")

    def _read(self, key: int) -> Episode:
        episode = self._log[key]
        self.last_error = self.last_error or episode.error
        return episode

    def _record(self, episode: Episode, errors_expected: bool) -> None:
        self._log.add(episode)
        self._emit(EpisodeFinished(episode, self._ledger.usage))
        if episode.error is None:
            self._errors_in_a_row = 0
            return
        self._errors_in_a_row += not errors_expected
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
