"""Live steps, one at a time, and what becomes of their versions. All of it runs on the learning thread."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted, ClawloopError, describe
from clawloop.core.events import Listener, Notice
from clawloop.core.files import expand_home
from clawloop.core.messages import Json
from clawloop.launch.invocation import Invocation
from clawloop.launch.settling import settle_dtypes
from clawloop.learn.experience import Experience
from clawloop.learn.learner import Learner, Metrics
from clawloop.learn.loop import learn
from clawloop.learn.registry import continual_learners
from clawloop.learn.state import RunState
from clawloop.measure import live_gains as gains
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.versions import Version, now
from clawloop.serve.assigning import canary_verdict, trial_share
from clawloop.serve.config import LiveConfig
from clawloop.serve.directory import ServeDirectory
from clawloop.serve.experience import NotTestable, check_replays, live_experience
from clawloop.serve.judging import UNCHECKED, LiveJudge, as_episode, doubt_about
from clawloop.serve.schedule import Activity, StepQueue, step_when_due
from clawloop.serve.wording import (
    describe_approval,
    describe_candidate,
    describe_gain,
    describe_outcome,
    describe_rollback,
)
from clawloop.traces import samples

SUCCESS = 0.5
"""The reward from which an episode counts as a success."""
REMINDER_SECONDS = 3600.0

log = logging.getLogger(__name__)


class LiveTrainer:
    def __init__(self, config: LiveConfig, directory: ServeDirectory, invocation: Invocation) -> None:
        self.activity = Activity()
        self.directory = directory
        self.clients = invocation.clients
        self._config = config = config.model_copy(deep=True)
        self._invocation = invocation
        self._ledger, self._emit = invocation.ledger, invocation.emit
        self._draft = _DraftState(directory.state)
        self._learners = [each(config, self.clients, self._draft) for each in continual_learners(config.mode)]
        self._steps = StepQueue()
        self._reminded = -float("inf")
        self._learning_minutes = self._ledger.spent.minutes

    async def step(self, fewest: int = 1) -> Json:
        """Learn from the rewarded episodes that wait. After an error they are still waiting."""
        reply = await self._steps.run(lambda: self._timed_step(fewest))
        return reply or _failed("a rollback or shutdown cut the step off; its episodes still wait")

    async def close(self) -> None:
        await self._steps.close()

    async def roll_back(self, number: int | None) -> Json:
        releases = self.directory.releases
        return await self._switch(releases.to_roll_back_to, releases.roll_back, number, describe_rollback)

    async def approve(self, number: int | None) -> Json:
        releases = self.directory.releases
        return await self._switch(releases.to_approve, releases.approve, number, describe_approval)

    async def review_canary(self) -> None:
        """End the canary's trial, if the feedback so far decides it."""
        versions, settings = self.directory.versions, self._config.serve
        if not ((canary := versions.candidate) and trial_share(canary, settings)):
            return
        gain = await self.directory.store.run(gains.of_canary, canary.number)
        if not (verdict := canary_verdict(gain, settings)):
            return
        async with self._steps.interrupting():
            if versions.candidate is not canary:  # other feedback, or the operator, came first
                return
            releases = self.directory.releases
            try:
                (releases.roll_back if verdict == "worse" else releases.approve)(None)
                outcome = "it is rolled back" if verdict == "worse" else "it takes over"
            except ClawloopError as error:
                outcome = f"its trial goes on, as {error}"
        beside = f"beside version {canary.parent}: {describe_gain(gain._asdict())}"
        self._emit(Notice(f"Version {canary.number} is {verdict}, so {outcome}. Its gain {beside}."))

    async def status(self) -> Json:
        return await self.directory.status() | {"stepping": self._steps.is_busy}

    def waiting_note(self) -> str | None:
        """Return what a candidate waits for. There is one at a time, so no step runs meanwhile."""
        return describe_candidate(candidate) if (candidate := self.directory.candidate()) else None

    def remind(self) -> None:
        """Say that a candidate holds up learning, and what ends that. At most once an hour."""
        candidate, path = self.directory.versions.candidate, self.directory.run.path
        if candidate and time.monotonic() - self._reminded >= REMINDER_SECONDS:
            self._reminded = time.monotonic()
            read = f"Read it with `clawloop export {path} --version {candidate.number}`"
            decide = f"`clawloop approve {path}` or `clawloop rollback {path}`"
            self._emit(Notice(f"Note: {self.waiting_note()}. No step runs meanwhile. {read}, then {decide}."))

    async def _switch(
        self,
        check: Callable[[int | None], Version],
        change: Callable[[int | None], Json],
        number: int | None,
        describe: Callable[[Json], str],
    ) -> Json:
        try:
            # Checked first: a mistake must not cost the running step, nor that step change what was meant.
            number = check(number).number
            async with self._steps.interrupting():
                reply = change(number)
        except ClawloopError as error:
            return _failed(str(error))
        self._emit(Notice(describe(reply)))
        return reply

    async def _timed_step(self, fewest: int) -> Json:
        # A server is mostly not learning, and budget.max_minutes counts only the time that it is.
        elapsed = {"seconds": 60 * self._learning_minutes, "usage": {}}
        self._ledger.attach([elapsed], self.directory.run.calls.append)
        try:
            return await self._step(fewest)
        except Exception as error:
            if not isinstance(error, ClawloopError):
                log.exception("A step failed.")
            reply = _failed(describe(error))
            self.directory.memory.last_step = reply | {"time": now()}
            self._emit(Notice(f"The step failed, and serving goes on: {describe(error)}"))
            return reply
        finally:
            self._learning_minutes = self._ledger.spent.minutes

    async def _step(self, fewest: int) -> Json:
        directory, store, checkpoint = self.directory, self.directory.store, self.directory.state.checkpoint
        if waits := self.waiting_note():
            self.remind()
            return {"status": "skipped", "message": waits, "samples": 0}
        judge = LiveJudge(self.clients["judge"], self._config.serve.rubric)
        outage = None
        if self._config.serve.judge_traffic:
            outage = await judge.rate_traffic(store, self._config.max_concurrency)
        if (await store.run(samples.count)).waiting < fewest:
            if outage:
                raise outage
            return {"status": "skipped", "message": "no rewarded episode is waiting", "samples": 0}

        rewards = await store.run(samples.draw)
        number = checkpoint.steps + 1
        doubt: str | None = UNCHECKED
        with directory.episode_log() as episode_log:
            try:
                metrics, studied, doubt = await self._learn(judge, episode_log)
            except NotTestable as reason:
                metrics, studied = {"note": f"{reason}; these episodes are kept for a later step"}, []
            finally:
                directory.publish(f"step {number}", doubt)  # what was adopted is kept, also if it was cut off
            for sample in await store.run(samples.waiting):
                episode_log.add(as_episode(sample, directory.versions, self.clients["task"].config.model))
        await store.run(samples.close_step, number, studied)
        checkpoint.steps, edits = number, directory.edits_of_open_step()
        reply = {
            "status": "ok",
            "step": number,
            "samples": len(rewards),
            "mean_reward": round(fmean(rewards), 4),
            "success_rate": round(fmean(reward >= SUCCESS for reward in rewards), 4),
            "edits_tried": edits.tried,
            "edits_kept": edits.kept,
            "version": directory.versions.current.number,
            "note": self.waiting_note() or metrics.get("note"),
        }
        directory.memory.last_step = reply | {"time": now()}
        directory.run.metrics.append(metrics | reply | asdict(self._ledger.usage))
        directory.save()
        self._emit(Notice(f"Step {number}: {describe_outcome(reply)}"))
        self.remind()
        return reply

    async def _learn(
        self, judge: LiveJudge, episode_log: EpisodeLog
    ) -> tuple[Metrics, list[samples.LiveSample], str | None]:
        """Return the step's metrics, the samples that it studied, and any doubt about what it learned."""
        experience, studied = await live_experience(
            self._config, self._invocation, self.directory, judge, episode_log
        )
        if not any(learner.can_learn_from(experience) for learner in self._learners):
            return {"note": "no failure to learn from"}, studied, None
        state, store = self.directory.state, self.directory.store
        if not self._config.serve.examples_from_traffic:  # room for those that it has, and for no other
            self._config.playbook.max_examples = len(state.policy.playbook.examples)
        await check_replays(experience, before := state.policy, judge)
        metrics: Metrics = {}
        for learner in self._learners:
            metrics |= await self._learn_with(learner, experience)
        if state.policy == before:
            return metrics, studied, None
        return (
            metrics,
            studied,
            await doubt_about(state.policy, before, experience, judge, store, self._config),
        )

    async def _learn_with(self, learner: Learner, experience: Experience) -> Metrics:
        """Run the loop with one learner, and adopt its policy, which the next learner then builds on."""
        experience = replace(experience, max_iterations=math.inf if learner.plans_own_steps else 1)
        progress = _LiveProgress(learner, self._draft)
        learner.on_new_experience()
        try:
            self.directory.state.adopt(await learn([learner], experience, self._draft, progress))
        finally:
            self._draft.discard()
        return learner.on_adopted(experience, progress.metrics)


