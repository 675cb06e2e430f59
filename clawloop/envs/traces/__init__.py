"""The `traces` environment: a logged request is answered again, and judged by how the old reply was rated."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from clawloop.agent.agent import Agent
from clawloop.config.secrets import reveal
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError
from clawloop.core.task import LOGGED_REPLY, Outcome, Task
from clawloop.envs.protocol import Built, Logged, Needs
from clawloop.envs.registry import register_env
from clawloop.envs.traces.config import TracesConfig
from clawloop.envs.traces.tasks import tasks_of
from clawloop.grading.judge import judge
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients
from clawloop.traces.judging import REPLAY, excerpt, reception, with_rubric
from clawloop.traces.logs import read_logs
from clawloop.traces.scales import opinion_of

BLIND = """Grade only the assistant's last reply, by how well it would serve this user. If it calls tools, \
grade the choice of call. Score above 0.5 if the user would rate it up, and below 0.5 if down."""


@dataclass
class ReplayAdapter:
    """One call to the model, and one to the judge. No tool is run."""

    settings: TracesConfig
    judge: LLMClient
    account: str | None = None

    def tasks(self, secrets: Sequence[str]) -> Iterator[Task]:
        """Reads nothing until the first task is asked for."""
        turns, account = read_logs(self.settings.logs, self.settings.max_tasks, secrets)
        self.account = str(account)
        yield from tasks_of(turns)

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        logged = task.metadata
        options = {"response_format": form} if (form := logged["response_format"]) else None
        reply = await agent.chat(task.input, logged["tools"], options=options)
        reference = reception(
            logged[LOGGED_REPLY], logged["rating"], logged["comment"], correction=logged["correction"]
        )
        rubric = with_rubric(REPLAY, self.settings.rubric)
        verdict = await judge(self.judge, rubric, [*excerpt(task.input), reply.message], reference)
        said = _what_was_said(task, "an earlier reply")
        return replace(verdict, feedback=" ".join(filter(None, [verdict.feedback, said])))


@dataclass(frozen=True)
class RatedReplies:
    judge_checks: int
    rubric: str | None

    def logged(self, task: Task) -> Logged:
        logged = task.metadata
        opinion, messages = opinion_of(logged["rating"]), [*task.input, logged[LOGGED_REPLY]]
        feedback = _what_was_said(task, "this reply")
        liked = None if opinion == "middling" else opinion == "liked"
        return Logged(messages, logged["tools"], Outcome(logged["rating"], feedback), liked)

    async def judge_blind(self, task: Task, client: LLMClient) -> Outcome:
        conversation = [*excerpt(task.input), task.metadata[LOGGED_REPLY]]
        return await judge(client, with_rubric(BLIND, self.rubric), conversation)


def _what_was_said(task: Task, reply: str) -> str:
    said = {f"The user said of {reply}": "comment", "The right reply": "correction"}
    return " ".join(f"{label}: {task.metadata[key]}" for label, key in said.items() if task.metadata[key])


def _keys_of(config: TrainConfig) -> Iterator[str]:
    """The run's own API keys, which may have no telling shape. A dry run needs none to be set."""
    for role, client in config.llm_clients.items():
        if client.provider != "local" and (variable := client.endpoint.key_variable):
            yield os.environ.get(variable, "")
        if client.api_key:
            with suppress(ConfigError):
                yield reveal(client.api_key, role)


def _needs(settings: TracesConfig) -> Needs:
    return Needs(
        ("judge",), calls_per_episode=2, history=RatedReplies(settings.judge_checks, settings.rubric)
    )


@register_env("traces", config_model=TracesConfig, dry_run_safe=True, requires_config=True, needs=_needs)
def build(config: TrainConfig, llm_clients: Clients) -> Built:
    """Your logged conversations and their ratings: chat rows, OpenTelemetry, Langfuse or LangSmith."""
    adapter = ReplayAdapter(TracesConfig.model_validate(config.env_config or {}), llm_clients["judge"])
    return adapter, adapter.tasks([*_keys_of(config)])
