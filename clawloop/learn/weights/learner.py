"""A weight step runs groups of episodes and trains on them.

One step changes too little for val to see. So a training run tests only the adapter that it returns,
and a server goes on training an adapter until it beats the served one.
"""

import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import ceil
from statistics import fmean

from pydantic import BaseModel, Field

from clawloop.agent.policy import Policy
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.config.weights import LossType
from clawloop.core.episode import Episode
from clawloop.core.errors import BudgetExhausted
from clawloop.core.events import Notice, PhaseStarted
from clawloop.core.task import FULL_REWARD
from clawloop.envs.protocol import Needs
from clawloop.learn.comparison import FIRST_SAMPLE, LARGEST_BATCH, Verdict, compare
from clawloop.learn.experience import Experience
from clawloop.learn.form.deciding import undecided
from clawloop.learn.learner import FAILING_SHARE, Estimate, Learner, Metrics, Workload, train_metrics
from clawloop.learn.state import RunState
from clawloop.learn.weights.warm_start import warm_start, warm_start_episodes
from clawloop.llm.checkpoints import retire
from clawloop.llm.factory import Clients
from clawloop.llm.trainer import Sample, TrainOutput
from clawloop.rollout.engine import Job
from clawloop.runs.layout import CHECKPOINTS, LIVE_ADAPTERS

_SPREAD_FLOOR = 1e-4


def advantages(rewards: Sequence[float], loss: LossType) -> list[float]:
    """Return each reward less its group's mean, over the spread. dr_grpo does not divide, as in its paper."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    spread = 1.0 if loss == "dr_grpo" else statistics.stdev(rewards) + _SPREAD_FLOOR
    return [(reward - mean) / spread for reward in rewards]


def samples_of(group: Sequence[Episode], policy: Policy, loss: LossType) -> list[Sample]:
    """Return a group's samples, without episodes that errored or had another playbook or other weights."""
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
"""The prior odds that an adapter is better than what it would replace."""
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
        """The starting adapter. An earlier invocation may have shipped it, so it is never deleted."""
        self._superseded: str | None = None
        self._practice: Experience | None = None

    @staticmethod
    def problems(config: AgentConfig) -> Iterator[str]:
        if config.llm_clients["task"].provider != "local":
            yield (
                f"mode: {config.mode} trains weights, which an API model does not allow; "
                "set llm_clients.task.provider to local, or mode to harness_learning"
            )

    @staticmethod
    def run_problems(config: TrainConfig, needs: Needs) -> Iterator[str]:
        if config.n_iterations:
            yield from _group_problems(config)
            if config.episodes_per_iter % (size := config.weights.group_size):
                yield f"episodes_per_iter: must be whole groups, a multiple of weights.group_size ({size})"
        if config.rollout.engine != "local":
            yield (
                f"rollout.engine: mode {config.mode} cannot be spread, since its episodes sample from "
                "weights that this process trains; use engine local, or mode harness_learning"
            )

    @staticmethod
    def fold_problems(config: TrainConfig) -> Iterator[str]:
        yield f"splits.folds: mode {config.mode} cannot be cross-validated; use splits.test"

    @staticmethod
    def unused_settings(config: AgentConfig) -> Iterator[str]:
        if config.weights.warm_start:
            yield f"weights.warm_start: mode {config.mode} trains no weights; set mode to weight or full"

    @staticmethod
    def estimate(workload: Workload) -> Estimate:
        config = workload.config
        val = min(workload.sizes["val"], config.gate.max_episodes)
        has_steps = config.n_iterations > 0
        checkpoints = ceil(config.n_iterations / config.weights.val_every)
        scoring = (checkpoints + (has_steps and config.weights.warm_start)) * val
        comparison = min(2 * max(val, FIRST_BATCH), 2 * LARGEST_BATCH, config.gate.max_episodes)
        # The last adapter against the best, then that against the base.
        closing = 2 * val * has_steps + comparison
        warm = warm_start_episodes(workload) if config.weights.warm_start else 0
        return Estimate(
            episodes=warm + config.n_iterations * config.episodes_per_iter + scoring + comparison,
            least_episodes=warm + config.episodes_per_iter * has_steps + closing,
            closing_episodes=closing,
            expert_tasks=FAILING_SHARE * warm,
            learns_without_steps=config.weights.warm_start,
        )

    @classmethod
    def continual(cls) -> type[Learner]:
        return ContinualWeightsLearner

    @staticmethod
    def on_rollback(state: RunState, target: Policy) -> None:
        state.memory(WeightsLearner.name, WeightsMemory).head = None

    def on_new_experience(self) -> None:
        self._practice = None

    async def prepare(self, experience: Experience) -> None:
        config, state, memory = self.config, self.state, self._memory
        if not config.weights.warm_start:
            return
        trainer = self.clients["task"].backend.trainer(config.weights, config.seed)
        await warm_start(trainer, experience, state, config.weights, config.seed)
        if (
            experience.max_iterations
            and (name := state.policy.weights)
            and not (memory.best or memory.trained)
        ):
            memory.best, reward = await self._compare(experience, name)  # GRPO may make it worse
            memory.scored.append(name)
            state.save()
            state.emit(Notice(f"After the warm start: val reward {reward:.2f}"))

    async def step(self, experience: Experience) -> Metrics:
        self._retire_superseded()
        episodes, groups = await self._sample_groups(experience)
        name = f"{CHECKPOINTS}/step-{self.state.steps + 1:04d}"
        flat = [not any(each.advantage for each in group) for group in groups]
        metrics = train_metrics(episodes) | {
            "groups_without_signal": sum(flat),
            "cut_off": fmean(episode.finish_reason == "length" for episode in episodes),
        }
        trained = await self._train(groups, name)
        if trained.skipped:
            is_stuck = any(groups) and all(flat) and metrics["train_reward"] < FULL_REWARD
            hint = _TRY_WARM_START if is_stuck and not self.config.weights.warm_start else ""
            return metrics | {"note": f"no weight update: {trained.skipped}{hint}"}
        return metrics | trained.metrics | await self._adopt(experience, name)

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        """Return the policy with the best adapter if that wins. Saves nothing, so the run can go on."""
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
        emit(Notice(f"No adapter is returned; the checkpoints stay in the run's {CHECKPOINTS}/."))
        return base

    @property
    def _in_training(self) -> Policy:
        return replace(self.state.policy, weights=self._memory.head or self.state.policy.weights)

    async def _sample_groups(self, experience: Experience) -> tuple[list[Episode], list[list[Sample]]]:
        """Run fresh groups: a recorded episode has no others to be compared with."""
        policy, settings = self._in_training, self.config.weights
        size = settings.group_size
        if self._practice is None:
            self._practice = replace(experience, train=undecided(experience.train, policy))
        jobs = self._practice.train_jobs(policy, self.state.steps, self.config.seed, size)
        episodes = await self.practise(experience, [job._replace(keep_turns=True) for job in jobs], size)
        starts = range(0, len(episodes), size)
        return episodes, [samples_of(episodes[n : n + size], policy, settings.loss) for n in starts]

    async def _train(self, groups: list[list[Sample]], name: str) -> TrainOutput:
        folder, source = self.state.run.path, self._in_training.weights
        return await self._trainer.step([*chain(*groups)], folder / source if source else None, folder / name)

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

    async def _compare(self, experience: Experience, name: str) -> tuple[str, float]:
        """Return the better of a checkpoint and the best so far, and the former's val reward."""
        best = self._memory.best
        new = await self._val_rewards(experience, name)
        old = await self._val_rewards(experience, best) if best else {}
        lead = sum(new[task] - old[task] for task in new if task in old)
        return best if best and lead < 0 else name, fmean(new.values())

    async def _val_rewards(self, experience: Experience, weights: str) -> dict[str, float]:
        tasks = experience.val[: self.config.gate.max_episodes]
        policy = replace(self.state.policy, weights=weights)
        rewards = await experience.runner.rewards(
            [Job(task, policy, CHOOSING_SAMPLE, purpose="comparison") for task in tasks]
        )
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
            undecided(experience.val, candidate),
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
        """Delete the previous step's checkpoint, now that the saved state no longer needs it."""
        if name := self._superseded:
            retire(self.state.run.path / name, keep_adapter=name in (self._inherited, *self._memory.scored))
        self._superseded = None


