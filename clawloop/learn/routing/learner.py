"""Learns which requests need the teacher, once all other learning has finished."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer, is_above
from clawloop.config.train import AgentConfig, RoutingConfig, TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import seed_from
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.core.task import Split, Task
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Estimate, Learner, Metrics
from clawloop.learn.routing.measuring import ModelPair, cases_of, choose_threshold, fewest_cases, run_pairs
from clawloop.learn.state import RunState
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Cost
from clawloop.rollout.engine import Job

FEWEST_TASKS = 5
"""Of train, to fit on; and of val, to choose by."""
BUDGET_SHARE = 0.5
"""The most that is held back from the other learners, of what the tests leave."""


class RouterLearner(Learner):
    name = "router"
    roles = ("teacher",)
    takes_steps = False
    needs_unseen_val = True

    def __init__(self, config: AgentConfig, clients: Clients, state: RunState) -> None:
        super().__init__(config, clients, state)
        self._max_loss = (getattr(config, "routing", None) or RoutingConfig()).max_loss
        self._obstacle: str | None = None

    @staticmethod
    def estimate(config: TrainConfig, sizes: dict[Split, int]) -> Estimate:
        """Of the task's model. The teacher plays as many."""
        tasks = sizes["train"] + sizes["val"]
        return Estimate(episodes=tasks, least_episodes=min(tasks, 2 * FEWEST_TASKS))

    @staticmethod
    def on_rollback(state: RunState, target: Policy) -> None:
        """It remembers nothing: its episodes are on disk, and the same ones give the same router."""

    @property
    def obstacle(self) -> str | None:
        return self._obstacle

    async def prepare(self, experience: Experience) -> None:
        """Hold its part of the budget back. The tests alone size it, so a resumed run finds the same."""
        budget, checkpoint = experience.budget, self.state.checkpoint
        tests = len(budget.baseline.episodes) if budget.baseline else 0
        tasks = len(experience.train) + len(experience.val)
        student, teacher = map(experience.runner.typical_cost, (checkpoint.start.student, checkpoint.teacher))
        held = []
        for name, ours, theirs in zip(Cost._fields, student, teacher, strict=True):
            room = (getattr(self.config.budget, f"max_{name}") or 0) - tests * (2 * ours + theirs)
            held.append(min(tasks * (ours + theirs) or math.inf, BUDGET_SHARE * max(0.0, room)))
        budget.held_back = Cost(*held)

    async def step(self, experience: Experience) -> Metrics:
        return {}

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        experience.budget.held_back = Cost()
        experience.budget.reserve_for(policy)
        tasks = self._in_order(experience)
        pairs = await self._play(experience, policy, tasks)
        in_val = {task.id for task in experience.val}
        scored = [pair for pair in pairs if pair.lead is not None]
        train = [pair for pair in scored if pair.student.task_id not in in_val]
        val = [pair for pair in scored if pair.student.task_id in in_val]
        was_cut = len(pairs) < len(tasks)
        if min(len(train), len(val)) < FEWEST_TASKS:
            remedy = "raise the budget" if was_cut else "give it more tasks"
            self._obstacle = (
                f"a router needs both models' rewards on {FEWEST_TASKS} train and {FEWEST_TASKS} val tasks, "
                f"and has {len(train)} and {len(val)}; {remedy}"
            )
            return policy

        scorer = await in_thread(_fit, train)
        cases = cases_of(val, scorer, experience.val)
        threshold = choose_threshold(cases, self._max_loss)
        share = fmean(is_above(case.score, threshold) for case in cases)
        line = (
            f"The router learned from {counted(len(train), 'train task')}, "
            f"and sends {share:.0%} of {counted(len(val), 'val task')} to the teacher."
        )
        self.state.emit(Notice(line + " The budget allowed no more tasks." * was_cut))
        if threshold == "always" and len(val) < (fewest := fewest_cases(self._max_loss)):
            remedy = "the budget" if len(experience.val) >= fewest else "splits.val"
            problem = f"it takes {fewest:,} val tasks to show that a loss is within {self._max_loss:g}"
            self.state.emit(Notice(f"Warning: {problem}; raise {remedy} or routing.max_loss."))
        router = Router(
            task_model=self.clients["task"].config.model,
            teacher_model=self.clients["teacher"].config.model,
            teacher_playbook=self.state.checkpoint.teacher.playbook,
            threshold=threshold,
            scorer=scorer,
        )
        return replace(policy, router=router)

    def _in_order(self, experience: Experience) -> list[Task]:
        """Shuffled, and from train and val in turn, so that a small budget serves both."""
        rng = random.Random(seed_from(self.config.seed, self.name))
        splits = [rng.sample(tasks, len(tasks)) for tasks in (experience.train, experience.val)]
        return [tasks[n] for n in range(max(map(len, splits))) for tasks in splits if n < len(tasks)]

    async def _play(self, experience: Experience, student: Policy, tasks: Sequence[Task]) -> list[ModelPair]:
        """Both models play the first tasks, as many as the budget allows."""
        runner, policies = experience.runner, (student, self.state.checkpoint.teacher)

        def unplayed(task: Task) -> list[Job]:
            return [job for policy in policies if not runner.has_run(job := Job(task, policy))]

        jobs = [job for task in tasks for job in unplayed(task)]
        self.state.emit(PhaseStarted("Both models play train and val", len(jobs)))
        with suppress(BudgetExhausted):
            while batch := self._affordable(experience, jobs):
                await runner.rewards(batch)
                jobs = jobs[len(batch) :]
        return await run_pairs(runner, *policies, [*takewhile(lambda task: not unplayed(task), tasks)])

    @staticmethod
    def _affordable(experience: Experience, jobs: list[Job]) -> list[Job]:
        """A job is priced as the dearer model's, so what that overstates is left for the next batch."""
        policies = {job.policy.by_teacher: job.policy for job in jobs}.values()
        room = min(map(experience.budget.episodes_left, policies), default=0)
        return jobs[: int(min(len(jobs), room + 1e-6))]


def _fit(pairs: Sequence[ModelPair]) -> Scorer:
    leads = [pair.lead or 0.0 for pair in pairs]
    if len(set(leads)) == 1:
        return Scorer(bias=leads[0])
    from clawloop.learn.routing.fitting import fit_scorer  # scikit-learn takes a second to import

    return fit_scorer([pair.opening for pair in pairs], leads)
