"""A task of an environment, and the outcome of an episode on it."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

FULL_REWARD = 1.0
MODEL_LABELLED = "clawloop.model_labelled"
"""The metadata key of a row that has no answer of its own, and takes the teacher's."""
LOGGED_REPLY = "logged_reply"
"""The metadata key that marks a task as somebody's logged conversation."""


@dataclass(frozen=True, slots=True)
class Task:
    """One problem. `id` is unique and stable across runs, and every field must fit in JSON."""

    id: str
    input: Any
    answer: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    split: Split | None = None
    """Pins the task to a split. A split with pinned tasks is given no others, except train."""
    group: str | None = None
    """Tasks of one group stay in one split."""
    category: str | None = None
    """The splits are stratified by category."""
    reply: str | None = None
    """The right reply for a worked example. Defaults to an `answer` that is text; if empty, none is shown."""

    @property
    def is_model_labelled(self) -> bool:
        return isinstance(self.metadata, dict) and MODEL_LABELLED in self.metadata

    @property
    def is_logged(self) -> bool:
        return isinstance(self.metadata, dict) and LOGGED_REPLY in self.metadata

    @property
    def awaits_answer(self) -> bool:
        """Whether the task has no answer yet, so that only the teacher can run it."""
        return self.answer is None and self.is_model_labelled


@dataclass(frozen=True, slots=True)
class Outcome:
    """How well an episode went. `feedback` is read by the reflector, but never that of a test task."""

    reward: float
    feedback: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not hasattr(self.reward, "__float__") or not math.isfinite(self.reward):
            raise ValueError(f"a reward must be a finite number, not {self.reward!r}")
        if not isinstance(self.metrics, dict):
            raise TypeError(f"metrics must be a dict, not {type(self.metrics).__name__}")
        object.__setattr__(self, "reward", float(self.reward))
