"""Learns which requests need the teacher, once all other learning has finished."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from statistics import fmean

from clawloop.agent.embedder import Embedder
from clawloop.agent.examples import asking
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer, is_above, opening_of
from clawloop.config.train import RoutingConfig, TrainConfig
from clawloop.core.concurrency import in_thread
from clawloop.core.digest import seed_from
from clawloop.core.errors import BudgetExhausted, require_extra
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.core.task import Task
from clawloop.envs.protocol import Needs
from clawloop.learn.embeddings import embedder_for, embedding_extras
from clawloop.learn.experience import Experience
from clawloop.learn.learner import AddOn, Estimate, Extras, Workload
from clawloop.learn.routing.measuring import (
    ModelPair,
    cases_of,
    choose_threshold,
    fewest_cases,
    measure_routed,
    run_pairs,
)
from clawloop.learn.routing.reporting import block_of, summary_of
from clawloop.llm.ledger import Cost
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import Measurement
from clawloop.rollout.engine import Job

FEWEST_TASKS = 5
"""The fewest train tasks to fit on, and the fewest val tasks to choose the threshold by."""
BUDGET_SHARE = 0.5
"""The most that is held back from the other learners, as a share of what the tests leave."""


class InheritedRouter(AddOn):
    """Keeps the router of `playbook.start_from`, if there is one, in a run that learns none."""

    name = "router"

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return config.routing is None

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        return replace(policy, router=self.state.checkpoint.start.router)

    async def measure_final(
        self, test: HeldOutTest, policy: Policy, tasks: Sequence[Task]
    ) -> Measurement | None:
        if not (router := policy.router):
            return None
        routed, test.result.routing = await measure_routed(
            test.runner, policy, router, tasks, test.trials, self.clients.get("embedder")
        )
        return routed


class RouterLearner(InheritedRouter):
    """Fits a new router. If there are too few tasks for that, it keeps the inherited one."""

    roles = ("teacher",)
    needs_unseen_val = True

    _obstacle: str | None = None

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return config.routing is not None

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterator[str]:
        if not config.teacher:
            yield "routing: needs a stronger model to route to; add llm_clients.teacher"

    @staticmethod
    def fold_problems(config: TrainConfig) -> Iterator[str]:
        yield "splits.folds: a router cannot be cross-validated; use splits.test"

    @staticmethod
    def check_installed() -> None:
        require_extra("routing", "routing", "sklearn")

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        return Estimate(expert_tasks=math.inf)

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        tasks = workload.sizes["train"] + workload.sizes["val"]
        # The least is both models'. It holds back up to half of what the tests leave; a step needs the rest.
        step = workload.rounds(learning) * (workload.calls(learning.least_episodes) + learning.calls_per_step)
        whole, fewest = (workload.calls(2 * n) for n in (tasks, min(tasks, 2 * FEWEST_TASKS)))
        embedding, least = embedding_extras(workload), min(whole, max(fewest, step))
        calls = workload.calls(tasks) + embedding.calls
        return Extras("a router", calls=calls, least_calls=least, lines=embedding.lines)

    summary = staticmethod(summary_of)
    report = staticmethod(block_of)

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

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        experience.budget.held_back = Cost()
        experience.budget.reserve_for(policy)
        tasks = self._in_order(experience)
        # Most agents are sent a task as it is. Embed those now, since episodes may spend all that is left.
        tested = experience.budget.baseline.tasks if experience.budget.baseline else ()
        embedder = await self._embedder(experience, [opening_of(asking(t)) for t in (*tasks, *tested)])
        pairs = await self._run_both(experience, policy, tasks)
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
            return await super().finish(experience, policy)

        max_loss = (self.config.routing or RoutingConfig()).max_loss
        embedder = embedder and await self._embedder(experience, [pair.opening for pair in scored])
        scorer = await in_thread(_fit, train, embedder)
        cases = cases_of(val, scorer, experience.val)
        threshold = choose_threshold(cases, max_loss)
        share = fmean(is_above(case.score, threshold) for case in cases)
        line = (
            f"The router learned from {counted(len(train), 'train task')}, "
            f"and sends {share:.0%} of {counted(len(val), 'val task')} to the teacher."
        )
        self.state.emit(Notice(line + " The budget allowed no more tasks." * was_cut))
        if threshold == "always" and len(val) < (fewest := fewest_cases(max_loss)):
            remedy = "the budget" if len(experience.val) >= fewest else "splits.val"
            problem = f"it takes {fewest:,} val tasks to show that a loss is within {max_loss:g}"
            self.state.emit(Notice(f"Warning: {problem}; raise {remedy} or routing.max_loss."))
        router = Router(
            task_model=self.clients["task"].config.model,
            teacher_model=self.clients["teacher"].config.model,
            teacher_playbook=self.state.checkpoint.teacher.playbook,
            threshold=threshold,
            scorer=scorer,
        )
        return replace(policy, router=router)

    async def _embedder(self, experience: Experience, texts: Sequence[str]) -> Embedder | None:
        return None if self.is_dry_run else await embedder_for(texts, self.clients, experience, self.state)

    def _in_order(self, experience: Experience) -> list[Task]:
        """Return the tasks shuffled, from train and val in turn, so that a small budget serves both."""
        rng = random.Random(seed_from(self.config.seed, self.name))
        splits = [rng.sample(tasks, len(tasks)) for tasks in (experience.train, experience.val)]
        return [tasks[n] for n in range(max(map(len, splits))) for tasks in splits if n < len(tasks)]

    async def _run_both(
        self, experience: Experience, student: Policy, tasks: Sequence[Task]
    ) -> list[ModelPair]:
        """Run both models on the first tasks, as many as the budget allows."""
        runner, policies = experience.runner, (student, self.state.checkpoint.teacher)

        def missing(task: Task) -> list[Job]:
            return [
                job for policy in policies if not runner.has_run(job := Job(task, policy, purpose="routing"))
            ]

        jobs = [job for task in tasks for job in missing(task)]
        self.state.emit(PhaseStarted("Both models run train and val", len(jobs)))
        with suppress(BudgetExhausted):
            while batch := self._affordable(experience, jobs):
                await runner.rewards(batch)
                jobs = jobs[len(batch) :]
        return await run_pairs(runner, *policies, [*takewhile(lambda task: not missing(task), tasks)])

    @staticmethod
    def _affordable(experience: Experience, jobs: list[Job]) -> list[Job]:
        """Return the first jobs that fit at the dearer model's price. The next batch uses what is left."""
        policies = {job.policy.by_teacher: job.policy for job in jobs}.values()
        room = min(map(experience.budget.episodes_left, policies), default=0)
        return jobs[: int(min(len(jobs), room + 1e-6))]


def _fit(pairs: Sequence[ModelPair], embedder: Embedder | None) -> Scorer:
    leads = [pair.lead or 0.0 for pair in pairs]
    if len(set(leads)) == 1:
        return Scorer(bias=leads[0])
    from clawloop.learn.routing.fitting import fit_scorer  # scikit-learn takes a second to import

    return fit_scorer([pair.opening for pair in pairs], leads, embedder)
