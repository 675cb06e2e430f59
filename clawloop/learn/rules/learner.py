"""A playbook step: practise and reflect, then test the edits that are in doubt. Every episode is evidence."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.core.concurrency import both
from clawloop.core.digest import digest, seed_from
from clawloop.core.episode import Episode, Usage
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.messages import counted
from clawloop.core.task import FULL_REWARD
from clawloop.learn.comparison import Verdict, compare, paired
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Estimate, Learner, Metrics, Workload, train_metrics
from clawloop.learn.rules import schedule
from clawloop.learn.rules.ablation import Ablation
from clawloop.learn.rules.edits import edits_between
from clawloop.learn.rules.memory import Observation, PlaybookMemory, ReflectorRecord
from clawloop.learn.rules.proposer import MAX_UNUSABLE, Proposer
from clawloop.learn.rules.reflector import failures_per_reflection
from clawloop.learn.state import RunState
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Cost

if TYPE_CHECKING:  # numpy is imported once learning starts
    from clawloop.learn.rules.search import PlannedEpisode, Search, TaskPool

MAX_TASKS = 1000
"""A sample of this many is as much as any budget can make use of, and keeps the model quick."""
QUIET_EPISODES = 150
"""Practice ends after this many have turned up no new failure."""
TYPICAL_PLAYS = 6
"""Of each task, before more are unlikely to help."""


class PlaybookLearner(Learner):
    name = "playbook"
    roles = ("reflector",)
    plans_own_steps = True

    def __init__(self, config: AgentConfig, clients: Clients, state: RunState) -> None:
        super().__init__(config, clients, state)
        self._memory = memory = state.memory(self.name, PlaybookMemory)
        memory.reserve_ids(state.policy.playbook)
        settings = digest(
            clients["reflector"].config.model_dump(include={"model", "max_tokens", "extra_body"})
        )
        if memory.reflector.settings != settings:
            memory.reflector = ReflectorRecord(settings=settings)
        self._pool: TaskPool | None = None
        self._latest: tuple[object, Search] | None = None
        self._was_idle = False

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        config, sizes = workload.config, workload.sizes
        step = config.episodes_per_iter * (1 + schedule.TRIALS_PER_PRACTICE)
        if config.is_planned("n_iterations"):
            step = TYPICAL_PLAYS * min(sizes["train"] + sizes["val"], MAX_TASKS) // config.n_iterations
        closing = min(schedule.FEWEST_COMPARED, config.gate.max_episodes)
        reflections = max(1, round(step / schedule.EPISODES_PER_REFLECTION))
        return Estimate(
            episodes=config.n_iterations * step + closing,
            least_episodes=2 * schedule.SMALLEST_STEP + closing,
            closing_episodes=closing,
            close_call_episodes=config.gate.max_episodes - closing,
            calls_per_step=reflections,
            expert_tasks=config.n_iterations * reflections * failures_per_reflection(config.playbook),
        )

    @staticmethod
    def on_rollback(state: RunState, target: Policy) -> None:
        """Bar the edits made since `target`: the evidence that won them would win them again."""
        memory = state.memory(PlaybookLearner.name, PlaybookMemory)
        memory.barred |= {edit.key: edit for edit in edits_between(target.playbook, state.policy.playbook)}
        memory.start_over(target.playbook)

    @property
    def obstacle(self) -> str | None:
        record = self._memory.reflector
        if record.unusable_in_a_row and record.unusable_in_a_row >= min(record.calls, MAX_UNUSABLE):
            return f"{counted(record.unusable_in_a_row, 'reflection')} in a row failed: {record.last_problem}"
        return None

    def can_learn_from(self, experience: Experience) -> bool:
        return any(episode.reward not in (None, FULL_REWARD) for episode in experience.recorded)

    def on_new_experience(self) -> None:
        if self._memory.base != self.state.policy.playbook:
            self._memory.start_over(self.state.policy.playbook)
        self._pool, self._memory.plan, self._was_idle = None, None, False

    @property
    def has_candidates(self) -> bool:
        return bool(self._memory.candidates)

    def on_adopted(self, experience: Experience, metrics: Metrics) -> Metrics:
        note = self.obstacle or (None if self.has_candidates else "the reflector proposed nothing new")
        self._memory.start_over(playbook := self.state.policy.playbook)
        return train_metrics(experience.recorded) | {"playbook_tokens": playbook.tokens, "note": note}

    def is_done(self, experience: Experience) -> bool:
        allowed = experience.max_episodes - len(self._memory.observations)
        # Rounds that run no episode would never use up the allowance.
        if allowed < schedule.FEWEST_EPISODES or (self._was_idle and math.isfinite(allowed)):
            return True
        if self._memory.plan or not self._memory.rounds:
            return False
        search, proposer = self._search(experience), self._proposer(experience)
        can_propose = bool(proposer.failures and proposer.may_reflect) or proposer.examples()
        return not (can_propose or self._practice(experience, 1) or search.trials(1))

    async def step(self, experience: Experience) -> Metrics:
        if self.is_done(experience):  # another learner goes on
            return {"note": "the playbook has nothing more to learn"}
        practice, trials = await self._round(experience)
        episodes = practice + trials
        self._was_idle = not episodes
        search = self._search(experience)
        self.state.adopt(search.policy)
        if search.best and episodes:
            usage = sum((episode.usage for episode in episodes), Usage())
            self.state.checkpoint.episode_cost = Cost.of(usage, 1 / len(episodes))
        # Trials pick hard tasks and doubtful edits, so their reward would say little about the agent.
        metrics = train_metrics(episodes) | {"train_reward": train_metrics(practice)["train_reward"]}
        return metrics | {"trials": sum(each.reward is not None for each in trials)} | self._metrics(search)

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        """Saves nothing, so a run that is resumed for more goes on as if it had not ended."""
        if not self._memory.candidates:
            return policy
        search = self._search(experience, policy=policy).without_doubtful()
        await (ablation := Ablation(search, self._memory.candidates)).run(experience)
        search = search.keeping(ablation.kept) if ablation.needless else search
        is_kept = bool(search.best) and await self._beats_baseline(experience, search)
        for position, candidate in enumerate(self._memory.candidates):
            if position in search.best or not candidate.is_dropped:
                kept = is_kept and position in search.best
                self._record(search, position, kept=kept, verdict=ablation.needless.get(position))
        return search.policy if is_kept else search.baseline

    async def _round(self, experience: Experience) -> tuple[list[Episode], list[Episode]]:
        """Its practice and trials. Memory changes only between saves, so a cut round repeats from disk."""
        memory, client = self._memory, self.clients["reflector"]
        proposer = self._proposer(experience)
        if memory.plan is None:
            memory.plan = self._plan(experience)
            self.state.save()
        plan, practice = memory.plan, self._practice(experience, memory.plan.practice)
        if proposer.failures:  # then the reflector need not wait for practice
            await proposer.ask_expert(plan.reflections)
            practising = self._play(experience, practice, is_practice=True)
            answers, (episodes, observations) = await both(proposer.ask(client, plan.reflections), practising)
        else:
            episodes, observations = await self._play(experience, practice, is_practice=True)
            proposer = self._proposer(experience, observations)
            await proposer.ask_expert(plan.reflections)
            answers = await proposer.ask(client, plan.reflections)
        memory.observations += observations
        if proposer.failures:
            memory.episodes_at_last_failure = len(memory.observations)
        if plan.reflections:
            proposer.take(answers)

        trials = self._search(experience).trials(plan.trials + plan.practice - len(practice))
        tested, observations = await self._play(experience, trials)
        memory.observations += observations
        memory.plan = None
        if not (episodes or tested or answers) and experience.budget.is_capped:
            raise experience.budget.exhausted(self.state.policy)  # what is left to do is what it cannot pay
        memory.rounds += 1
        self._note_progress(self._search(experience))
        return episodes, tested

    def _plan(self, experience: Experience) -> schedule.StepPlan:
        config, memory, budget = self.config, self._memory, experience.budget
        played = len(memory.observations)
        left = budget.episodes_left(self.state.policy) + budget.closing_episodes
        memory.comparison_episodes = schedule.comparison_episodes(played + left, config.gate.max_episodes)
        room = left - max(memory.comparison_episodes, budget.closing_episodes)
        room -= Ablation(self._search(experience), memory.candidates).episodes
        if room < schedule.FEWEST_EPISODES:
            raise budget.exhausted(self.state.policy)
        return schedule.plan_step(
            played=played,
            room=min(room, experience.max_episodes - played),
            steps_left=max(1, experience.max_iterations - memory.rounds),
            n_tasks=len(experience.train) + len(experience.val),
            concurrency=experience.runner.engine.max_concurrency,
            practice=experience.episodes_per_step if experience.is_step_size_fixed else None,
        )

    def _practice(self, experience: Experience, count: int) -> list["PlannedEpisode"]:
        """Practice finds failures, so it ends once there is no use for more, or none are left to find."""
        memory = self._memory
        is_quiet = len(memory.observations) - memory.episodes_at_last_failure >= QUIET_EPISODES
        if is_quiet or not self._proposer(experience).may_reflect:
            return []
        few_tasks = len(experience.train) + len(experience.val) < QUIET_EPISODES / 2
        in_full = not memory.rounds and experience.is_step_size_fixed
        return self._search(experience).practice(count, math.inf if in_full else 2 if few_tasks else 1)

    async def _play(
        self, experience: Experience, planned: Sequence["PlannedEpisode"], *, is_practice: bool = False
    ) -> tuple[list[Episode], list[Observation]]:
        """As many as the budget covers. An episode that errors with edits is played again, and without."""
        runner, baseline = experience.runner, self._search(experience).baseline
        jobs = experience.budget.affordable([job for job, _ in planned])
        with suppress(BudgetExhausted):
            await (self.practise(experience, jobs) if is_practice else runner.rewards(jobs, trusted=baseline))
        done = [(job, played) for job, played in planned if runner.has_run(job)]
        episodes = await runner.run([job for job, _ in done], lambda episode: episode)
        errored = [
            job._replace(attempt=1)
            for (job, played), episode in zip(done, episodes, strict=True)
            if episode.error and played.edits
        ]
        again = {}
        with suppress(BudgetExhausted):
            again = {
                (p.job.task.id, p.job.policy.version): p for p in await paired(runner, baseline, errored)
            }
        observations = []
        for (_, played), episode in zip(done, episodes, strict=True):
            if episode.error and (pair := again.get((played.task_id, played.policy))):
                played = played._replace(attempt=1, reward=pair.candidate, is_loss=pair.candidate is None)
            else:
                played = played._replace(reward=episode.reward)
            observations.append(played)
        return episodes, observations

    def _note_progress(self, search: "Search") -> None:
        memory = self._memory
        if search.expected_gain > memory.highest_gain + 0.005:
            memory.highest_gain, memory.round_of_last_gain = search.expected_gain, memory.rounds
            memory.reflector.calls_at_last_gain = memory.reflector.calls
        for position, candidate in enumerate(memory.candidates):
            if not (candidate.is_dropped or position in search.best or position in search.undecided):
                candidate.is_dropped = True
                self._record(search, position, kept=False)

    def _metrics(self, search: "Search") -> Metrics:
        note = self._memory.reflector.last_problem
        if not self._memory.candidates and not note:
            note = (
                "the reflector proposed nothing"
                if self._memory.reflector.calls
                else "no failure to learn from"
            )
        return {
            "playbook_tokens": search.policy.playbook.tokens,
            "edits_in_force": len(search.best),
            "edits_undecided": len(search.undecided),
            "expected_gain": round(search.expected_gain, 4) if search.best else 0.0,
        } | ({"note": note} if note else {})

    async def _beats_baseline(self, experience: Experience, search: "Search") -> bool:
        self.state.emit(PhaseStarted("Comparing the playbook with the baseline"))
        planned = self._memory.comparison_episodes or schedule.FEWEST_COMPARED
        verdict, _ = await compare(
            experience,
            search.baseline,
            search.policy,
            search.comparison_tasks(),
            max_episodes=self.config.gate.max_episodes,
            prior_odds=search.odds_of_a_gain,
            first_batch=max(3, min(planned // 4, 16)),
        )
        outcome = "it is kept" if verdict.kept else "that is not enough, so it is dropped"
        edits, pairs = counted(len(search.best), "edit"), counted(verdict.episodes, "pair")
        score = f"won {verdict.wins} and lost {verdict.losses} in {pairs} of episodes"
        self.state.emit(Notice(f"Beside the baseline, the playbook of {edits} {score}: {outcome}."))
        return verdict.kept

    def _record(self, search: "Search", position: int, *, kept: bool, verdict: Verdict | None = None) -> None:
        candidate = self._memory.candidates[position]
        edit = candidate.edit.model_dump(exclude_none=True) | ({"id": candidate.id} if kept else {})
        verdict = verdict or search.verdict_on(position, kept=kept)
        self.state.record_edit(candidate.edit.describe(100), edit, search.policy, verdict, candidate.step)

    def _proposer(self, experience: Experience, also: Sequence[Observation] = ()) -> Proposer:
        return Proposer(self.config, self.state, self._memory, experience, self._search(experience, also))

    def _search(
        self, experience: Experience, also: Sequence[Observation] = (), policy: Policy | None = None
    ) -> "Search":
        from clawloop.learn.rules.search import Search, TaskPool

        memory, policy = self._memory, policy or self.state.policy
        if self._pool is None:
            tasks = [*experience.train, *experience.val]
            rng = random.Random(seed_from(self.config.seed, "pool"))
            self._pool, self._latest = TaskPool(rng.sample(tasks, min(len(tasks), MAX_TASKS))), None
            log = experience.runner.log  # its rewards win, since stored replies may have been graded anew
            memory.observations = [
                each if each.reward is None else each._replace(reward=log[each.key].reward)
                for each in memory.observations
                if each.task_id in self._pool.index and (each.reward is None or each.key in log)
            ]
        if memory.base is None:
            memory.base = policy.playbook
        observations = [*memory.observations, *also]
        key = len(observations), [(each.id, *each.written_for) for each in memory.candidates], policy.weights
        if self._latest is None or self._latest[0] != key:
            baseline = replace(policy, playbook=memory.base)
            self._latest = key, Search(self._pool, baseline, memory.candidates, observations, self.config)
        return self._latest[1]
