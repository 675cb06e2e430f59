"""What a learner works with."""

import random
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode, Usage
from clawloop.core.events import EditJudged, Listener
from clawloop.core.task import Task
from clawloop.learn.gate import Gate, Verdict
from clawloop.learn.measure import Measurement
from clawloop.learn.plan import RESERVE_MARGIN
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Cost, Ledger
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.writer import RunWriter

Metrics = dict[str, Any]


class Learner(Protocol):
    """Keeps its memory in `bench.state.learners`, and may be cut off at any `await` and made anew."""

    async def step(self) -> Metrics:
        """Practise, and change `bench.state`. The loop saves it afterwards, with the metrics."""

    async def finish(self, policy: Policy) -> Policy:
        """The agent to hand back, given the one in force. Learning may be resumed after this."""


@dataclass(kw_only=True)
class Workbench:
    config: AgentConfig
    run: RunWriter
    state: Checkpoint
    clients: Clients
    ledger: Ledger
    runner: Runner
    gate: Gate
    emit: Listener
    train_tasks: list[Task]
    episodes_per_step: int
    playbook_only_steps: int = 0
    """The length of the run, if the playbook alone can change: then the next step can be foreseen."""
    baseline: Measurement | None = None
    """What the final test is expected to cost, if there will be one."""
    closing_episodes: int = 0
    """What a learner's `finish` will play before that test."""

    @property
    def policy(self) -> Policy:
        return Policy(self.config.system_prompt, self.state.playbook, self.state.weights)

    def save(self) -> None:
        self.state.skipped_groups = self.runner.skipped_groups
        self.run.save(self.state)

    async def practise(
        self, group_size: int = 1, *, keep_turns: bool = False, and_then: int = 0
    ) -> list[Episode]:
        """This step's train episodes, `group_size` in a row for each task.

        They are begun only if the budget also covers `and_then` episodes more.
        """
        jobs = [job._replace(keep_turns=keep_turns) for job in self._practice(self.state.steps, group_size)]
        self.runner.require(jobs, and_then)
        return await self.runner.episodes(jobs, group_size if group_size > 1 else None)

    async def practise_ahead(self) -> None:
        """Play the next step's episodes now. It will find them on disk, if the agent is still the same."""
        step = self.state.steps + 1
        jobs = self._practice(step, 1) if step < self.playbook_only_steps else []
        if self.runner.affords(jobs, and_then=self.gate.looks.fewest_episodes):
            await self.runner.rewards(jobs)

    async def judge(self, current: Policy, candidate: Policy) -> Verdict:
        """The gate's verdict. A winner whose final test the budget cannot cover ends learning instead."""
        self.reserve_final_test(current, candidate)
        verdict = await self.gate.judge(current, candidate)
        if verdict.kept:
            self.afford(candidate)
        return verdict

    def afford(self, winner: Policy) -> None:
        """Set aside its final test at what it cost on val, or raise `BudgetExhausted`."""
        cost = self.runner.typical_cost(winner)
        self._reserve(winner, cost, margin=1.0)
        self.ledger.require(calls=0)
        self.state.episode_cost = cost
        self.reserve_final_test(winner)

    def record_edit(self, change: str, edit: dict[str, Any], candidate: Policy, verdict: Verdict) -> None:
        """Log a gated change. It stands once the state is saved."""
        self.state.edits.tried += 1
        self.state.edits.kept += verdict.kept
        self.log_edit(
            edit,
            "kept" if verdict.kept else "rejected",
            policy=candidate.version,
            evidence=verdict.model_dump(),
        )
        counts = verdict.model_dump(include={"wins", "losses", "episodes", "gain"})
        self.emit(EditJudged(change, verdict.kept, str(verdict), self.state.steps + 1, **counts))

    def log_edit(self, edit: dict[str, Any], verdict: str, **details: Any) -> None:
        self.run.edits.append({"step": self.state.steps + 1, **edit, "verdict": verdict, **details})

    def reserve_final_test(self, *policies: Policy) -> None:
        """For whichever of them has the longest playbook."""
        longest = max(policies, key=lambda policy: policy.playbook.tokens)
        self._reserve(longest, self.state.episode_cost, RESERVE_MARGIN)

    def _practice(self, step: int, group_size: int) -> list[Job]:
        """Every epoch has its own order."""
        policy, count, size = self.policy, self.episodes_per_step // group_size, len(self.train_tasks)
        orders: dict[int, list[Task]] = {}
        tasks: list[Task] = []
        for position in range(step * count, (step + 1) * count):
            epoch, index = divmod(position, size)
            if epoch not in orders:
                dice = random.Random(seed_from(self.config.seed, epoch))
                orders[epoch] = dice.sample(self.train_tasks, size)
            tasks += [orders[epoch][index]] * group_size
        return [Job(task, policy, step * self.episodes_per_step + n) for n, task in enumerate(tasks)]

    def _reserve(self, policy: Policy, measured: Cost, margin: float) -> None:
        """Set aside the baseline's cost grown by the playbook, or what the agent has cost since if more."""
        if self.baseline is None:
            return
        played = self.baseline.played
        usage = sum((each.usage for each in played), Usage())
        added = usage.calls * max(0, policy.playbook.tokens - self.state.start.tokens)
        grown = Cost.of(usage + self.clients["task"].priced(added, 0), 1 / len(played))
        each = Cost(*map(max, grown, measured))
        seconds = [episode.seconds for episode in played]
        wall = sum(seconds) / min(len(seconds), self.runner.engine.max_concurrency) + max(seconds) / 2
        each = each._replace(
            minutes=wall / 60 / len(played) * (each.tokens / grown.tokens if grown.tokens else 1)
        )
        self.ledger.reserve = Cost(
            *(amount * (len(played) * margin + self.closing_episodes) for amount in each)
        )


def train_metrics(episodes: list[Episode]) -> Metrics:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {"train_reward": fmean(rewards) if rewards else None, "errors": len(episodes) - len(rewards)}
