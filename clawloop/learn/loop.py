"""The learning loop, for a training run and a server alike."""

from collections.abc import Sequence
from typing import Protocol

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Learner, Metrics
from clawloop.learn.state import RunState


class Progress(Protocol):
    """How the caller of the loop counts, stores and announces its steps."""

    @property
    def steps(self) -> int:
        """The number of steps taken on this experience so far, including before a resume."""

    def on_iteration(self, number: int) -> None:
        """Note that a step of this iteration begins."""

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        """Count a finished step, and save the state."""

    def on_done(self) -> None:
        """Note that no learner expects another step to help."""

    def on_budget_stop(self, stop: BudgetExhausted) -> None:
        """Note that the budget has ended the steps. The learners still finish, unless this raises."""


async def learn(
    learners: Sequence[Learner], experience: Experience, state: RunState, progress: Progress
) -> Policy:
    """Take steps until the learners are done or a limit is reached, and return the policy to ship."""
    budget, stepping = experience.budget, [learner for learner in learners if learner.takes_steps]
    try:
        for learner in learners:
            await learner.prepare(experience)
        while (iterations := progress.steps // len(stepping)) < experience.max_iterations:
            if all(learner.is_done(experience) for learner in stepping):
                progress.on_done()
                break
            progress.on_iteration(iterations + 1)
            learner = stepping[progress.steps % len(stepping)]
            budget.reserve_for(state.policy)
            progress.on_step(learner, await learner.step(experience))
    except BudgetExhausted as stop:
        progress.on_budget_stop(stop)

    policy, budget.closing_episodes = state.policy, 0
    budget.reserve_for(policy)
    for learner in reversed(learners):  # so a playbook is weighed with the weights that are shipped
        policy = await learner.finish(experience, policy)
    return policy
