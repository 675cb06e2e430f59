"""The end of learning: a race of whole playbooks, the last comparison, and the record of each edit."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.core.digest import seed_from
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.learn.comparison import CLEAR_ODDS, Verdict, compare, verdict_of
from clawloop.learn.experience import Experience
from clawloop.learn.rules import race
from clawloop.learn.rules.candidates import Candidate, edits_in, fits
from clawloop.learn.rules.edits import Edit
from clawloop.learn.rules.findings import on_trust, verdict_on
from clawloop.learn.rules.memory import PlaybookMemory
from clawloop.learn.rules.pool import TaskPool
from clawloop.learn.state import RunState

if TYPE_CHECKING:
    from clawloop.learn.rules.evidence import Evidence

FIRST_PAIRS = 4
FEW_EPISODES = 64
"""After fewer, too few fixed tasks are known for the playbook to lead by two."""


class Closing:
    """Saves nothing, so a run that is resumed for more goes on as if it had not ended."""

    def __init__(
        self,
        config: AgentConfig,
        state: RunState,
        memory: PlaybookMemory,
        pool: TaskPool,
        experience: Experience,
        evidence: "Evidence",
    ) -> None:
        self._config, self._state, self._memory, self._pool = config, state, memory, pool
        self._experience, self._evidence = experience, evidence
        self._baseline = replace(evidence.base, playbook=memory.start or evidence.base.playbook)

    @cached_property
    def learned(self) -> Policy:
        return self._evidence.policy_with(self._evidence.kept)

    @cached_property
    def own_rules(self) -> list[Rule]:
        """The rules of this run that go to every stage. Only those are merged."""
        start = self._baseline.playbook.entries
        return [rule for rule in self.learned.playbook.rules if not (rule.place or rule in start)]

    def record_dropped(self) -> None:
        """Record the edits that have just been written off. Further evidence can still bring one back."""
        for edit, candidate in enumerate(self._memory.candidates):
            if not candidate.is_dropped and self._evidence.is_written_off(edit):
                candidate.is_dropped = True
                self._record(candidate, self._verdict(edit, kept=False), self.learned)

    def settle(self) -> None:
        """Make the kept edits part of the base, and forget the episodes."""
        memory = self._memory
        memory.settled += self._verdicts(self._evidence.kept)
        memory.start, memory.base = self._baseline.playbook, self.learned.playbook
        memory.settled_episodes, memory.highest_gain = memory.episodes, 0.0
        memory.candidates, memory.observations, memory.beliefs = [], [], None
        self._pool.likeness_to_edits.clear()

    async def finish(self) -> Policy:
        merged: list[tuple[Candidate, Verdict]]
        candidates = self._memory.candidates
        if ended := self._memory.ended:
            policy, merged = replace(self._baseline, playbook=ended.playbook), []
            kept = edits_in(ended.playbook, candidates)
        else:
            winner, pairs, rewards = await self._race()
            policy = replace(self.learned, playbook=winner.playbook) if winner else self.learned
            kept = self._evidence.kept | edits_in(policy.playbook, candidates)
            merges = (each for each in self._merges() if each.entry in policy.playbook.entries)
            merged = [(each, on_trust(pairs)) for each in merges]
            odds = self._evidence.odds_given(rewards, is_kept=not winner)
            if policy.version == self._baseline.version or not await self._beats_baseline(policy, odds):
                policy, kept, merged = self._baseline, set(), []
        for candidate, verdict in self._memory.settled:
            if verdict.kept and policy is self._baseline:
                verdict = verdict.model_copy(update={"finding": "unproven"})
            self._record(candidate, verdict, policy)
        for candidate, verdict in [*self._verdicts(kept), *merged]:
            self._record(candidate, verdict, policy)
        return policy

    async def _race(self) -> race.Result:
        evidence, episodes = self._evidence, self._memory.race_episodes
        if not episodes:
            return race.Result(None, [], [])
        self._state.emit(PhaseStarted("Comparing whole playbooks"))
        orders = race.reordered(evidence.policy_with(evidence.kept_or_repeated).playbook, self._config.seed)
        whole, doubted = (
            evidence.policy_with(evidence.kept_or_plausible),
            evidence.kept_or_plausible - evidence.kept_or_repeated,
        )
        others = [race.Entrant(whole.playbook, "all its rules", len(doubted))]
        added = len(evidence.kept_or_repeated - evidence.kept)
        name = "its rules in another order" + f", and {added} more that the reflector repeats" * bool(added)
        others += [race.Entrant(each, name) for each in orders]
        if merges := [*filter(None, (each.entry for each in self._merges()))]:
            rest = [each for each in self.learned.playbook.entries if each not in self.own_rules]
            others.append(race.Entrant(Playbook(entries=(*rest, *merges)), "its rules merged"))
        fitting = [each for each in others if fits(each.playbook, self._config.playbook)]
        tasks = [*self._pool.tasks.values()][::-1]  # practice began at the other end
        result = await race.race(self._experience, self.learned, fitting, tasks, episodes)
        if result.winner:
            score = _score(verdict_of(result.pairs, math.inf))
            self._state.emit(Notice(f"The playbook with {result.winner.name} {score}, and takes over."))
        return result

    def _merges(self) -> list[Candidate]:
        version, texts = self._memory.rewritten or ("", [])
        if version != self.learned.playbook.version:
            return []
        merges, first = [rule.id for rule in self.own_rules], self._memory.entries_made + 1
        return [
            Candidate(edit=Edit(op="add", text=text, merges=merges), id=f"r{n}", step=self._state.steps)
            for n, text in enumerate(texts, first)
        ]

    async def _beats_baseline(self, policy: Policy, odds: float) -> bool:
        if odds >= CLEAR_ODDS:
            return True
        self._state.emit(PhaseStarted("Comparing the playbook with the baseline"))
        verdict, _ = await compare(
            self._experience,
            self._baseline,
            policy,
            self._evidence.comparison_tasks(seed_from(self._config.seed, "comparison")),
            max_episodes=self._config.gate.max_episodes,
            prior_odds=odds,
            first_batch=max(FIRST_PAIRS, min(self._memory.episodes // 32, 16)),
        )
        luck = int(self._memory.episodes >= FEW_EPISODES)  # the lead that chance often gives
        least_lead = 0 if odds > CLEAR_ODDS**0.5 else luck + 1
        is_kept = verdict.kept and (verdict.wins - verdict.losses >= least_lead or (verdict.low or 0) > 0)
        if verdict.episodes < FIRST_PAIRS and verdict.wins >= verdict.losses:  # the budget cut it short
            is_kept |= bool(self._memory.start) or any(map(self._evidence.is_proven, self._evidence.kept))
        outcome = "it is kept" if is_kept else "that is not enough, so it is dropped"
        self._state.emit(Notice(f"Beside the baseline, the playbook {_score(verdict)}: {outcome}."))
        return is_kept

    def _verdicts(self, kept: Collection[int]) -> list[tuple[Candidate, Verdict]]:
        return [
            (candidate, self._verdict(edit, kept=edit in kept))
            for edit, candidate in enumerate(self._memory.candidates)
            if edit in kept or not candidate.is_dropped
        ]

    def _verdict(self, edit: int, *, kept: bool) -> Verdict:
        return verdict_on(edit, self._evidence, self._memory, self._experience, kept=kept)

    def _record(self, candidate: Candidate, verdict: Verdict, policy: Policy) -> None:
        edit = candidate.edit.model_dump(exclude_none=True) | ({"id": candidate.id} if verdict.kept else {})
        self._state.record_edit(candidate.edit.describe(100), edit, policy, verdict, candidate.step)


def _score(verdict: Verdict) -> str:
    return f"won {verdict.wins} and lost {verdict.losses} in {counted(verdict.episodes, 'pair')} of episodes"
