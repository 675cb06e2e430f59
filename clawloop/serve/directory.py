"""The served directory: a run directory, with the traffic and the versions beside its usual files."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from clawloop.agent.playbook import Entry
from clawloop.agent.policy import Policy
from clawloop.config.draft import read_draft
from clawloop.config.secrets import env_reference
from clawloop.config.serve import TOKEN_VARIABLE
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.events import Notice
from clawloop.core.files import expand_home, write_atomically
from clawloop.data.own_files import read_files
from clawloop.launch.invocation import Invocation
from clawloop.learn.state import RunState
from clawloop.learn.weights.learner import WeightsLearner
from clawloop.measure import live_gains as gains
from clawloop.runs.directory import RunDir
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal, encode, read_records
from clawloop.runs.layout import (
    CONFIG,
    EARLIER_TASKS,
    EPISODES,
    LIVE_ADAPTERS,
    METRICS,
    RESULT,
    VERSIONS,
    is_run,
)
from clawloop.runs.result import EditCount, Result
from clawloop.runs.starting import check_embedder, check_router, earlier_tasks, starting_policy
from clawloop.runs.versions import Versions
from clawloop.runs.writer import new_run_path
from clawloop.serve.assigning import trial_share
from clawloop.serve.config import LiveConfig
from clawloop.serve.judging import UNCHECKED
from clawloop.serve.releases import Releases, needs_of
from clawloop.serve.status import versions_status
from clawloop.traces import samples
from clawloop.traces.store import Store, stored_bytes


class StartMemory(BaseModel):
    """Digests of the parts of the agent that was last started from. The checkpoint has its playbook."""

    system_prompt: str | None = None
    weights: str | None = None
    """The weights' name.

    Like `system_prompt`, it is None if it was never stored, and then counts as unchanged.
    """
    nearest: str | None = None
    router: str | None = None
    form: str | None = None


def adopt_start(state: RunState, config: LiveConfig, *, is_first: bool) -> bool:
    """Adopt the agent of `start_from`, unless it was adopted before. Return whether it was new."""
    if config.playbook.start_from is None:
        return False
    path, before = Path(config.playbook.start_from), state.memory("start", StartMemory)
    if not path.exists() and not is_first:
        state.emit(Notice(f"Note: playbook.start_from: there is no {path}, so the active version stays."))
        return False
    if path.exists() and path.samefile(state.run.path):
        return False
    start = state.run.inherit(starting_policy(config))
    if start.nearest and (k := config.playbook.fixed_nearest):
        start = replace(start, nearest=replace(start.nearest, k=k))
    now = state.checkpoint.learners["start"] = StartMemory(
        system_prompt=digest("" if config.system_prompt else start.system_prompt),
        weights=(start.weights or "").removeprefix(LIVE_ADAPTERS),
        nearest=start.nearest.version if start.nearest else None,
        router=start.router.version if start.router else None,
        form=start.form.version if start.form else None,
    )
    is_new = is_first or start.playbook != state.checkpoint.start.playbook
    is_new |= (before.nearest, before.router, before.form) != (now.nearest, now.router, now.form)
    is_new |= before.weights not in (None, now.weights)
    is_new |= not config.system_prompt and before.system_prompt not in (None, now.system_prompt)
    if not is_new:
        return False

    state.checkpoint.start = start
    state.run.remember_earlier([*state.run.tasks(name=EARLIER_TASKS), *earlier_tasks(path, [])])
    if not path.is_dir():  # a file holds only a playbook, so the other parts stay as they are
        state.adopt(replace(state.policy, playbook=start.playbook, files=start.files))
        return True
    state.adopt(start)
    WeightsLearner.on_rollback(state, start)  # the adapter in training began from other weights
    earlier = RunDir(path)
    if start.system_prompt != earlier.policy().system_prompt:
        state.emit(Notice(f"Note: system_prompt replaces the one that {path} was measured with."))
    if (model := earlier.settings().model) != config.llm_clients["task"].model:
        state.emit(Notice(f"Note: llm_clients.task replaces {model}, which {path} was measured with."))
    return True


def model_of(run: Path) -> str:
    return RunDir(run).settings().model


def local_model(config: LiveConfig) -> str | None:
    task = config.llm_clients["task"]
    return task.model if task.provider == "local" else None


EPISODES_SHARE = 0.25
"""The share of serve.max_stored_mb that episodes.jsonl may use."""


class ServeMemory(BaseModel):
    last_step: dict[str, Any] | None = None


class ServeDirectory:
    def __init__(self, config: LiveConfig, invocation: Invocation) -> None:
        path = expand_home(config.output_dir or new_run_path("serve"))
        if is_run(path) and (path / CONFIG).exists():
            _refuse_other_use(RunDir(path), config)
        self._episodes_room = int(config.serve.max_stored_mb * 2**20 * EPISODES_SHARE)
        self._config, self._ledger = config, invocation.ledger
        self.run = invocation.claim(path, resume=True)
        is_first = not self.run.has_versions
        files = read_files(config.playbook.files) if is_first and not config.playbook.start_from else ()
        start = Policy(config.system_prompt, files=files)
        self.state = RunState(self.run, self.run.begin(_for_restarts(config), [], start), invocation.emit)
        self.memory = self.state.memory("serve", ServeMemory)
        self._episode_count = self.run.episodes.count
        traffic_room = int(config.serve.max_stored_mb * 2**20) - self._episodes_room
        self.store = invocation.enter_context(closing(Store(path, traffic_room)))
        journal = invocation.enter_context(closing(Journal(path / VERSIONS)))
        self.versions = Versions(self.run, journal)
        self.releases = Releases(self.state, self.versions, self.save)
        self._start(is_first=is_first)

    def _start(self, *, is_first: bool) -> None:
        state, versions, source = self.state, self.versions, self._config.playbook.start_from
        learned = [(each.policy.playbook, each.policy.weights) for each in versions.by_number.values()]
        if learned and (state.policy.playbook, state.policy.weights) not in learned:
            self.publish("restart", UNCHECKED)
        has_new_start = adopt_start(state, self._config, is_first=is_first)
        start, count = state.policy, len(versions.by_number)
        origin = f"from {source}" if has_new_start else "start" if is_first else "restart"
        self.releases.publish(origin, as_candidate=self._config.serve.holds_version(is_learned=False))
        if has_new_start and not is_first:
            number = max(n for n, each in versions.by_number.items() if each.policy == start)
            relation = "now" if number == count else "the same as"
            state.emit(Notice(f"playbook.start_from has changed, and is {relation} version {number}."))
        served = [each.policy for each in (versions.current, versions.candidate) if each]
        for policy in served:
            check_router(policy, self._config, "the served agent")
            check_embedder(policy, self._config, "the served agent")
        indexes = [policy.nearest.index for policy in served if policy.nearest]  # or a request would wait
        if self._config.playbook.fixed_nearest and not indexes:
            remedy = "set playbook.start_from to a run that has them"
            state.emit(Notice(f"Note: there are no train tasks to take nearest examples from; {remedy}."))

    def publish(self, origin: str, doubt: str | None) -> None:
        """Make a version of what a step has learned, if anything."""
        is_held = self._config.serve.holds_version(is_learned=True)
        self.releases.publish(origin, as_candidate=is_held, doubt=doubt)

    def operators_entries(self) -> list[Entry]:
        """Return every entry that a playbook.start_from has ever given."""
        given = [each for each in self.versions.by_number.values() if each.origin.startswith("from ")]
        playbooks = [self.state.checkpoint.start.playbook, *(each.policy.playbook for each in given)]
        return [entry for playbook in playbooks for entry in playbook.entries]

    def edits_of_open_step(self) -> EditCount:
        """Count the edits since the last finished step, however many attempts the next one has taken."""
        steps, total = [row for _, row in read_records(self.run.path / METRICS)], self.state.checkpoint.edits
        tried, kept = (sum(row.get(key, 0) for row in steps) for key in ("edits_tried", "edits_kept"))
        return EditCount(tried=total.tried - tried, kept=total.kept - kept)

    def save(self) -> None:
        self.state.save()
        result = Result(
            run_dir=str(self.run.path),
            iterations=self.state.steps,
            edits=self.state.checkpoint.edits,
            episodes=self._episode_count,
            usage=self._ledger.usage,
            **needs_of(self.state.policy),
        )
        self.run.write(RESULT, result)

    def candidate(self) -> dict[str, Any] | None:
        if (candidate := self.versions.candidate) is None:
            return None
        share = trial_share(candidate, self._config.serve)
        return {
            "version": candidate.number,
            "share": share,
            "needs_approval": self._config.serve.require_approval or not share,
            "doubt": candidate.doubt,
        }

    async def status(self) -> dict[str, Any]:
        counts = await self.store.run(samples.count)
        live = await self.store.run(gains.over_holdout)
        trials = await self.store.run(gains.of_canaries)
        if candidate := self.candidate():
            candidate["gain"] = (await self.store.run(gains.of_canary, candidate["version"]))._asdict()
        return {
            "mode": self._config.mode,
            "model": self._config.llm_clients["task"].model,
            "run_dir": str(self.run.path),
            **versions_status(self.versions, live, trials),
            "candidate": candidate,
            "holdout": self._config.serve.holdout,
            "waiting_samples": counts.waiting,
            "unjudged_episodes": counts.unjudged if self._config.serve.judge_traffic else 0,
            "held_back": await self.store.run(samples.count_held_back),
            "stored_mb": round(await self.store.run(stored_bytes) / 2**20, 1),
            "steps": self.state.steps,
            "last_step": self.memory.last_step,
            "usage": asdict(self._ledger.usage),
        }

    @contextmanager
    def episode_log(self) -> Iterator[EpisodeLog]:
        """Open the episode log for one step.

        Earlier errors are dropped, so that their replays are retried.
        """
        self._trim_episodes()
        with closing(Journal(self.run.path / EPISODES)) as journal:
            log = EpisodeLog(journal)
            self._episode_count = log.count
            try:
                yield log
            finally:
                if journal.size > self._episodes_room:
                    self._trim_episodes()

    def _trim_episodes(self) -> None:
        path, size = self.run.path / EPISODES, 0
        newest: deque[bytes] = deque()
        for _, record in read_records(path):
            if record["error"] is None:
                newest.append(encode(record))
                size += len(newest[-1])
            while size > self._episodes_room // 2:
                size -= len(newest.popleft())
        if size != path.stat().st_size:
            write_atomically(path, newest)


def _for_restarts(config: LiveConfig) -> LiveConfig:
    """Return the config to store, which `clawloop serve DIRECTORY` starts from."""
    config = config.model_copy(deep=True)
    # A written-out token is never stored, yet a restart must not go without one.
    if config.serve.token and not env_reference(config.serve.token):
        config.serve.token = SecretStr(f"${{oc.env:{TOKEN_VARIABLE}}}")
    return config


def _refuse_other_use(run: RunDir, config: LiveConfig) -> None:
    if "env_type" in read_draft(run.path / CONFIG).data:
        raise ConfigError(
            f"output_dir: {run.path} holds a training run; name a new folder, "
            f"and set playbook.start_from={run.path} to serve what that run learned"
        )
    if any(run.path.glob(f"{LIVE_ADAPTERS}*")) and model_of(run.path) != local_model(config):
        raise ConfigError(
            f"llm_clients.task: {run.path} holds weights for the local model {model_of(run.path)}; "
            "serve that, or name a new output_dir"
        )
