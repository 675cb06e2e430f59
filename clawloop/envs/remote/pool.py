"""A pool of servers: health checks, load balancing, cooldowns, and the adapter that uses it."""

import asyncio
import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from clawloop.agent.agent import Agent
from clawloop.core.errors import EpisodeError, RunFailed
from clawloop.core.task import Outcome, Task
from clawloop.envs.remote.config import RemoteConfig
from clawloop.envs.remote.http import Http, ServerDown, ServerError
from clawloop.llm.protocol import TransientError
from clawloop.llm.retry import with_retries

CHECK_SECONDS = 10.0

Checks = dict[str, Callable[[], Awaitable[object]]]


class ServerFull(ServerError):
    """The server has no room for another episode, and began none."""

    def __init__(self, message: str, capacity: int | None) -> None:
        super().__init__(message)
        self.capacity = capacity


class Health(NamedTuple):
    passed: dict[str, bool]
    problem: str | None


class Server(ABC):
    def __init__(self, url: str, config: RemoteConfig) -> None:
        self.url = url
        self.http = Http(url, config)

    @abstractmethod
    def checks(self, *, thorough: bool) -> Checks:
        """Return the health checks by name.

        Each tries once and raises on failure; `thorough` is for probes.
        """

    async def health(self, *, thorough: bool = False) -> Health:
        """Run the checks until one fails. Together they get CHECK_SECONDS."""
        checks = self.checks(thorough=thorough)
        passed = dict.fromkeys(checks, False)
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                for name, check in checks.items():
                    await check()
                    passed[name] = True
        except TimeoutError:
            return Health(passed, f"{self.url} did not finish its health check in {CHECK_SECONDS:g} s")
        except EpisodeError as error:
            return Health(passed, str(error))
        return Health(passed, None)

    async def close(self) -> None:
        await self.http.close()


S = TypeVar("S", bound=Server)
T = TypeVar("T")

FIRST_COOLDOWN = 5.0
MAX_COOLDOWN = 300.0
CHECKS_PER_SERIES = 4
FIRST_CONTACT_SECONDS = 1.0
"""The wait for a server that has never answered. Short, since its address is probably wrong."""
REMEDY = "start the server, or fix its address in env_config"

_UNBOUNDED = sys.maxsize

log = logging.getLogger(__name__)


@dataclass
class _Member(Generic[S]):
    server: S
    slots: int
    busy: int = 0
    cooldown: float = 0.0
    """Its last cooldown in seconds. Doubles until the server completes an episode."""
    recheck: asyncio.Task[None] | None = None


