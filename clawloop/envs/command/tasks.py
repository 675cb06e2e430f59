"""Tasks from a file: an instruction, starting files, and what must hold afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from clawloop.core.messages import json_or
from clawloop.core.task import Task
from clawloop.data.rows import Row, as_text
from clawloop.data.sources import read_tasks
from clawloop.envs.command.config import COLUMNS, ProgramConfig

FILE_TESTS = ("contains", "json")


def load_tasks(config: ProgramConfig) -> Iterator[Task]:
    """Yield the configured tasks. Reads nothing until the first is asked for."""
    tasks = read_tasks(config.tasks_path, config, COLUMNS, partial(_task, config))
    graded = [as_graded(task) for task in tasks if task.answer["grades_reply"]] if config.needs_answer else []
    metadata = {task.id: task.metadata for task in graded and config.make_grader({}).prepare(graded)}
    yield from (replace(task, metadata=metadata.get(task.id, task.metadata)) for task in tasks)


def as_graded(task: Task) -> Task:
    """Return the task as a grader sees it: the instruction, and the expected reply."""
    return replace(task, input=task.input["instruction"], answer=task.answer["reply"])


def _task(config: ProgramConfig, row: Row) -> Task:
    if (instruction := row.get("instruction")) is None:
        raise row.error("needs an `instruction`: what the agent is asked to do")
    if not isinstance(check := row.get("check"), str | None) or "\0" in as_text(check) + as_text(instruction):
        raise row.error("`check` must be a shell command, and no text may hold a NUL")
    files = {name: as_text(content) for name, content in _by_file(row, "files").items()}
    if clash := next((name for name in files if any(map(files.__contains__, _folders(name)))), None):
        raise row.error(f"`files` has {clash!r} inside what is also a file; rename one")
    expected = {name: _expectation(row, name, e) for name, e in _by_file(row, "expected_files").items()}
    known = {row.find(column) for column in COLUMNS}
    others = {name: value for name, value in row.values.items() if name not in known}
    # Ignoring a misspelt column would skip its check, and so reward every episode.
    for name in others:
        if near := get_close_matches(name.lower(), COLUMNS, cutoff=0.8):
            raise row.error(f"unknown column {name!r}; did you mean {near[0]!r}?")

    answer = row.get("answer")
    grades_reply = answer is not None or not config.needs_answer
    if not (grades_reply or expected or check):
        raise row.error("has no check; give it an `answer`, `expected_files` or a `check` command")
    if answer is not None and config.needs_answer:
        row.check(config.make_grader({}).check_answer, answer)
    return Task(
        id="",
        input={"instruction": as_text(instruction), "files": files},
        answer={"grades_reply": grades_reply, "reply": answer, "files": expected, "check": check},
        metadata=others,
    )


def _folders(name: str) -> Iterator[str]:
    return map(str, PurePosixPath(name).parents)


def _by_file(row: Row, column: str) -> dict[str, Any]:
    value = row.get(column) or {}
    if isinstance(value, str):  # a CSV cell
        value = json_or(value, None, strict=False)
    if not isinstance(value, dict):
        raise row.error(f'`{column}` must map paths to contents, like {{"notes.txt": "Hello"}}')
    paths = {name: PurePosixPath(name.replace("\\", "/")) for name in value}
    for name, path in paths.items():
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
            raise row.error(f"`{column}` names {name!r}; use a relative path inside the workspace")
    return {str(path): value[name] for name, path in paths.items()}


def _expectation(row: Row, name: str, expected: Any) -> Any:
    """Return what a file must be: None if absent, else its text or a mapping with one of `FILE_TESTS`."""
    if expected is None or type(expected) in (str, int, float):
        return None if expected is None else as_text(expected)
    if not (isinstance(expected, dict) and len(expected) == 1 and expected.keys() <= set(FILE_TESTS)):
        raise row.error(
            f'`expected_files` for {name!r} must be a text, null, {{"contains": …}} or {{"json": …}}'
        )
    if "json" in expected:
        return expected
    pieces = expected["contains"]
    return {"contains": [as_text(piece) for piece in (pieces if isinstance(pieces, list) else [pieces])]}
