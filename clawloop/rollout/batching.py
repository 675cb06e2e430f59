"""Feeding an adapter's `run_batch` with episodes that are asked for one at a time."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.concurrency import call
from clawloop.core.task import Task


class Batcher:
    """Episodes that start in the same turn of the event loop share a batch."""

    def __init__(self, run_batch: Callable[..., Any]) -> None:
        self._run_batch = run_batch
        self._waiting: list[tuple[Task, Agent, asyncio.Future[Any]]] = []
        self._running: set[asyncio.Task[None]] = set()

    async def run_episode(self, task: Task, agent: Agent) -> Any:
        if not self._waiting:
            # A fresh context: the batch's calls must not all land on the first episode's tab.
            self._running.add(batch := asyncio.create_task(self._run(), context=contextvars.Context()))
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
        try:
            outcomes = list(await call(self._run_batch, tasks, agents))
            if len(outcomes) != len(tasks):
                raise ValueError(f"run_batch gave {len(outcomes)} outcomes for {len(tasks)} tasks")
        except Exception as error:
            outcomes = [error] * len(tasks)
        for future, outcome in zip(futures, outcomes, strict=True):
            if not future.done():
                (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
