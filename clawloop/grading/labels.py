"""`grader: labels`: a set of labels, in any order, with partial credit."""

import re
from dataclasses import dataclass
from typing import Any

from clawloop.core.messages import json_values, shorten
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text, items_in
from clawloop.grading.answers import NoAnswer, Unclear, without_thinking
from clawloop.grading.base import CORRECT
from clawloop.grading.label import LabelGrader, Names
from clawloop.grading.metrics import CHOSEN_LABELS, EXPECTED_LABELS
from clawloop.grading.selection import readable

_KEY = re.compile(
    r"^[^\n]*\b(?:answers?|labels?|tags?|categories|topics)\b[* ]*(?::|\b(?:is|are)\b:?)",
    re.IGNORECASE | re.MULTILINE,
)
_SEPARATOR = re.compile(r"[,;|、\n]")
_BULLET = re.compile(r"^(?:[-+] |\d+[.)] |and )")
_DRESS = " \n\t*`\"'()[]#•.。"
_NONE = re.compile(r"none|n/a|no (?:labels?|tags?)(?: appl\w+)?", re.IGNORECASE)


@dataclass
class LabelsGrader(LabelGrader):
    """A grader whose reward is the F1 of the reply's labels. One that is made up counts as a wrong one."""

    form = 'Reply with a JSON list of the labels that apply, like ["a", "b"].'

    def labels_in(self, answer: Any) -> list[str]:
        return [answer] if answer in self.labels else items_in(answer)

    def check_answer(self, answer: Any) -> None:
        if isinstance(answer, dict):
            raise ValueError('the answer must be a list like ["a", "b"], or a text like "a, b"')
        if labels := self.labels_in(answer):
            super().check_answer(labels)

    def right_reply(self, task: Task) -> str:
        return as_text(self.labels_in(task.answer))

    def answer_in(self, task: Task, reply: str) -> str:
        return as_text(sorted(_chosen(reply, self.names_for(task))))

    def metrics_for_no_answer(self, task: Task) -> dict[str, Any]:
        return {EXPECTED_LABELS: sorted(set(self.expected(task))), CHOSEN_LABELS: []}

    def score(self, task: Task, reply: str, cut_off: bool) -> Outcome:
        if cut_off and "]" not in reply:
            raise NoAnswer("It had not finished its list.")
        names, expected = self.names_for(task), set(self.expected(task))
        chosen = _chosen(reply, names)
        mistakes = {"Missing": expected - chosen, "Wrong": chosen - expected}
        feedback = [
            f"{kind}: {shorten(', '.join(sorted(some)), 300)}." for kind, some in mistakes.items() if some
        ]
        f1 = 2 * len(chosen & expected) / (len(chosen) + len(expected)) if feedback else 1
        metrics = {
            CHOSEN_LABELS: sorted(filter(names.canonical, chosen)),
            "all_labels_right": int(not feedback),
        }
        return Outcome(f1, " ".join(feedback) or CORRECT, self.metrics_for_no_answer(task) | metrics)


def _chosen(reply: str, names: Names) -> set[str]:
    """Return the items of the reply's list: JSON, or else labels with nothing but separators between them."""
    text = readable(reply)
    if (items := _json_list(without_thinking(reply))) is not None:
        return {names.canonical(item) or item for item in items}
    if keys := list(_KEY.finditer(text)):
        text = text[keys[-1].end() :].strip("* \n").partition("\n\n")[0]
    if not (text := text.strip(_DRESS)):
        raise NoAnswer("The reply is empty.")
    if whole := names.canonical(text):
        return {whole}
    if _NONE.fullmatch(text):
        return set()
    items = [item for part in _SEPARATOR.split(text) if (item := _BULLET.sub("", part.strip()).strip(_DRESS))]
    chosen = {label for item in items for label in _labels_in(item, names)}
    if not any(map(names.canonical, chosen)):
        raise Unclear
    return chosen


def _labels_in(item: str, names: Names) -> list[str]:
    """Return the labels that make up an item, or the item if it is a short name for none of them."""
    for parts in ([item], re.split(r" and | ", item), item.split(" and "), list(item) * item.isupper()):
        if parts and all(labels := [names.canonical(part) or "" for part in parts]):
            return labels
    if len(item.split()) > 2 or any(names.find(item)):
        raise Unclear
    return [item]


def _json_list(reply: str) -> list[str] | None:
    """Return the reply's JSON list, bare or as an object's only list."""
    lists = set()
    for value in json_values(reply):
        found = [
            item
            for item in (value.values() if isinstance(value, dict) else [value])
            if isinstance(item, list)
        ]
        lists |= {tuple(sorted(map(as_text, items))) for items in found}
    if len(lists) > 1:
        raise Unclear
    return list(lists.pop()) if lists else None
