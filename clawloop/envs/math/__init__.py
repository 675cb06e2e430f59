"""The `math` environment."""

from typing import Literal, get_args

from clawloop.agent.agent import Agent
from clawloop.config.fields import NonNegativeInt, PositiveInt, Section
from clawloop.config.train import TrainConfig
from clawloop.core.task import Outcome, Task
from clawloop.envs.answers import NoAnswer, final_number
from clawloop.envs.math.generator import Difficulty, generate
from clawloop.envs.numbers import as_number
from clawloop.envs.protocol import Built
from clawloop.envs.registry import register_env
from clawloop.llm.factory import Clients


class MathConfig(Section):
    """Generated problems."""

    difficulty: Literal[Difficulty, "mixed"] = "mixed"
    """Which problems are generated."""
    num_tasks: PositiveInt = 400
    """How many."""
    seed: NonNegativeInt = 0
    """Fixes the problems."""


class MathAdapter:
    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        reply = await agent.chat([{"role": "user", "content": task.input}])
        cut_off = reply.finish_reason == "length"
        note = "The reply was cut off at max_tokens. " if cut_off else ""
        expected = as_number(task.answer)
        assert expected
        try:
            number, text = final_number(reply.content, task.input, cut_off)
        except NoAnswer as reason:
            return Outcome(0, f"{note}{reason} Expected: {task.answer}")
        if number.equals(expected):
            return Outcome(1, f"{note}Correct.")
        return Outcome(0, f"{note}The answer {text} is wrong. Expected: {task.answer}")


@register_env("math", config_model=MathConfig, dry_run_safe=True)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Maths problems, generated or from GSM8K or MATH files, graded on the final answer."""
    settings = MathConfig.model_validate(config.env_config or {})
    levels = get_args(Difficulty) if settings.difficulty == "mixed" else [settings.difficulty]
    return MathAdapter(), generate(levels, settings.num_tasks, settings.seed)
