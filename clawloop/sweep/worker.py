"""Pulling trials from a study until it is done."""

import asyncio
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from clawloop.config.secrets import reveal, secrets_in
from clawloop.core.concurrency import in_thread
from clawloop.core.errors import ClawloopError, ConfigError, describe
from clawloop.core.events import Listener, Notice
from clawloop.core.hiding import hidden
from clawloop.core.messages import shorten
from clawloop.llm.retry import FIRST_DELAY
from clawloop.runs.writer import RUNS_FOLDER
from clawloop.sweep.database import Database, DatabaseUnavailable
from clawloop.sweep.definition import Definition, input_digests, refuse_edits
from clawloop.sweep.study import Lease, LeaseLost, Study
from clawloop.sweep.training import check_machine, is_cancelled, score_run
from clawloop.traces.redaction import redact, secrets_among

T = TypeVar("T")
Ending = Literal["done", "stopped"]

STOP_FILE = Path("stop")
MAX_PAUSE = 5.0
RELEASE_SECONDS = 10.0

_MAX_TRACEBACK_CHARS = 20_000


class _Stopped(Exception):
    pass


class Worker:
    def __init__(self, study: Study, emit: Listener) -> None:
        self._study = study
        self._emit = emit
        self._say: Callable[[str], object] = lambda text: emit(Notice(text))
        self._has_waited = False

    async def join(self) -> Ending:
        """Work on a study that another process made."""
        with suppress(_Stopped):
            await self._retrying(self._study.join, may_stop=True)
            await check_machine(self._study.definition)
            return await self._work()
        return "stopped"

    async def run_own_study(self, trials_at_a_time: int) -> Ending:
        """Work on a study that this process made; with 0, only follow it."""
        loops = [self._work() for _ in range(trials_at_a_time)] or [self._watch()]
        tasks = set(map(asyncio.create_task, loops))
        try:
            while tasks:
                ended, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if "done" in [task.result() for task in ended]:
                    return "done"
            return "stopped"
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self) -> Ending:
        """Run trials until the study is done. Cancelling it releases the current trial to the queue."""
        home, idle = _home(self._study.definition), 0
        with suppress(_Stopped):
            while (lease := await self._retrying(self._study.claim, home, may_stop=True)) != "done":
                if lease == "wait" and not self._has_waited:
                    self._has_waited = True
                    self._say("No trial is free; waiting for those that are running to end or lapse.")
                # A worker that fails every trial must not outrun the healthy ones.
                idle = 0 if isinstance(lease, Lease) and await self._attempt(lease) else idle + 1
                await self._pause(idle)
            return "done"
        return "stopped"

    async def _watch(self) -> Ending:
        """Report each trial as it ends, without running any."""
        seen: set[tuple[int, int]] = set()
        with suppress(_Stopped):
            while not (state := await self._retrying(self._study.state, may_stop=True)).done:
                for trial in state.trials:
                    if trial.state != "running" and (trial.number, trial.attempt) not in seen:
                        seen.add((trial.number, trial.attempt))
                        self._say(trial.describe_end())
                await self._pause(rounds=10)
            return "done"
        return "stopped"

    async def _attempt(self, lease: Lease) -> bool:
        trial = lease.trial
        self._say(trial.describe_start())
        running = asyncio.create_task(self._run(lease))
        try:
            with self._heartbeats(lease, running):
                await running
                await self._retrying(self._study.save, lease)
        except ConfigError:  # this worker's fault, and not the trial's
            await self._release(lease)
            raise
        except (LeaseLost, asyncio.CancelledError):
            if is_cancelled():
                await self._release(lease)
                raise
            self._say(f"{trial.name} is dropped: its lease expired while this worker was silent.")
            return False
        self._say(trial.describe_end())
        return trial.state != "failed"

    async def _run(self, lease: Lease) -> None:
        """Run a trial, and save each run as it ends so that a retry need not repeat it."""
        study, trial = self._study, lease.trial
        bank = partial(self._retrying, study.update_accounts)
        for run in study.definition.runs[len(trial.runs) :]:
            may_prune = study.definition.settings.prune and trial.runs and trial.split == "val"
            if may_prune and await self._retrying(study.should_prune, trial):
                trial.state = "pruned"
                return
            refuse_edits(study.definition.inputs, await in_thread(input_digests, study.definition))
            try:
                trial.runs.append(await score_run(study.definition, trial, run, self._emit, bank))
            except Exception as error:
                texts = (describe(error), "".join(traceback.format_exception(error)))
                trial.error, trial.traceback = (_storable(text, study.definition) for text in texts)
                trial.state = "failed"
                return
            await self._retrying(study.save, lease)
        trial.state = "completed"

    async def _release(self, lease: Lease) -> None:
        trial = lease.trial
        if trial.state == "running":
            trial.state = "queued"
        try:
            await asyncio.wait_for(self._retrying(self._study.save, lease), RELEASE_SECONDS)
            self._say(trial.describe_end())
        except (TimeoutError, ClawloopError):
            self._say(f"{trial.name} could not be returned to the queue; its heartbeat will lapse.")

    @contextmanager
    def _heartbeats(self, lease: Lease, running: asyncio.Task[None]) -> Iterator[None]:
        """Send heartbeats from a thread, so that a blocked event loop is not mistaken for a dead worker."""
        over, loop = threading.Event(), asyncio.get_running_loop()

        def beat() -> None:
            while not over.wait(self._study.definition.settings.heartbeat_seconds):
                try:
                    self._study.beat(lease)
                except LeaseLost:
                    with suppress(RuntimeError):  # the loop may have closed
                        loop.call_soon_threadsafe(running.cancel)
                    return
                except ClawloopError:
                    continue

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    async def _retrying(self, transaction: Callable[..., T], *args: Any, may_stop: bool = False) -> T:
        """Retry a transaction for as long as the database is unavailable."""
        failures = 0
        while not (may_stop and STOP_FILE.is_file()):  # noqa: ASYNC240
            try:
                value = await self._commit(transaction, *args)
            except DatabaseUnavailable as away:
                if not failures:
                    self._say(f"Waiting: {away}.")
                await self._pause(failures := failures + 1)
            else:
                if failures:
                    self._say("The database is back.")
                return value
        raise _Stopped

    async def _commit(self, transaction: Callable[..., T], *args: Any) -> T:
        """Run a transaction in a thread.

        It cannot be cancelled, so a trial claimed after Ctrl-C is released.
        """
        thread = asyncio.ensure_future(in_thread(transaction, *args))
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            with suppress(TimeoutError, ClawloopError):
                if isinstance(lease := await asyncio.wait_for(thread, RELEASE_SECONDS), Lease):
                    await self._release(lease)
            raise

    async def _pause(self, rounds: int) -> None:
        if rounds:
            definition = getattr(self._study, "definition", None)
            longest = min(MAX_PAUSE, definition.settings.heartbeat_seconds) if definition else MAX_PAUSE
            await asyncio.sleep(min(longest, FIRST_DELAY * 2 ** min(rounds - 1, 16)))


async def work_on(storage: str, name: str, emit: Listener) -> Ending:
    with closing(Database(storage)) as database:
        return await Worker(Study(database, name), emit).join()


def _home(definition: Definition) -> Path:
    if os.access(definition.home, os.W_OK):
        return Path(definition.home)
    return (RUNS_FOLDER / f"sweep-{definition.name}-{definition.id}").absolute()


def _storable(text: str, definition: Definition) -> str:
    """Return an error's text without any key that this worker knows of."""
    keys = secrets_among(os.environ)
    for _, secret in secrets_in(definition.model_dump()):
        with suppress(ConfigError):
            keys.append(reveal(secret, "key"))
    return shorten(redact(hidden(text), keys), _MAX_TRACEBACK_CHARS)
