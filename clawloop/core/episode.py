"""The one record of an agent's attempt at a task."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from clawloop.core.messages import Message, Tool
from clawloop.core.sighting import Sighting
from clawloop.core.task import FULL_REWARD, Split

BASELINE, FINAL = "baseline", "final"
"""The purposes of the episodes that a run's gain is measured on."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What model calls cost. `calls` counts requests sent; `usd` is None where a price is unknown."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
        )


@dataclass(frozen=True, slots=True)
class Turn:
    """The very tokens of one call to a local model, with the sampler's log-probability of each."""

    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    images: dict[int, str] = field(default_factory=dict)
    """The URL of each image, by the negative number that stands for its tokens in `prompt_ids`."""


class Episode(BaseModel):
    """One attempt at a task. It holds either a `reward` or an `error`, never both."""

    task_id: str
    split: Split
    sample: int = 0
    """The number that tells repeats of one task under one policy apart."""
    attempt: int = 0
    purpose: str | None = None
    """Why it was first run: baseline, final, evaluation, practice, trial, comparison, or a learner's own.

    A stored episode is reused wherever the same one is needed again, and keeps this.
    """
    policy: str
    """Version of the whole agent: system prompt, playbook and weights."""
    playbook: str
    weights: str | None = None
    model: str | None = None
    by_teacher: bool = Field(default=False, exclude_if=lambda by_teacher: not by_teacher)
    """Whether the teacher's model answered. Such an episode is in none of the agent's means."""
    conditions: str | None = None
    """In a saved evaluation, a hash of the task and of all settings that could change this episode."""
    reward: FiniteFloat | None = None
    error: str | None = None
    feedback: str = ""
    metrics: dict[str, Any] = Field(default_factory=dict)
    finish_reason: str | None = None
    usage: Usage = Usage()
    agent_usage: Usage | None = Field(default=None, exclude_if=lambda usage: usage is None)
    """The agent's own part of `usage`, where that also has the calls of a judge or a simulated user."""
    seconds: float = 0.0
    messages: list[Message] = Field(default_factory=list)
    """The conversation as the environment saw it, without the system prompt and playbook."""
    earlier_prompts: list[Message] = Field(default_factory=list, exclude_if=lambda prompts: not prompts)
    """The system messages of stages that handed the conversation on, and so are not in `messages`."""
    tools: list[Tool] | None = None
    """All the tools that the environment offered."""
    outputs: list[Tool] = Field(default_factory=list, exclude_if=lambda outputs: not outputs)
    """The output schemas of its requests, each in the shape of a tool."""
    files_seen: dict[str, Sighting] = Field(default_factory=dict, exclude_if=lambda seen: not seen)
    """What its requests showed of each of `playbook.files`. `messages` may leave some out."""
    turns: list[Turn] = Field(default_factory=list)
    """The tokens of each call. They are kept only for episodes that weights are trained on."""

    @property
    def is_success(self) -> bool:
        return self.reward is not None and self.reward >= FULL_REWARD

    @property
    def cost(self) -> Usage:
        """What answering cost: the agent's own calls, with all that its policy added to them."""
        return self.agent_usage or self.usage

    def plain_messages(self) -> list[Message]:
        """Return the messages without each answer's reasoning. Tool calls keep theirs: servers require it."""
        return [
            {"role": "assistant", "content": message.get("content")}
            if message.get("role") == "assistant" and not message.get("tool_calls")
            else message
            for message in self.messages
        ]
