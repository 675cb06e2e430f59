"""Worked examples that are chosen anew for each conversation."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.embedder import Embedder
from clawloop.agent.signed import before_thinking
from clawloop.agent.similarity import TextIndex, VectorIndex, numbered
from clawloop.agent.traits import TraitModel, closeness
from clawloop.core.digest import digest
from clawloop.core.messages import Message, count_message_tokens, render, text_of
from clawloop.llm.vectors import Vector

SEARCH_DEPTH = 8
"""How many times `k` examples are read to find ones with other answers."""
LIST_TITLE = "For reference, here are similar conversations that were answered correctly."
LIST_REPLY = "Understood."


@dataclass(frozen=True, kw_only=True)
class KnownAnswer:
    task_id: str
    cluster: int
    """A number that is shared by the tasks that have the same input or group."""
    messages: list[Message]
    vector: Vector = field(default="", repr=False)

    @property
    def answer(self) -> str:
        return text_of(self.messages[-1])


class Layout(NamedTuple):
    """The fields of `NearestExamples` that say how many are shown, and how."""

    k: int
    per_answer: int | None = None
    in_one_turn: bool = False
    within: float | None = None

    def __str__(self) -> str:
        if self.within is not None:
            return f"the nearest, and up to {self.k - 1} that nearly tie with it"
        variety = f", at most {self.per_answer} for each answer" if self.per_answer else ""
        return f"the nearest {self.k}{variety}" + ", in one turn" * self.in_one_turn


@dataclass(frozen=True, kw_only=True)
class NearestExamples:
    """The known answers of a run's tasks, of which a request is shown the `k` most like it."""

    k: int
    per_answer: int | None = None
    """The most examples that are shown with the same answer."""
    in_one_turn: bool = False
    """Whether they are listed in one message, and not shown as the model's own turns."""
    within: float | None = None
    """The most by which an example that is shown may score under the nearest."""
    is_fixed: bool = False
    """Whether every request gets the first `k`, whatever it is like."""
    by_opening: bool = False
    """Whether only what comes before the first reply is matched, so that every turn gets the same ones."""
    by_answer: bool = False
    """Whether the index groups the examples that have the same answer."""
    embedder: Embedder | None = None
    """The model that gave the examples their vectors. With none, likeness is by n-grams."""
    traits: TraitModel | None = field(default=None, repr=False)
    """The model that favours the examples whose answers are of the kind that a request needs."""
    examples: tuple[KnownAnswer, ...] = field(repr=False)

    def __post_init__(self) -> None:
        if self.k < 1 or not self.examples or any(len(each.messages) < 2 for each in self.examples):
            raise ValueError("nearest examples need a k of 1 or more, and questions with their answers")
        if self.embedder and len({len(each.vector) for each in self.examples} - {0}) != 1:
            raise ValueError("the examples of an embedder need vectors of one length")

    @cached_property
    def version(self) -> str:
        model = self.embedder and self.embedder.model
        options: list[object] = [self.per_answer, self.in_one_turn, self.by_opening, self.by_answer, model]
        if self.within is not None or self.traits:
            options += [self.within, self.traits and vars(self.traits)]
        options += ["fixed"] * self.is_fixed
        examples = [(each.task_id, each.cluster, each.messages) for each in self.examples]
        return digest(self.k, examples, *(options if any(options) else ()))

    @property
    def layout(self) -> Layout:
        return Layout(self.k, self.per_answer, self.in_one_turn, self.within)

    def with_layout(self, layout: Layout) -> "NearestExamples":
        """Return a copy that shares this one's index."""
        other = replace(self, **layout._asdict())
        vars(other).update(index=self.index, _kinds=self._kinds)
        return other

    @cached_property
    def tokens(self) -> int:
        """The tokens that the examples add to a typical prompt."""
        each = fmean(count_message_tokens(example.messages) for example in self.examples)
        return round(each * min(self.k, len(self.examples)))

    @cached_property
    def index(self) -> TextIndex | VectorIndex:
        groups = [each.answer for each in self.examples] if self.by_answer else []
        if self.embedder:
            return VectorIndex([each.vector for each in self.examples], groups)
        return TextIndex([self.question(each.messages) for each in self.examples], groups)

    def question(self, messages: Sequence[Message]) -> str:
        """Return the text by which a conversation is matched. Other examples would void signed thinking."""
        return question_of(opening(messages) if self.by_opening else before_thinking(messages))

    def choose(self, messages: Sequence[Message], task_id: str | None = None) -> list[KnownAnswer]:
        """Return the examples to show, nearest last. A task gets none from its own cluster."""
        if not (question := self.question(messages)):
            return []
        asked, found = vars(self).get("_latest", (None, []))
        if asked != (question, task_id):  # a request asks again for its hold
            vars(self)["_latest"] = (question, task_id), (found := self._search(question, task_id))
        return [*found]

    def _search(self, question: str, task_id: str | None) -> list[KnownAnswer]:
        own, boosts = self._cluster_members.get(task_id or "", set()), []
        if self.is_fixed:
            return [each for position, each in enumerate(self.examples) if position not in own][: self.k]
        vector = self.embedder.vector(question) if self.embedder else ""
        if self.traits:
            predicted, (kind_of, kinds) = self.traits.predict(question, vector, task_id), self._kinds
            by_kind = [closeness(predicted, kind) for kind in kinds]
            boosts = [*map(by_kind.__getitem__, kind_of)]
        count = self.k * (SEARCH_DEPTH if self.per_answer else 1)
        scores = self.index.search(vector if self.embedder else question, count, own, boosts)
        least = max(scores.values(), default=0) - (math.inf if self.within is None else self.within)
        found, shown = [], Counter[str]()
        for position in (position for position, score in scores.items() if score >= least):
            shown[answer := self.examples[position].answer] += 1
            if shown[answer] <= (self.per_answer or self.k):
                found.append(self.examples[position])
        return found[: self.k][::-1]

    def laid_out(self, turns: list[Message]) -> list[Message]:
        """Return the messages that show the chosen examples, given their turns."""
        if not (self.in_one_turn and turns):
            return turns
        listed = "".join("\n" * (1 + (turn["role"] == "user")) + render(turn) for turn in turns)
        return [
            {"role": "user", "content": LIST_TITLE + listed},
            {"role": "assistant", "content": LIST_REPLY},
        ]

    @cached_property
    def _kinds(self) -> tuple[list[int], list[tuple[int, ...]]]:
        """The number of each example's set of traits, and those sets."""
        sets = [self.traits.positions(each.answer) for each in self.examples] if self.traits else []
        kind_of, members = numbered(sets)
        return kind_of, [sets[rows[0]] for rows in members]

    @cached_property
    def _cluster_members(self) -> dict[str, set[int]]:
        members: dict[int, set[int]] = {}
        for position, example in enumerate(self.examples):
            members.setdefault(example.cluster, set()).add(position)
        return {example.task_id: members[example.cluster] for example in self.examples}


def question_of(messages: Sequence[Message]) -> str:
    asked = (text_of(message, markers=False) for message in messages if message.get("role") == "user")
    return "\n".join(asked).strip()


def opening(messages: Sequence[Message]) -> list[Message]:
    """Return the user's messages before the first reply to them."""
    said = []
    for message in messages:
        if message.get("role") == "user":
            said.append(message)
        elif said and message.get("role") == "assistant":
            break
    return said
