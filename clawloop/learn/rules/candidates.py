"""Edits on trial, and the playbook that any set of them makes."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import combinations

from pydantic import BaseModel, Field

from clawloop.agent.playbook import RULES_TITLE, Entry, Example, Playbook, Replacement, Rule
from clawloop.config.train import PlaybookConfig
from clawloop.core.messages import count_message_tokens, count_tokens, render
from clawloop.learn.rules.edits import Edit


class Candidate(BaseModel):
    edit: Edit
    id: str
    """The id of the entry that it adds, rewrites or removes."""
    replaces: list[Entry] = Field(default_factory=list)
    """The entries that it affects, as they read when it was proposed. It applies only to these."""
    written_for: list[str] = Field(default_factory=list)
    """The failed tasks that it may have been written for."""
    hinted: list[str] = Field(default_factory=list)
    """Those of them that the reflector named for it."""
    step: int = 0
    """The step that proposed it."""
    round: int = 0
    promise: float = 1.0
    """From 0 to 1: how many of the agent's failures were still open when it was proposed."""
    is_repeated: bool = False
    """The reflector has proposed it again."""
    is_dropped: bool = False
    """It has been reported as dropped. Further evidence can still bring it back."""

    @cached_property
    def entry(self) -> Entry | None:
        return self.edit.entry(self.id)

    @cached_property
    def key(self) -> str:
        return self.edit.key

    @property
    def is_new_rule(self) -> bool:
        return isinstance(self.entry, Rule) and not self.replaces

    @property
    def is_merge(self) -> bool:
        return isinstance(self.entry, Rule) and bool(self.edit.merges) and self.added_tokens < 0

    @property
    def may_be_trusted(self) -> bool:
        """Whether it may be kept unproven: it risks none of the user's words, rows or entries."""
        return self.is_new_rule or self.is_merge

    @cached_property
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
    """Return the base with these edits, or None if one lacks the entry that it was written against."""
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


def edits_in(playbook: Playbook, candidates: Sequence[Candidate]) -> set[int]:
    """Return the positions of the candidates whose entries it has, and of those that they build on."""
    needs = prerequisites(candidates)
    found = [n for n, each in enumerate(candidates) if each.entry in playbook.entries]
    return set(found).union(*(needs[n] for n in found))


def fits(playbook: Playbook | None, config: PlaybookConfig) -> bool:
    if playbook is None or any(a.clashes_with(b) for a, b in combinations(playbook.replacements, 2)):
        return False
    return playbook.tokens <= config.max_tokens and len(playbook.examples) <= config.max_examples


def prerequisites(candidates: Sequence[Candidate]) -> list[set[int]]:
    """Return for each the earlier ones that made the entries which it replaces, and theirs in turn."""
    needed: list[set[int]] = []
    for position, candidate in enumerate(candidates):
        earlier = range(position) if candidate.replaces else ()
        parents = {n for n in earlier if candidates[n].entry in candidate.replaces}
        needed.append(parents.union(*(needed[n] for n in parents)))
    return needed


class Choices:
    """Makes playbooks of sets of the candidates, which are named by their positions."""

    def __init__(self, base: Playbook, candidates: Sequence[Candidate], config: PlaybookConfig) -> None:
        self._base, self._candidates, self._config = base, candidates, config
        self._needs = prerequisites(candidates)

    def _playbook(self, positions: Iterable[int]) -> Playbook | None:
        return playbook_with(self._base, [self._candidates[n] for n in sorted(positions)])

    def allowed(self, wanted: Sequence[int], without: Collection[int] = ()) -> set[int]:
        """Return the wanted ones with those that they build on. Where not all fit, the earlier ones stay."""
        wanted = [n for n in wanted if self._needs[n].isdisjoint(without)]
        if fits(self._playbook(chosen := set(wanted).union(*(self._needs[n] for n in wanted))), self._config):
            return chosen
        chosen, room = set(), self._config.max_tokens - self._base.tokens - count_tokens(RULES_TITLE)
        for position in wanted:
            added = {position, *self._needs[position]} - chosen
            tokens = sum(self._candidates[n].added_tokens for n in added)
            is_plain = all(self._candidates[n].is_new_rule for n in added)  # then only its length can matter
            if tokens <= room if is_plain else fits(self._playbook(chosen | added), self._config):
                chosen, room = chosen | added, room - tokens
        return chosen


def bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


def positions_in(mask: int) -> list[int]:
    return [position for position in range(mask.bit_length()) if mask >> position & 1]


def _tokens(entry: Entry | None) -> int:
    match entry:
        case Rule():
            return count_tokens(f"\n- {entry.text}")
        case Replacement():  # never free: the user's words go only for a gain, and not to save tokens
            return max(1, entry.tokens)
        case Example():
            return count_message_tokens(entry.messages)
    return 0
