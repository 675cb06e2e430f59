"""The tasks that one agent did better or worse on than another, with a bounded number of transcripts."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from clawloop.core.messages import Message, calls_of, shorten, text_of
from clawloop.core.task import Task
from clawloop.report.run_data import Trials
from clawloop.runs.images import with_images_inline
from clawloop.runs.journal import record_at
from clawloop.runs.layout import EPISODES

MAX_TASKS = 20
"""The most tasks shown in each direction: improved, and regressed."""
MAX_MESSAGES = 40
TRANSCRIPT_CHARS = 12_000
IMAGE_CHARS = 4 * 2**20
"""The total size of a page's images, in base64."""

_SAME = 1e-9


class AgentEpisodes(NamedTuple):
    """One agent's episodes, and the run directory that holds them."""

    run_dir: Path
    trials: Trials


@dataclass
class Line:
    role: str
    text: str
    calls: str
    image: str | None = None


@dataclass
class Transcript:
    reward: float
    """The task's mean over its `trials`, of which this is one."""
    trials: int
    lines: list[Line]
    left_out: int
    """Messages cut from the middle."""
    feedback: str


class TaskChange(NamedTuple):
    task: Task
    before: Transcript
    after: Transcript


@dataclass
class ChangeGroup:
    count: int
    shown: list[TaskChange]


class TaskChanges(NamedTuple):
    rose: ChangeGroup
    fell: ChangeGroup
    paired: int
    """Tasks that have a reward on both sides."""

    @property
    def same(self) -> int:
        return self.paired - self.rose.count - self.fell.count


def changes_between(tasks: list[Task], before: AgentEpisodes, after: AgentEpisodes) -> TaskChanges:
    """Return the tasks that moved, the largest changes each with the two trials that differ most."""
    moves = [
        (_mean(after, task) - _mean(before, task), task)
        for task in tasks
        if task.id in before.trials and task.id in after.trials
    ]
    moves.sort(key=lambda move: -abs(move[0]))
    reader = _Reader()

    def group(*, rose: bool) -> ChangeGroup:
        moved = [task for size, task in moves if (size if rose else -size) > _SAME]
        shown = [
            TaskChange(task, reader.read(before, task, best=not rose), reader.read(after, task, best=rose))
            for task in moved[:MAX_TASKS]
        ]
        return ChangeGroup(len(moved), shown)

    fell, rose = group(rose=False), group(rose=True)  # regressions get the image budget first
    return TaskChanges(rose, fell, len(moves))


def lines_of(messages: list[Message]) -> list[Line]:
    limit = TRANSCRIPT_CHARS // max(2, len(messages))
    return [
        Line(
            role=str(message.get("role")),
            text=shorten(text_of(message).replace("[image_url]", "[image]"), limit),
            calls=shorten("\n".join(calls_of(message)), limit),
        )
        for message in messages
    ]


def _mean(side: AgentEpisodes, task: Task) -> float:
    return fmean(reward for reward, _ in side.trials[task.id].values())


class _Reader:
    def __init__(self) -> None:
        self._image_budget = IMAGE_CHARS

    def read(self, side: AgentEpisodes, task: Task, *, best: bool) -> Transcript:
        samples = side.trials[task.id].values()
        _, offset = max(samples) if best else min(samples)
        episode = record_at(side.run_dir / EPISODES, offset)
        messages = episode.get("messages", [])
        left_out = max(0, len(messages) - MAX_MESSAGES)
        del messages[MAX_MESSAGES // 2 : MAX_MESSAGES // 2 + left_out]
        lines = lines_of(messages)
        self._add_last_image(lines, messages, side.run_dir)
        feedback = shorten(episode.get("feedback", ""), TRANSCRIPT_CHARS // 8)
        return Transcript(_mean(side, task), len(samples), lines, left_out, feedback)

    def _add_last_image(self, lines: list[Line], messages: list[Message], run_dir: Path) -> None:
        """Inline the last image.

        One on another host stays a marker in the text: the page makes no request.
        """
        for line, message in zip(reversed(lines), reversed(messages), strict=True):
            if _image_urls(message):
                url = _image_urls(*with_images_inline([message], run_dir))[-1]
                if url.startswith("data:image/") and len(url) <= self._image_budget:
                    line.image = url
                    self._image_budget -= len(url)
                return


def _image_urls(message: Message) -> list[str]:
    urls = []
    for part in parts if isinstance(parts := message.get("content"), list) else ():
        match part:
            case {"image_url": {"url": str(url)}}:
                urls.append(url)
    return urls
