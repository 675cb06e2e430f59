"""`playbook.start_from` in a server. When what it gives has changed, that becomes a new version."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from clawloop.core.digest import digest
from clawloop.core.events import Notice
from clawloop.learn.state import RunState
from clawloop.learn.weights.learner import WeightsLearner
from clawloop.runs.directory import RunDir
from clawloop.runs.layout import LIVE_ADAPTERS
from clawloop.runs.starting import starting_policy
from clawloop.serve.config import LiveConfig


class StartMemory(BaseModel):
    """Digests of the parts of the agent that was last started from. The checkpoint has its playbook."""

    system_prompt: str | None = None
    weights: str | None = None
    """These two are None in a directory that did not note them, and then count as unchanged."""
    nearest: str | None = None
    router: str | None = None


def adopt_start(state: RunState, config: LiveConfig, *, is_first: bool) -> bool:
    """Adopt the agent of `start_from`, unless it was adopted before. Return whether it was new."""
    if config.playbook.start_from is None:
        return False
    path, before = Path(config.playbook.start_from), state.memory("start", StartMemory)
    if not path.exists() and not is_first:
        state.emit(Notice(f"Note: playbook.start_from: there is no {path}, so the active version stays."))
        return False
    if path.exists() and path.samefile(state.run.path):
        return False
    start = state.run.inherit(starting_policy(config))
    if start.nearest and (k := config.playbook.nearest_examples):
        start = replace(start, nearest=replace(start.nearest, k=k))
    now = state.checkpoint.learners["start"] = StartMemory(
        system_prompt=digest("" if config.system_prompt else start.system_prompt),
        weights=(start.weights or "").removeprefix(LIVE_ADAPTERS),
        nearest=start.nearest.version if start.nearest else None,
        router=start.router.version if start.router else None,
    )
    is_new = is_first or start.playbook != state.checkpoint.start.playbook
    is_new |= (before.nearest, before.router) != (now.nearest, now.router)
    is_new |= before.weights not in (None, now.weights)
    is_new |= not config.system_prompt and before.system_prompt not in (None, now.system_prompt)
    if not is_new:
        return False

    state.checkpoint.start = start
    if not path.is_dir():  # a file holds only a playbook, so the other parts stay as they are
        state.adopt(replace(state.policy, playbook=start.playbook))
        return True
    state.adopt(start)
    WeightsLearner.on_rollback(state, start)  # the adapter in training began from other weights
    earlier = RunDir(path)
    if start.system_prompt != earlier.policy().system_prompt:
        state.emit(Notice(f"Note: system_prompt replaces the one that {path} was measured with."))
    if (model := earlier.settings().model) != config.llm_clients["task"].model:
        state.emit(Notice(f"Note: llm_clients.task replaces {model}, which {path} was measured with."))
    return True


def model_of(run: Path) -> str:
    return RunDir(run).settings().model


def local_model(config: LiveConfig) -> str | None:
    task = config.llm_clients["task"]
    return task.model if task.provider == "local" else None
