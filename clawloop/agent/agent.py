"""The one seam between environments and the model that learns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from clawloop.agent.embedding import embed_request
from clawloop.agent.files import note_sightings
from clawloop.agent.passages import name_of
from clawloop.agent.policy import Policy, turns_of
from clawloop.agent.schemas import SCHEMA_FIELDS, output_of, schema_of
from clawloop.agent.stages import MAX_STAGES, find_stages, leading_system, prompt_of
from clawloop.config.llm import LLMClientConfig
from clawloop.core.digest import seed_from
from clawloop.core.episode import Turn
from clawloop.core.errors import ConfigError
from clawloop.core.messages import Json, Message, Tool
from clawloop.core.sighting import Sighting
from clawloop.llm.client import EpisodeUsage, LLMClient
from clawloop.llm.protocol import NativeRequest, Reply, Request

T = TypeVar("T")


class Agent:
    """The model in one episode. It applies the policy to every call, and records the conversation."""

    def __init__(
        self,
        client: LLMClient,
        policy: Policy,
        seed: int = 0,
        run_dir: Path = Path(),
        task_id: str | None = None,
        teacher: LLMClient | None = None,
        embedder: LLMClient | None = None,
    ) -> None:
        if policy.needs_teacher and teacher is None:
            raise ConfigError("llm_clients.teacher: this agent needs a teacher; add one to the config")
        self.policy = policy
        """The active policy. At the first call, a router replaces it with the one that it picks."""
        self.spent = EpisodeUsage(seed)
        self.messages: list[Message] = []
        self.earlier_prompts: list[Message] = []
        self.tools: list[Tool] | None = None
        self.outputs: list[Tool] = []
        self.files_seen: dict[str, Sighting] = {}
        self.turns: list[Turn] = []
        self.finish_reason: str | None = None
        self._task_client, self._teacher, self._embedder = client, teacher, embedder
        self._run_dir = run_dir
        self._task_id = task_id
        self._calls = 0
        self._conversation_start = 0

    @property
    def _client(self) -> LLMClient:
        return self._teacher if self._teacher and self.policy.by_teacher else self._task_client

    @property
    def client_config(self) -> LLMClientConfig:
        return self._client.config

    @property
    def role(self) -> str:
        """The role of the client that answers this episode."""
        return self._client.role

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        model: str | None = None,
        native: NativeRequest | None = None,
    ) -> Reply:
        """Answer OpenAI chat messages. Pass the whole history each time.

        `options` are further fields of the request, like `response_format`. `model` gives a stage its own,
        out of the client's `keep_models`. `native` is for the proxy.
        """
        if isinstance(messages, str) or not messages or not all(isinstance(m, dict) for m in messages):
            raise TypeError('agent.chat takes a list of messages, like [{"role": "user", "content": "Hi"}]')
        await self.embed_request(messages)
        self.policy = self.policy.route(messages)
        own = self._task_client.config
        if model not in (None, own.model) and not (own.kept(model) or self.client_config.kept(model)):
            raise ValueError(f"agent.chat: to use {model!r}, list it in llm_clients.task.keep_models")
        history = [dict(message) for message in messages]
        self._calls += 1
        seed = seed_from(self.spent.seed, self._calls)
        request = Request(
            history,
            list(tools) if tools else None,
            seed,
            options=dict(options or {}),
            model=self.client_config.kept(model),
            native=native,
        )
        if request.tools:
            names = set(map(name_of, request.tools))
            self.tools = [*(tool for tool in self.tools or () if name_of(tool) not in names), *request.tools]
        extra_body = self.client_config.extra_body
        output = output_of(request.options | {"extra_body": extra_body})
        if output and output not in self.outputs and len(self.outputs) < MAX_STAGES:
            self.outputs.append(output)
        note_sightings(self.files_seen, self.policy.files, [{"content": self.policy.system_prompt}, *history])
        try:
            with self.spent.open():
                sent = with_policy(request, self.policy, self._run_dir, self._task_id, extra_body)
                reply = as_read(await self._client.send(sent), sent, self.policy)
        finally:
            self._record(history)
        self.messages.append(dict(reply.message))
        self.finish_reason = reply.finish_reason
        if reply.turn:
            self.turns.append(reply.turn)
        return reply

    def chat_sync(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        *,
        options: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> Reply:
        """Call `chat` from a `run_episode` that is not async."""
        return self._client.wait_for(self.chat(messages, tools, options=options, model=model))

    async def embed_request(self, messages: Sequence[Message]) -> None:
        """Get the vectors that the policy needs for these messages, at the cost of this episode."""
        with self.spent.open():
            await embed_request(self._embedder, self.policy, messages)

    async def embed(self, model: str, most: int, send: Callable[[], Awaitable[tuple[T, int | None]]]) -> T:
        """Count a call for embeddings as part of this episode. For the proxy: see `LLMClient.embed`."""
        with self.spent.open():
            return await self._client.embed(model, most, send)

    def _record(self, history: list[Message]) -> None:
        # Callers rewrite old turns (ids, dropped images), but a next turn still holds the earlier replies.
        if _count_replies(history) < _count_replies(self.messages[self._conversation_start :]):
            self._conversation_start = len(self.messages)
        self._keep_prompt(prompt_of(self.messages[self._conversation_start :]), prompt_of(history))
        self.messages[self._conversation_start :] = history

    def _keep_prompt(self, before: str, now: str) -> None:
        """Keep the prompt of a stage that handed the conversation on, since the next one replaces it."""
        message, kept = {"role": "system", "content": before}, self.earlier_prompts
        is_new = before != now and before.strip() and message not in kept and len(kept) < MAX_STAGES
        if is_new and not (now.strip() and len(find_stages([[before, now]])) < 2):
            kept.append(message)


def with_policy(
    request: Request,
    policy: Policy,
    run_dir: Path = Path(),
    task_id: str | None = None,
    extra_body: Json | None = None,
) -> Request:
    """Return the request that a client is sent. The caller has routed it, and so chosen that client.

    `extra_body` is the client's, and may hold a response schema.
    """
    fields: Json = request.options | {
        "extra_body": extra_body,
        "messages": request.messages,
        "tools": request.tools,
    }
    sent = policy.apply_request(fields, task_id)
    examples = turns_of(policy.playbook.examples, schema_of(fields))
    before, after = (each | (each["extra_body"] or {}) for each in (fields, sent))
    return replace(
        request,
        described={
            name: after[name] for name in SCHEMA_FIELDS if name in before and after[name] != before[name]
        },
        messages=sent["messages"],
        tools=sent["tools"],
        adapter=run_dir / policy.weights if policy.weights else None,
        shared=len(leading_system(sent["messages"])) + len(examples),
        hold=policy.hold_for(fields, task_id),
    )


def as_read(reply: Reply, request: Request, policy: Policy) -> Reply:
    """Return the reply as its caller expects it, without the JSON that a held answer came in."""
    if not request.hold or (text := policy.read_reply(reply.content)) == reply.content:
        return reply
    message, original = (each | {"content": text} for each in (reply.message, reply.original))
    return replace(reply, content=text, message=message, original=original, native=None)


def _count_replies(messages: list[Message]) -> int:
    return sum(message.get("role") == "assistant" for message in messages)
