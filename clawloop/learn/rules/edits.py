"""Changes to a playbook, as pure functions."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from clawloop.agent.playbook import Entry, Example, Place, Playbook, Replacement, Rule
from clawloop.core.digest import digest
from clawloop.core.messages import Message, one_line, render

MERGE_OVERLAP = 0.6

_WORD = re.compile(r"\w+|[^\w\s.,;:!?'\"`“”‘’]")
_QUOTED = re.compile(r'["“`]([^"“”`]{1,40})["”`]')
_FILLER = frozenset({"the", "an", "please", "always", "you", "should", "must"})


class Edit(BaseModel):
    op: Literal["add", "revise", "remove", "replace"]
    id: str | None = None
    text: str = ""
    old: str | None = None
    new: str | None = None
    target: str | None = None
    """The reflector's word for one of the user's texts."""
    place: Place | None = None
    """That text, once it is found. The next two are as in `Replacement`."""
    lines: str | None = None
    is_unique: bool | None = None
    task_id: str | None = None
    messages: list[Message] | None = None
    """With `task_id`, makes an addition a worked example instead of a rule."""
    merges: list[str] | None = None
    """The ids of further entries that this text replaces."""
    failures: list[int] | None = Field(default=None, repr=False)
    """The reflector's hint: which of the failures that it read this is for, counting from 1."""

    @property
    def key(self) -> str:
        """What two edits share if one repeats the other."""
        where = [self.place.name] if self.place else []
        change = [self.old.split(), (self.new or "").split()] if self.old else []
        return digest(self.op, self.id, _meaning(self.text), self.messages, *where, *change)

    @property
    def adds_entry(self) -> bool:
        return self.op in ("add", "replace")

    @property
    def affected(self) -> list[str]:
        """The ids of the entries that it rewrites or removes."""
        return [*([] if self.adds_entry else [str(self.id)]), *(self.merges or ())]

    def entry(self, id: str) -> Entry | None:
        """What it puts in the playbook."""
        if self.messages and self.task_id:
            return Example(id=id, task_id=self.task_id, messages=self.messages)
        if self.op == "replace":
            names = ("old", "new", "place", "lines", "is_unique")
            fields = {name: value for name, value in self if name in names and value is not None}
            return Replacement(id=id, **fields)
        return None if self.op == "remove" else Rule(id=id, text=self.text, place=self.place)

    def describe(self, limit: int) -> str:
        where = self.place.name if self.place else ""
        if self.op == "replace":
            old, new = (_quoted(text or "", limit) for text in (self.old, self.new))
            return f"replace {old} with {new} in {where}" if self.new else f"delete {old} from {where}"
        content = " / ".join(map(render, self.messages)) if self.messages else self.text
        entry = " and ".join(self.affected) or ("example" if self.messages else "rule")
        verb = "merge" if self.merges else self.op
        return " ".join(
            filter(None, [verb, entry, content and _quoted(content, limit), where and f"for {where}"])
        )


def _quoted(text: str, limit: int) -> str:
    return f'"{one_line(text, limit)}"'


def gist(text: str) -> list[str]:
    """Return the words, less case, punctuation and filler. Rules one word apart may say opposite things."""
    return [word for word in _WORD.findall(text.casefold()) if word not in _FILLER]


def _meaning(text: str) -> list[str]:
    """Return the gist, and what is quoted. There case and punctuation may be the very demand."""
    return [*gist(text), *_QUOTED.findall(text)]


def says_the_same(new: str, old: str) -> bool:
    """Return whether `new` has most of the words of `old`."""
    words = set(gist(old))
    return len(words.intersection(gist(new))) >= MERGE_OVERLAP * len(words)


def problem_with(edit: Edit, playbook: Playbook) -> str | None:
    """Why the edit cannot be made, or would change nothing."""
    entries = {entry.id: entry for entry in playbook.entries}
    if missing := [id for id in edit.affected if id not in entries]:
        return f"no entry has the id {missing[0]!r}"
    if edit.op in ("remove", "replace"):
        return None
    if edit.messages:
        is_taken = any(example.task_id == edit.task_id for example in playbook.examples)
        return "that task is already an example" if is_taken else None
    if edit.op == "revise" and not isinstance(entries[str(edit.id)], Rule):
        return "an example can be removed, but not revised"
    if not gist(edit.text):
        return "it has no text"
    name = edit.place and edit.place.name
    for rule in playbook.rules:
        if (rule.place and rule.place.name) != name and (rule.place or rule.id == edit.id):
            continue
        if rule.text == edit.text if rule.id == edit.id else _meaning(rule.text) == _meaning(edit.text):
            return "it changes nothing" if rule.id == edit.id else f"it repeats {rule.id}"
    return None


def with_merges(edits: Sequence[Edit], playbook: Playbook) -> list[Edit]:
    """A removal joins the new text that says what the removed rule said: tried apart, neither would help."""
    rules = {rule.id: rule.text for rule in playbook.rules}
    joined = [edit.model_copy() for edit in edits]
    writers = [edit for edit in joined if edit.op in ("add", "revise")]
    for removal in [edit for edit in joined if edit.op == "remove" and edit.id in rules]:
        words = set(gist(rules[str(removal.id)]))
        others = [edit for edit in writers if removal.id not in edit.affected]
        best = max(others, key=lambda edit: len(words.intersection(gist(edit.text))), default=None)
        if best and says_the_same(best.text, rules[str(removal.id)]):
            best.merges = [*(best.merges or ()), str(removal.id)]
            joined.remove(removal)
    return joined


def edits_between(old: Playbook, new: Playbook) -> list[Edit]:
    before, after = ({entry.id: entry for entry in playbook.entries} for playbook in (old, new))
    edits = [Edit(op="remove", id=id) for id in before if id not in after]
    for id, entry in after.items():
        if isinstance(entry, Example):
            edits += [] if id in before else [Edit(op="add", task_id=entry.task_id, messages=entry.messages)]
        elif entry == before.get(id):
            continue
        elif isinstance(entry, Replacement):
            edits.append(Edit(op="replace", old=entry.old, new=entry.new, place=entry.place))
        else:
            edits.append(Edit(op="add", text=entry.text, place=entry.place))
            edits += [Edit(op="revise", id=id, text=entry.text, place=entry.place)] if id in before else []
    return edits
