"""Counts what was found in a log, and what was skipped and why."""

from collections import Counter
from dataclasses import dataclass, field

from clawloop.core.messages import counted
from clawloop.traces.scales import Opinion

PLACES_NAMED = 3


@dataclass
class Account:
    formats: list[str] = field(default_factory=list)
    turns: int = 0
    opinions: Counter[Opinion] = field(default_factory=Counter)
    rating_name: str = ""
    comments: int = 0
    corrections: int = 0
    tasks: int = 0
    conversations: int = 0
    """The number of conversations that the tasks come from."""
    distinct_prompts: int = 0
    redacted: int = 0
    """The number of tasks from which a secret was removed."""
    without_tools: int = 0
    """The number of tasks that have tool calls in their history, and no tools."""
    skipped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)
    """The first few locations of each reason for a skip."""

    def skip(self, reason: str, where: str) -> None:
        self.skipped[reason] += 1
        if len(places := self.places.setdefault(reason, [])) < PLACES_NAMED and where not in places:
            places.append(where)

    def skips(self) -> list[str]:
        return [
            f"{count:,} × {reason} ({self.places_of(reason)})" for reason, count in self.skipped.most_common()
        ]

    def places_of(self, reason: str) -> str:
        """Return the first locations of the records skipped for this reason, naming each file once."""
        first, *others = self.places[reason]
        file = first.rpartition(", ")[0]
        more = ["…"] if self.skipped[reason] > PLACES_NAMED else []
        return ", ".join([first, *(place.removeprefix(f"{file}, ") for place in others), *more])

    def __str__(self) -> str:
        rated = self.opinions.total()
        opinions = ", ".join(f"{count:,} {opinion}" for opinion, count in self.opinions.most_common())
        name = f" by {self.rating_name!r}" if self.rating_name else ""
        said = f"{counted(self.comments, 'comment')}, {counted(self.corrections, 'correction')}"
        prompts = counted(self.distinct_prompts, "distinct prompt")
        sample = "; a sample, whose size env_config.max_tasks sets" if self.tasks < rated else ""
        toolless = f"none logged for {counted(self.without_tools, 'task')} with earlier tool calls"
        rows = [
            ("Ratings", f"{counted(rated, 'turn')} rated{name}: {opinions}; {said}"),
            (
                "Tasks",
                f"{self.tasks:,}, from {counted(self.conversations, 'conversation')}, with {prompts}{sample}",
            ),
            *([("Tools", toolless)] if self.without_tools else []),
            *([("Redacted", f"secrets in {counted(self.redacted, 'task')}")] if self.redacted else []),
            *(("" if n else "Skipped", text) for n, text in enumerate(self.skips())),
        ]
        title = f"Found {counted(self.turns, 'turn')} ({', '.join(self.formats)})."
        return "\n".join([title, *(f"  {name:<12}{text}" for name, text in rows)])
