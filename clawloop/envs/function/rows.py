"""Rows as tasks, and tasks as the rows that the user's functions get."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.stats import grouped
from clawloop.core.task import Task
from clawloop.data.rows import Row, as_text
from clawloop.data.sources import read_tasks
from clawloop.data.values import plain
from clawloop.envs.function.config import FunctionConfig


def load_tasks(config: FunctionConfig) -> Iterator[Task]:
    """Yield a task for each row, whose input is that row. Reads nothing until the first is asked for."""

    def task_of(row: Row) -> Task:
        group = config.group_by and row.require(config.group_by, "group_by", allow_blank=True)
        return Task("", row.values, group=_group(group))

    columns = [config.group_by] if config.group_by else []
    tasks = read_tasks(config.source(columns), config, columns, task_of)
    if not tasks:
        raise ConfigError(f"{config.path or 'env_config.rows'}: there are no rows; give it some")
    if not config.group_by and (column := _main_text(tasks)):
        # Repeats of a question must share a split, also where their ids or labels differ.
        tasks = [replace(task, group=_group(task.input.get(column))) for task in tasks]
    yield from tasks


def _group(cell: object) -> str | None:
    words = as_text(cell).casefold().split()
    return digest(words) if words else None


def _main_text(tasks: Sequence[Task]) -> str | None:
    """Return the column with the most text, among those whose values seldom repeat."""
    cells = ((name, cell) for task in tasks for name, cell in task.input.items())
    columns = grouped((name, as_text(cell)) for name, cell in cells if isinstance(cell, str | list | dict))
    varied = {name: texts for name, texts in columns.items() if len(set(texts)) > len(tasks) / 4}
    return max(varied, key=lambda name: sum(map(len, varied[name])), default=None)


class GivenRows:
    """The rows as the user gave them. A task holds JSON, in which a date or an object has become text."""

    def __init__(self, config: FunctionConfig) -> None:
        records = config.rows.records() if config.rows else []
        self._rows = grouped((digest(plain(row, "env_config.rows", typed=True)), row) for row in records)

    def copy_for(self, task: Task) -> dict[str, Any]:
        """Return the task's row. Its lists and dicts are copies, so an episode may change them."""
        alike = self._rows.get(digest(task.input), [task.input])  # objects may differ, and print the same
        row = alike[(int(task.id.partition("-")[2] or 1) - 1) % len(alike)]
        return {name: _copied(cell) for name, cell in row.items()}


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [*map(_copied, value)] if type(value) is list else value
