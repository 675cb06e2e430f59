"""A playbook step: practise, gather edits, and put each through the gate on its own."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, Field

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode
from clawloop.core.events import PhaseStarted
from clawloop.core.messages import SYSTEM_ROLES, count_message_tokens, shorten
from clawloop.learn.playbook.edits import Edit, Inapplicable, apply_edit
from clawloop.learn.playbook.parsing import parse_edits
from clawloop.learn.playbook.reflector import part_by_success, reflect
from clawloop.learn.workbench import Metrics, Workbench, train_metrics

MAX_TRIES = 2


class Rejection(BaseModel):
    change: str
    reason: str
    tries: int = 1
    close_call_against: str | None = None
    """The policy that it nearly beat. Against a later one it gets another try."""


class Memory(BaseModel):
    pending: list[Edit] | None = None
    """Edits of the step in progress that are still to be judged; None between steps."""
    metrics: Metrics = Field(default_factory=dict)
    rejected: dict[str, Rejection] = Field(default_factory=dict)
    entries_made: int = 0
    examples_rejected: int = 0
    next_example_step: int = 0


class PlaybookLearner:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._config = bench.config.playbook
        self._memory = Memory.model_validate(bench.state.learners.get("playbook", {}))
        bench.state.learners["playbook"] = self._memory
        inherited = [
            int(number) for entry in bench.state.start.entries for number in re.findall(r"\d+", entry.id)
        ]
        self._memory.entries_made = max([self._memory.entries_made, *inherited])

    async def step(self) -> Metrics:
        if self._memory.pending is not None:
            return await self.learn_from([])
        bench = self._bench
        # Practice is wasted unless what follows it can be paid for too.
        bench.ledger.require(
            (bench.episodes_per_step + bench.gate.looks[0]) * bench.runner.calls_per_episode + 1
        )
        return await self.learn_from(await bench.practise())

    async def learn_from(self, episodes: Sequence[Episode]) -> Metrics:
        """Propose edits from `episodes`, unless a step that was cut off left some; then judge them all."""
        memory = self._memory
        if memory.pending is None:
            memory.metrics = train_metrics(list(episodes))
            memory.pending = await self._propose(episodes)
        while memory.pending:
            self._bench.save()
            await self._try(memory.pending[0])
            del memory.pending[0]
        memory.pending = None
        return memory.metrics | {"playbook_tokens": self._bench.state.playbook.tokens}

    async def finish(self, policy: Policy) -> Policy:
        return policy

    async def _propose(self, episodes: Sequence[Episode]) -> list[Edit]:
        bench, metrics = self._bench, self._memory.metrics
        failures, successes = part_by_success(episodes)
        if not failures:
            metrics["note"] = "no failure to learn from"
            return []
        if not await bench.gate.has_room(bench.policy):
            metrics["note"] = "val is already perfect, so no edit could be kept"
            return []
        rejected = [f"{each.change}: {each.reason}" for each in self._memory.rejected.values()]
        reply = await reflect(bench.clients["reflector"], bench.policy, episodes, rejected, self._config)
        if reply.finish_reason in ("length", "content_filter"):
            edits, metrics["note"] = (
                [],
                "the reflector's reply was cut off (see llm_clients.reflector.max_tokens)",
            )
        elif not (edits := parse_edits(reply.content)):
            metrics["note"] = f"the reflector proposed nothing: {shorten(reply.content, 80)!r}"
        distinct: dict[str, Edit] = {}
        for edit in edits:
            distinct.setdefault(edit.key, edit)
        return list(distinct.values())[: self._config.max_edits] + self._example_from(successes)

    def _example_from(self, successes: Sequence[Episode]) -> list[Edit]:
        """The shortest clean success, since every later call pays for it. Rejections make offers rarer."""
        state = self._bench.state
        if (
            len(state.playbook.examples) >= self._config.max_examples
            or state.steps < self._memory.next_example_step
        ):
            return []
        used = {example.task_id for example in state.playbook.examples}
        offers = [
            Edit(op="add", task_id=episode.task_id, messages=turns)
            for episode in successes
            if (episode.reward or 0) > 0 and episode.finish_reason == "stop" and episode.task_id not in used
            if (turns := [message for message in episode.messages if message.get("role") not in SYSTEM_ROLES])
            if turns[0].get("role") == "user" and turns[-1].get("content")
            if not any(isinstance(message.get("content"), list) for message in turns)
        ]
        fresh = [offer for offer in offers if offer.key not in self._memory.rejected]
        return sorted(fresh, key=lambda offer: count_message_tokens(offer.messages or []))[:1]

    async def _try(self, edit: Edit) -> None:
        bench, memory = self._bench, self._memory
        current, record = bench.policy, edit.model_dump(exclude_none=True)
        if not await bench.gate.has_room(current):
            return bench.log_edit(record, "skipped", reason="val is already perfect")
        earlier = memory.rejected.get(edit.key)
        if earlier and (earlier.close_call_against in (None, current.version) or earlier.tries >= MAX_TRIES):
            return bench.log_edit(record, "skipped", reason="it was already rejected")
        try:
            playbook = apply_edit(current.playbook, edit, self._config, memory.entries_made + 1)
        except Inapplicable as reason:
            return bench.log_edit(record, "skipped", reason=str(reason))

        bench.emit(PhaseStarted(f"Testing: {edit.describe(40)}"))
        candidate = replace(current, playbook=playbook)
        verdict = await bench.judge(current, candidate)
        if verdict.kept:
            bench.state.playbook = playbook
            memory.entries_made += edit.op == "add"
            memory.metrics["val_reward"] = verdict.val_reward
            memory.rejected.pop(edit.key, None)
            record["id"] = edit.id or playbook.entries[-1].id
        else:
            memory.rejected[edit.key] = Rejection(
                change=edit.describe(300),
                reason=verdict.finding,
                tries=earlier.tries + 1 if earlier else 1,
                close_call_against=current.version if verdict.finding == "unproven" else None,
            )
            if edit.messages:
                memory.examples_rejected += 1
                memory.next_example_step = bench.state.steps + 2**memory.examples_rejected
        return bench.record_edit(edit.describe(100), record, candidate, verdict)
