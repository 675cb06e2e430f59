"""A run's config, metrics and result, sent on to experiment trackers.

Each tracker has a process of its own, which follows a file of messages. So it cannot block or crash the
run, disturb a tracker run of the caller's, or record a command line that holds a key.
"""

import asyncio
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clawloop.config.stored import as_stored, flattened
from clawloop.config.train import TrainConfig
from clawloop.core.errors import RunFailed, require_extra
from clawloop.core.events import Event, Listener, Planned, Scored, StepFinished
from clawloop.core.processes import Subprocess
from clawloop.runs.journal import Journal, Record
from clawloop.runs.result import Result

FINISH_SECONDS = 30.0
"""How long an ended run waits for its trackers."""
INTERRUPTED_SECONDS = 5.0
DONE = "done"

_WORKER = f"{__name__}.worker"
_RESULT_PARTS = {"baseline", "final", "gain", "edits", "episodes", "usage"}

log = logging.getLogger(__name__)


def scalars(event: Scored | StepFinished) -> dict[str, float]:
    """Return the event's numbers by tag. Trackers put tags that agree up to the slash in one panel."""
    if isinstance(event, Scored):
        return _numbers({f"score/{event.split}": event.reward})
    values = {f"cost/{name}": amount for name, amount in asdict(event.spent).items()}
    for name, value in event.metrics.items():
        split = name.removesuffix("_reward")
        values[f"step/{name}" if split == name else f"reward/{split}"] = value
    return _numbers(values)


def result_scalars(result: Result) -> dict[str, float]:
    parts = result.model_dump(include=_RESULT_PARTS).items()
    return _numbers({f"result/{name}_{key}": part[key] for name, part in parts for key in part or ()})


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {tag: value for tag, value in values.items() if isinstance(value, int | float)}


@asynccontextmanager
async def tracking(
    config: TrainConfig, run_dir: Path, result: Result, emit: Listener
) -> AsyncIterator[Listener]:
    """Yield a listener that also sends each event to the trackers. They get `result` as the block ends."""
    names = dict.fromkeys(config.trackers)
    if not names:
        yield emit
        return
    for name in names:
        require_extra(name, f"trackers: {name}", name)
    async with AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        messages = stack.enter_context(closing(Journal(scratch / "messages.jsonl")))
        workers: dict[str, asyncio.Task[None]] = {}
        step = 0

        def send(**message: Any) -> None:
            with suppress(RunFailed):  # the tracker is then reported as unfinished
                messages.append(message)

        def listen(event: Event) -> object:
            nonlocal step
            if isinstance(event, Planned):  # so a run that is refused leaves nothing in a tracker
                send(config=_settings(config))
                workers.update({n: asyncio.create_task(_follow(n, messages.path, run_dir)) for n in names})
            elif isinstance(event, Scored | StepFinished):
                step = max(step, event.step)
                send(step=event.step, scalars=scalars(event))
            return emit(event)

        try:
            yield listen
        finally:
            send(step=step, scalars=result_scalars(result))
            send(result=result.model_dump(mode="json"))
            await _finish(workers, INTERRUPTED_SECONDS if result.status == "interrupted" else FINISH_SECONDS)


def _settings(config: TrainConfig) -> Record:
    """Return the settings as config.yaml has them, and so without secrets."""
    return dict(flattened(as_stored(config)))


async def _follow(name: str, messages: Path, run_dir: Path) -> None:
    command = [sys.executable, "-P", "-m", _WORKER, name, str(messages), str(run_dir)]
    try:
        async with Subprocess(command, env=os.environ, stderr=subprocess.DEVNULL) as worker:
            outcome = (await worker.exchange()).strip()
    except OSError as error:
        outcome = str(error)
    if outcome != DONE:
        log.warning("The run goes on without %s: %s", name, outcome or "its process ended")


async def _finish(workers: dict[str, asyncio.Task[None]], seconds: float) -> None:
    try:
        if workers:
            await asyncio.wait(workers.values(), timeout=seconds)
    finally:
        for name, worker in workers.items():
            if worker.cancel():
                log.warning("%s did not finish within %g s, so it may lack part of this run.", name, seconds)
        await asyncio.gather(*workers.values(), return_exceptions=True)
