"""The `dataset` environment: one reply to each row of the user's data."""

from dataclasses import dataclass

from clawloop.agent.agent import Agent
from clawloop.config.train import TrainConfig
from clawloop.core.task import Outcome, Task
from clawloop.data.rows import as_text
from clawloop.envs.dataset.chats import EXPECTS_CALL, TOOLS_KEY, grade_calls
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.tasks import as_label, load_tasks
from clawloop.envs.protocol import Built, Needs
from clawloop.envs.registry import register_env
from clawloop.grading.base import Grader, messages_of
from clawloop.grading.criteria import Criteria
from clawloop.grading.judge import can_grade
from clawloop.llm.factory import Clients
from clawloop.llm.protocol import Reply


@dataclass(frozen=True)
class SingleTurnAdapter:
    grader: Grader
    criteria: Criteria | None = None

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        tools = task.metadata.get(TOOLS_KEY)
        reply = await (agent.chat(messages_of(task), tools) if tools else agent.chat(messages_of(task)))
        if task.awaits_answer:
            return await as_label(self.grader, task, reply, is_mock=agent.client_config.is_mock)
        if not self.criteria:
            return await self._check(task, reply)
        checked = await self._check(task, reply) if can_grade(self.grader, task) else None
        return await self.criteria.grade(checked, [*messages_of(task), reply.message], as_text(task.answer))

    async def _check(self, task: Task, reply: Reply) -> Outcome:
        if EXPECTS_CALL in task.metadata:
            return await grade_calls(task, reply.message, reply.finish_reason == "length")
        return await self.grader.grade(task, reply.content, reply.finish_reason == "length")


def _needs(settings: DatasetConfig) -> Needs:
    return Needs(
        settings.roles,
        calls_per_episode=1 + settings.judge_calls,
        images=bool(settings.image_key),
        optional_roles=settings.optional_roles,
    )


@register_env("dataset", config_model=DatasetConfig, dry_run_safe=True, requires_config=True, needs=_needs)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Your own rows, from a file or Python, with a built-in grader, a judge or a function of yours."""
    settings = DatasetConfig.model_validate(config.env_config or {}).settled()
    grader = settings.make_grader(llm_clients)
    adapter = SingleTurnAdapter(grader, settings.make_criteria(llm_clients))
    return adapter, load_tasks(settings, grader, has_teacher=bool(config.teacher))
