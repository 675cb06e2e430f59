"""The files of `playbook.files`: what a playbook makes of their text, and of the messages that show it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from clawloop.agent.passages import Span, replaced, spans_of
from clawloop.agent.playbook import Playbook, Replacement, Rule
from clawloop.agent.revising import Revision, revised
from clawloop.agent.rewriting import rewrite, with_texts
from clawloop.agent.views import FRONT_MATTER, PLACEHOLDER, views_in
from clawloop.core.messages import Message, calls_of, text_of
from clawloop.core.sighting import Sighting

MIN_DESCRIPTION = 20
"""A shorter description is not looked for outside its file, since other texts may have the same words."""

_DESCRIPTION = re.compile(r"^description:[ \t]*(?:[>|][-+]?\s+)?(.*(?:\n(?:[ \t].*|\r?$))*)", re.MULTILINE)
_HEADING = re.compile(r"#{1,6} +(.*?)[ #]*|<([A-Za-z_][\w-]*)>")
_ITEM = re.compile(r"( {0,3})(?:([-*+•])|(\d+)([.)]))( +)\S")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
_BLOCK_TAG = re.compile(r"\{%-? *(end)?(?:if|for|macro|block|raw)\b|\{\{(?:#|(/))")
_XML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&apos;"})


@dataclass(frozen=True)
class SourceFile:
    name: str
    """Its path in a patch."""
    text: str
    """As it was when learning began, with its own line ends and any BOM."""

    def entries_in(self, playbook: Playbook) -> list[Rule | Replacement]:
        return [each for each in playbook.placed if each.place and each.place.file == self.name]

    def misfits(self, playbook: Playbook) -> list[Replacement]:
        """Return the replacements whose old and new passage are both gone. A deletion has then been made."""
        own = (each for each in self.entries_in(playbook) if isinstance(each, Replacement))
        return [each for each in own if each.new and not each.fits(self.text)]

    def edited(self, playbook: Playbook) -> str:
        """Return the text with the playbook's replacements and rules. What it has already is not added."""
        entries = self.entries_in(playbook)
        replacements = [each for each in entries if isinstance(each, Replacement)]
        newline = "\r\n" if 2 * self.text.count("\r\n") > self.text.count("\n") else "\n"
        text = replaced(self.text, [(r.old, re.sub(r"\r?\n", newline, r.new)) for r in replacements])
        for rule in entries:
            if isinstance(rule, Rule) and rule.place and not spans_of(rule.text, text):
                text = _with_rule(text, rule.text, rewrite(rule.place.heading, replacements), newline)
        return text


def note_sightings(
    seen: dict[str, Sighting], files: Sequence[SourceFile], messages: Sequence[Message]
) -> None:
    """Add what the messages show of each file to `seen`, by the file's name."""
    for message in (each for each in messages if files and each.get("role") != "assistant"):
        text, is_result = text_of(message, markers=False), message.get("role") == "tool"
        for position, view in views_in(text, tuple(file.text for file in files), is_result):
            seen.setdefault(files[position].name, Sighting()).add(view.spans_in_file, view.filled)
        for file in files:
            description, span = description_of(file.text)
            if any(spans_of(each, text) for each in _listed(description)):
                seen.setdefault(file.name, Sighting()).add([span])


def with_revisions(messages: Sequence[Message], files: Sequence[Revision]) -> list[Message]:
    """Return the messages as they would be with the new files. The model's own replies stay as they are."""
    calls = {
        call.get("id"): text
        for message in messages
        for call, text in zip(message.get("tool_calls") or (), calls_of(message), strict=False)
    }

    def changed(message: Message) -> Message:
        call = calls.get(message.get("tool_call_id"), "") if message.get("role") == "tool" else None
        return with_texts(message, lambda text: revised_text(text, files, call))

    return [each if each.get("role") == "assistant" else changed(each) for each in messages]


def revised_text(text: str, files: Sequence[Revision], call: str | None = None) -> str:
    """Return `revised`, also with each skill's new description where a list of skills has the old."""
    text = revised(text, files, call)
    for file in files:
        if (old := description_of(file.old)[0]) != (new := description_of(file.new)[0]):
            text = replaced(text, zip(_listed(old), (new, new.translate(_XML_ESCAPES)), strict=False))
    return text


