"""What a playbook does to the user's own texts, as a patch for their files, or else a diff to paste from."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import unified_diff
from itertools import islice
from pathlib import Path

from clawloop.agent.files import SourceFile
from clawloop.agent.playbook import Replacement, listed
from clawloop.agent.policy import Policy
from clawloop.agent.rewriting import rewrite
from clawloop.core.errors import ConfigError
from clawloop.core.stats import grouped
from clawloop.data.own_files import read_source, repository_of

EVERY_PROMPT = "every system prompt"


def as_diff(policy: Policy) -> str:
    """Return a section for each text, with the lines that change and the rules to put at its end.

    For an agent with files, return a patch that `git apply` takes.
    """
    if policy.files:
        return "".join(_patch(file, file.edited(policy.playbook)) for file in policy.files).removesuffix("\n")
    playbook, skipped = policy.playbook, misfits(policy)
    changes = grouped((each.place.name, each) for each in playbook.replacements if each not in skipped)
    rules = grouped((rule.place.name if rule.place else EVERY_PROMPT, rule) for rule in playbook.rules)
    sections = []
    for name in {**changes, **rules}:
        lines = [f"--- {name}", f"+++ {name}", *_hunks(changes.get(name, []), policy.system_prompt)]
        if name in rules:
            lines += ["@@ at the end @@", *(f"+{line}" for line in ["", *listed(rules[name]).splitlines()])]
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def _patch(file: SourceFile, new: str) -> str:
    a, b = (_quoted(f"{side}/{file.name}") for side in "ab")
    before, after = (re.findall(r".*\n|.+", text) for text in (file.text, new))
    lines = [*unified_diff(before, after)][2:]
    hunks = (line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    tab = "\t" * (" " in file.name)  # it tells `patch` where the name ends
    return f"diff --git {a} {b}\n--- {a}{tab}\n+++ {b}{tab}\n{''.join(hunks)}" if lines else ""


def _quoted(name: str) -> str:
    """Return a path as git writes it."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(name)).decode()
    return name if escaped == name else f'"{escaped}"'


def with_files_as_they_are(policy: Policy, paths: Sequence[str]) -> Policy:
    """Return the policy with each file's present text, so that its patch applies.

    A file is looked for at the run's own `paths`, and then in the repository of the cwd.
    Raises `ConfigError` if one has lost a passage that an edit replaces.
    """
    files = []
    for file in policy.files:
        own = (Path(path).resolve() for path in paths)
        places = sorted(
            (p for p in own if p.as_posix().endswith(f"/{file.name}")), key=lambda p: len(p.parts)
        )
        places.append((repository_of(Path.cwd()) or Path()) / file.name)
        if path := next(filter(Path.is_file, places), None):
            file = replace(file, text=read_source(path))
        if lost := file.misfits(policy.playbook):
            raise ConfigError(
                f"{path}: has changed since the run, so {lost[0].id} has no place: {lost[0].misfit}; "
                "restore that passage, or start a new run from this one"
            )
        files.append(file)
    return replace(policy, files=tuple(files))


def beyond_cwd(policy: Policy) -> list[str]:
    """Return the changed files that `git apply` would skip in the cwd. It does so without a word."""
    if not (root := repository_of(cwd := Path.cwd())):
        return []
    changed = (file.name for file in policy.files if file.edited(policy.playbook) != file.text)
    return [name for name in changed if not (root / name).is_relative_to(cwd)]


def misfits(policy: Policy) -> list[Replacement]:
    """Return the replacements that no longer fit the system prompt. Other texts are not known here."""
    own = (each for each in policy.playbook.replacements if each.place.is_system_prompt)
    return [each for each in own if not each.fits(policy.system_prompt)]


def _hunks(replacements: list[Replacement], system_prompt: str) -> Iterator[str]:
    known = [system_prompt if r.place.is_system_prompt else r.lines or r.old for r in replacements]
    for before in dict.fromkeys(known):
        if not any(before in other and before != other for other in known):
            diff = unified_diff(before.splitlines(), rewrite(before, replacements).splitlines(), n=1)
            yield from ("@@" if line.startswith("@@") else line for line in islice(diff, 2, None))
