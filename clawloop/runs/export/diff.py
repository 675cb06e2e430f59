"""What a playbook does to the user's own texts, as a diff to paste from."""

from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice

from clawloop.agent.playbook import Replacement, listed
from clawloop.agent.policy import Policy
from clawloop.agent.rewriting import rewrite
from clawloop.core.stats import grouped

EVERY_PROMPT = "every system prompt"


def as_diff(policy: Policy) -> str:
    """Return a section for each text, with the lines that change and the rules to put at its end."""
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
