"""A weight step plays groups of episodes and trains on them.

One step changes too little for val to see. So a training run tests only the adapter that it hands back,
and a server goes on training an adapter until it beats the served one.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from statistics import fmean

from pydantic import BaseModel, Field

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.config.weights import LossType
from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.task import FULL_REWARD, Split
from clawloop.learn.comparison import FIRST_SAMPLE, LARGEST_BATCH, Verdict, compare
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Estimate, Learner, Metrics, train_metrics
from clawloop.learn.state import RunState
from clawloop.learn.weights.warm_start import warm_start
from clawloop.llm.checkpoints import retire
from clawloop.llm.factory import Clients
from clawloop.llm.trainer import Sample
from clawloop.rollout.engine import Job
from clawloop.runs.layout import CHECKPOINTS, LIVE_ADAPTERS

_SPREAD_FLOOR = 1e-4


def advantages(rewards: Sequence[float], loss: LossType) -> list[float]:
    """Each reward against its group's. dr_grpo does not divide by the spread, as in its paper."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    spread = 1.0 if loss == "dr_grpo" else statistics.stdev(rewards) + _SPREAD_FLOOR
    return [(reward - mean) / spread for reward in rewards]


def samples_of(group: Sequence[Episode], policy: Policy, loss: LossType) -> list[Sample]:
    """Episodes that errored, or were played with another playbook or other weights, are left out whole."""
    scored = [
        (episode.turns, episode.reward)
        for episode in group
        if episode.reward is not None
        and (episode.playbook, episode.weights) == (policy.playbook_version, policy.weights)
    ]
    worth = advantages([reward for _, reward in scored], loss)
    return [Sample(turns, advantage) for (turns, _), advantage in zip(scored, worth, strict=True)]


CHOOSING_SAMPLE = 8
"""The draw of val on which checkpoints are scored. Stored runs have their episodes under it."""
PRIOR_ODDS = 0.4
"""That an adapter is better than what it would replace."""
FIRST_BATCH = 20
_TRY_WARM_START = " (if the answers are known, weights.warm_start: true teaches them first)"


class WeightsMemory(BaseModel):
    trained: int = 0
    best: str | None = None
    scored: list[str] = Field(default_factory=list)
    head: str | None = None
    """In a server, the adapter that is in training and not yet served."""