class _DraftState(RunState):
    """The state as a server's learners see it. What a step adopts is untested, so it is never stored."""

    def __init__(self, served: RunState) -> None:
        super().__init__(served.run, served.checkpoint, served.emit)
        self._draft: Policy | None = None

    @property
    def policy(self) -> Policy:
        return self._draft or self.checkpoint.policy

    def adopt(self, policy: Policy) -> None:
        self._draft = policy

    def discard(self) -> None:
        self._draft = None


class _LiveProgress:
    """Counts a learner's steps within one step of the server, which logs and announces them as one."""

    def __init__(self, learner: Learner, state: RunState) -> None:
        self.steps = 0
        self.metrics: Metrics = {}
        self._learner, self._state = learner, state

    def on_iteration(self, number: int) -> None:
        pass

    def on_step(self, learner: Learner, metrics: Metrics) -> None:
        self.steps, self.metrics = self.steps + 1, metrics
        self._state.save()

    def on_done(self) -> None:
        pass

    def on_budget_stop(self, stop: BudgetExhausted) -> None:
        if not self._learner.has_candidates:
            raise stop


def _failed(message: str) -> Json:
    return {"status": "error", "message": message}


@asynccontextmanager
async def open_trainer(config: LiveConfig, emit: Listener) -> AsyncIterator[LiveTrainer]:
    """Open the trainer. The clients come first, so that a missing key or model leaves no directory."""
    settle_dtypes(config, expand_home(config.output_dir) if config.output_dir else None)
    async with Invocation(config, emit) as invocation:
        await invocation.open_clients(config.clients)
        for role, client in invocation.clients.items():
            if role in ("task", "teacher"):
                await client.backend.load(emit)
        trainer = LiveTrainer(config, directory := ServeDirectory(config, invocation), invocation)
        schedule = step_when_due(config.serve, directory.store, trainer.activity, trainer.step)
        invocation.callback(asyncio.create_task(schedule).cancel)
        invocation.push_async_callback(trainer.close)
        yield trainer
