"""Edits on trial, and the playbook that any set of them makes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations

from pydantic import BaseModel, Field

from clawloop.agent.playbook import Entry, Example, Playbook, Replacement, Rule
from clawloop.config.train import PlaybookConfig
from clawloop.core.messages import count_message_tokens, count_tokens, render
from clawloop.learn.rules.edits import Edit


class Candidate(BaseModel):
    edit: Edit
    id: str
    """Of the entry that it adds, rewrites or removes."""
    replaces: list[Entry] = Field(default_factory=list)
    """The entries that it affects, as they read when it was proposed. It applies only to these."""
    written_for: list[str] = Field(default_factory=list)
    """The failed tasks that it may have been written for."""
    step: int = 0
    """The one that proposed it."""
    is_dropped: bool = False
    """It has been reported as dropped. Further evidence can still bring it back."""

    @cached_property
    def entry(self) -> Entry | None:
        return self.edit.entry(self.id)

    @cached_property
    def key(self) -> str:
        return self.edit.key

    @property
    def added_tokens(self) -> int:
        return _tokens(self.entry) - sum(map(_tokens, self.replaces))

    @property
    def subject(self) -> str:
        """The words that say which tasks it is about. A removal is about what it removes."""
        entry = self.entry or self.replaces[0]
        if isinstance(entry, Example):
            return " ".join(map(render, entry.messages))
        return entry.text if isinstance(entry, Rule) else f"{entry.old} {entry.new}"


def playbook_with(base: Playbook, candidates: Iterable[Candidate]) -> Playbook | None:
    """None if one of them lacks the entry that it was written against."""
    entries = {entry.id: entry for entry in base.entries}
    for candidate in candidates:
        if any(entries.get(old.id) != old for old in candidate.replaces):
            return None
        if candidate.entry:
            entries[candidate.id] = candidate.entry
        for old in candidate.replaces:
            if old.id != candidate.id or not candidate.entry:
                del entries[old.id]
    return Playbook(entries=tuple(entries.values()))


def fits(playbook: Playbook | None, config: PlaybookConfig) -> bool:
    if playbook is None or any(a.clashes_with(b) for a, b in combinations(playbook.replacements, 2)):
        return False
    return playbook.tokens <= config.max_tokens and len(playbook.examples) <= config.max_examples


def prerequisites(candidates: Sequence[Candidate]) -> list[set[int]]:
    """For each, the earlier ones that made the entries which it replaces, and theirs in turn."""
    needed: list[set[int]] = []
    for position, candidate in enumerate(candidates):
        earlier = range(position) if candidate.replaces else ()
        parents = {n for n in earlier if candidates[n].entry in candidate.replaces}
        needed.append(parents.union(*(needed[n] for n in parents)))
    return needed


def _tokens(entry: Entry | None) -> int:
    match entry:
        case Rule():
            return count_tokens(f"\n- {entry.text}")
        case Replacement():  # never free: the user's words go only for a gain, and not to save tokens
            return max(1, entry.tokens)
        case Example():
            return count_message_tokens(entry.messages)
    return 0
