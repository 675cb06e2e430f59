"""What a run learned, in forms that work without clawloop."""

import json
from collections.abc import Callable

from clawloop.agent.policy import Policy
from clawloop.core.messages import render, text_of


def as_messages(policy: Policy) -> str:
    """The messages to put ahead of a conversation: exactly those that training used."""
    return json.dumps(policy.apply([]), indent=2, ensure_ascii=False)


def as_prompt(policy: Policy) -> str:
    """One text, for tools that take only a system prompt. Examples in this form were not measured."""
    sections = [text_of(message) for message in policy.apply([]) if message["role"] == "system"]
    sections += [
        "\n".join(["Example:", *map(render, example.messages)]) for example in policy.playbook.examples
    ]
    return "\n\n".join(sections)


EXPORTERS: dict[str, Callable[[Policy], str]] = {"prompt": as_prompt, "messages": as_messages}
