"""Making a playbook's replacements in one request, and saying which of its edits no longer fit."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from clawloop.agent.passages import descriptions_of, name_of, replaced, with_descriptions
from clawloop.agent.playbook import Playbook, Replacement, Rule
from clawloop.agent.stages import has_marks
from clawloop.core.messages import Message, Tool

PATIENCE = 50
"""How many requests pass before an edit whose stage or tool never came is reported, as it may be rare."""

log = logging.getLogger(__name__)


def rewrite(text: str, replacements: Sequence[Replacement]) -> str:
    return replaced(text, [(each.old, each.new) for each in replacements])


def rewrite_message(message: Message, replacements: Sequence[Replacement]) -> Message:
    def changed(part: Any) -> Any:
        match part:
            case str():
                return rewrite(part, replacements)
            case {"text": str(text)}:  # servers refuse an empty part
                return part | {"text": new} if (new := rewrite(text, replacements)) or not text else None
            case list():
                return [new for each in part if (new := changed(each)) is not None] or ""
        return part

    return message | {"content": changed(message.get("content"))} if replacements else message


def rewrite_tools(tools: Sequence[Tool], playbook: Playbook) -> list[Tool]:
    def changed(tool: str | None, parameter: str, text: str) -> str:
        return rewrite(text, playbook.for_tool(tool, parameter))

    names = {each.place.tool for each in playbook.replacements} - {None}
    return [
        with_descriptions(tool, partial(changed, name_of(tool))) if name_of(tool) in names else tool
        for tool in tools
    ]


def watch_prompt(playbook: Playbook, system_prompt: str, prompt: str) -> None:
    for entry in playbook.placed:
        if entry.watch.is_settled or not (place := entry.place) or place.tool:
            continue
        is_its_text = has_marks(prompt, place.marks) or place.is_only_prompt or place.is_system_prompt
        if isinstance(entry, Rule):
            _note(entry, fits=has_marks(prompt, place.marks), is_its_text=False)
        else:
            texts = [prompt] if entry in playbook.for_prompt(prompt) else []
            texts += [system_prompt] if entry in playbook.for_system_prompt else []
            _note(entry, fits=any(map(entry.fits, texts)), is_its_text=is_its_text)


def watch_tools(playbook: Playbook, tools: Sequence[Tool]) -> None:
    for entry in playbook.replacements:
        if entry.place.tool and not entry.watch.is_settled:
            tool = next((each for each in tools if name_of(each) == entry.place.tool), None)
            text = descriptions_of(tool).get(entry.place.parameter, "") if tool else ""
            _note(entry, fits=entry.fits(text), is_its_text=tool is not None)


def _note(entry: Rule | Replacement, *, fits: bool, is_its_text: bool) -> None:
    watch = entry.watch
    watch.requests += 1
    watch.is_settled = fits or is_its_text or watch.requests >= PATIENCE
    if watch.is_settled and not fits and entry.place:
        why = f"none of the first {PATIENCE} requests had {entry.place.name}"
        if is_its_text and isinstance(entry, Replacement):
            why = entry.misfit
        log.warning("Warning: the edit %s is skipped, as %s.", entry.id, why)