class ContinualWeightsLearner(WeightsLearner):
    """Goes on training one adapter, and adopts it only once it beats the active one."""

    @staticmethod
    def problems(config: AgentConfig) -> Iterator[str]:
        yield from WeightsLearner.problems(config)
        if config.weights.warm_start:
            yield "weights.warm_start: only `run` has one; serve its result with playbook.start_from"
        yield from _group_problems(config)

    async def step(self, experience: Experience) -> Metrics:
        state, memory = self.state, self._memory
        _, groups = await self._sample_groups(experience)
        if not any(groups):
            raise experience.runner.failure("every replay errored")
        trained = await self._train(groups, name := f"{LIVE_ADAPTERS}{memory.trained + 1:04d}")
        if trained.skipped:
            return {"note": f"no weight update: {trained.skipped}"}
        memory.head, memory.trained = name, memory.trained + 1
        state.save()
        verdict = await self._judge(experience, state.policy, candidate := self._in_training)
        if verdict.kept:
            state.adopt(candidate)
        if verdict.finding in ("better", "worse"):
            memory.head = None
        return trained.metrics | {"weights": name}

    async def finish(self, experience: Experience, policy: Policy) -> Policy:
        return policy  # the step has tested it


def _group_problems(config: AgentConfig) -> Iterator[str]:
    if config.weights.group_size == 1:
        yield "weights.group_size: an episode is compared with the rest of its group; use 2 or more"
    if config.llm_clients["task"].temperature == 0:
        yield "llm_clients.task.temperature: at 0 a group's episodes are all alike and teach nothing; use 1"


def prune_live_adapters(state: RunState, served: Collection[str | None]) -> None:
    """Delete those that no version has served, except the one in training."""
    needed = {*served, state.memory(WeightsLearner.name, WeightsMemory).head}
    for folder in state.run.path.glob(f"{LIVE_ADAPTERS}*"):
        if f"{CHECKPOINTS}/{folder.name}" not in needed:
            retire(folder, keep_adapter=False)
