"""The separate changes by which one policy differs from another, and the policy that any of them make."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from clawloop.agent.playbook import Entry, Playbook, Replacement, Rule
from clawloop.agent.policy import Policy
from clawloop.learn.rules.edits import Edit, edits_between, says_the_same

PARTS = {
    "nearest": "the nearest examples",
    "form": "the hold on replies",
    "weights": "the adapter",
    "router": "the router",
}
"""The words for each field of a policy that is kept or dropped whole."""


@dataclass(frozen=True, eq=False)
class Change:
    """A part of the policy, or else a playbook's entry with those that it takes the place of."""

    part: str | None = None
    new: Entry | None = None
    old: tuple[Entry, ...] = ()

    def __str__(self) -> str:
        return PARTS.get(self.part, "the new order of the rules") if self.part else self._edit.describe(100)

    def record(self, policy: Policy) -> dict[str, Any]:
        """Return its fields for a line of the edit log."""
        if self.part == "weights":
            return {"op": self.part, "weights": policy.weights}
        if self.part:
            return {"op": self.part, "text": str(self).capitalize()}
        return self._edit.model_dump(exclude_none=True) | {"id": (self.new or self.old[0]).id}

    @property
    def _edit(self) -> Edit:
        if not self.new:
            return Edit(op="remove", id=self.old[0].id)
        return edits_between(Playbook(), Playbook(entries=(self.new,)))[0]


def changes_between(start: Policy, final: Policy) -> list[Change]:
    before, after = ({entry.id: entry for entry in each.playbook.entries} for each in (start, final))
    old = {id: [before[id]] if id in before else [] for id, entry in after.items() if entry != before.get(id)}
    removals = []
    for gone in (entry for id, entry in before.items() if id not in after):
        if heir := next((id for id in old if _takes_the_place_of(after[id], gone)), None):
            old[heir].append(gone)
        else:
            removals.append(Change(old=(gone,)))
    parts = [Change(part) for part in PARTS if getattr(start, part) != getattr(final, part)]
    changes = [*parts, *(Change(new=after[id], old=tuple(each)) for id, each in old.items()), *removals]
    return changes or [Change("playbook")] * (start.playbook != final.playbook)


def _takes_the_place_of(new: Entry, old: Entry) -> bool:
    if isinstance(new, Rule) and isinstance(old, Rule):
        return says_the_same(new.text, old.text)
    return isinstance(new, Replacement) and isinstance(old, Replacement) and new.clashes_with(old)


def without(dropped: Collection[Change], start: Policy, final: Policy) -> Policy:
    """Return `final`, with what `start` had in place of these changes."""
    gone = {change.new.id for change in dropped if change.new}
    back = {entry.id: entry for change in dropped for entry in change.old}
    staying = (e for e in final.playbook.entries if e.id in back or e.id not in gone)
    entries: Iterable[Entry] = ({entry.id: entry for entry in staying} | back).values()
    parts = {change.part: getattr(start, change.part) for change in dropped if change.part}
    return replace(final, playbook=Playbook(entries=tuple(entries)), **parts)
