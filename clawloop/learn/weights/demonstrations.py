"""What a warm start imitates: the train tasks' known answers, and episodes that succeeded."""

from collections.abc import Iterator

from clawloop.agent.agent import with_policy
from clawloop.agent.examples import answered_chat
from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode
from clawloop.core.messages import Message, Tool
from clawloop.core.task import Task
from clawloop.llm.protocol import Request
from clawloop.llm.trainer import Demonstration, Exchange


def from_answer(task: Task, policy: Policy) -> Demonstration | None:
    """Only the last reply is taught: earlier ones in a task's chat are context, and may be wrong."""
    chat = answered_chat(task)
    return [_exchange(chat, None, policy, task.id)] if chat else None


def from_episode(episode: Episode, policy: Policy) -> Demonstration | None:
    """Of any model. The very tokens are taken where `policy` sampled them, and else the conversation."""
    if not episode.is_success:
        return None
    if episode.turns and episode.policy == policy.version:
        return episode.turns
    return [
        _exchange(chat, episode.tools, policy, episode.task_id) for chat in _chats(episode.messages)
    ] or None


def _chats(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation up to each reply. A greeting that nobody asked for is the environment's."""
    was_asked = False
    for n, message in enumerate(messages, 1):
        was_asked |= message.get("role") == "user"
        if was_asked and message.get("role") == "assistant":
            yield messages[:n]


def _exchange(chat: list[Message], tools: list[Tool] | None, policy: Policy, task_id: str) -> Exchange:
    request = with_policy(Request(chat[:-1], tools), policy, task_id=task_id)
    return Exchange([*request.messages, chat[-1]], request.tools)
