"""Rules for the system prompt, replacements in the user's own texts, and worked examples."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Literal

from clawloop.agent.passages import overlap, spans_of
from clawloop.agent.stages import has_marks
from clawloop.core.digest import digest
from clawloop.core.messages import Message, count_message_tokens, count_tokens, one_line

RULES_TITLE = "Follow these rules:"


@dataclass(frozen=True, kw_only=True)
class Place:
    """One of the user's texts: a stage's prompt, a description, a file, or else `system_prompt`."""

    name: str
    """The name that users are shown."""
    marks: tuple[str, ...] = ()
    """The word pairs by which a stage's prompt is recognised."""
    is_only_prompt: bool = False
    """Whether the agent had no other stage."""
    tool: str | None = None
    """The tool, or the output schema, that has the description."""
    parameter: str = ""
    file: str | None = None
    heading: str = ""
    """In a file, the heading that a rule goes under."""

    @property
    def is_system_prompt(self) -> bool:
        return not (self.marks or self.tool or self.file)


@dataclass
class Watch:
    """Whether an edit has been seen to fit, or reported as skipped, in this process."""

    requests: int = 0
    is_settled: bool = False


class Watched:
    @cached_property
    def watch(self) -> Watch:
        return Watch()


@dataclass(frozen=True, kw_only=True)
class Rule(Watched):
    kind: Literal["rule"] = "rule"
    id: str
    text: str
    place: Place | None = None
    """The stage that the rule is for. None means every stage."""


@dataclass(frozen=True, kw_only=True)
class Replacement(Watched):
    """New words for a passage that the user wrote. With none, the passage is deleted."""

    kind: Literal["replacement"] = "replacement"
    id: str
    old: str
    new: str
    place: Place
    lines: str = ""
    """The whole lines that held the passage, for a diff."""
    is_unique: bool = False
    """Whether no other text held the passage. If so, it is replaced in whichever prompt has it."""

    def __post_init__(self) -> None:
        if not self.old.strip():
            raise ValueError("a replacement needs an old passage")

    @property
    def tokens(self) -> int:
        return max(0, count_tokens(self.new) - count_tokens(self.old))

    @property
    def misfit(self) -> str:
        return f'{self.place.name} no longer holds "{one_line(self.old, 80)}"'

    def fits(self, text: str) -> bool:
        """Whether `text` has the old passage, or has the new one already."""
        return bool(spans_of(self.old, text) or spans_of(self.new, text))

    def touches(self, passage: str) -> bool:
        return overlap(self.old, passage, self.lines or self.old) or bool(spans_of(self.old, passage))

    def clashes_with(self, other: "Replacement") -> bool:
        return self.place.name == other.place.name and (self.touches(other.old) or other.touches(self.old))


@dataclass(frozen=True, kw_only=True)
class Example:
    """A train task with its known answer, or a success on it: the agent's own, or the teacher's."""

    kind: Literal["example"] = "example"
    id: str
    task_id: str
    messages: list[Message]


Entry = Rule | Replacement | Example


@dataclass(frozen=True, kw_only=True)
class Playbook:
    """The learned entries. They keep their order, so an addition leaves a prompt cache valid up to it."""

    entries: tuple[Entry, ...] = ()

    @property
    def rules(self) -> list[Rule]:
        return [entry for entry in self.entries if isinstance(entry, Rule)]

    @property
    def examples(self) -> list[Example]:
        return [entry for entry in self.entries if isinstance(entry, Example)]

    @cached_property
    def replacements(self) -> list[Replacement]:
        return [entry for entry in self.entries if isinstance(entry, Replacement)]

    @cached_property
    def placed(self) -> list[Rule | Replacement]:
        """The entries that are for one of the user's texts."""
        return [entry for entry in self.entries if not isinstance(entry, Example) and entry.place]

    @property
    def text(self) -> str:
        """The rules that are added to every system prompt."""
        return self.text_for("")

    def text_for(self, prompt: str) -> str:
        """Return the rules that are added to this system prompt."""
        return listed([rule for rule in self.rules if not rule.place or has_marks(prompt, rule.place.marks)])

    def for_prompt(self, prompt: str) -> list[Replacement]:
        return [r for r in self.for_tool(None) if r.is_unique or has_marks(prompt, r.place.marks)]

    @property
    def for_system_prompt(self) -> list[Replacement]:
        return [each for each in self.for_tool(None) if each.is_unique or each.place.is_system_prompt]

    def for_tool(self, tool: str | None, parameter: str = "") -> list[Replacement]:
        return [r for r in self.replacements if (r.place.tool, r.place.parameter) == (tool, parameter)]

    @property
    def turns(self) -> list[Message]:
        """The examples as chat turns, since small models copy turns but not quoted text."""
        return [dict(message) for example in self.examples for message in example.messages]

    @property
    def tokens(self) -> int:
        added = sum(each.tokens for each in self.replacements)
        return count_tokens(listed(self.rules)) + added + count_message_tokens(self.turns)

    @property
    def version(self) -> str:
        placed = [{k: v for k, v in asdict(each).items() if k not in ("id", "lines")} for each in self.placed]
        for place in (each["place"] for each in placed if not each["place"]["file"]):
            del place["file"], place["heading"]  # stored episodes are keyed on the version without them
        return digest(self.text, self.turns, *placed)


def listed(rules: list[Rule]) -> str:
    return "\n".join([RULES_TITLE, *(f"- {rule.text}" for rule in rules)] if rules else [])
