"""Episodes on this process's event loop."""

import logging
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from clawloop.agent.agent import Agent
from clawloop.config.secrets import reveal_within
from clawloop.config.train import AgentConfig, TrainConfig
from clawloop.core.concurrency import call
from clawloop.core.digest import seed_from
from clawloop.core.episode import Episode
from clawloop.core.errors import ClawloopError, ConfigError, RunFailed, RunStopped, describe
from clawloop.core.messages import shorten
from clawloop.core.task import Outcome, Task
from clawloop.envs.protocol import Adapter, Builder
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients
from clawloop.rollout.batching import Batcher
from clawloop.rollout.engine import Job, ScoreContext

_MAX_ERROR_CHARS = 2000

log = logging.getLogger(__name__)


class LocalEngine:
    def __init__(
        self,
        adapter: Adapter,
        tasks: Iterable[Task | str],
        client: LLMClient,
        config: AgentConfig,
        run_dir: Path,
        teacher: LLMClient | None = None,
        embedder: LLMClient | None = None,
    ) -> None:
        self.adapter = adapter
        self.tasks = tasks
        self.max_concurrency = min(config.max_concurrency, getattr(adapter, "max_concurrency", None) or 2**63)
        self._client, self._teacher, self._embedder = client, teacher, embedder
        self._seed = config.seed
        self._run_dir = run_dir
        self._batcher = Batcher(adapter.run_batch) if hasattr(adapter, "run_batch") else None

    @property
    def account(self) -> str | None:
        return account if isinstance(account := getattr(self.adapter, "account", None), str) else None

    async def run(self, job: Job) -> Episode:
        task, policy = job.task, job.policy
        seed = seed_from(self._seed, task.id, job.sample)
        agent = Agent(self._client, policy, seed, self._run_dir, task.id, self._teacher, self._embedder)
        started = time.monotonic()
        result = await self._outcome(task, agent)
        outcome = result if isinstance(result, Outcome) else None
        return Episode(
            task_id=task.id,
            split=task.split or "test",
            sample=job.sample,
            attempt=job.attempt,
            policy=policy.version,
            playbook=policy.playbook_version,
            weights=policy.weights,
            model=agent.client_config.model,
            by_teacher=agent.policy.by_teacher,
            reward=outcome and outcome.reward,
            error=shorten(describe(result), _MAX_ERROR_CHARS) if isinstance(result, Exception) else None,
            feedback=str(outcome.feedback or "") if outcome else "",
            metrics={str(name): value for name, value in outcome.metrics.items()} if outcome else {},
            finish_reason=agent.finish_reason,
            usage=agent.spent.usage,
            agent_usage=agent.spent.own if agent.spent.own.calls != agent.spent.usage.calls else None,
            seconds=round(time.monotonic() - started, 3),
            messages=agent.messages,
            earlier_prompts=agent.earlier_prompts,
            tools=agent.tools,
            outputs=agent.outputs,
            files_seen=agent.files_seen,
            turns=agent.turns if job.keep_turns else [],
        )

    async def check(self) -> None:
        if health_check := getattr(self.adapter, "health_check", None):
            try:
                await call(health_check)
            except (ConfigError, RunStopped):
                raise
            except Exception as error:
                raise RunFailed(f"the environment is not healthy: {describe(error)}") from error

    async def score_context(self, tasks: Sequence[Task]) -> ScoreContext:
        free = {}
        if do_nothing := getattr(self.adapter, "do_nothing", None):
            try:
                rewards = await call(do_nothing, tasks)
                free = {task.id: float(reward) for task, reward in zip(tasks, rewards, strict=True)}
            except Exception as error:
                log.warning("The do-nothing score could not be measured: %s", describe(error))
        benchmark = getattr(self.adapter, "benchmark", None)
        return ScoreContext(free, benchmark if isinstance(benchmark, str) else None)

    async def close(self) -> None:
        if self._batcher:
            await self._batcher.close()
        if close := getattr(self.adapter, "close", None):
            try:
                await call(close)
            except Exception as error:  # the result is already paid for, and must still be returned
                log.warning("The environment did not close cleanly: %s", describe(error))

    async def _outcome(self, task: Task, agent: Agent) -> Outcome | Exception:
        try:
            with agent.spent.open():
                result = await call((self._batcher or self.adapter).run_episode, task, agent)
            if not isinstance(result, Outcome):
                raise TypeError(f"run_episode must return an Outcome, not {type(result).__name__}")
        except Exception as error:
            result = error
        causes = [*agent.spent.failures.values(), result]
        if stop := next((cause for cause in causes if isinstance(cause, RunStopped)), None):
            raise stop
        first: Outcome | Exception = causes[0]
        return first


@asynccontextmanager
async def open_local_engine(
    builder: Builder, config: TrainConfig, clients: Clients, run_dir: Path
) -> AsyncIterator[LocalEngine]:
    builders_config = config.model_copy(deep=True)
    builders_config.env_config = reveal_within(builders_config.env_config, "env_config")
    try:
        adapter, tasks = await call(builder, builders_config, clients)
        if not (hasattr(adapter, "run_episode") or hasattr(adapter, "run_batch")):
            raise TypeError(f"its adapter, a {type(adapter).__name__}, has no run_episode")
    except ClawloopError:
        raise
    except Exception as error:
        raise ConfigError(
            f"env_type: {config.env_type} could not be built ({describe(error)}); "
            "a builder takes (config, llm_clients) and returns (adapter, tasks)"
        ) from error
    helpers = clients.get("teacher"), clients.get("embedder")
    engine = LocalEngine(adapter, tasks, clients["task"], config, run_dir, *helpers)
    try:
        yield engine
    finally:
        await engine.close()
