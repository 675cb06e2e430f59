"""Weight steps."""

from clawloop.agent.policy import Policy
from clawloop.learn.workbench import Metrics, Workbench, train_metrics


class WeightsLearner:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench

    async def step(self) -> Metrics:
        episodes = await self._bench.practise(self._bench.config.weights.group_size, keep_turns=True)
        return train_metrics(episodes) | {"note": "weights are not trained yet"}

    async def finish(self, policy: Policy) -> Policy:
        return policy
