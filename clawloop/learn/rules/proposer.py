"""Getting new candidates: which failures the reflector reads, and which of its edits are worth a trial."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING

from clawloop.agent.playbook import Playbook
from clawloop.agent.protection import refuse_unmatched
from clawloop.config.train import AgentConfig
from clawloop.core.concurrency import gather
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted
from clawloop.core.task import Task
from clawloop.learn.comparison import ALREADY_PROPOSED
from clawloop.learn.experience import Experience
from clawloop.learn.rules.candidates import Candidate, fits, playbook_with, prerequisites
from clawloop.learn.rules.edits import Edit, problem_with, with_merges
from clawloop.learn.rules.examples import from_answers, from_successes
from clawloop.learn.rules.memory import Observation, PlaybookMemory, Reflection
from clawloop.learn.rules.quoting import Rows
from clawloop.learn.rules.reflector import Briefing, failures_per_reflection, reflect
from clawloop.learn.rules.texts import Texts, Unplaceable, own_texts_in
from clawloop.learn.state import RunState
from clawloop.llm.client import LLMClient
from clawloop.measure.metrics import describe_mistakes

if TYPE_CHECKING:
    from clawloop.learn.rules.search import Search

MAX_TIMES_SHOWN = 3
MAX_CANDIDATES = 300
SUCCESSES_SHOWN, SUCCESSES_READ, MISTAKES_READ = 2, 8, 64
TEXTS_READ = 24
"""The user's texts are taken from this many of the first episodes, and as many of the pressing failures."""
# The reflector is asked no more after this many replies in a row that are unreadable, or hold nothing new,
# or after this many, over at least three steps, that have not added to the expected gain.
MAX_UNUSABLE, MAX_NOTHING_NEW, MAX_WITHOUT_GAIN = 3, 6, 16


