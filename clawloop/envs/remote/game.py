"""The turns of an episode: the agent moves, and the environment answers."""

import json
from abc import ABC, abstractmethod
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.messages import Message, Tool, shorten, storable
from clawloop.llm.protocol import ToolCall

MAX_WASTED_REPLIES = 3
"""After this many in a row without a valid move, more calls are unlikely to bring one."""
MAX_SHOWN_CHARS = 20_000

Content = str | list[dict[str, Any]]


class InvalidMove(Exception):
    """The agent's own mistake. It costs a step, and the agent is told the message."""


class Game(ABC):
    """One episode. It keeps the order and the step limit itself, since servers do not."""

    def __init__(self, max_steps: int, tools: list[Tool] | None = None) -> None:
        self.tools = tools
        self.steps_left = max_steps
        self.is_over = False
        self.metrics = {"steps": 0, "invalid_moves": 0}
        self.last_mistake = ""

    @abstractmethod
    async def move(self, move: ToolCall | str) -> Content:
        """Carry out a tool call, or the text of a reply that has none. Returns what the agent sees next."""

    def trim(self, messages: list[Message]) -> list[Message]:
        """The part of the history that is worth sending again."""
        return messages

    async def play(self, agent: Agent, instructions: str, opening: Content) -> None:
        messages: list[Message] = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": opening},
        ]
        wasted = 0
        while self._goes_on and wasted < MAX_WASTED_REPLIES:
            messages = self.trim(messages)
            reply = await agent.chat(messages, self.tools)
            messages.append(reply.message)
            wasted += 1
            moves: list[ToolCall | str] = [*reply.tool_calls] or [reply.content]
            for move in moves:
                if not self._goes_on:
                    break
                self.steps_left -= 1
                self.metrics["steps"] += 1
                try:
                    content, wasted = await self.move(move), 0
                except InvalidMove as mistake:
                    content = self.last_mistake = str(mistake)
                    self.metrics["invalid_moves"] += 1
                sender = (
                    {"role": "user"} if isinstance(move, str) else {"role": "tool", "tool_call_id": move.id}
                )
                messages.append(sender | {"content": content})

    @property
    def ending(self) -> str:
        """For the feedback: why an episode that is not over has stopped, and the agent's last mistake."""
        why = (
            f"It gave {MAX_WASTED_REPLIES} invalid replies in a row." if self.steps_left else "Out of steps."
        )
        mistake = self.last_mistake and f"Its last invalid move was answered: {self.last_mistake}"
        return " ".join(filter(None, ["" if self.is_over else why, mistake]))

    @property
    def _goes_on(self) -> bool:
        return self.steps_left > 0 and not self.is_over


def show(value: object) -> str:
    """A server's JSON as text for the agent, which a run's files can hold."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return storable(shorten(text, MAX_SHOWN_CHARS))


def function_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
