"""From a builder's tasks to the splits and folds that a config asks for."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from clawloop.core.errors import ClawloopError, ConfigError, describe
from clawloop.core.task import Task
from clawloop.data.splits import Splits, collect_tasks, earlier_splits, fold_tasks, split_tasks
from clawloop.launch.validation import Setup
from clawloop.runs.starting import earlier_tasks


def read_tasks(tasks: Iterable[Task | str]) -> list[Task]:
    """Return a builder's tasks as a list. They may be lazy, so its code can still fail here."""
    try:
        return collect_tasks(tasks)
    except ClawloopError:
        raise
    except Exception as error:
        raise ConfigError(f"env_type: its tasks could not be read ({describe(error)})") from error


def new_splits(setup: Setup, tasks: Iterable[Task | str], start: str | Path | None) -> Splits:
    """Split the tasks. Those that the agent at `start` has met keep their splits, so test stays unseen."""
    tasks, sizes = read_tasks(tasks), setup.config.splits
    return split_tasks(tasks, sizes, _split_seed(setup), [] if sizes.folds else earlier_tasks(start, tasks))


def learned_from(start: str | Path | None, tasks: Sequence[Task]) -> list[str]:
    """Return the ids of those that the agent at `start` learned from, and of their repeats and groups."""
    return [id for id, split in earlier_splits(earlier_tasks(start, tasks), tasks).items() if split != "test"]


def folds_of(setup: Setup, splits: Splits) -> list[Splits]:
    sizes = setup.config.splits
    return fold_tasks(list(chain(*splits.values())), sizes, _split_seed(setup)) if sizes.folds else []


def _split_seed(setup: Setup) -> int:
    return setup.config.seed if setup.config.splits.seed is None else setup.config.splits.seed
