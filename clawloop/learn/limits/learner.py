"""Checks the baseline against `constraints` before other learners start, and their agent once they end."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random

from pydantic import BaseModel

from clawloop.agent.policy import Policy
from clawloop.config.constraints import COSTS, Limit, limits_of
from clawloop.config.train import TrainConfig
from clawloop.core.errors import BudgetExhausted, RunFailed
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.task import Task
from clawloop.envs.protocol import Needs
from clawloop.learn.experience import Experience
from clawloop.learn.learner import AddOn, Block, Estimate, Extras, Summary, Workload
from clawloop.learn.limits.checking import FIRST_BATCH, PURPOSE, Check, Checker
from clawloop.learn.limits.search import Search
from clawloop.llm.prices import has_price
from clawloop.measure.constraints import score_limit, unreported, value_of
from clawloop.measure.held_out import HeldOutTest
from clawloop.measure.scores import EpisodeSummary
from clawloop.rollout.engine import Job
from clawloop.runs.result import Result

ENOUGH_TASKS = 8
"""The baseline is run until this many tasks have reported each metric. Learning then finds more for free."""
MAX_SURVEYED = 512
BUDGET_SHARE = 0.3
"""The most that is kept for the last check, as a share of what the tests leave."""
CHECKS_KEPT = 4
"""The checks' worth of episodes that it takes to find a breach and its cause, and to pass what is left."""
FEWEST_KEPT = CHECKS_KEPT * FIRST_BATCH


class LimitsMemory(BaseModel):
    allowance: int | None = None
    """The episodes kept for the last check. It is stored, so that a run that is cut off decides the same."""


