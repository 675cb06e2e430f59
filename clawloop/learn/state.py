"""Where learning stands, and the only way in which a learner changes it."""

from typing import Any

from clawloop.agent.policy import Policy
from clawloop.core.events import EditJudged, Listener
from clawloop.learn.comparison import Verdict
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.writer import RunWriter


class RunState:
    """The policy, the learners' memories and the edit log. They reach the disk together, on `save`."""

    def __init__(self, run: RunWriter, checkpoint: Checkpoint, emit: Listener) -> None:
        self.run, self.checkpoint, self.emit = run, checkpoint, emit
        self.memory = checkpoint.memory

    @property
    def policy(self) -> Policy:
        return self.checkpoint.policy

    @property
    def steps(self) -> int:
        return self.checkpoint.steps

    def adopt(self, policy: Policy) -> None:
        self.checkpoint.policy = policy

    def save(self) -> None:
        self.run.save(self.checkpoint)

    def log_edit(self, edit: dict[str, Any], verdict: str, **details: Any) -> None:
        self.run.edits.append({"step": self.steps + 1, **edit, "verdict": verdict, **details})

    def record_edit(
        self, change: str, edit: dict[str, Any], candidate: Policy, verdict: Verdict, step: int = 0
    ) -> None:
        """Log and announce the verdict on an edit made at `step`, or now. `change` describes it in words."""
        step = step or self.steps + 1
        self.checkpoint.edits.kept += verdict.kept
        outcome = "kept" if verdict.kept else "rejected"
        self.log_edit(edit, outcome, step=step, policy=candidate.version, evidence=verdict.model_dump())
        counts = verdict.model_dump(include={"wins", "losses", "episodes", "gain"})
        self.emit(EditJudged(change, verdict.kept, str(verdict), step, **counts))
