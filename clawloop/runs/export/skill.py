"""A playbook as the SKILL.md of an Agent Skill (https://agentskills.io/specification)."""

import re
import textwrap
import unicodedata

import yaml

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError

MAX_NAME = 64
MAX_DESCRIPTION = 1024

# Some hosts run !`command` and a block fenced by ```! in a shell, as they load the skill.
_RUN_ON_LOAD = re.compile(r"(?<=!)(?=`)|(?<=`{3})(?=!)")


def skill_name(text: str, suffix: str = "") -> str:
    """The nearest valid name: lower-case letters and digits, in words joined by single hyphens."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall("[a-z0-9]+", plain))
    return (words[: MAX_NAME - len(suffix)].rstrip("-") or "run") + suffix


def skill_file(policy: Policy, name: str, description: str | None) -> str:
    """`name` is the folder's, as the two must agree."""
    if name != skill_name(name):
        raise ConfigError(
            f"--output: a skill's folder has a name of at most {MAX_NAME} lower-case letters, digits and "
            f"single hyphens; use {skill_name(name)!r}, not {name!r}"
        )
    description = _default_description(policy, name) if description is None else description
    # Readers find the end of the front matter by its dashes, wherever they stand.
    description = re.sub("-{3,}", "—", " ".join(description.split()))
    if not 0 < len(description) <= MAX_DESCRIPTION:
        raise ConfigError(f"--description: say when to use the skill, in 1 to {MAX_DESCRIPTION} characters")
    head = yaml.safe_dump(
        {"name": name, "description": description}, sort_keys=False, allow_unicode=True, width=2**30
    )
    sections = [f"# {name}", policy.own_prompt, policy.playbook.text]
    body = "\n\n".join(filter(None, sections))
    return f"---\n{head}---\n\n{_RUN_ON_LOAD.sub(' ', body)}\n"


def _default_description(policy: Policy, name: str) -> str:
    role = textwrap.shorten(re.sub("[<>]", " ", policy.own_prompt), 300, placeholder="…")
    use = (
        f"Use it when the job is this: {role}" if role else f"Use it for {name.removesuffix('-skill')} tasks."
    )
    return f"Rules learned from practice. {use}"
