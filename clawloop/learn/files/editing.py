"""Edits to `playbook.files`: which heading a rule goes under, and which edits a file can take."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import yaml

from clawloop.agent.examples import asking
from clawloop.agent.files import Section, SourceFile, description_of, note_sightings, sections_of
from clawloop.agent.passages import spans_of
from clawloop.agent.policy import Policy
from clawloop.agent.revising import Revision, revised
from clawloop.agent.views import FRONT_MATTER, PLACEHOLDER
from clawloop.core.episode import Episode
from clawloop.core.errors import ConfigError
from clawloop.core.sighting import Sighting
from clawloop.core.task import Task
from clawloop.runs.export.formats import MAX_DESCRIPTION, RUN_ON_LOAD

_FOR_RULES = re.compile(r"rule|guid|instruction|convention|polic|constraint|requirement", re.IGNORECASE)
_NOT_FOR_RULES = re.compile(r"example|licen[cs]e|changelog|contents|references|see also", re.IGNORECASE)
_LOOP = re.compile(r"\{%-? *for\b.*?\{%-? *endfor|\{\{#each.*?\{\{/each", re.DOTALL)
_FIELD = re.compile(r"\{+ *[A-Za-z_][\w.]* *\}+|\{[%#]|%\(\w+\)s|\$\{?(?:ARGUMENTS|CLAUDE_\w+)|<!--")
_SYNTAX = {r"\{\{|\{[%#]": r"\{[{%#]", r"\{(?![{%#])": "[{}]", r"\$": r"\$", "%": "%"}
"""The characters that a template engine reads, by how its placeholders start."""


def sightings_in(episodes: Iterable[Episode], files: Sequence[SourceFile]) -> dict[str, Sighting]:
    """Return what the episodes showed of each file that they showed."""
    seen: dict[str, Sighting] = {}
    for episode in episodes if files else ():
        for name, each in episode.files_seen.items():
            seen.setdefault(name, Sighting()).add(each.spans, each.filled)
        if not episode.files_seen:  # it may come from a log
            note_sightings(seen, files, episode.messages)
    return seen


def refuse_unseen(policy: Policy, episodes: Iterable[Episode] = (), tasks: Iterable[Task] = ()) -> None:
    """Raise `ConfigError` for each file that no request shows, since no edit to it could be measured."""
    files, seen = policy.files, dict[str, Sighting]()
    for messages in chain([[{"content": policy.system_prompt}]], map(asking, tasks)):
        note_sightings(seen, files, messages)
        if len(seen) == len(files):
            return
    for episode in episodes:
        if len(seen := seen | sightings_in([episode], files)) == len(files):
            return
    problem = (
        "playbook.files: the text of {0} is in none of the agent's requests; have the agent read it, "
        "send it with system_prompt: ${{file:PATH}}, or take it off the list"
    )
    if unseen := [file.name for file in files if file.name not in seen]:
        raise ConfigError(*map(problem.format, unseen))


def heading_for(rule: str, target: str, text: str, seen: Sighting) -> str | None:
    """Return the heading that `target` ends with, or else that of the section most like the rule.

    Only sections that were seen count. None if there is no such section.
    """
    if not (sections := [each for each in sections_of(text) if each.anchor]):
        return ""
    sections = [each for each in sections if each.anchor and seen.shows(each.anchor, each.anchor)]
    counts = Counter(stem for each in sections for stem in _stems(f"{each.heading} {each.text}"))

    def fit(section: Section) -> tuple[float, ...]:
        is_named = (words := _words(section.heading)) and _words(target)[-len(words) :] == words
        own = [_stems(rule) & _stems(each) for each in (section.heading, section.heading, section.text)]
        return (
            len(section.heading) * bool(is_named),
            not _NOT_FOR_RULES.search(section.heading),
            sum(1 / counts[stem] for stems in own for stem in stems)
            + bool(_FOR_RULES.search(section.heading)),
            bool(section.marker),
        )

    return max(reversed(sections), key=fit).heading if sections else None


def _stems(text: str) -> set[str]:
    return {word[:5] for word in _words(text) if len(word) > 3}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def problems_with(file: Revision, passage: str | None, seen: Sighting) -> Iterator[str]:
    """Yield why a file cannot take an edit. `passage` is what the edit replaces, unless it adds a rule."""
    if file.old == file.new:
        yield "the file says that already"
    spans = spans_of(passage or "", file.old)
    if not all(seen.shows(*span) for span in spans):
        yield "no request has shown that passage"
    if any(loop.start() < start < loop.end() for loop in _LOOP.finditer(file.old) for start, _ in spans):
        yield "that passage is in a template's loop"
    if not _keeps_front_matter(file):
        yield "of the front matter, only the description may change, and it must stay valid"
    if len(RUN_ON_LOAD.findall(file.new)) > len(RUN_ON_LOAD.findall(file.old)):
        yield "it adds a command that an agent would run as it loads the file"
    fields = [[each for each in PLACEHOLDER.findall(text) if each in seen.filled] for text in file]
    if fields[0] != fields[1] or not set(_FIELD.findall(file.new)) <= set(_FIELD.findall(file.old)):
        yield "it drops, moves or invents a placeholder"
    for start, syntax in _SYNTAX.items():
        if any(re.match(start, each) for each in seen.filled) and _adds(syntax, file):
            yield "it adds a character that the template's engine would read"
    # The last word: a request that shows the old file must come out as one that shows the new.
    old, new = (PLACEHOLDER.sub(lambda m: "\0" if m[0] in seen.filled else m[0], text) for text in file)
    if revised(old, [file]) != new:
        yield "its place cannot be found once the placeholders are filled"


def _adds(syntax: str, file: Revision) -> bool:
    """Whether the new text has more of a template's syntax. Doubling escapes it, if the file does so too."""
    escape = re.compile(rf"({syntax})\1")
    texts = [escape.sub("", text) for text in file] if escape.search(file.old) else file
    before, after = (len(re.findall(syntax, text)) for text in texts)
    return after > before


def _keeps_front_matter(file: Revision) -> bool:
    old, new = (head[1] if (head := FRONT_MATTER.match(text)) else None for text in file)
    if old == new or old is None or new is None:
        return old == new
    try:
        before, after = (dict(yaml.safe_load(each)) for each in (old, new))
    except (yaml.YAMLError, TypeError, ValueError):
        return False
    descriptions = [" ".join(str(each.pop("description", "")).split()) for each in (before, after)]
    is_read_alike = descriptions == [description_of(text)[0] for text in file]
    return before == after and is_read_alike and 0 < len(descriptions[1]) <= MAX_DESCRIPTION
