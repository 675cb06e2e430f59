"""Supervised training before GRPO. It goes in parts, each a checkpoint that a resumed run goes on from."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from math import ceil

from pydantic import BaseModel

from clawloop.agent.agent import with_policy
from clawloop.agent.examples import answered_chat, asking
from clawloop.agent.policy import Policy
from clawloop.config.weights import WeightsConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.errors import RunFailed
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import Message, Tool, counted
from clawloop.core.task import Task
from clawloop.envs.dataset.chats import TOOLS_KEY, right_call
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Workload
from clawloop.learn.state import RunState
from clawloop.llm.checkpoints import retire
from clawloop.llm.protocol import Request
from clawloop.llm.trainer import Demonstration, Exchange, SupervisedUpdate, Trainer
from clawloop.rollout.engine import Job
from clawloop.runs.layout import WARM_ADAPTERS


def from_answer(task: Task, policy: Policy) -> Demonstration | None:
    """Return the known answer as a demonstration. Earlier replies in the chat are context, and untaught."""
    chat = [*asking(task), call] if (call := right_call(task)) else answered_chat(task)
    tools = task.metadata.get(TOOLS_KEY) if isinstance(task.metadata, dict) else None
    return [_exchange(chat, tools, policy, task.id)] if chat else None


def from_episode(episode: Episode, policy: Policy) -> Demonstration | None:
    """Return a success as a demonstration: its very tokens if `policy` sampled them, else its messages."""
    if episode.turns and episode.policy == policy.version:
        return episode.turns
    return [
        _exchange(chat, episode.tools, policy, episode.task_id) for chat in _chats(episode.messages)
    ] or None


def _chats(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation up to each reply. A greeting that nobody asked for is the environment's."""
    was_asked = False
    for n, message in enumerate(messages, 1):
        was_asked |= message.get("role") == "user"
        if was_asked and message.get("role") == "assistant":
            yield messages[:n]


def _exchange(chat: list[Message], tools: list[Tool] | None, policy: Policy, task_id: str) -> Exchange:
    request = with_policy(Request(chat[:-1], tools), policy, task_id=task_id)
    return Exchange([*request.messages, chat[-1]], request.tools)


PART_UPDATES = 50
RISING_SHARE = 0.05
SAMPLE = 2 * 10**6
"""The draw on which train tasks are run, apart from GRPO's and the comparisons'."""


class WarmStartMemory(BaseModel):
    parts: int = 0
    is_done: bool = False


def warm_start_episodes(workload: Workload) -> int:
    """Return how many train tasks the agent runs to find successes to imitate."""
    if workload.has_expert:
        return workload.labelled("train")
    calls = sum(map(bool, map(right_call, workload.splits["train"]))) if workload.splits else 0
    return workload.sizes["train"] - workload.known_answers - calls


async def warm_start(
    trainer: Trainer, experience: Experience, state: RunState, config: WeightsConfig, seed: int
) -> None:
    """Train on the demonstrations, and leave the adapter active but untested."""
    memory = state.memory("warm_start", WarmStartMemory)
    if memory.is_done:
        return
    state.emit(PhaseStarted("Warm start"))
    updates = schedule(await _demonstrations(experience, state, memory.parts > 0), config, seed)
    parts = [updates[start : start + PART_UPDATES] for start in range(0, len(updates), PART_UPDATES)]
    for number, part in enumerate(parts[memory.parts :], memory.parts + 1):
        experience.budget.ledger.require(calls=0)
        name, source = f"{WARM_ADAPTERS}{number:04d}", state.policy.weights
        trained = await trainer.imitate(
            part, state.run.path / source if source else None, state.run.path / name
        )
        if trained.skipped:
            raise RunFailed(f"the warm start cannot go on: {trained.skipped}")
        state.adopt(replace(state.policy, weights=name))
        memory.parts = number
        position = {"iteration": 0, "step": 0, "policy": state.policy.version, "weights": name}
        state.run.metrics.append(position | trained.metrics | asdict(experience.budget.ledger.usage))
        state.save()
        if source:
            retire(state.run.path / source, keep_adapter=source == state.checkpoint.start.weights)
        loss = f": loss {trained.metrics['loss']:.2f}" if "loss" in trained.metrics else ""
        state.emit(Notice(f"Warm start, part {number} of {len(parts)}{loss}"))
    if state.policy.weights:  # GRPO's gradients have another scale, so its optimiser starts afresh
        retire(state.run.path / state.policy.weights, keep_adapter=True)
    memory.is_done = True
    state.save()


def schedule(
    demonstrations: Sequence[Demonstration], config: WeightsConfig, seed: int
) -> list[SupervisedUpdate]:
    """Return the updates of shuffled passes. The learning rate rises briefly, then falls towards 0."""
    count, size = len(demonstrations), config.warm_start_batch_size
    batches = []
    for epoch in range(config.warm_start_epochs):
        order = random.Random(seed_from(seed, "warm start", epoch)).sample(demonstrations, count)
        batches += [order[start : start + size] for start in range(0, count, size)]
    rising, total = ceil(RISING_SHARE * len(batches)), len(batches)
    shares = (min((n + 1) / rising, (total - n) / (total - rising + 1)) for n in range(total))
    return [
        SupervisedUpdate(b, share * config.warm_start_learning_rate)
        for b, share in zip(batches, shares, strict=True)
    ]


async def _demonstrations(experience: Experience, state: RunState, has_begun: bool) -> list[Demonstration]:
    """Return what to imitate. Once training has begun it stays the same, as episodes are only read."""
    policy = replace(state.policy, weights=state.checkpoint.start.weights)
    known = {
        task.id: from_answer(task, policy) for task in experience.train if experience.answers_are_replies
    }
    # An expert shows the way to an answer, so its success is worth more than the bare answer.
    jobs = [
        Job(task, policy, SAMPLE, keep_turns=True)
        for task in experience.train
        if not known.get(task.id) or (experience.expert and not task.is_model_labelled)
    ]
    experience.budget.reserve_for(policy)
    successes = await experience.successes(jobs, may_ask=not has_begun)
    answers = [answer for id, answer in known.items() if answer and id not in successes]
    solved = [*successes.values(), *(each for each in experience.recorded if each.is_success)]
    episodes = [*filter(None, (from_episode(each, policy) for each in solved))]
    labelled = sum(task.is_model_labelled for task in experience.train if known.get(task.id))
    found = [counted(len(answers) - labelled, "known answer")] * (len(answers) > labelled)
    found += [counted(labelled, "model-labelled answer")] * bool(labelled)
    found += [counted(len(episodes), "successful episode")] * bool(episodes)
    if taught := sum(episode.by_teacher for episode in successes.values()):
        found[-1] += f", {taught:,} of them the teacher's"
    nothing = "No warm start: no train task has a known answer, and no episode on one earned a reward of 1."
    state.emit(Notice(f"Warm start on {' and '.join(found)}." if found else nothing))
    return answers + episodes
