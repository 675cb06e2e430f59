"""What `init` prints of a dataset: how it is read, what becomes of every row, and two rows as sent."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clawloop.core.messages import counted, one_line, render
from clawloop.core.task import Task
from clawloop.data.rows import as_text
from clawloop.envs.dataset.chats import TOOLS_KEY
from clawloop.envs.dataset.tasks import TaskMaker
from clawloop.grading.base import messages_of

SHOWN_ROWS = 2
_MOST_SOURCES, _MOST_MESSAGES, _LINE_CHARS = 8, 6, 300


class Reading(NamedTuple):
    input: str
    answer: str
    grader: str
    unused: Sequence[str]
    others: Sequence[str]
    """Other plausible readings, each with the key that chooses it."""


def preview(reading: Reading, maker: TaskMaker, tasks: Sequence[Task], system_prompt: str) -> str:
    rows = [("Input", reading.input), ("Answer", reading.answer), ("Grader", reading.grader)]
    rows += [("Not used", ", ".join(reading.unused))] * bool(reading.unused)
    rows += [("Rows" * (n == 0), line) for n, line in enumerate(_account(maker, tasks))]
    rows += [("Or", other) for other in reading.others]
    lines = [f"  {name:<10}{text}" for name, text in rows]
    for task in _samples(tasks):
        lines += ["", "  A row, as it is sent:", *(f"    {line}" for line in _as_sent(task, system_prompt))]
    return "\n".join(lines)


def _account(maker: TaskMaker, tasks: Sequence[Task]) -> Iterator[str]:
    total = sum(span.rows for span in maker.sources.values())
    yield f"{total:,} read: {counted(len(tasks), 'task')}, and {maker.left_out.total() or 'none'} left out"
    for source, span in list(maker.sources.items())[:_MOST_SOURCES]:
        yield f"{span.rows:,} in {source}, {span.first} to {span.last}"
    if len(maker.sources) > _MOST_SOURCES:
        yield f"the rest in {len(maker.sources) - _MOST_SOURCES:,} more files"
    yield from (
        f"{count:,} left out {why}, such as {maker.examples[why]}" for why, count in maker.left_out.items()
    )


def _samples(tasks: Sequence[Task]) -> list[Task]:
    """Return the first task, and the next one whose answer differs."""
    differing = [task for task in tasks if task.answer != tasks[0].answer]
    return [*tasks[:1], *(differing or tasks[1:])][:SHOWN_ROWS]


def _as_sent(task: Task, system_prompt: str) -> Iterator[str]:
    messages = [{"role": "system", "content": system_prompt}] * bool(system_prompt) + messages_of(task)
    lines = [one_line(render(message), _LINE_CHARS) for message in messages]
    if (hidden := len(lines) - _MOST_MESSAGES) > 0:
        lines[2 : 2 + hidden] = [f"({counted(hidden, 'more message')})"]
    yield from lines
    if tools := task.metadata.get(TOOLS_KEY):
        yield f"(with {counted(len(tools), 'tool')})"
    if task.answer is not None:
        yield f"Its answer, which is not sent: {one_line(as_text(task.answer), _LINE_CHARS)}"
