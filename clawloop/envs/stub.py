"""The stub that a dry run uses in place of an environment that needs the outside world."""

from collections.abc import Sequence

from clawloop.agent.agent import Agent
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import gather
from clawloop.core.task import Outcome, Split, Task
from clawloop.data.rows import as_text
from clawloop.envs.protocol import Built
from clawloop.llm.factory import Clients
from clawloop.llm.mock import TAUGHT_REPLY

HELD_OUT_TASKS = 8


class _StubAdapter:
    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        reply = await agent.chat([{"role": "user", "content": as_text(task.input)}])
        return Outcome(float(reply.content == TAUGHT_REPLY), "This is stub feedback.")

    async def run_batch(self, tasks: Sequence[Task], agents: Sequence[Agent]) -> list[Outcome]:
        return await gather(map(self.run_episode, tasks, agents))


def build_stub(config: TrainConfig, llm_clients: Clients) -> Built:
    sizes: dict[Split, int] = {
        "train": max(1, config.episodes_per_iter),
        "val": HELD_OUT_TASKS,
        "test": HELD_OUT_TASKS,
    }
    names = [(f"stub {split} task {n}", split) for split, size in sizes.items() for n in range(size)]
    is_pinned = not config.splits.folds
    return _StubAdapter(), [Task(name, name, split=split if is_pinned else None) for name, split in names]
