"""Rules for the system prompt, and worked examples sent as chat turns."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from clawloop.core.digest import digest
from clawloop.core.messages import Message, count_message_tokens, count_tokens


class Rule(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: Literal["rule"] = "rule"
    id: str
    text: str


class Example(BaseModel):
    """One of the agent's own successful train episodes."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["example"] = "example"
    id: str
    task_id: str
    messages: list[Message]


Entry = Annotated[Rule | Example, Field(discriminator="kind")]


class Playbook(BaseModel):
    """Entries keep their order, so an addition leaves a provider's prompt cache valid up to it."""

    model_config = ConfigDict(frozen=True)

    entries: tuple[Entry, ...] = ()

    @property
    def rules(self) -> list[Rule]:
        return [entry for entry in self.entries if isinstance(entry, Rule)]

    @property
    def examples(self) -> list[Example]:
        return [entry for entry in self.entries if isinstance(entry, Example)]

    @property
    def text(self) -> str:
        """What is added to the system prompt."""
        return "\n".join(
            ["Follow these rules:", *(f"- {rule.text}" for rule in self.rules)] if self.rules else []
        )

    @property
    def turns(self) -> list[Message]:
        """What is sent ahead of the conversation. Small models copy turns, but not quoted examples."""
        return [dict(message) for example in self.examples for message in example.messages]

    @property
    def tokens(self) -> int:
        return count_tokens(self.text) + count_message_tokens(self.turns)

    @property
    def version(self) -> str:
        return digest(self.text, self.turns)
