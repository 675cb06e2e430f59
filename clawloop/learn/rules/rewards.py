"""Reading rewards on whatever scale a grader uses."""

from collections.abc import Sequence

from clawloop.core.task import FULL_REWARD
from clawloop.learn.rules.memory import Observation

FAULT = 1e-3
"""What a fault takes off the lowest reward: enough to break a tie."""
SHARPNESS = 2.5
"""An episode halfway between its task's worst and best is mostly a failure."""


class Scale:
    """From 0 to 1 if all the rewards are, and otherwise from the lowest to the highest."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        rewards = [each.reward for each in observations if each.reward is not None] or [0.0]
        self.worst, self._best = min(rewards), max(rewards)
        is_bounded = self.worst >= 0 and self._best <= FULL_REWARD
        self._low, self._high = (0.0, FULL_REWARD) if is_bounded else (self.worst, self._best)

    def share(self, run: Observation) -> float:
        """Return the reward as a share of the scale. A loss by error has none."""
        if run.reward is None or self._high == self._low:
            return 0.0
        return (run.reward - self._low) / (self._high - self._low)

    def is_success(self, run: Observation) -> bool:
        return self.share(run) == 1

    def passes(self, runs: Sequence[Observation]) -> list[float]:
        """Return how far each episode of one task counts as a pass, beside the task's other episodes."""
        is_worst = [run.reward == self.worst and not self.is_success(run) for run in runs]
        scores = [
            self.share(run) - FAULT * run.faults * worst - run.is_loss
            for run, worst in zip(runs, is_worst, strict=True)
        ]
        if (low := min(scores, default=0)) < (high := max(scores, default=0)):
            return [((score - low) / (high - low)) ** SHARPNESS for score in scores]
        return [float(self.is_success(run) or run.reward == self._best > self.worst) for run in runs]
