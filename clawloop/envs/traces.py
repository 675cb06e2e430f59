"""The `traces` environment: a logged request is answered again, and judged by how the old reply was rated."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, field_validator

from clawloop.agent.agent import Agent
from clawloop.config.fields import MAY_CHANGE, InputPath, PositiveInt, Section, Text
from clawloop.config.secrets import reveal
from clawloop.config.train import TrainConfig
from clawloop.core.digest import digest
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Message, render, text_of
from clawloop.core.stats import grouped
from clawloop.core.task import LOGGED_REPLY, Outcome, Task
from clawloop.data.sources import Encoding, numbered
from clawloop.envs.protocol import Built, Logged, Needs
from clawloop.envs.registry import register_env
from clawloop.llm.client import LLMClient
from clawloop.llm.factory import Clients
from clawloop.traces.judging import ReplyJudge, reception
from clawloop.traces.logs import Logs, RatedTurn, read_logs
from clawloop.traces.scales import opinion_of


class TracesConfig(Section):
    """Where the logs are, which rating to learn from, and what the judge is told."""

    path: InputPath
    """A file or folder of chat rows, spans, or Langfuse or LangSmith exports; or a served directory."""
    scores_path: InputPath | None = None
    """A file or folder of ratings, each with the id of a reply, a span, a trace or a session."""
    reward_key: Text | None = None
    """The field or the name of the rating; `a.b` is a nested field. Unset, the only one in the logs."""
    scale: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The worst rating and the best, like [1, 5]. Thumbs, booleans and numbers from 0 to 1 need none."""
    rubric: Text | None = None
    """What a good reply is, for the judge."""
    max_tasks: PositiveInt | None = 2000
    """Of more rated turns than this, a sample of conversations is used. With null, all are."""
    judge_checks: Annotated[NonNegativeInt, MAY_CHANGE] = 200
    """The most held-out turns on which the judge is compared with the users, at one call each."""
    replay_without: list[Text] = Field(default_factory=list)
    """The parts of a logged request that a replay may lack, like [tools]. A dry run names them."""
    encoding: Encoding = None
    """Of text files, like windows-1250. Unset, it is detected."""

    @field_validator("scale")
    @classmethod
    def _has_two_ends(cls, scale: list[float] | None) -> list[float] | None:
        if scale and scale[0] == scale[1]:
            raise ValueError("its ends are the same; give the worst rating and the best, like [1, 5]")
        return scale

    @property
    def logs(self) -> Logs:
        scores = Path(self.scores_path) if self.scores_path else None
        scale = (self.scale[0], self.scale[1]) if self.scale else None
        return Logs(Path(self.path), scores, self.reward_key, scale, self.encoding, self.replay_without)


def tasks_of(turns: list[RatedTurn]) -> list[Task]:
    """Return a task for each rated turn. Ids depend on content alone."""
    repeats = grouped((_name(turn), _task(turn)) for turn in turns)
    return [task for name, tasks in repeats.items() for task in numbered(name, tasks)]


def as_text(reply: Message | None) -> str:
    return render(reply).partition(": ")[2] if reply else ""


def _name(turn: RatedTurn) -> str:
    messages, reply, tools, options = turn.exchange
    return digest([messages, reply, tools, options.get("response_format")], turn.feedback)


def _task(turn: RatedTurn) -> Task:
    exchange, feedback = turn.exchange, turn.feedback
    opinion = opinion_of(feedback.reward)
    right = feedback.correction or (exchange.reply if opinion == "liked" else None)
    metadata = {
        "tools": exchange.tools,
        "options": exchange.options,
        LOGGED_REPLY: exchange.reply,
        "rating": feedback.reward,
        "comment": feedback.comment,
        "correction": as_text(feedback.correction),
    }
    # A call stays a message: as text, it would be shown as a worked example and imitated as text.
    answer = text_of(right) if right and not right.get("tool_calls") else right
    return Task("", exchange.messages, answer, metadata, group=turn.conversation, category=opinion)


@dataclass
class ReplayAdapter:
    """Answers a logged request with one call to the model, and scores it with one to the judge.

    No tool is run.
    """

    settings: TracesConfig
    judge: ReplyJudge
    account: str | None = None

    def tasks(self, secrets: Sequence[str]) -> Iterator[Task]:
        """Yield the tasks. The logs are not read until the first is asked for."""
        turns, account = read_logs(self.settings.logs, self.settings.max_tasks, secrets)
        self.account = str(account)
        yield from tasks_of(turns)

    async def run_episode(self, task: Task, agent: Agent) -> Outcome:
        logged = task.metadata
        # Older runs stored only the format.
        options = (
            {"response_format": form} if (form := logged.get("response_format")) else logged.get("options")
        )
        reply = await agent.chat(task.input, logged["tools"], options=options)
        reference = reception(
            logged[LOGGED_REPLY], logged["rating"], logged["comment"], correction=logged["correction"]
        )
        verdict = await self.judge.score_replay(task.input, reply.message, reference)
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
        return await ReplyJudge(client, self.rubric).score_blind(task.input, task.metadata[LOGGED_REPLY])


def _what_was_said(task: Task, reply: str) -> str:
    said = {f"The user said of {reply}": "comment", "The right reply": "correction"}
    return " ".join(f"{label}: {task.metadata[key]}" for label, key in said.items() if task.metadata[key])


def _keys_of(config: TrainConfig) -> Iterator[str]:
    """Yield the run's own API keys, which may have no telling shape. A dry run needs none to be set."""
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
    settings = TracesConfig.model_validate(config.env_config or {})
    adapter = ReplayAdapter(settings, ReplyJudge(llm_clients["judge"], settings.rubric))
    return adapter, adapter.tasks([*_keys_of(config)])
