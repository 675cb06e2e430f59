"""What a loopback cluster gains on CPU-bound episodes, and what it costs on empty ones.

    python benchmarks/dask_rollouts.py

The model is a mock inside each worker, so that only the cluster is measured. Every call is still admitted,
journalled and charged by the coordinator, and every episode is written to disk.
"""

import asyncio
import os
import platform
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from distributed import Client

from clawloop import Agent, Outcome, Task, TrainConfig
from clawloop.agent.policy import Policy
from clawloop.llm.factory import open_clients
from clawloop.llm.ledger import Ledger
from clawloop.rollout.cluster.engine import loopback_cluster, open_cluster_engine
from clawloop.rollout.engine import Job
from clawloop.rollout.local import open_local_engine
from clawloop.rollout.runner import Runner
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal

REPEATS = 3
PROMPT = "A question of about a thousand characters. " * 24


@dataclass(frozen=True)
class Load:
    name: str
    episodes: int
    calls: int = 1
    additions: int = 0


HEAVY = Load("CPU-bound", 96, additions=1_000_000)
EMPTY = Load("empty, 1 call", 4000)
CHATTY = Load("empty, 11 calls", 1000, calls=11)


class Cost(NamedTuple):
    """Milliseconds an episode."""

    wall: float
    coordinator: float


class Grinder:
    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        calls, additions = task.metadata["load"]
        for _ in range(calls):
            await agent.chat([{"role": "user", "content": task.input}])
        return Outcome(float(sum(n * n for n in range(additions)) >= 0))


def build(config: TrainConfig, llm_clients: Any) -> tuple[Grinder, list[str]]:
    return Grinder(), ["unused"]


@asynccontextmanager
async def open_runner(workers: int) -> AsyncIterator[Runner]:
    rollout = {"engine": "dask", "workers": workers} if workers else {}
    model = {"model": "mock", "dry_run_role": "task"}
    config = TrainConfig.model_validate(
        {"env_type": "grinder", "llm_clients": {"task": model}, "rollout": rollout}
    )
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        calls, episodes = (
            stack.enter_context(closing(Journal(folder / name))) for name in ("calls", "episodes")
        )
        ledger = Ledger(config.budget)
        ledger.attach([], calls.append)
        clients = await stack.enter_async_context(open_clients(config.llm_clients, ledger))
        engine = await stack.enter_async_context(
            open_cluster_engine(build, config, clients, ledger, folder)
            if workers
            else open_local_engine(build, config, clients, folder)
        )
        yield Runner(engine, EpisodeLog(episodes), ledger, lambda event: None)


async def cost_of(work: Callable[[], Awaitable[object]], episodes: int) -> Cost:
    walls, cpus = [], []
    for _ in range(REPEATS):
        wall, cpu = time.perf_counter(), time.process_time()
        await work()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return Cost(1000 * median(walls) / episodes, 1000 * median(cpus) / episodes)


async def measure(runner: Runner, load: Load) -> Cost:
    task, policy = Task(load.name, PROMPT, metadata={"load": (load.calls, load.additions)}), Policy()
    samples = count()

    async def play() -> None:
        rewards = await runner.rewards([Job(task, policy, next(samples)) for _ in range(load.episodes)])
        assert rewards == [1.0] * load.episodes

    return await cost_of(play, load.episodes)


async def measure_dask_tasks(tasks: int = 1000) -> Cost:
    async with (
        loopback_cluster(2) as (address, security),
        Client(address, security=security, asynchronous=True, set_as_default=False) as client,
    ):
        return await cost_of(lambda: client.gather(client.map(abs, range(tasks), pure=False)), tasks)


async def main() -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(f"Milliseconds an episode, wall (coordinator's CPU); medians of {REPEATS}, 32 at a time")
    costs: dict[tuple[int, Load], Cost] = {}
    for workers in (0, 1, 2):
        name, started = f"Cluster of {workers}" if workers else "Local engine", time.perf_counter()
        async with open_runner(workers) as runner:
            print(f"{name}: ready in {time.perf_counter() - started:.1f} s")
            for load in (HEAVY, EMPTY, CHATTY):
                cost = costs[workers, load] = await measure(runner, load)
                print(f"  {load.name:<16}{cost.wall:7.2f} ({cost.coordinator:.2f})")
    peer, ours = (await measure_dask_tasks()).wall, costs[2, EMPTY].wall
    per_call = (costs[2, CHATTY].coordinator - costs[2, EMPTY].coordinator) / (CHATTY.calls - EMPTY.calls)
    print(f"Two workers against one, CPU-bound: {costs[1, HEAVY].wall / costs[2, HEAVY].wall:.2f}x")
    print(f"Overhead on the local engine: {ours - costs[0, EMPTY].wall:.2f} ms an episode")
    print(f"An empty Dask task: {peer:.2f} ms, {peer / ours:.1f}x a whole empty episode")
    print(
        f"Coordinator: {costs[2, EMPTY].coordinator - per_call:.2f} ms an episode, {per_call:.2f} ms a call"
    )


if __name__ == "__main__":
    asyncio.run(main())
