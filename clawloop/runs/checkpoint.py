"""Where learning stands. With the episodes on disk, this is all that a resumed run needs."""

from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError
from clawloop.llm.ledger import Cost
from clawloop.runs.policies import StoredPolicy
from clawloop.runs.result import EditCount, Stored

M = TypeVar("M", bound=BaseModel)

EDITION = 1
"""From 1 on, a run tries holding its replies to a form, and splits its gain by source."""


class Checkpoint(Stored):
    policy: StoredPolicy = Field(default_factory=Policy)
    """The policy that learning goes on from."""
    start: StoredPolicy = Field(default_factory=Policy)
    """The baseline: the config's agent, or the whole agent of `playbook.start_from`."""
    edition: int = 0
    """`EDITION` when the run began. A resumed run takes on no work that came with a later one."""
    steps: int = 0
    """Learner steps finished. An iteration is one step by each learner of the mode."""
    edits: EditCount = Field(default_factory=EditCount)
    episode_cost: Cost = Cost()
    """The active agent's cost per episode, as last measured."""
    val_is_readable: bool = False
    """Whether a reflector may read val tasks."""
    skipped_groups: int = 0
    learners: dict[str, Any] = Field(default_factory=dict)
    """Each learner's own memory, by its name."""
    log_sizes: dict[str, int] = Field(default_factory=dict)
    """The size of each log at the checkpoint. A resumed run writes any later lines again."""

    @property
    def teacher(self) -> Policy:
        """The baseline on the teacher's model. Nothing learned changes it, so its episodes are reused."""
        return self.start.teacher

    def memory(self, learner: str, model: type[M]) -> M:
        """Return that learner's memory. Changes to it are saved with the checkpoint."""
        try:
            memory = self.learners[learner] = model.model_validate(self.learners.get(learner, {}))
        except ValidationError:
            raise ConfigError(f"checkpoints/state.json: learners.{learner} is damaged; restore it") from None
        return memory
