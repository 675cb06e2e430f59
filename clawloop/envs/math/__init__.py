"""The `math` environment: one reply to each problem, graded on its final answer."""

from clawloop.config.train import TrainConfig
from clawloop.envs.dataset import SingleTurnAdapter
from clawloop.envs.math.grader import MathGrader
from clawloop.envs.math.tasks import MathConfig, load_tasks
from clawloop.envs.protocol import Built, Needs
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


class MathAdapter(SingleTurnAdapter):
    grader: MathGrader

    async def close(self) -> None:
        await self.grader.checker.close()


@register_env(
    "math", config_model=MathConfig, dry_run_safe=True, needs=lambda _: Needs(optional_roles=("judge",))
)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Maths problems, generated or from GSM8K or MATH files, graded on the final answer."""
    grader, settings = MathGrader(llm_clients), MathConfig.model_validate(config.env_config or {})
    return MathAdapter(grader), (
        task if task.reply else grader.with_reply(task) for task in load_tasks(settings)
    )