class Pool(Generic[S]):
    def __init__(self, servers: Sequence[S], slots: int | None, max_outage: float) -> None:
        self.servers = servers
        self.capacity = slots and slots * len(servers)
        self._members = [_Member(server, slots or _UNBOUNDED) for server in servers]
        self._max_outage = max_outage
        self._has_answered = False
        self._last_success = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._recovery: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Suspend the servers that fail their health check. Raises `RunFailed` if all stay down."""
        if self._has_answered:
            await self._check_health(self._healthy())
        if not (self._has_answered and self._healthy()):
            await self._recover()
        self._has_answered = True

    async def run(self, work: Callable[[S], Awaitable[T]], has_begun: Callable[[], bool]) -> T:
        """Run `work` on a free server. Until it `has_begun`, retry if the server is full or down."""
        first_refusal: float | None = None

        async def attempt() -> T:
            nonlocal first_refusal
            try:
                return await self._run_once(work)
            except TransientError as error:  # from the model client, which has already retried
                raise EpisodeError(str(error)) from error
            except (ServerDown, ServerFull) as error:
                if has_begun():
                    raise
                first_refusal = first_refusal or time.monotonic()
                waited = time.monotonic() - max(first_refusal, self._last_success)
                if waited > self._max_outage and not any(member.busy for member in self._members):
                    raise RunFailed(f"no server took an episode in {waited:.0f} s: {error}") from None
                raise TransientError(str(error)) from None

        return await with_retries(attempt, _UNBOUNDED)

    async def close(self) -> None:
        tasks = [task for task in (self._recovery, *(member.recheck for member in self._members)) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(server.close() for server in self.servers))

    async def _run_once(self, work: Callable[[S], Awaitable[T]]) -> T:
        member = await self._acquire()
        try:
            result = await work(member.server)
        except ServerFull as full:
            member.slots = min(member.slots, full.capacity or _UNBOUNDED)
            if member.busy <= member.slots:  # another client is filling it
                self._suspend(member, str(full))
            raise
        except ServerError as error:
            self._suspend(member, str(error))
            raise
        finally:
            member.busy -= 1
            self._wake(1)
        member.cooldown, self._last_success = 0.0, time.monotonic()
        return result

    async def _acquire(self) -> _Member[S]:
        while True:
            if not self._healthy():
                await self._recover()
            elif free := [member for member in self._healthy() if member.busy < member.slots]:
                member = min(free, key=lambda member: member.busy)
                member.busy += 1
                return member
            else:
                self._waiting.append(waiter := asyncio.get_running_loop().create_future())
                try:
                    await waiter
                except asyncio.CancelledError:
                    self._wake(1)  # it may have been woken already, and must pass the slot on
                    raise

    def _wake(self, count: int = _UNBOUNDED) -> None:
        while self._waiting and count:
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
                count -= 1

    def _healthy(self) -> list[_Member[S]]:
        return [member for member in self._members if member.recheck is None]

    async def _check_health(self, members: list[_Member[S]]) -> list[str]:
        """Suspend or restore each member by its health check, and return the problems."""
        healths = await asyncio.gather(*(member.server.health() for member in members))
        for member, health in zip(members, healths, strict=True):
            if health.problem:
                self._suspend(member, health.problem, quietly=all(each.problem for each in healths))
            elif member.recheck:
                member.recheck.cancel()
                self._restore(member)
        return [health.problem for health in healths if health.problem]

    def _suspend(self, member: _Member[S], problem: str, *, quietly: bool = False) -> None:
        if member.recheck:  # several episodes failing from one fault count once
            return
        should_warn = not (member.cooldown or quietly)
        member.recheck = asyncio.create_task(self._recheck(member))
        if not self._healthy():
            self._wake()
        elif should_warn:
            log.warning("A server is rested while the others go on: %s", problem)

    async def _recheck(self, member: _Member[S]) -> None:
        while True:
            member.cooldown = min(MAX_COOLDOWN, 2 * member.cooldown or FIRST_COOLDOWN)
            await asyncio.sleep(member.cooldown)
            if not (await member.server.health()).problem:
                return self._restore(member)

    def _restore(self, member: _Member[S]) -> None:
        member.recheck = None
        self._wake()

    async def _recover(self) -> None:
        """With no healthy server, recheck them all now. All waiters share one series of checks."""
        if self._recovery is None or self._recovery.done():
            self._recovery = asyncio.create_task(self._await_any_server())
        await asyncio.shield(self._recovery)

    async def _await_any_server(self) -> None:
        seconds = self._max_outage if self._has_answered else min(FIRST_CONTACT_SECONDS, self._max_outage)
        deadline, has_warned = time.monotonic() + seconds, not self._has_answered

        async def attempt() -> None:
            nonlocal has_warned
            problems = "; ".join(await self._check_health(self._members))
            if self._healthy():
                return
            if time.monotonic() >= deadline:
                raise RunFailed(f"{problems}; {REMEDY}")
            if not has_warned:
                log.warning("Waiting up to %g s for a server: %s", seconds, problems)
                has_warned = True
            raise TransientError(problems)

        while True:  # in short series: a long backoff would miss the server's return, and the deadline
            with suppress(TransientError):
                return await with_retries(attempt, CHECKS_PER_SERIES)


@dataclass(frozen=True)
class RemoteAdapter(Generic[S]):
    pool: Pool[S]
    run: Callable[[S, Task, Agent], Awaitable[Outcome]]

    @property
    def max_concurrency(self) -> int | None:
        return self.pool.capacity

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        return await self.pool.run(lambda server: self.run(server, task, agent), lambda: bool(agent.messages))

    async def health_check(self) -> None:
        await self.pool.check()

    async def close(self) -> None:
        await self.pool.close()


async def ask_before_run(pool: Pool[S], ask: Callable[[S], Awaitable[T]]) -> T:
    """Query any one server while the environment is built. Closes the pool on failure."""
    try:
        await pool.check()
        for _ in pool.servers:
            try:
                return await pool.run(ask, lambda: False)
            except ServerError as error:
                failure = error
        raise RunFailed(f"{failure}; check that env_config.base_url names this environment's server")
    except BaseException:
        await pool.close()
        raise
