"""A run's scores and steps as TensorBoard scalars."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clawloop.core.errors import describe, require_extra
from clawloop.core.events import Event, Listener, Scored, StepFinished

FOLDER = "tensorboard"

log = logging.getLogger(__name__)


def scalars(event: Scored | StepFinished) -> dict[str, float]:
    """By tag. TensorBoard puts tags that agree up to the slash in one panel."""
    if isinstance(event, Scored):
        values: dict[str, Any] = {f"score/{event.split}": event.reward}
    else:
        values = {f"cost/{name}": amount for name, amount in asdict(event.spent).items()}
        for name, value in event.metrics.items():
            split = name.removesuffix("_reward")
            values[f"step/{name}" if split == name else f"reward/{split}"] = value
    return {tag: value for tag, value in values.items() if isinstance(value, int | float)}


@contextmanager
def also_to_tensorboard(run_dir: Path, emit: Listener) -> Iterator[Listener]:
    """A listener that writes scalars, and passes every event on. A failed write does not stop the run."""
    require_extra("tensorboard", "tensorboard: true", "tensorboard")
    from tensorboard.summary import Writer

    writer: Any = None  # made on first use, so that a run that never starts leaves no folder
    is_broken = False

    def listen(event: Event) -> object:
        nonlocal writer, is_broken
        if isinstance(event, Scored | StepFinished) and not is_broken:
            try:
                writer = writer or Writer(str(run_dir / FOLDER))
                for tag, value in scalars(event).items():
                    writer.add_scalar(tag, value, event.step)
                writer.flush()
            except Exception as error:
                is_broken = True
                log.warning("The run goes on without TensorBoard output: %s", describe(error))
        return emit(event)

    try:
        yield listen
    finally:
        if writer:
            with suppress(OSError):
                writer.close()
