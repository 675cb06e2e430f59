"""A playbook step: practise, gather edits, and put them to the gate."""

import re
from collections.abc import Sequence

from clawloop.agent.policy import Policy
from clawloop.core.concurrency import gather
from clawloop.core.episode import Episode
from clawloop.core.messages import shorten
from clawloop.learn.playbook.edits import Edit
from clawloop.learn.playbook.examples import nearest_to, offers_from
from clawloop.learn.playbook.jury import Jury
from clawloop.learn.playbook.memory import Memory
from clawloop.learn.playbook.parsing import parse_edits
from clawloop.learn.playbook.reflector import part_by_success, reflect
from clawloop.learn.workbench import Metrics, Workbench, train_metrics


class PlaybookLearner:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._config = bench.config.playbook
        self._memory = bench.state.memory("playbook", Memory)
        inherited = [
            int(number) for entry in bench.state.start.entries for number in re.findall(r"\d+", entry.id)
        ]
        self._memory.entries_made = max([self._memory.entries_made, *inherited])

    async def step(self) -> Metrics:
        if self._memory.pending is not None:
            return await self.learn_from([])
        # Practice is wasted unless what follows it can be paid for too.
        return await self.learn_from(await self._bench.practise(and_then=self._bench.gate.looks.panel))

    async def learn_from(self, episodes: Sequence[Episode]) -> Metrics:
        """Propose edits from `episodes`, unless a step that was cut off left some; then judge them all."""
        bench, memory = self._bench, self._memory
        work = []
        if memory.pending is None:
            memory.metrics = train_metrics(list(episodes))
            if await self._can_learn_from(episodes):
                work.append(self._propose(episodes))
        # After a step that kept nothing this one will seldom keep anything, so the next need not wait.
        if memory.last_kept_step < bench.state.steps - 1:
            work.append(bench.practise_ahead())
        await gather(work)

        jury = Jury(bench, memory)
        while memory.pending:
            memory.pending = await jury.hear(memory.pending)
            bench.save()
        if len(memory.near_misses) > memory.pooled:
            await jury.hear_near_misses()
        memory.pending = None
        return memory.metrics | {"playbook_tokens": bench.state.playbook.tokens}

    async def finish(self, policy: Policy) -> Policy:
        return policy

    async def _can_learn_from(self, episodes: Sequence[Episode]) -> bool:
        failures, successes = part_by_success(episodes)
        if not failures:
            self._memory.metrics["note"] = "no failure to learn from" if successes else None
        elif not await self._bench.gate.has_room(self._bench.policy):
            self._memory.metrics["note"] = "val is already perfect, so no edit could be kept"
        return "note" not in self._memory.metrics

    async def _propose(self, episodes: Sequence[Episode]) -> None:
        bench, metrics = self._bench, self._memory.metrics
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
        self._memory.pending = new_first[: self._config.max_edits] + due + self._example_from(episodes)
        bench.save()

    def _example_from(self, episodes: Sequence[Episode]) -> list[Edit]:
        """The shortest success. After a rejection, offers are rarer, and are those most like the failures."""
        state, memory = self._bench.state, self._memory
        if (
            len(state.playbook.examples) >= self._config.max_examples
            or state.steps < memory.next_example_step
        ):
            return []
        failures, successes = part_by_success(episodes)
        used = {example.task_id for example in state.playbook.examples}
        offers = [o for o in offers_from(successes) if o.task_id not in used and o.key not in memory.rejected]
        return [nearest_to(failures, offers)] if offers and memory.examples_rejected else offers[:1]
