"""The tasks that the playbook learner runs, and which of them are like a text."""

import json
import random
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from clawloop.agent.policy import Policy
from clawloop.agent.similarity import TextIndex, words_of
from clawloop.core.digest import seed_from
from clawloop.core.messages import SYSTEM_ROLES, shorten, text_of
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.learn.form.deciding import is_decided

MAX_TASKS = 2000
"""A sample of this many is as much as any budget can make use of."""
MANY_TASKS = 100
MAX_CHARS = 2000


class TaskPool:
    def __init__(self, experience: Experience, seed: int, policy: Policy) -> None:
        tasks = [*experience.train, *experience.val]
        sample = random.Random(seed_from(seed, "pool")).sample(tasks, min(len(tasks), MAX_TASKS))
        self.tasks = {task.id: task for task in sample if not is_decided(task, policy)}
        self.positions = {id: position for position, id in enumerate(self.tasks)}
        self.train = {task.id: task for task in experience.train}
        self.readable = {task.id for task in experience.readable if task.id in self.tasks}
        self.recorded = {
            episode.task_id: episode
            for episode in experience.recorded
            if episode.reward is not None and episode.task_id in self.readable
        }
        self.likeness_to_edits: dict[str, Any] = {}
        """A cache of arrays, by the edit's words."""

    def likeness(self, text: str) -> list[float]:
        """Return how much each task is like the text."""
        return self._index.cosines(text)

    def singles_out(self, text: str, task_id: str) -> bool:
        """Return whether the text has a word that, among many tasks, only this one has."""
        own = [self.positions[task_id]]
        return len(self.tasks) >= MANY_TASKS and any(self._index.holders(w) == own for w in _words(text))

    def nearest(self, task_id: str, among: Iterable[str]) -> list[str]:
        """Return those tasks, the most like this one first."""
        scores = self.likeness(_text_of(self.tasks[task_id]))
        return sorted(among, key=lambda id: -scores[self.positions[id]])

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex([*map(_text_of, self.tasks.values())], terms_of=_words)


def _words(text: str) -> list[str]:
    """Return each word once. A label like card_arrival is two."""
    return [*dict.fromkeys(words_of(text.replace("_", " ")))]


def _text_of(task: Task) -> str:
    """Return its words, with its answer: tasks that have the same label tend to need the same rule."""
    return " ".join(shorten(_plain(each), MAX_CHARS) for each in (task.input, task.answer, task.category))


def _plain(value: object) -> str:
    match value:
        case None | str():
            return value or ""
        case [{"role": _}, *_]:
            turns = [
                each for each in value if isinstance(each, dict) and each.get("role") not in SYSTEM_ROLES
            ]
            return " ".join(map(text_of, turns))
        case object(messages=list(messages)):  # a recorded turn
            return _plain(messages)
    return json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
