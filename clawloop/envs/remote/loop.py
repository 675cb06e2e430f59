"""The step loop of a multi-turn episode: the agent acts, and the environment returns an observation."""

import json
from abc import ABC, abstractmethod
from typing import Any

from clawloop.agent.agent import Agent
from clawloop.core.messages import Message, Tool, shorten, storable
from clawloop.wire.completions import ToolCall

MAX_INVALID_REPLIES = 3
"""The episode ends after this many consecutive replies with no valid action."""
MAX_SHOWN_CHARS = 20_000

Content = str | list[dict[str, Any]]


class InvalidAction(Exception):
    """An action that the agent got wrong. It costs a step, and the agent is shown the message."""


class StepLoop(ABC):
    """The steps of one episode. Enforces turn order and the step limit, since the servers do not."""

    def __init__(self, max_steps: int, tools: list[Tool] | None = None) -> None:
        self.tools = tools
        self.steps_left = max_steps
        self.done = False
        self.metrics = {"steps": 0, "invalid_moves": 0}
        self.last_error = ""

    @abstractmethod
    async def step(self, call: ToolCall | str) -> Content:
        """Execute a tool call, or the text of a reply that has none. Returns the next observation."""

    def trim(self, messages: list[Message]) -> list[Message]:
        """Shorten the history before it is sent again."""
        return messages

    async def run(self, agent: Agent, instructions: str, opening: Content) -> None:
        messages: list[Message] = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": opening},
        ]
        invalid_replies = 0
        while self._can_step and invalid_replies < MAX_INVALID_REPLIES:
            messages = self.trim(messages)
            reply = await agent.chat(messages, self.tools)
            messages.append(reply.message)
            invalid_replies += 1
            calls: list[ToolCall | str] = [*reply.tool_calls] or [reply.content]
            for call in calls:
                if not self._can_step:
                    break
                self.steps_left -= 1
                self.metrics["steps"] += 1
                try:
                    content, invalid_replies = await self.step(call), 0
                except InvalidAction as error:
                    content = self.last_error = str(error)
                    self.metrics["invalid_moves"] += 1
                if isinstance(call, str):
                    messages.append({"role": "user", "content": content})
                else:
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": content})

    @property
    def ending(self) -> str:
        """Feedback on why an unfinished episode stopped, and on the agent's last invalid action."""
        gave_up = f"It gave {MAX_INVALID_REPLIES} invalid replies in a row."
        why = "" if self.done else gave_up if self.steps_left else "Out of steps."
        error = self.last_error and f"Its last invalid move was answered: {self.last_error}"
        return " ".join(filter(None, [why, error]))

    @property
    def _can_step(self) -> bool:
        return self.steps_left > 0 and not self.done


def show(value: object) -> str:
    """Return a server's JSON as text for the agent, truncated and safe to store."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return storable(shorten(text, MAX_SHOWN_CHARS))


def function_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
