"""Where learning stands. With the episodes on disk, this is all that a resumed run needs."""

from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from clawloop.agent.playbook import Playbook
from clawloop.core.errors import ConfigError
from clawloop.llm.ledger import Cost
from clawloop.runs.result import EditCount, Stored

M = TypeVar("M", bound=BaseModel)


class Checkpoint(Stored):
    steps: int = 0
    """Learner steps finished. An iteration is one step by each learner of the mode."""
    start: Playbook = Field(default_factory=Playbook)
    """The baseline's playbook."""
    playbook: Playbook = Field(default_factory=Playbook)
    weights: str | None = None
    edits: EditCount = Field(default_factory=EditCount)
    episode_cost: Cost = Cost()
    """Of the last agent that the gate kept, as measured on val."""
    skipped_groups: int = 0
    learners: dict[str, Any] = Field(default_factory=dict)
    """Each learner's own memory, by its name."""
    log_sizes: dict[str, int] = Field(default_factory=dict)
    """Lines past these were written after the checkpoint, and a resumed run writes them again."""

    def memory(self, learner: str, model: type[M]) -> M:
        """That learner's memory. Changes to it are saved with the checkpoint."""
        try:
            memory = self.learners[learner] = model.model_validate(self.learners.get(learner, {}))
        except ValidationError:
            raise ConfigError(f"checkpoints/state.json: learners.{learner} is damaged; restore it") from None
        return memory
