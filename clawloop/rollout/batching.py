"""Feeding an adapter's `run_batch` with episodes that are asked for one at a time."""

import asyncio
from collections.abc import Callable
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.concurrency import call
from clawloop.core.episode import Usage
from clawloop.core.errors import RunStopped
from clawloop.core.task import Task
from clawloop.llm.client import EpisodeUsage


class Batcher:
    """A wrapper of `run_batch`. Episodes that start in the same turn of the event loop share a batch."""

    def __init__(self, run_batch: Callable[..., Any]) -> None:
        self._run_batch = run_batch
        self._waiting: list[tuple[Task, Agent, asyncio.Future[Any]]] = []
        self._running: set[asyncio.Task[None]] = set()

    async def run_episode(self, task: Task, agent: Agent) -> Any:
        if not self._waiting:
            self._running.add(batch := asyncio.create_task(self._run()))
            batch.add_done_callback(self._running.discard)
        self._waiting.append((task, agent, outcome := asyncio.get_running_loop().create_future()))
        return await outcome

    async def close(self) -> None:
        for batch in self._running:
            batch.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self) -> None:
        tasks, agents, futures = map(list, zip(*self._waiting, strict=True))
        self._waiting = []
        spent = EpisodeUsage()
        try:
            with spent.open():
                outcomes = list(await call(self._run_batch, tasks, agents))
            if len(outcomes) != len(tasks):
                raise ValueError(f"run_batch gave {len(outcomes)} outcomes for {len(tasks)} tasks")
        except Exception as error:
            outcomes = [error] * len(tasks)
        # Calls by the user or judge belong to no one episode: all share their cost, and a swallowed failure.
        has_error = any(isinstance(outcome, Exception) for outcome in outcomes)
        if isinstance(spent.last_failure, RunStopped) or (spent.last_failure and not has_error):
            outcomes = [spent.last_failure] * len(tasks)
        for position, (agent, future, outcome) in enumerate(zip(agents, futures, outcomes, strict=True)):
            agent.spent.usage += _share(spent.usage, position, len(tasks))
            if not future.done():
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def _share(usage: Usage, position: int, count: int) -> Usage:
    whole = (usage.calls, usage.input_tokens, usage.output_tokens)
    calls, sent, received = ((amount + position) // count for amount in whole)
    return Usage(calls, sent, received, usage.usd and usage.usd / count)
