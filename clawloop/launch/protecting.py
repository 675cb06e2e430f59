"""Checking `playbook.protect` before anything is paid for, where the agent's texts are known by then."""

from collections.abc import Iterable
from itertools import chain

from clawloop.agent.protection import refuse_unmatched
from clawloop.config.train import TrainConfig
from clawloop.core.task import Task
from clawloop.learn.rules.texts import own_texts_in

_SEND_ONLY_THEIR_TASKS = ("dataset", "math", "traces")
"""Any other environment may add prompts and tools, so its first episodes are checked instead."""


def check_protect(config: TrainConfig, tasks: Iterable[Task]) -> None:
    """Raise `ConfigError` for a protected passage that no request of the run can hold."""
    if config.env_type in _SEND_ONLY_THEIR_TASKS:
        sent = (own_texts_in(t.input, t.metadata.get("tools") if t.is_logged else None) for t in tasks)
        refuse_unmatched(config.playbook.protect, chain([config.system_prompt], chain.from_iterable(sent)))
