"""Worked examples that are chosen anew for each request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from clawloop.agent.similarity import TextIndex
from clawloop.core.digest import digest
from clawloop.core.messages import Message, count_message_tokens, text_of


@dataclass(frozen=True, kw_only=True)
class KnownAnswer:
    task_id: str
    cluster: int
    """A number that is shared by the tasks that have the same input or group."""
    messages: list[Message]


@dataclass(frozen=True, kw_only=True)
class NearestExamples:
    """The known answers of a run's train tasks, of which a request is shown the `k` most like it."""

    k: int
    examples: tuple[KnownAnswer, ...] = field(repr=False)

    def __post_init__(self) -> None:
        if self.k < 1 or not self.examples or any(len(each.messages) < 2 for each in self.examples):
            raise ValueError("nearest examples need a k of 1 or more, and questions with their answers")

    @cached_property
    def version(self) -> str:
        return digest(self.k, [(each.task_id, each.cluster, each.messages) for each in self.examples])

    @cached_property
    def tokens(self) -> int:
        """The tokens that the examples add to a typical prompt."""
        each = fmean(count_message_tokens(example.messages) for example in self.examples)
        return round(each * min(self.k, len(self.examples)))

    @cached_property
    def index(self) -> TextIndex:
        return TextIndex([question_of(example.messages) for example in self.examples])

    def choose(self, messages: Sequence[Message], task_id: str | None = None) -> list[KnownAnswer]:
        """Return the examples to show, nearest last. A train task gets none from its own cluster."""
        if not (question := question_of(messages)):
            return []
        own = self._cluster_members.get(task_id or "", set())
        found = self.index.search(question, self.k + len(own))
        return [self.examples[n] for n in found if n not in own][: self.k][::-1]

    @cached_property
    def _cluster_members(self) -> dict[str, set[int]]:
        members: dict[int, set[int]] = {}
        for position, example in enumerate(self.examples):
            members.setdefault(example.cluster, set()).add(position)
        return {example.task_id: members[example.cluster] for example in self.examples}


def question_of(messages: Sequence[Message]) -> str:
    asked = (text_of(message, markers=False) for message in messages if message.get("role") == "user")
    return "\n".join(asked).strip()