class Proposer:
    """For one step. It reads the search as it stands, and adds candidates to the memory."""

    def __init__(
        self, config: AgentConfig, state: RunState, memory: PlaybookMemory, on: Experience, search: "Search"
    ) -> None:
        self._config, self._state, self._memory = config, state, memory
        self._experience, self._search = on, search
        self._train = {task.id: task for task in on.train}
        self._readable = {task.id for task in on.readable}
        self._recorded = {episode.task_id: episode for episode in on.recorded if episode.reward is not None}
        self.failures = self._rank_failures()
        """Open tasks that it may read, the most pressing first, each with the episode to show."""
        self._first = [*islice((o for o in memory.observations if o.task_id in self._readable), TEXTS_READ)]

    @cached_property
    def _texts(self) -> Texts:
        on = self._experience
        first, pressing = on.recorded, []
        if on.stores_prompts:
            first = [self._read(o) for o in self._first if o.reward is not None]
            pressing = self._failed([*self.failures][:TEXTS_READ])
        episodes = [*{each.task_id: each for each in (*first, *pressing)}.values()]
        return Texts(self._search.baseline.system_prompt, episodes, on.unrated_prompts)

    @property
    def may_reflect(self) -> bool:
        memory, record = self._memory, self._memory.reflector
        has_stalled = record.calls - record.calls_at_last_gain >= MAX_WITHOUT_GAIN
        return (
            record.unusable_in_a_row < MAX_UNUSABLE
            and record.nothing_new_in_a_row < MAX_NOTHING_NEW
            and not (has_stalled and memory.rounds - memory.round_of_last_gain >= 3)
            and len(memory.candidates) < MAX_CANDIDATES
        )

    async def ask_expert(self, count: int) -> None:
        """On the failures that `ask` will show."""
        groups = [group for n, group in enumerate(self._groups(count)) if n not in self._memory.reflections]
        await self._experience.ask_expert(self._of_train(chain(*groups)))

    async def ask(self, client: LLMClient, count: int) -> list[tuple[list[str], Reflection]]:
        """Up to `count` reflections at once, on different failures. Each is saved as soon as it is paid."""
        memory, groups, ledger = self._memory, self._groups(count), self._experience.budget.ledger
        has_requests = groups or self._experience.runner.log.own_rewards
        is_dry_run = client.config.dry_run_role is not None  # which may not run the user's agent
        if has_requests and not (is_dry_run or memory.reflector.calls):
            refuse_unmatched(self._config.playbook.protect, self._every_own_text())

        async def ask_about(slot: int) -> None:
            if slot not in memory.reflections:
                seed = seed_from(self._config.seed, memory.rounds, slot)
                with suppress(BudgetExhausted):  # episodes may still be affordable
                    briefing = self._briefing(groups[slot])
                    memory.reflections[slot] = await reflect(
                        client, ledger, briefing, self._config.playbook, seed
                    )
                    self._state.save()

        await gather(map(ask_about, range(len(groups))))
        return [(group, memory.reflections[n]) for n, group in enumerate(groups) if n in memory.reflections]

    def take(self, answers: Sequence[tuple[list[str], Reflection]]) -> None:
        """Make candidates of the reflections' edits, and of an example where one is due."""
        memory, record = self._memory, self._memory.reflector
        for shown, reflection in answers:
            before, rows = len(memory.candidates), self._rows(shown)
            for edit in with_merges(reflection.edits, self._search.policy.playbook):
                if len(memory.candidates) - before < self._config.playbook.max_edits:
                    named = [shown[n - 1] for n in edit.failures or () if 0 < n <= len(shown)]
                    self._place_and_admit(edit, named or shown, rows)
            record.calls += 1
            record.last_problem = reflection.problem
            record.unusable_in_a_row = record.unusable_in_a_row + 1 if reflection.problem else 0
            has_new = len(memory.candidates) > before
            record.nothing_new_in_a_row = 0 if has_new else record.nothing_new_in_a_row + 1
            for id in shown if not reflection.problem else ():
                memory.times_shown[id] = memory.times_shown.get(id, 0) + 1
        failed = list(self.failures)[: failures_per_reflection(self._config.playbook)]
        for edit in [*memory.inherited, *self.examples()]:
            self._admit(edit, [id for id in failed if id != edit.task_id])
        memory.inherited, memory.reflections = [], {}

    def examples(self) -> list[Edit]:
        """A success, and the teacher's or a known answer. The more have not helped, the rarer the offers."""
        memory, search = self._memory, self._search
        offered = [n for n, each in enumerate(memory.candidates) if each.edit.messages]
        unkept = len(set(offered) - set(search.best))
        has_room = len(search.policy.playbook.examples) < self._config.playbook.max_examples
        if not (self.failures and has_room and unkept <= 2 * math.log2(memory.rounds + 1)):
            return []
        is_asked_for = "max_examples" in self._config.playbook.model_fields_set
        are_logs = any(task.is_logged for task in self._train.values())
        if not self._texts.takes_examples or (are_logs and not is_asked_for):
            return []
        used = {memory.candidates[n].edit.task_id for n in offered}
        used |= {example.task_id for example in search.policy.playbook.examples}
        successes = from_successes(self._successes(list(self.failures), SUCCESSES_READ))
        failed = self._of_train(self.failures)
        taught = self._experience.expert_successes(task for task in failed if task.id not in used)
        answers = from_successes(islice(taught, SUCCESSES_READ))
        answers += [] if search.baseline.nearest else from_answers(failed)
        unused = (
            [
                edit
                for edit in offers
                if edit.task_id in self._train and edit.task_id not in used and not self._objection(edit)
            ]
            for offers in (successes, answers)
        )
        return [offers[0] for offers in unused if offers]

    def _groups(self, count: int) -> list[list[str]]:
        """The failures for each of up to `count` reflections."""
        ids, size = list(self.failures), failures_per_reflection(self._config.playbook)
        groups = [ids[start : start + size] for start in range(0, len(ids), size)]
        groups = [group for n, group in enumerate(groups) if not n or 2 * len(group) >= size]
        record = self._memory.reflector
        if record.unusable_in_a_row:
            count = min(count, MAX_UNUSABLE - record.unusable_in_a_row)
        return groups[: count if record.calls else min(count, MAX_UNUSABLE)] if self.may_reflect else []

    def _of_train(self, ids: Iterable[str]) -> list[Task]:
        return [self._train[id] for id in ids if id in self._train]

    def _rank_failures(self) -> dict[str, Observation | None]:
        """A recorded failure is shown as it happened, since it holds what the user said of it."""
        ranked = {}
        for id, (rank, played) in self._search.open_failures.items():
            recorded, times = self._recorded.get(id), self._memory.times_shown.get(id, 0)
            is_recorded = recorded is not None and not recorded.is_success
            if id in self._readable and times < MAX_TIMES_SHOWN and (played or is_recorded):
                rank += 0.15 * times + (recorded.reward or 0.0 if recorded else 0.0)
                if recorded and not recorded.feedback:  # a bare thumb down says least about the cause
                    rank += 0.1
                ranked[id] = rank, None if is_recorded else played
        return {id: ranked[id][1] for id in sorted(ranked, key=lambda id: ranked[id][0])}

    def _briefing(self, ids: Sequence[str]) -> Briefing:
        search, candidates = self._search, self._memory.candidates
        dropped = [
            each.edit for n, each in enumerate(candidates) if n not in (*search.best, *search.undecided)
        ]
        played = (*self._memory.observations, *filter(None, self.failures.values()))  # this step's too
        mistakes = [*{each.key: each for each in played if each.task_id in self.failures}.values()]
        return Briefing(
            search.policy,
            self._texts,
            failures=self._failed(ids),
            successes=self._successes(ids, SUCCESSES_SHOWN),
            on_trial=[candidates[n].edit.describe(300) for n in search.undecided],
            rejected=[edit.describe(300) for edit in [*dropped, *self._memory.barred.values()]],
            mistakes=describe_mistakes(map(self._read, mistakes[-MISTAKES_READ:])),
            contrasts=[*self._experience.expert_successes(self._of_train(ids))],
        )

    def _failed(self, ids: Sequence[str]) -> list[Episode]:
        return [self._read(played) if (played := self.failures[id]) else self._recorded[id] for id in ids]

    def _successes(self, near: Sequence[str], count: int) -> list[Episode]:
        if not self._experience.stores_prompts:  # a replay is stored without its history
            return [episode for episode in self._recorded.values() if episode.is_success][:count]
        played = [each for each in self._search.successes_near(near) if each.task_id in self._readable]
        return [*map(self._read, played[:count])]

    def _read(self, played: Observation) -> Episode:
        return self._experience.runner.log[played.key]

    def _every_own_text(self) -> Iterator[str]:
        """Yield the user's texts from every request so far, since a stage may be rare."""
        on = self._experience
        yield from (self._search.baseline.system_prompt, *on.unrated_prompts)
        for task in on.readable:
            yield from own_texts_in(task.input, None)
        for episode in chain(on.recorded, on.runner.log):
            yield from own_texts_in([*episode.earlier_prompts, *episode.messages], episode.tools)

    def _rows(self, shown: Sequence[str]) -> Rows:
        """Return the rows that the reflection on these failures read."""
        on, playbook = self._experience, self._search.policy.playbook
        read = [*self._failed([id for id in shown if id in self.failures])]
        read += [self._recorded[id] for id in shown if id in self._recorded]
        read += [*self._successes(shown, SUCCESSES_SHOWN), *on.expert_successes(self._of_train(shown))]
        own = [*chain(*(text.versions for text in self._texts.all)), self._search.baseline.system_prompt]
        return Rows(read, on.readable, [*own, *(rule.text for rule in playbook.rules)])

    def _place_and_admit(self, edit: Edit, written_for: list[str], rows: Rows) -> None:
        playbook, failures = self._search.policy.playbook, self._failed(written_for)
        if not self._experience.stores_prompts:  # a replay is stored without its prompt
            failures = [self._recorded[id] for id in written_for if id in self._recorded]
        try:
            if quoted := rows.quoted_in(edit.new or edit.text):
                raise Unplaceable(f"it quotes {quoted} from one row")
            self._admit(self._texts.placed(edit, playbook, failures, self._config.playbook), written_for)
        except Unplaceable as reason:
            skipped = edit.model_dump(exclude={"failures"}, exclude_none=True)
            self._state.log_edit(skipped, "skipped", reason=str(reason))

    def _admit(self, edit: Edit, written_for: list[str]) -> None:
        memory, playbook = self._memory, self._search.policy.playbook
        edit = edit.model_copy(update={"failures": None})
        key = edit.key
        if twin := next((each for each in memory.candidates if each.key == key), None):
            if len(written_for) < len(twin.written_for) or twin.is_dropped:  # it deserves a try on these
                twin.written_for = written_for
            objection: str | None = ALREADY_PROPOSED
        else:
            objection = self._objection(edit)
        if objection:
            self._state.log_edit(edit.model_dump(exclude_none=True), "skipped", reason=objection)
            return
        memory.entries_made += edit.adds_entry
        memory.candidates.append(self._candidate(edit, playbook, written_for))
        self._state.checkpoint.edits.tried += 1

    def _objection(self, edit: Edit) -> str | None:
        memory, playbook = self._memory, self._search.policy.playbook
        if edit.key in memory.barred:
            return "it was rolled back"
        if any(each.id in edit.affected and each in self._experience.protected for each in playbook.entries):
            return "it changes an entry of playbook.start_from, and playbook.rewrite is false"
        if problem := problem_with(edit, playbook):
            return problem
        candidates = [*memory.candidates, self._candidate(edit, playbook, [])]
        least = [*(candidates[n] for n in sorted(prerequisites(candidates)[-1])), candidates[-1]]
        if not fits(playbook_with(self._search.baseline.playbook, least), self._config.playbook):
            return f"the playbook would pass its limit of {self._config.playbook.max_tokens} tokens"
        return None

    def _candidate(self, edit: Edit, playbook: Playbook, written_for: list[str]) -> Candidate:
        new_id = f"{'e' if edit.messages else 't' if edit.old else 'r'}{self._memory.entries_made}"
        replaces = [entry for entry in playbook.entries if entry.id in edit.affected]
        id, step = edit.id or new_id, self._state.steps + 1
        return Candidate(edit=edit, id=id, replaces=replaces, written_for=written_for, step=step)
