"""Make LLM agents better from their own experience."""

from clawloop.agent.agent import Agent
from clawloop.config.llm import LLMClientConfig
from clawloop.config.train import TrainConfig
from clawloop.core import events
from clawloop.core.task import Outcome, Task
from clawloop.envs.function.config import LLM
from clawloop.envs.protocol import Needs
from clawloop.envs.registry import ENV_BUILDERS, register_env
from clawloop.functions import check, optimize
from clawloop.launch.compare import compare
from clawloop.launch.evaluate import evaluate
from clawloop.launch.validation import load_config, validate_config
from clawloop.measure.comparison import Comparison
from clawloop.runs.directory import load
from clawloop.runs.result import Evaluation, Result
from clawloop.train import atrain, train

__version__ = "0.1.0"

__all__ = [
    "ENV_BUILDERS",
    "LLM",
    "Agent",
    "Comparison",
    "Evaluation",
    "LLMClientConfig",
    "Needs",
    "Outcome",
    "Result",
    "Task",
    "TrainConfig",
    "atrain",
    "check",
    "compare",
    "evaluate",
    "events",
    "load",
    "load_config",
    "optimize",
    "register_env",
    "train",
    "validate_config",
]