@lru_cache(maxsize=64)
def description_of(text: str) -> tuple[str, Span]:
    """Return the `description` of a file's front matter, on one line, and where it stands."""
    head = FRONT_MATTER.match(text)
    if not (found := head and _DESCRIPTION.search(text, *head.span(1))):
        return "", (0, 0)
    value = " ".join(found[1].split())
    is_quoted = value[:1] in ("'", '"') and value.endswith(value[0])
    return value[1:-1] if is_quoted else value, found.span(1)


def _listed(description: str) -> list[str]:
    return [description, description.translate(_XML_ESCAPES)] if len(description) >= MIN_DESCRIPTION else []


class Section(NamedTuple):
    """The text under one heading, up to the next of any level."""

    heading: str
    text: str
    anchor: int | None
    """The end of the line that a new rule follows: the last of its lists, or else of its prose."""
    marker: str
    """What the next item of that list starts with. Empty if there is no list."""


def sections_of(text: str) -> list[Section]:
    """Return a file's sections. The first has no heading. A tag on a line of its own counts as one."""
    sections, marker = [Section("", "", None, "")], ""
    lines = [*_lines(text)]
    for (line, end, is_plain), (following, *_) in zip(lines, [*lines[1:], ("", 0, True)], strict=False):
        if is_plain and (heading := _HEADING.fullmatch(line.strip())):
            sections.append(Section(heading[1] or heading[2] or "", "", end, ""))
            marker = ""
            continue
        if is_plain and (item := _ITEM.match(line)) and not (marker and item.end(1) > _indent(marker)):
            marker = item[1] + (item[2] or f"{int(item[3]) + 1}{item[4]}") + item[5]
        elif line[:1].strip():
            marker = ""
        last = sections[-1]._replace(text=f"{sections[-1].text}{line}\n")
        ending = PLACEHOLDER.split(line)[-1].strip()
        is_prose = len(ending) > 7 and ending[0] not in "<|>" and ending[-1] not in ":,"
        goes_on = following.strip() and _indent(following) > _indent(marker) + 1
        if is_plain and is_prose and not goes_on and (marker or not last.marker):
            last = last._replace(anchor=end, marker=marker)
        sections[-1] = last
    return sections


def _lines(text: str) -> Iterator[tuple[str, int, bool]]:
    """Yield each line of the body and its end, and whether it is outside code, comments and tags' blocks."""
    fence, depth = "", 0
    fields = [each.span() for each in PLACEHOLDER.finditer(text) if "\n" in each[0]]
    for found in re.compile(r"([^\r\n]*)(?:\r?\n|\Z)").finditer(text, _body_start(text)):
        line, end = found[1], found.end(1)
        was_open, mark = fence or depth, _FENCE.match(line)
        if mark and (not fence or (mark[1].startswith(fence) and mark[1] == line.strip())):
            fence = "" if fence else mark[1]
        depth += sum(-1 if tag[1] or tag[2] else 1 for tag in _BLOCK_TAG.finditer(line)) * (not fence)
        yield line, end, not (was_open or fence or depth or any(a < end <= b for a, b in fields))


def _body_start(text: str) -> int:
    return head.end() if (head := FRONT_MATTER.match(text)) else int(text.startswith("\ufeff"))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _with_rule(text: str, rule: str, heading: str, newline: str) -> str:
    rule, sections = " ".join(rule.split()), [each for each in sections_of(text) if each.anchor is not None]
    if not sections:
        start = _body_start(text)
        return f"{text[:start]}- {rule}{newline * 2}{text[start:]}"
    section = next((each for each in sections if each.heading == heading), sections[-1])
    before, after = text[: section.anchor], text[section.anchor :]
    if section.marker:
        return f"{before}{newline}{section.marker}{rule}{after}"
    is_followed = re.match(r"\r?\n[ \t]*[^\s<]", after)
    return f"{before}{newline * 2}- {rule}{newline * bool(is_followed)}{after}"
