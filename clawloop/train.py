"""The public way to train."""

from clawloop.config.llm import LLMClientConfig
from clawloop.config.train import TrainConfig
from clawloop.core.concurrency import run_blocking
from clawloop.core.events import Listener, print_event
from clawloop.envs.registry import ENV_BUILDERS
from clawloop.launch.training import train_into
from clawloop.launch.validation import validate_config
from clawloop.runs.result import Result

__all__ = ["ENV_BUILDERS", "LLMClientConfig", "TrainConfig", "atrain", "train", "validate_config"]


def train(
    config: TrainConfig, *, dry_run: bool = False, resume: bool = False, on_event: Listener = print_event
) -> Result:
    """Train an agent, and measure its gain on held-out tasks. Works inside a running event loop too.

    Bad config or input raises a `ValueError` before any call. A run that fails is returned, with the
    status `failed` and a `message`. Ctrl-C saves the run for `resume`, and raises `KeyboardInterrupt`.
    """
    return run_blocking(atrain(config, dry_run=dry_run, resume=resume, on_event=on_event))


async def atrain(
    config: TrainConfig, *, dry_run: bool = False, resume: bool = False, on_event: Listener = print_event
) -> Result:
    """`train`, on the caller's event loop. Cancelling it saves the run for `resume`."""
    result = Result()
    await train_into(result, config, dry_run=dry_run, resume=resume, emit=on_event)
    return result
