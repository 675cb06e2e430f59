"""Changes to a playbook, as pure functions."""

import re
from typing import Literal

from pydantic import BaseModel

from clawloop.agent.playbook import Entry, Example, Playbook, Rule
from clawloop.config.train import PlaybookConfig
from clawloop.core.digest import digest
from clawloop.core.messages import Message, render, shorten

_WORD = re.compile(r"\w+|[^\w\s.,;:!?'\"`“”‘’]")
_FILLER = frozenset({"the", "an", "please", "always", "you", "should", "must"})


class Inapplicable(Exception):
    """The edit cannot be made, or would change nothing. The message says why, for the reflector too."""


class Edit(BaseModel):
    op: Literal["add", "revise", "remove"]
    id: str | None = None
    text: str = ""
    task_id: str | None = None
    messages: list[Message] | None = None
    """With `task_id`, makes an addition a worked example instead of a rule."""

    @property
    def key(self) -> str:
        """The same for edits that differ only in dress."""
        return digest(self.op, self.id, gist(self.text), self.messages)

    def describe(self, limit: int) -> str:
        content = " / ".join(map(render, self.messages)) if self.messages else self.text
        target = self.id or ("example" if self.messages else "rule")
        return f"{self.op} {target}" + (f' "{shorten(" ".join(content.split()), limit)}"' if content else "")


def gist(text: str) -> list[str]:
    """Only case, punctuation and filler are ignored: two rules one word apart may say opposite things."""
    return [word for word in _WORD.findall(text.casefold()) if word not in _FILLER]


def apply_edit(playbook: Playbook, edit: Edit, config: PlaybookConfig, number: int) -> Playbook:
    """The playbook with `edit` made. A new entry's id has `number` in it, which must never repeat."""
    entries = list(playbook.entries)
    if edit.op == "add":
        entries.append(_new_entry(playbook, edit, config, number))
    else:
        position = next((n for n, entry in enumerate(entries) if entry.id == edit.id), None)
        if position is None:
            raise Inapplicable(f"no entry has the id {edit.id!r}")
        old = entries.pop(position)
        if edit.op == "revise":
            if not isinstance(old, Rule):
                raise Inapplicable("an example can be removed, but not revised")
            if old.text == edit.text:
                raise Inapplicable("it changes nothing")
            entries.insert(position, _rule(old.id, edit.text, entries))
    edited = Playbook(entries=tuple(entries))
    if edited.tokens > config.max_tokens:
        raise Inapplicable(f"the playbook would pass its limit of {config.max_tokens} tokens")
    return edited


def _new_entry(playbook: Playbook, edit: Edit, config: PlaybookConfig, number: int) -> Entry:
    if edit.messages is None or edit.task_id is None:
        return _rule(f"r{number}", edit.text, list(playbook.entries))
    if len(playbook.examples) >= config.max_examples:
        raise Inapplicable(f"the playbook would pass its limit of {config.max_examples} examples")
    if any(example.task_id == edit.task_id for example in playbook.examples):
        raise Inapplicable("that task is already an example")
    return Example(id=f"e{number}", task_id=edit.task_id, messages=edit.messages)


def _rule(id: str, text: str, others: list[Entry]) -> Rule:
    if not (words := gist(text)):
        raise Inapplicable("it has no text")
    if twin := next(
        (other for other in others if isinstance(other, Rule) and gist(other.text) == words), None
    ):
        raise Inapplicable(f"it repeats {twin.id}")
    return Rule(id=id, text=text)
