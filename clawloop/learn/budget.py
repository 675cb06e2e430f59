"""What learning may spend: the ledger's caps, less a reserve for the final test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import pstdev

from clawloop.agent.policy import Policy
from clawloop.core.episode import Usage
from clawloop.core.errors import BudgetExhausted
from clawloop.llm.client import LLMClient
from clawloop.llm.ledger import Cost, Ledger
from clawloop.measure.scores import Measurement
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.checkpoint import Checkpoint

RESERVE_MARGIN = 1.2
"""The final test is given this many times the baseline's tokens, dollars and minutes."""


def spare_calls(max_calls: float, in_flight: float) -> int:
    """Return the calls kept for the final test's retries and for a kill: up to 1% of the cap."""
    return int(max(2, min(in_flight, max_calls / 100)))


@dataclass
class Budget:
    ledger: Ledger
    runner: Runner
    task_client: LLMClient
    checkpoint: Checkpoint
    baseline: Measurement | None = None
    """The baseline's test, which predicts the final test's cost. None where there is no test."""
    closing_episodes: int = 0
    """The episodes that the learners' `finish` will run before that test."""
    last_episodes: int = 0
    """The episodes of the last `finish`, which are kept from the other learners' too."""
    held_back: Cost = field(default_factory=Cost)
    """The budget that is kept for later work, like later folds."""

    @property
    def left(self) -> Cost:
        """The amount left under each cap, outside the reserve. Infinite where there is no cap."""
        caps = (getattr(self.ledger.budget, f"max_{name}") or math.inf for name in Cost._fields)
        amounts = zip(caps, self.ledger.spent, self.ledger.reserve, strict=True)
        return Cost(*(max(0.0, cap - spent - reserved) for cap, spent, reserved in amounts))

    @property
    def is_capped(self) -> bool:
        return any(map(math.isfinite, self.left))

    def episodes_left(self, policy: Policy) -> float:
        """Return how many more episodes fit under every cap, at their mean cost. Infinite with no cap."""
        return min(self._episodes_by_cap(policy).values())

    def exhausted(self, policy: Policy) -> BudgetExhausted:
        """Return the error that names the nearest cap."""
        by_cap = self._episodes_by_cap(policy)
        return self.ledger.exhausted(min(by_cap, key=by_cap.__getitem__))

    def affordable(self, jobs: Sequence[Job], share: float = 1.0) -> Sequence[Job]:
        """Return as many of the first jobs as fit in a share of what is left. Those on disk are free."""
        room = share * self.episodes_left(jobs[-1].policy) if jobs else 0
        new = accumulate(not self.runner.has_run(job) for job in jobs)
        return [job for job, count in zip(jobs, new, strict=True) if count <= room + 1e-6]

    def _episodes_by_cap(self, policy: Policy) -> dict[str, float]:
        each = self.runner.typical_cost(policy)
        minutes = self._episode_cost(self.baseline, policy, None).minutes if self.baseline else 0.0
        amounts = zip(
            Cost._fields, self.left, each._replace(calls=each.calls or 1, minutes=minutes), strict=True
        )
        return {name: left / cost if cost else math.inf if left else 0 for name, left, cost in amounts}

    def reserve_for(self, *policies: Policy) -> None:
        """Reserve the final test of whichever adds most to a prompt."""
        self._reserve(max(policies, key=lambda policy: policy.tokens), margin=True)

    def commit_to(self, winner: Policy) -> None:
        """Reserve its final test at what it cost on val, or raise `BudgetExhausted`."""
        cost = self.runner.typical_cost(winner)
        self._reserve(winner, margin=False, measured=cost)
        self.ledger.require(calls=0)
        self.checkpoint.episode_cost = cost
        self.reserve_for(winner)

    def cost_of_test(
        self, baseline: Measurement, policy: Policy, *, margin: bool = True, measured: Cost | None = None
    ) -> Cost:
        """Return the cost of `policy` on the baseline's tasks. Calls vary least, so their margin is least."""
        if not (episodes := baseline.episodes):
            return Cost()
        cost = Cost(*(amount * len(episodes) for amount in self._episode_cost(baseline, policy, measured)))
        if not margin:
            return cost
        # Three standard deviations of the difference between two tests.
        spread = 3 * pstdev(each.usage.calls for each in episodes) * math.sqrt(2 * len(episodes))
        in_flight = cost.calls * min(1, self.runner.engine.max_concurrency / len(episodes))
        calls = cost.calls + spread + spare_calls(self.ledger.budget.max_calls or 0, in_flight)
        return Cost(*(amount * RESERVE_MARGIN for amount in cost))._replace(calls=calls)

    def _reserve(self, policy: Policy, *, margin: bool, measured: Cost | None = None) -> None:
        test, each = Cost(), self.runner.typical_cost(policy)
        if self.baseline:
            test = self.cost_of_test(self.baseline, policy, margin=margin, measured=measured)
            each = self._episode_cost(self.baseline, policy, measured)
        episodes = self.closing_episodes + self.last_episodes
        self.ledger.reserve = test.plus(Cost(*(amount * episodes for amount in each))).plus(self.held_back)

    def _episode_cost(self, baseline: Measurement, policy: Policy, measured: Cost | None) -> Cost:
        """Return the baseline's episode cost plus what the policy adds, or the measured cost if more."""
        episodes = baseline.episodes
        usage = sum((each.usage for each in episodes), Usage())
        if usage.usd is None:  # it may have been stored before its model had a known price
            usage = Usage(usage.calls) + self.task_client.priced(usage.input_tokens, usage.output_tokens)
        added = usage.calls * max(0, policy.tokens - self.checkpoint.start.tokens)
        grown = Cost.of(usage + self.task_client.priced(added, 0), 1 / len(episodes))
        each = Cost(*map(max, grown, measured or self.checkpoint.episode_cost))
        seconds = [episode.seconds for episode in episodes]
        wall = sum(seconds) / min(len(seconds), self.runner.engine.max_concurrency) + max(seconds) / 2
        growth = each.tokens / grown.tokens if grown.tokens else 1
        return each._replace(minutes=wall / 60 / len(episodes) * growth)
