"""A playbook step: practise, gather edits, and put each through the gate on its own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, Field

from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode
from clawloop.core.events import PhaseStarted
from clawloop.core.messages import SYSTEM_ROLES, count_message_tokens, shorten
from clawloop.learn.gate import FEWEST_WINS
from clawloop.learn.playbook.edits import Edit, Inapplicable, apply_edit
from clawloop.learn.playbook.parsing import parse_edits
from clawloop.learn.playbook.reflector import part_by_success, reflect
from clawloop.learn.workbench import Metrics, Workbench, train_metrics

MAX_TRIES = 3
CLOSE_CALL_Z = 1.0
NEAR_MISS_SHARE = 0.05
"""Of val. So only a val too small to prove each rule alone has near misses."""


class Rejection(BaseModel):
    edit: Edit
    reason: str
    tries: int = 1
    close_call_against: str | None = None
    """The policy that it nearly beat. Against a later one it gets another try."""

    def is_due(self, current: Policy) -> bool:
        return self.close_call_against not in (None, current.version) and self.tries < MAX_TRIES


class Memory(BaseModel):
    pending: list[Edit] | None = None
    """Edits of the step in progress that are still to be judged; None between steps."""
    metrics: Metrics = Field(default_factory=dict)
    rejected: dict[str, Rejection] = Field(default_factory=dict)
    near_misses: list[tuple[Edit, int]] = Field(default_factory=list)
    """Rules that won tasks and lost none, but too few to count, with their wins."""
    pooled: int = 1
    """How many near misses there were when they were last tried together."""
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
        bench.runner.require(bench.episodes_per_step + bench.gate.looks[0], bench.policy)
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
        if len(memory.near_misses) > memory.pooled:
            self._bench.save()
            await self._try_pool()
        memory.pending = None
        return memory.metrics | {"playbook_tokens": self._bench.state.playbook.tokens}

    async def finish(self, policy: Policy) -> Policy:
        return policy

    async def _propose(self, episodes: Sequence[Episode]) -> list[Edit]:
        bench, metrics = self._bench, self._memory.metrics
        failures, successes = part_by_success(episodes)
        if not failures:
            metrics["note"] = "no failure to learn from" if successes else None
            return []
        if not await bench.gate.has_room(bench.policy):
            metrics["note"] = "val is already perfect, so no edit could be kept"
            return []
        rejected = [f"{each.edit.describe(300)}: {each.reason}" for each in self._memory.rejected.values()]
        reply = await reflect(
            bench.clients["reflector"], bench.ledger, bench.policy, episodes, rejected, self._config
        )
        edits = []
        if reply.finish_reason in ("length", "content_filter"):
            metrics["note"] = "the reflector's reply was cut off (see llm_clients.reflector.max_tokens)"
        elif not (edits := parse_edits(reply.content)):
            metrics["note"] = f"the reflector proposed nothing: {shorten(reply.content, 80)!r}"
        distinct: dict[str, Edit] = {}
        for edit in edits:
            distinct.setdefault(edit.key, edit)
        new_first = sorted(distinct.values(), key=lambda edit: edit.key in self._memory.rejected)
        due = [
            each.edit
            for key, each in self._memory.rejected.items()
            if key not in distinct and each.is_due(bench.policy)
        ]
        return new_first[: self._config.max_edits] + due + self._example_from(successes)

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
        if earlier and not earlier.is_due(current):
            return bench.log_edit(record, "skipped", reason="it was already rejected")
        try:
            playbook = apply_edit(current.playbook, edit, self._config, memory.entries_made + 1)
        except Inapplicable as reason:
            if earlier:
                earlier.close_call_against = None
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
                edit=edit,
                reason=verdict.finding,
                tries=earlier.tries + 1 if earlier else 1,
                close_call_against=current.version if (verdict.z or 0) >= CLOSE_CALL_Z else None,
            )
            is_near = not verdict.losses and FEWEST_WINS > verdict.wins >= NEAR_MISS_SHARE * len(
                bench.gate.val
            )
            if is_near and edit.op == "add" and not edit.messages and not earlier:
                memory.near_misses.append((edit, verdict.wins))
            if edit.messages:
                memory.examples_rejected += 1
                memory.next_example_step = bench.state.steps + 2**memory.examples_rejected
        return bench.record_edit(edit.describe(100), record, candidate, verdict)

    async def _try_pool(self) -> None:
        """Gate the near misses as one change: together they may win enough tasks."""
        bench, memory = self._bench, self._memory
        current, playbook = bench.policy, bench.policy.playbook
        added: list[tuple[Edit, str]] = []
        for edit, _ in memory.near_misses:
            with suppress(Inapplicable):
                playbook = apply_edit(playbook, edit, self._config, memory.entries_made + len(added) + 1)
                added.append((edit, playbook.entries[-1].id))
        if len(added) < 2 or sum(wins for _, wins in memory.near_misses) < FEWEST_WINS:
            return
        candidate = replace(current, playbook=playbook)
        verdict = await bench.judge(current, candidate)
        memory.pooled = len(memory.near_misses)
        for edit, entry_id in added:
            record = edit.model_dump(exclude_none=True) | {"pooled": len(added)}
            if verdict.kept:
                record["id"] = entry_id
                memory.rejected.pop(edit.key, None)
            bench.record_edit(f"{edit.describe(100)} in a pool of {len(added)}", record, candidate, verdict)
        if verdict.kept:
            bench.state.playbook = playbook
            memory.entries_made += len(added)
            memory.metrics["val_reward"] = verdict.val_reward
            memory.near_misses, memory.pooled = [], 1