class WeightsLearner(Learner):
    name = "weights"
    needs_unseen_val = True

    def __init__(self, config: AgentConfig, clients: Clients, state: RunState) -> None:
        super().__init__(config, clients, state)
        self._trainer = clients["task"].backend.trainer(config.weights, config.seed)
        self._memory = state.memory(self.name, WeightsMemory)
        self._inherited = state.policy.weights
        """An earlier invocation may have handed this one back, so it stays."""
        self._superseded: str | None = None

    @staticmethod
    def problems(config: AgentConfig) -> Iterator[str]:
        task, size = config.llm_clients["task"], config.weights.group_size
        if task.provider != "local":
            yield (
                f"mode: {config.mode} trains weights, which an API model does not allow; "
                "set llm_clients.task.provider to local, or mode to harness_learning"
            )
        has_groups = not isinstance(config, TrainConfig) or config.n_iterations > 0
        if config.weights.warm_start and not isinstance(config, TrainConfig):
            yield "weights.warm_start: only `run` has one; serve its result with playbook.start_from"
        if has_groups and size == 1:
            yield "weights.group_size: an episode is compared with the rest of its group; use 2 or more"
        if has_groups and task.temperature == 0:
            yield (
                "llm_clients.task.temperature: at 0 a group's episodes are all alike and teach nothing; use 1"
            )
        if not isinstance(config, TrainConfig):
            return
        if has_groups and config.episodes_per_iter % size:
            yield f"episodes_per_iter: must be whole groups, a multiple of weights.group_size ({size})"
        if config.rollout.engine != "local":
            yield (
                f"rollout.engine: mode {config.mode} cannot be spread, since its episodes sample from "
                "weights that this process trains; use engine local, or mode harness_learning"
            )

    @staticmethod
    def estimate(config: TrainConfig, sizes: dict[Split, int]) -> Estimate:
        val = min(sizes["val"], config.gate.max_episodes)
        has_steps = config.n_iterations > 0
        checkpoints = ceil(config.n_iterations / config.weights.val_every)
        scoring = (checkpoints + (has_steps and config.weights.warm_start)) * val
        comparison = min(2 * max(val, FIRST_BATCH), 2 * LARGEST_BATCH, config.gate.max_episodes)
        # The last adapter against the best, then that against the base.
        closing = 2 * val * has_steps + comparison
        return Estimate(
            episodes=config.n_iterations * config.episodes_per_iter + scoring + comparison,
            least_episodes=config.episodes_per_iter * has_steps + closing,
            closing_episodes=closing,
        )

    @staticmethod
    def on_rollback(state: RunState, target: Policy) -> None:
        state.memory(WeightsLearner.name, WeightsMemory).head = None

    async def prepare(self, experience: Experience) -> None:
        config, state, memory = self.config, self.state, self._memory
        if not (isinstance(config, TrainConfig) and config.weights.warm_start):
            return
        trainer = self.clients["task"].backend.trainer(config.weights, config.seed)
        await warm_start(trainer, experience, state, config.weights, config.seed)
        if config.n_iterations and (name := state.policy.weights) and not (memory.best or memory.trained):
            memory.best, reward = await self._compare(experience, name)  # GRPO may make it worse
            memory.scored.append(name)
            state.save()
            state.emit(Notice(f"After the warm start: val reward {reward:.2f}"))

    async def step(self, experience: Experience) -> Metrics:
        state, memory, size = self.state, self._memory, self.config.weights.group_size
        self._retire_superseded()
        policy = replace(state.policy, weights=memory.head or state.policy.weights)
        # Always fresh groups: a recorded episode has no others to be compared with.
        jobs = experience.train_jobs(policy, state.steps, self.config.seed, size)
        episodes = await self.practise(experience, [job._replace(keep_turns=True) for job in jobs], size)
        groups = [
            samples_of(episodes[start : start + size], policy, self.config.weights.loss)
            for start in range(0, len(episodes), size)
        ]
        samples = [sample for group in groups for sample in group]
        if experience.is_live:
            if not samples:
                raise experience.runner.failure("every replay errored")
            name, metrics = f"{LIVE_ADAPTERS}{memory.trained + 1:04d}", {}
        else:
            name = f"{CHECKPOINTS}/step-{state.steps + 1:04d}"
            metrics = train_metrics(episodes) | {
                "groups_without_signal": sum(not any(each.advantage for each in group) for group in groups),
                "cut_off": fmean(episode.finish_reason == "length" for episode in episodes),
            }
        source = state.run.path / policy.weights if policy.weights else None
        trained = await self._trainer.step(samples, source, state.run.path / name)
        if trained.skipped:
            is_flat = not experience.is_live and samples and not any(each.advantage for each in samples)
            is_stuck = is_flat and metrics["train_reward"] < FULL_REWARD
            hint = _TRY_WARM_START if is_stuck and not self.config.weights.warm_start else ""
            return metrics | {"note": f"no weight update: {trained.skipped}{hint}"}
        advance = self._adopt_if_better if experience.is_live else self._adopt
        return metrics | trained.metrics | await advance(experience, name)

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        """Saves nothing, so a run that is resumed for more iterations goes on as if it had not ended."""
        emit = self.state.emit
        self._retire_superseded()
        if policy.weights is None or policy.weights == (inherited := self.state.checkpoint.start.weights):
            emit(Notice("No step trained the weights, so there is no new adapter."))
            return policy
        emit(PhaseStarted("Choosing the adapter"))
        best = self._memory.best or policy.weights
        with suppress(BudgetExhausted):
            if best != policy.weights and policy.weights not in self._memory.scored:
                best, _ = await self._compare(experience, policy.weights)
        base, tuned = replace(policy, weights=inherited), replace(policy, weights=best)
        if await self._passes(experience, base, tuned):
            return tuned
        emit(Notice(f"No adapter is handed back; the checkpoints stay in the run's {CHECKPOINTS}/."))
        return base

    async def _adopt(self, experience: Experience, name: str) -> Metrics:
        """Go on from a new checkpoint, untested. The state changes only after the last `await`."""
        policy, memory = self.state.policy, self._memory
        metrics: Metrics = {"weights": name}
        if (memory.trained + 1) % self.config.weights.val_every == 0:
            with suppress(BudgetExhausted):  # the step is paid for, and stands
                memory.best, reward = await self._compare(experience, name)
                memory.scored.append(name)
                metrics |= {"val_reward": reward, "note": f"val reward {reward:.2f}"}
        memory.trained += 1
        self._superseded = policy.weights
        self.state.adopt(replace(policy, weights=name))
        return metrics

    async def _adopt_if_better(self, experience: Experience, name: str) -> Metrics:
        state, memory = self.state, self._memory
        memory.head, memory.trained = name, memory.trained + 1
        state.save()
        verdict = await self._judge(
            experience, state.policy, candidate := replace(state.policy, weights=name)
        )
        if verdict.kept:
            state.adopt(candidate)
        if verdict.finding in ("better", "worse"):
            memory.head = None
        return {"weights": name}

    async def _compare(self, experience: Experience, name: str) -> tuple[str, float]:
        """The better of a checkpoint and the best so far, under today's playbook; and the former's reward."""
        best = self._memory.best
        new = await self._val_rewards(experience, name)
        old = await self._val_rewards(experience, best) if best else {}
        lead = sum(new[task] - old[task] for task in new if task in old)
        return best if best and lead < 0 else name, fmean(new.values())

    async def _val_rewards(self, experience: Experience, weights: str) -> dict[str, float]:
        tasks = experience.val[: self.config.gate.max_episodes]
        policy = replace(self.state.policy, weights=weights)
        rewards = await experience.runner.rewards([Job(task, policy, CHOOSING_SAMPLE) for task in tasks])
        if all(reward is None for reward in rewards):
            raise experience.runner.failure("every val episode errored")
        return {task.id: reward for task, reward in zip(tasks, rewards, strict=True) if reward is not None}

    async def _passes(self, experience: Experience, current: Policy, candidate: Policy) -> bool:
        try:
            return (await self._judge(experience, current, candidate)).kept
        except BudgetExhausted as stop:
            self.state.emit(
                Notice(f"Could not judge adapter {candidate.weights}: {stop}; raise it and add --resume.")
            )
            return False

    async def _judge(self, experience: Experience, current: Policy, candidate: Policy) -> Verdict:
        experience.budget.reserve_for(current, candidate)
        verdict, stop = await compare(
            experience,
            current,
            candidate,
            experience.val,
            max_episodes=self.config.gate.max_episodes,
            prior_odds=PRIOR_ODDS,
            first_batch=FIRST_BATCH,
            # Stored runs have paid for val's first draws. They are fresh unless a playbook is learned.
            first_sample=0 if self.config.mode == "weight" else FIRST_SAMPLE,
        )
        if verdict.kept:
            experience.budget.commit_to(candidate)
        elif stop:
            raise stop
        self.state.checkpoint.edits.tried += 1
        edit = {"op": "weights", "weights": candidate.weights}
        self.state.record_edit(f"adapter {candidate.weights}", edit, candidate, verdict)
        return verdict

    def _retire_superseded(self) -> None:
        """Only now has the loop saved the state that no longer needs it."""
        if name := self._superseded:
            retire(self.state.run.path / name, keep_adapter=name in (self._inherited, *self._memory.scored))
        self._superseded = None


def prune_live_adapters(state: RunState, served: Collection[str | None]) -> None:
    """Delete those that no version has served, except the one in training."""
    needed = {*served, state.memory(WeightsLearner.name, WeightsMemory).head}
    for folder in state.run.path.glob(f"{LIVE_ADAPTERS}*"):
        if f"{CHECKPOINTS}/{folder.name}" not in needed:
            retire(folder, keep_adapter=False)
