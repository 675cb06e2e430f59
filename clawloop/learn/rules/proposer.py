"""Getting new candidates: what the reflector reads, and which of its edits are worth a trial."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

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
from clawloop.learn.files.editing import refuse_unseen
from clawloop.learn.rules.briefing import Briefing
from clawloop.learn.rules.candidates import Candidate, fits, playbook_with, positions_in, prerequisites
from clawloop.learn.rules.edits import Edit, problem_with, with_merges
from clawloop.learn.rules.examples import from_answers, from_successes
from clawloop.learn.rules.memory import Observation, PlaybookMemory, Reflection, Round
from clawloop.learn.rules.pool import TaskPool
from clawloop.learn.rules.quoting import Rows
from clawloop.learn.rules.reflector import reflect, wants_plain_question
from clawloop.learn.rules.rewards import Scale
from clawloop.learn.rules.texts import Texts, Unplaceable, own_texts_in
from clawloop.learn.state import RunState
from clawloop.llm.client import LLMClient
from clawloop.measure.metrics import describe_mistakes

SUCCESSES_SHOWN, SUCCESSES_READ, MISTAKES_READ = 2, 8, 64
TEXTS_READ = 24
"""The user's texts are taken from this many of the first episodes, and from the failures that are shown."""


class Proposer:
    """Asks for one round's reflections, and adds their edits to the memory as candidates."""

    def __init__(
        self,
        config: AgentConfig,
        state: RunState,
        memory: PlaybookMemory,
        on: Experience,
        pool: TaskPool,
        round: Round,
    ) -> None:
        self._config, self._state, self._memory = config, state, memory
        self._experience, self._pool, self._round = on, pool, round
        self._active, self._observations = positions_in(round.active), memory.observations
        self._policy = memory.policy_with(state.policy, self._active)
        self._failures = {id: run for group in round.groups for id, run in group.items()}
        self._train, self._recorded = pool.train, pool.recorded

    @cached_property
    def _texts(self) -> Texts:
        on = self._experience
        first, pressing = on.recorded, []
        if on.stores_prompts:
            readable = (
                o for o in self._observations if o.task_id in self._pool.readable and o.reward is not None
            )
            first, pressing = (
                [*map(self._read, islice(readable, TEXTS_READ))],
                self._failed([*self._failures]),
            )
        episodes = [*{each.task_id: each for each in (*first, *pressing)}.values()]
        return Texts(self._policy.system_prompt, episodes, on.unrated_prompts, self._policy.files)

    @cached_property
    def _scale(self) -> Scale:
        return Scale(self._observations)

    async def ask_expert(self) -> None:
        """Have the expert attempt the failures that `ask` will show."""
        groups = [group for n, group in enumerate(self._round.groups) if n not in self._memory.reflections]
        await self._experience.ask_expert(self._of_train(chain(*groups)))

    async def ask(self, client: LLMClient) -> list[tuple[list[str], Reflection]]:
        """Send the reflections at once. Each is saved as soon as it is paid for."""
        memory, ledger = self._memory, self._experience.budget.ledger
        groups = [[*group] for group in self._round.groups]
        has_requests = groups or self._experience.runner.log.own_rewards
        is_dry_run = client.config.is_mock  # which may not run the user's agent
        if has_requests and not (is_dry_run or memory.reflector.calls):
            refuse_unmatched(self._config.playbook.protect, self._every_own_text())
            if self._experience.stores_prompts:  # a run with no test split has had no baseline to check
                refuse_unseen(self._policy, self._experience.runner.log)

        async def ask_about(slot: int) -> None:
            if slot not in memory.reflections:
                seed = seed_from(self._config.seed, memory.rounds, slot)
                with suppress(BudgetExhausted):  # then learning goes on without the reflector
                    briefing = self._briefing(groups[slot], client)
                    memory.reflections[slot] = await reflect(
                        client, ledger, briefing, self._config.playbook, seed
                    )
                    self._state.save()

        await gather(map(ask_about, range(len(groups))))
        return [(group, memory.reflections[n]) for n, group in enumerate(groups) if n in memory.reflections]

    def take(self, answers: Sequence[tuple[list[str], Reflection]]) -> None:
        """Make candidates of the reflections' edits, and of an example where one is due."""
        if not answers:
            return
        memory, record = self._memory, self._memory.reflector
        for shown, reflection in answers:
            before, rows = len(memory.candidates), self._rows(shown)
            edits = with_merges(reflection.edits, self._policy.playbook)[
                : 2 * self._config.playbook.max_edits
            ]
            for edit in sorted(
                edits, key=lambda edit: edit.op != "replace"
            ):  # the earlier one gets the credit
                if len(memory.candidates) - before < self._config.playbook.max_edits:
                    self._place_and_admit(edit, shown, rows)
            record.calls += 1
            record.last_problem = reflection.problem
            record.unusable_in_a_row = record.unusable_in_a_row + 1 if reflection.problem else 0
            has_new = len(memory.candidates) > before
            record.nothing_new_in_a_row = 0 if has_new else record.nothing_new_in_a_row + 1
            for id in shown if not reflection.problem else ():
                memory.times_shown[id] = memory.times_shown.get(id, 0) + 1
        for edit in memory.inherited:
            self._place_and_admit(edit, answers[0][0], self._rows(answers[0][0]))
        for edit in self._examples():
            self._admit(edit, [id for id in answers[0][0] if id != edit.task_id])
        memory.episodes_at_last_reflection = memory.episodes
        memory.inherited, memory.reflections = [], {}

    def _examples(self) -> list[Edit]:
        """Return a success, and the teacher's or a known answer. Those that do not help make them rarer."""
        memory, policy = self._memory, self._policy
        offered = [n for n, each in enumerate(memory.candidates) if each.edit.messages]
        unkept = len(set(offered) - set(self._active))
        has_room = len(policy.playbook.examples) < self._config.playbook.max_examples
        if not (self._failures and has_room and unkept <= 2 * math.log2(memory.reflector.calls + 1)):
            return []
        is_asked_for = "max_examples" in self._config.playbook.model_fields_set
        are_logs = any(task.is_logged for task in self._train.values())
        if not self._texts.takes_examples or (are_logs and not is_asked_for):
            return []
        used = {memory.candidates[n].edit.task_id for n in offered}
        used |= {example.task_id for example in policy.playbook.examples}
        successes = from_successes(self._successes(list(self._failures), SUCCESSES_READ))
        failed = self._of_train(self._failures)
        taught = self._experience.expert_successes(task for task in failed if task.id not in used)
        answers = from_successes(islice(taught, SUCCESSES_READ))
        answers += [] if policy.nearest else from_answers(failed)
        unused = (
            [
                edit
                for edit in offers
                if edit.task_id in self._train and edit.task_id not in used and not self._objection(edit)
            ]
            for offers in (successes, answers)
        )
        return [offers[0] for offers in unused if offers]

    def _of_train(self, ids: Iterable[str]) -> list[Task]:
        return [self._train[id] for id in ids if id in self._train]

    def _briefing(self, ids: Sequence[str], client: LLMClient) -> Briefing:
        memory = self._memory
        dropped = [
            each.edit
            for each in memory.candidates
            if each.is_dropped and each.entry not in self._policy.playbook.entries
        ]
        latest = {
            each.task_id: each for each in self._observations if each.is_practice and each.reward is not None
        }
        mistakes = [each for each in latest.values() if each.task_id in self._pool.readable][-MISTAKES_READ:]
        return Briefing(
            self._policy,
            self._texts,
            failures=self._failed(ids),
            successes=self._successes(ids, SUCCESSES_SHOWN),
            rejected=[*dropped, *memory.barred.values()],
            mistakes=describe_mistakes(
                self._read(each) for each in mistakes if not self._scale.is_success(each)
            ),
            contrasts=[*self._experience.expert_successes(self._of_train(ids))],
            is_plain=wants_plain_question(client, memory.reflector, self._texts),
        )

    def _failed(self, ids: Sequence[str]) -> list[Episode]:
        return [self._read(played) if (played := self._failures[id]) else self._recorded[id] for id in ids]

    def _successes(self, near: Sequence[str], count: int) -> list[Episode]:
        if not self._experience.stores_prompts:  # a replay is stored without its history
            return [episode for episode in self._recorded.values() if episode.is_success][:count]
        latest = {each.task_id: each for each in self._observations if self._scale.is_success(each)}
        others = [id for id in latest if id in self._pool.readable and id not in near]
        return [self._read(latest[id]) for id in self._pool.nearest(near[0], others)[:count]]

    def _read(self, played: Observation) -> Episode:
        return self._experience.runner.log[played.key]

    def _every_own_text(self) -> Iterator[str]:
        """Yield the user's texts from every request so far, since a stage may be rare."""
        on = self._experience
        yield from (self._policy.system_prompt, *on.unrated_prompts)
        yield from (file.text for file in self._policy.files)
        for task in on.readable:
            yield from own_texts_in(task.input, None)
        for episode in chain(on.recorded, on.runner.log):
            yield from own_texts_in(
                [*episode.earlier_prompts, *episode.messages], [*(episode.tools or ()), *episode.outputs]
            )

    def _rows(self, shown: Sequence[str]) -> Rows:
        """Return the rows that the reflection on these failures read."""
        on, playbook = self._experience, self._policy.playbook
        read = [*self._failed(shown)]
        read += [self._recorded[id] for id in shown if id in self._recorded]
        read += [*self._successes(shown, SUCCESSES_SHOWN), *on.expert_successes(self._of_train(shown))]
        own = [*chain(*(text.versions for text in self._texts.all)), self._policy.system_prompt]
        return Rows(read, on.readable, [*own, *(rule.text for rule in playbook.rules)])

    def _place_and_admit(self, edit: Edit, written_for: list[str], rows: Rows) -> None:
        hinted = [written_for[n - 1] for n in edit.failures or () if 0 < n <= len(written_for)]
        playbook, failures = self._policy.playbook, self._failed(hinted or written_for)
        if not self._experience.stores_prompts:  # a replay is stored without its prompt
            failures = [self._recorded[id] for id in hinted or written_for if id in self._recorded]
        try:
            if quoted := rows.quoted_in(edit.new or edit.text):
                raise Unplaceable(f"it quotes {quoted} from one row")
            self._admit(
                self._texts.placed(edit, playbook, failures, self._config.playbook), written_for, hinted
            )
        except Unplaceable as reason:
            skipped = edit.model_dump(exclude={"failures"}, exclude_none=True)
            self._state.log_edit(skipped, "skipped", reason=str(reason))

    def _admit(self, edit: Edit, written_for: list[str], hinted: Sequence[str] = ()) -> None:
        memory, playbook = self._memory, self._policy.playbook
        edit = edit.model_copy(update={"failures": None})
        key = edit.key
        if twin := next((each for each in memory.candidates if each.key == key), None):
            twin.written_for = [*dict.fromkeys([*twin.written_for, *written_for])]  # try it on these too
            twin.is_repeated = True
            objection: str | None = ALREADY_PROPOSED
        else:
            objection = self._objection(edit)
        if objection:
            self._state.log_edit(edit.model_dump(exclude_none=True), "skipped", reason=objection)
            return
        memory.candidates.append(self._candidate(edit, playbook, written_for, hinted))
        memory.entries_made += edit.adds_entry
        self._state.checkpoint.edits.tried += 1

    def _objection(self, edit: Edit) -> str | None:
        memory, playbook = self._memory, self._policy.playbook
        if any(edit.key == each.key for each in memory.barred.values()):
            return "it was rolled back"
        if any(each.id in edit.affected and each in self._experience.protected for each in playbook.entries):
            return "it changes an entry of playbook.start_from, and playbook.rewrite is false"
        if problem := problem_with(edit, playbook):
            return problem
        candidates = [*memory.candidates, self._candidate(edit, playbook, [])]
        least = [*(candidates[n] for n in sorted(prerequisites(candidates)[-1])), candidates[-1]]
        if not fits(playbook_with(memory.base or playbook, least), self._config.playbook):
            return f"the playbook would pass its limit of {self._config.playbook.max_tokens} tokens"
        return None

    def _candidate(
        self, edit: Edit, playbook: Playbook, written_for: list[str], hinted: Sequence[str] = ()
    ) -> Candidate:
        new_id = f"{'e' if edit.messages else 't' if edit.old else 'r'}{self._memory.entries_made + 1}"
        replaces = [entry for entry in playbook.entries if entry.id in edit.affected]
        id, step = edit.id or new_id, self._state.steps + 1
        return Candidate(
            edit=edit,
            id=id,
            replaces=replaces,
            written_for=written_for,
            hinted=[*hinted],
            step=step,
            round=self._memory.rounds,
            promise=self._round.promise,
        )
