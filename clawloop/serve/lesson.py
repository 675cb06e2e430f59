"""The learning in one live step: training's playbook learner, trainer and gate, on replayed turns."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, Field

from clawloop.agent.playbook import Example, Playbook
from clawloop.core.episode import Episode
from clawloop.learn.playbook.edits import Edit
from clawloop.learn.playbook.learner import PlaybookLearner
from clawloop.learn.playbook.memory import Memory as PlaybookMemory
from clawloop.learn.playbook.memory import Rejection
from clawloop.learn.weights.samples import samples_of
from clawloop.learn.weights.trainer import Trainer
from clawloop.learn.workbench import Metrics, Workbench
from clawloop.runs.checkpoint import Checkpoint
from clawloop.runs.directory import CHECKPOINTS

ADAPTER_PREFIX = "adapter-"
ROLLED_BACK = "rolled back by the operator"


class LiveMemory(BaseModel):
    head: str | None = None
    """The adapter in training. One step changes little, so it is kept until it beats the served one."""
    trained: int = 0
    rejected_on: list[str] = Field(default_factory=list)
    """The held-back tasks at the time when rejections were last forgotten."""
    last_step: Metrics | None = None


def memories(state: Checkpoint) -> tuple[LiveMemory, PlaybookMemory]:
    return state.memory("serve", LiveMemory), state.memory("playbook", PlaybookMemory)


async def learn_playbook(bench: Workbench, episodes: Sequence[Episode]) -> Metrics:
    live, memory = memories(bench.state)
    # Traffic drifts, so an edit that did nothing for the old held-back turns may help with the new.
    val = [task.id for task in bench.gate.val]
    if len(set(val) - set(live.rejected_on)) >= len(val) / 2:
        memory.rejected = {key: each for key, each in memory.rejected.items() if each.reason == ROLLED_BACK}
        memory.near_misses, memory.pooled, live.rejected_on = [], 1, val
    learner = PlaybookLearner(bench)
    if memory.pending:  # from a step that was cut off
        await learner.learn_from([])
    memory.pending = None
    return await learner.learn_from(episodes)


async def learn_weights(bench: Workbench, trainer: Trainer) -> Metrics:
    """Trains on fresh groups, drawn under today's playbook: a served reply has none to be compared with."""
    (live, _), state, config = memories(bench.state), bench.state, bench.config.weights
    source, size = live.head or state.weights, config.group_size
    pupil = replace(bench, state=state.model_copy(update={"weights": source}))
    episodes = await pupil.practise(size, keep_turns=True)
    samples = [
        sample
        for start in range(0, len(episodes), size)
        for sample in samples_of(episodes[start : start + size], pupil.policy, config.loss)
    ]
    if not samples:
        raise bench.runner.failure("every replay errored")
    name, folder = f"{CHECKPOINTS}/{ADAPTER_PREFIX}{live.trained + 1:04d}", bench.run.path
    step = await trainer.step(samples, folder / source if source else None, folder / name)
    if step.skipped:
        return {"note": f"no weight update: {step.skipped}"}
    live.head, live.trained = name, live.trained + 1
    bench.save()

    candidate = replace(bench.policy, weights=name)
    verdict = await bench.judge(bench.policy, candidate)
    bench.record_edit(f"adapter {name}", {"op": "weights", "weights": name}, candidate, verdict)
    if verdict.kept:
        state.weights = name
    if verdict.finding in ("better", "worse"):
        live.head = None
    return step.metrics | {"weights": name}


def unlearn(state: Checkpoint, playbook: Playbook, weights: str | None) -> None:
    """Go back to these, and bar the edits made since: the evidence that won them would win them again."""
    live, memory = memories(state)
    old = {entry.id: entry for entry in playbook.entries}
    edits = [Edit(op="remove", id=id) for id in old.keys() - {entry.id for entry in state.playbook.entries}]
    for entry in state.playbook.entries:
        if isinstance(entry, Example):
            if entry.id not in old:
                edits.append(Edit(op="add", task_id=entry.task_id, messages=entry.messages))
        elif entry.id not in old:
            edits.append(Edit(op="add", text=entry.text))
        elif entry != old[entry.id]:
            edits.append(Edit(op="revise", id=entry.id, text=entry.text))
    memory.rejected |= {edit.key: Rejection(edit=edit, reason=ROLLED_BACK) for edit in edits}
    memory.pending, memory.near_misses, memory.pooled = None, [], 1
    state.playbook, state.weights, live.head = playbook, weights, None