class LimitsLearner(AddOn):
    """Sees only the baseline and the policy that the others return, so it holds any learner to the limits."""

    name = "limits"

    _surveyed: Sequence[EpisodeSummary] = ()
    _unmet: Sequence[Check] = ()
    _stop: BudgetExhausted | None = None

    @staticmethod
    def is_on(config: TrainConfig) -> bool:
        return bool(config.constraints)

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterator[str]:
        for role, client in config.llm_clients.items() if "usd" in config.constraints else ():
            if (role == "task" or (role == "teacher" and config.routing)) and not has_price(client):
                remedy = f"set llm_clients.{role}.input_price and output_price"
                yield f"constraints.usd: {client.model} has no known price; {remedy}"

    @staticmethod
    def extras(workload: Workload, learning: Estimate) -> Extras:
        config, rounds = workload.config, (workload.config.splits.folds or 0) + 1
        most, limits = _most(config), limits_of(config.constraints)
        survey = min(workload.sizes["train"] + workload.sizes["val"], MAX_SURVEYED)
        return Extras(
            "the limits",
            calls=rounds * workload.calls(FIRST_BATCH + 2 * most),
            least_calls=rounds * workload.calls(FIRST_BATCH + FEWEST_KEPT),
            close_calls=rounds * workload.calls(survey + CHECKS_KEPT * most * len(limits)),
            lines=[f"Limits: {'; '.join(map(str, limits))}."],
        )

    async def prepare(self, experience: Experience) -> None:
        if self.is_dry_run:
            return
        state, budget, memory = self.state, experience.budget, self._memory
        budget.reserve_for(state.policy)
        if memory.allowance is None:
            share = BUDGET_SHARE * budget.episodes_left(state.policy)
            memory.allowance = int(max(FEWEST_KEPT, min(share, CHECKS_KEPT * _most(self.config))))
            state.save()
        budget.last_episodes = memory.allowance
        budget.reserve_for(state.policy)
        state.emit(PhaseStarted("Checking the baseline against the limits"))
        self._surveyed = await self._survey(experience)
        self._unmet = await self._broken_by_baseline(self._checker(experience, self._surveyed))
        for finding in self._unmet:
            plan = "Learning goes on, to meet it if it can, and otherwise to do no worse"
            state.emit(Notice(f"Warning: the baseline already breaks the limit {finding}. {plan}."))

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        state, start = self.state, self.state.checkpoint.start
        experience.budget.last_episodes = 0
        experience.budget.reserve_for(policy)
        if self.is_dry_run or policy.version == start.version:
            return policy
        state.emit(PhaseStarted("Checking the limits"))
        # Only the kinds of episode that come before this check, so that a resumed run finds the same tasks.
        paid = (e for e in experience.runner.log if e.purpose in ("practice", "trial"))
        episodes = [*self._surveyed, *map(EpisodeSummary.of, paid)]
        search = Search(self._checker(experience, episodes), self._limits, policy)
        returned, dropped, unmet, reduced = await search.select()
        for change, finding in dropped.items():
            why = (
                f"with it, the agent broke the limit {finding}"
                if finding
                else "the budget ended before its check"
            )
            why += f"; what fits is kept: {reduced[change]}" if change in reduced else ""
            state.log_edit(change.record(policy), "dropped", step=state.steps, reason=why)
            state.emit(Notice(f"  dropped: {change} ({why})"))
            if change.part in (None, "weights"):  # the others are not counted as edits
                state.checkpoint.edits.kept = max(0, state.checkpoint.edits.kept - 1)
        self._stop = search.stop
        if returned is not start:
            self._unmet = unmet
        return returned

    @property
    def obstacle(self) -> str | None:
        problem = "before what was learned had passed the limits, so none of it is returned; raise it"
        return f"{self._stop} {problem}" if self._stop else None

    def after_learning(self, result: Result) -> None:
        result.broken_limits = [*map(str, self._unmet)]
        if self._stop:
            result.status = "budget_exhausted"

    def after_final(self, test: HeldOutTest) -> None:
        if not self.is_dry_run:
            test.result.constraints = [score_limit(each, test.final, test.baseline) for each in self._limits]
        for score in test.result.constraints:
            self.state.emit(Notice(f"On {test.result.split}, the limit {score}."))

    @staticmethod
    def summary(result: Result) -> Summary:
        return Summary(scores={"Limit": result.constraints})

    @staticmethod
    def report(result: Result | None, policy: Policy) -> Block:
        has_limits = result and (result.constraints or result.broken_limits)
        return Block("Limits", Path(__file__).with_name("report.html")) if has_limits else Block()

    @property
    def _limits(self) -> list[Limit]:
        return limits_of(self.config.constraints)

    @property
    def _memory(self) -> LimitsMemory:
        return self.state.memory(self.name, LimitsMemory)

    async def _survey(self, experience: Experience) -> list[EpisodeSummary]:
        """Run the baseline until enough tasks report each metric. Raises `RunFailed` if none reports one."""
        checker, tasks = self._checker(experience, []), _in_order(experience)[:MAX_SURVEYED]
        metrics, episodes = self.config.constraints.keys() - COSTS, list[EpisodeSummary]()

        def reports(metric: str) -> int:
            return sum(value_of(metric, each) is not None for each in episodes)

        with suppress(BudgetExhausted):
            while batch := tasks[len(episodes) : len(episodes) + FIRST_BATCH]:
                is_large = len(episodes) >= (self._memory.allowance or 0) / 2
                if episodes and all(reports(m) >= (1 if is_large else ENOUGH_TASKS) for m in metrics):
                    break
                episodes += await checker.run([Job(t, checker.baseline, purpose=PURPOSE) for t in batch])
        if not episodes:
            raise experience.budget.exhausted(checker.baseline)
        if all(each.reward is None for each in episodes):
            raise experience.runner.failure("every episode of the baseline on train and val errored")
        if missing := sorted(metric for metric in metrics if not reports(metric)):
            problem = f"constraints.{missing[0]}: on train and val, {unreported(missing[0], episodes)}"
            raise RunFailed(problem + ". If it is only rare, raise the budget" * (len(episodes) < len(tasks)))
        return episodes

    async def _broken_by_baseline(self, checker: Checker) -> list[Check]:
        broken = []
        with suppress(BudgetExhausted):
            for limit in self._limits:
                if limit.is_relative and limit.sign * (1 - limit.given(1)) >= 0:
                    continue  # it allows the baseline's own value
                if not (finding := await checker.check(checker.baseline, limit)).holds:
                    broken.append(finding)
        return broken

    def _checker(self, experience: Experience, episodes: Sequence[EpisodeSummary]) -> Checker:
        """Return a checker on the tasks that report each metric in these episodes."""
        tasks, ordered = {}, _in_order(experience)
        for metric in self.config.constraints:
            ids = {each.task_id for each in episodes if value_of(metric, each) is not None}
            tasks[metric] = [task for task in ordered if task.id in ids or metric in COSTS]
        most = (self._memory.allowance or FEWEST_KEPT) // CHECKS_KEPT
        return Checker(experience, self.state.checkpoint.start, tasks, most)


def _most(config: TrainConfig) -> int:
    """Return the episodes of one agent in a check, where the budget allows."""
    return max(FIRST_BATCH, config.gate.max_episodes // 4)


def _in_order(experience: Experience) -> list[Task]:
    """Return val and then train: less was fitted to val, and other learners reuse its episodes."""
    return [*experience.shuffled_val, *Random(0).sample(experience.train, len(experience.train))]
