"""Making a playbook's replacements in one request, and saying which of its edits no longer fit."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from clawloop.agent.passages import descriptions_of, name_of, replaced, with_descriptions
from clawloop.agent.playbook import Playbook, Replacement, Rule
from clawloop.agent.schemas import output_of, with_output
from clawloop.agent.stages import has_marks
from clawloop.core.messages import Json, Message, Tool

PATIENCE = 50
"""How many requests pass before an edit whose stage or tool never came is reported, as it may be rare."""

log = logging.getLogger(__name__)


def rewrite(text: str, replacements: Sequence[Replacement]) -> str:
    return replaced(text, [(each.old, each.new) for each in replacements])


def rewrite_message(message: Message, replacements: Sequence[Replacement]) -> Message:
    return with_texts(message, partial(rewrite, replacements=replacements)) if replacements else message


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """Return the message with each of its texts passed through `change`."""

    def changed(part: Any) -> Any:
        match part:
            case str():
                return change(part)
            case {"text": str(text)}:  # servers refuse an empty part
                return part | {"text": new} if (new := change(text)) or not text else None
            case list():
                return [new for each in part if (new := changed(each)) is not None] or ""
        return part

    return message | {"content": changed(message["content"])} if message.get("content") else message


def rewrite_tools(tools: Sequence[Tool], playbook: Playbook) -> list[Tool]:
    def changed(tool: str | None, parameter: str, text: str) -> str:
        return rewrite(text, playbook.for_tool(tool, parameter))

    names = {each.place.tool for each in playbook.replacements} - {None}
    return [
        with_descriptions(tool, partial(changed, name_of(tool))) if name_of(tool) in names else tool
        for tool in tools
    ]


def rewrite_output(request: Mapping[str, Any], playbook: Playbook) -> Json:
    """Return the fields of a request that change with the descriptions in its output schema."""
    if not (playbook.replacements and (output := output_of(request))):
        return {}
    watch_tools(playbook, [output])
    [edited] = rewrite_tools([output], playbook)
    return {} if edited == output else with_output(request, edited)


def watch_prompt(playbook: Playbook, system_prompt: str, prompt: str) -> None:
    for entry in playbook.placed:
        if entry.watch.is_settled or not (place := entry.place) or place.tool or place.file:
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
