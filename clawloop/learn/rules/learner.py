"""The playbook learner: rounds of practice, reflection and trials. docs/learning.md explains it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig
from clawloop.core.concurrency import both, in_thread
from clawloop.core.digest import digest, seed_from
from clawloop.core.episode import Episode, Usage
from clawloop.core.errors import BudgetExhausted
from clawloop.core.messages import counted
from clawloop.core.task import FULL_REWARD
from clawloop.learn.comparison import paired
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Estimate, Learner, Metrics, Workload, train_metrics
from clawloop.learn.rules import schedule
from clawloop.learn.rules.briefing import failures_per_reflection
from clawloop.learn.rules.candidates import positions_in
from clawloop.learn.rules.closing import Closing
from clawloop.learn.rules.edits import edits_between
from clawloop.learn.rules.faults import failed_checks, faults_of
from clawloop.learn.rules.memory import MAX_UNUSABLE, Observation, PlaybookMemory, ReflectorRecord, Round
from clawloop.learn.rules.planner import Planner
from clawloop.learn.rules.pool import MAX_TASKS, TaskPool
from clawloop.learn.rules.proposer import Proposer
from clawloop.learn.rules.reflector import merge_rules
from clawloop.learn.state import RunState
from clawloop.llm.factory import Clients
from clawloop.llm.ledger import Cost
from clawloop.rollout.engine import Job

if TYPE_CHECKING:  # numpy is imported once learning starts
    from clawloop.learn.rules.evidence import Evidence

TYPICAL_RUNS = 6
"""The episodes of each task, after which more seldom help."""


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
        if memory.budget != config.budget:
            memory.note_budget(config.budget)
        self._pool: TaskPool | None = None
        self._fitted: tuple[object, Evidence] | None = None
        self._is_idle = False

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        config, sizes = workload.config, workload.sizes
        step = config.episodes_per_iter * (1 + schedule.TRIALS_PER_PRACTICE)
        if config.is_planned("n_iterations"):
            step = TYPICAL_RUNS * min(sizes["train"] + sizes["val"], MAX_TASKS // 2) // config.n_iterations
        closing = min(schedule.FEWEST_COMPARED, config.gate.max_episodes)
        reflections = max(1, round(step / schedule.EPISODES_PER_REFLECTION))
        return Estimate(
            episodes=config.n_iterations * step + closing,
            least_episodes=schedule.SMALLEST_STEP + closing,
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
        self._pool = self._memory.round = self._memory.step = self._fitted = None
        self._memory.reflections, self._is_idle = {}, False
        self._memory.note_budget(self.config.budget)

    @property
    def has_candidates(self) -> bool:
        return bool(self._memory.candidates or self._memory.settled)

    def on_adopted(self, experience: Experience, metrics: Metrics) -> Metrics:
        note = self.obstacle or (None if self.has_candidates else "the reflector proposed nothing new")
        self._memory.start_over(playbook := self.state.policy.playbook)
        return train_metrics(experience.recorded) | {"playbook_tokens": playbook.tokens, "note": note}

    def is_done(self, experience: Experience) -> bool:
        memory = self._memory
        if memory.ended and experience.max_iterations == math.inf:
            return self.config.budget == memory.ended.budget
        if not self._tasks(experience).tasks:
            return True
        if memory.step or not (memory.rounds or self._is_idle):
            return False
        return self._is_idle or not self._planner(experience).has_work

    async def step(self, experience: Experience) -> Metrics:
        if self.is_done(experience):  # another learner goes on
            return {"note": "the playbook has nothing more to learn"}
        memory = self._memory
        if memory.is_out_of_budget:
            raise experience.budget.exhausted(self.state.policy)
        if not memory.step:
            memory.step, memory.round = self._planner(experience).next_step()
            if not memory.round:
                return self._stop(experience)
            self.state.save()
        while memory.round:
            if memory.round.settles:
                self._closing(experience, self._evidence(experience)).settle()
                memory.round = self._planner(experience).next_round()
                self.state.save()
            elif not await self._run_round(experience, memory.round):
                return self._stop(experience)
        evidence = self._evidence(experience)
        self.state.adopt(evidence.policy_with(evidence.active))
        await self._prepare_race(experience)
        runs = memory.observations[max(0, memory.step.start - memory.settled_episodes) :]
        memory.steps, memory.step = memory.steps + 1, None
        return self._metrics(evidence, runs)

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        if not self.has_candidates:
            return policy
        return await self._closing(experience, self._evidence(experience, policy)).finish()

    def _stop(self, experience: Experience) -> Metrics:
        """End learning for want of room: the budget's, or else what the experience allows."""
        self._memory.step = self._memory.round = None
        if experience.budget.episodes_left(self.state.policy) < experience.max_episodes:
            self._memory.is_out_of_budget = True
            self.state.save()
            raise experience.budget.exhausted(self.state.policy)
        self._is_idle = True
        return {}

    async def _run_round(self, experience: Experience, current: Round) -> bool:
        """Run the round and plan the next. Return whether the budget covered any of it.

        Memory changes only between saves, so a round that is cut off repeats from disk.
        """
        memory = self._memory
        proposer = Proposer(self.config, self.state, memory, experience, self._tasks(experience), current)
        await proposer.ask_expert()
        working = both(proposer.ask(self.clients["reflector"]), self._run(experience, current.episodes))
        # A large round runs while the model is fitted, and the next is chosen without its results.
        if plans_ahead := len(current.episodes) >= schedule.LARGE_ROUND and bool(memory.beliefs):
            (answers, (episodes, runs)), evidence = await both(working, in_thread(self._evidence, experience))
        else:
            evidence, (answers, (episodes, runs)) = self._evidence(experience), await working
        if not (runs or current.groups):
            return False
        memory.is_reflector_too_dear |= bool(current.groups) and not answers
        self._closing(experience, evidence).record_dropped()
        memory.note_round(runs, evidence.model.beliefs if evidence.model else None, evidence.expected_gain)
        fine = {name for each in episodes if each.is_success for name in failed_checks(each.metrics)}
        if not fine.issubset(memory.fine_if_false):
            memory.fine_if_false = sorted(fine.union(memory.fine_if_false))
            self._reread(experience)
        if not all(evidence.scale.is_success(each) for each in runs if each.is_practice):
            memory.episodes_at_last_failure = memory.episodes
        proposer.take(answers)
        if edited := [episode.usage for episode, each in zip(episodes, runs, strict=True) if each.edits]:
            self.state.checkpoint.episode_cost = Cost.of(sum(edited, Usage()), 1 / len(edited))
        experience.budget.reserve_for(evidence.policy_with(evidence.active))
        planner = self._planner(
            experience, evidence if plans_ahead else None, current if plans_ahead else None
        )
        memory.round = planner.next_round()
        self.state.save()
        return True

    async def _run(
        self, experience: Experience, planned: Sequence[Observation]
    ) -> tuple[list[Episode], list[Observation]]:
        """Run as many as the budget covers. One that errors with edits is run again, and without them."""
        runner, tasks, base = experience.runner, self._tasks(experience).tasks, self._base()
        policies = {
            mask: self._memory.policy_with(base, positions_in(mask)) for mask in {o.edits for o in planned}
        }
        jobs = [Job(tasks[each.task_id], policies[each.edits], each.sample) for each in planned]
        jobs = [
            job._replace(purpose="practice") if o.is_practice else job
            for job, o in zip(jobs, planned, strict=True)
        ]
        with suppress(BudgetExhausted):
            affordable = experience.budget.affordable(jobs)
            if affordable and all(each.is_practice for each in planned):
                await self.practise(experience, affordable)
            else:
                await runner.rewards(affordable, trusted=policies.get(0, base))
        done = [
            (job, each, episode)
            for job, each in zip(jobs, planned, strict=True)
            if (episode := runner.stored(job))
        ]
        errored = [job._replace(attempt=1) for job, each, episode in done if episode.error and each.edits]
        again = {}
        with suppress(BudgetExhausted):
            again = {pair.job.task.id: pair for pair in await paired(runner, base, errored)}
        runs = []
        for job, each, episode in done:
            each = each._replace(weights=base.weights, policy=job.policy.version)
            if pair := again.get(each.task_id):
                each = each._replace(attempt=1, is_loss=pair.candidate is None)
            runs.append(self._scored(each, runner.log[each.key] if pair else episode))
        return [episode for *_, episode in done], runs

    def _scored(self, run: Observation, episode: Episode) -> Observation:
        return run._replace(reward=episode.reward, faults=len(faults_of(episode, self._memory.fine_if_false)))

    def _reread(self, experience: Experience) -> None:
        """Take the observations' rewards and faults from the log, and forget those that it lacks."""
        log, tasks = experience.runner.log, self._tasks(experience).tasks
        self._memory.observations = [
            each if each.reward is None else self._scored(each, log[each.key])
            for each in self._memory.observations
            if each.task_id in tasks and (each.reward is None or each.key in log)
        ]

    async def _prepare_race(self, experience: Experience) -> None:
        """Set the race's episodes aside. If this may be the last step, have the reflector merge the rules."""
        memory, planner = self._memory, self._planner(experience)
        closing, memory.race_episodes = (
            self._closing(experience, self._evidence(experience)),
            planner.race_episodes,
        )
        version = closing.learned.playbook.version
        is_new = len(closing.own_rules) > 1 and (memory.rewritten or [""])[0] != version
        if memory.race_episodes and is_new and planner.is_ending and not self.obstacle:
            with suppress(BudgetExhausted):
                texts, seed = [rule.text for rule in closing.own_rules], seed_from(self.config.seed, version)
                merged = await merge_rules(self.clients["reflector"], experience.budget.ledger, texts, seed)
                memory.rewritten = version, merged
                self.state.save()

    def _metrics(self, evidence: "Evidence", runs: Sequence[Observation]) -> Metrics:
        record = self._memory.reflector
        note = record.last_problem
        if not self.has_candidates and not note:
            note = "the reflector proposed nothing" if record.calls else "no failure to learn from"
        # Trials pick hard tasks and doubtful edits, so their reward would say little about the agent.
        practice = [each.reward for each in runs if each.is_practice and each.reward is not None]
        return {
            "train_reward": fmean(practice) if practice else None,
            "errors": sum(each.reward is None or each.attempt > 0 for each in runs),
            "trials": sum(each.reward is not None for each in runs) - len(practice),
            "playbook_tokens": self.state.policy.playbook.tokens,
            "edits_in_force": len(evidence.active),
            "edits_undecided": sum(not evidence.is_proven(edit) for edit in evidence.active),
        } | ({"note": note} if note else {})

    def _planner(
        self, experience: Experience, evidence: "Evidence | None" = None, busy: Round | None = None
    ) -> Planner:
        evidence = evidence or self._evidence(experience)
        return Planner(self.config, self._memory, experience, self._tasks(experience), evidence, busy)

    def _closing(self, experience: Experience, evidence: "Evidence") -> Closing:
        return Closing(self.config, self.state, self._memory, self._tasks(experience), experience, evidence)

    def _base(self, policy: Policy | None = None) -> Policy:
        """Return the policy without any candidate."""
        policy = policy or self.state.policy
        self._memory.base = self._memory.base or policy.playbook
        return replace(policy, playbook=self._memory.base)

    def _tasks(self, experience: Experience) -> TaskPool:
        if self._pool is None:
            self._pool = TaskPool(experience, self.config.seed, self.state.policy)
            self._reread(experience)  # stored replies may have been graded anew
        return self._pool

    def _evidence(self, experience: Experience, policy: Policy | None = None) -> "Evidence":
        from clawloop.learn.rules.evidence import Evidence

        memory, pool, base = self._memory, self._tasks(experience), self._base(policy)
        key = memory.rounds, memory.settled_episodes, base.version
        if self._fitted is None or self._fitted[0] != key:
            self._fitted = key, Evidence(memory, pool, base, self.config.playbook)
        return self._fitted[1]
