"""Which formats can carry a policy whole. No other is exported, since its score would be another."""

import shlex
from pathlib import Path
from typing import Literal

from clawloop.agent.policy import Policy
from clawloop.core.errors import ConfigError

Format = Literal["prompt", "messages", "diff", "skill", "python", "peft", "merged"]

_WITH_WEIGHTS: tuple[Format, ...] = ("peft", "merged")
_WITH_CODE: tuple[Format, ...] = ("python", *_WITH_WEIGHTS)


def left_out(policy: Policy, form: Format) -> list[str]:
    """Name the parts of the policy that this format cannot carry."""
    playbook, router = policy.playbook, policy.router
    in_requests = [each for each in playbook.placed if each.place and not each.place.is_system_prompt]
    carriers: list[tuple[str, object, tuple[Format, ...]]] = [
        ("weights", policy.weights, _WITH_WEIGHTS),
        ("router", router and router.uses_teacher, _WITH_CODE),
        ("nearest examples", policy.nearest, _WITH_CODE),
        ("edits to your own prompts and tools", in_requests, ("diff", *_WITH_CODE)),
        ("examples as chat turns", playbook.examples, ("messages", *_WITH_CODE)),
    ]
    return [name for name, part, formats in carriers if part and form not in formats]


def fitting_format(policy: Policy) -> Format:
    """Return the plainest format that carries all of it."""
    order: list[Format] = ["prompt", "messages", "diff", "python", "peft"]
    if policy.playbook.placed:  # the user's own text has changed, and a diff shows where
        order.insert(0, "diff")
    return next(form for form in order if not left_out(policy, form))


def export_command(policy: Policy, run_dir: str | Path) -> str:
    return f"clawloop export {shlex.quote(str(run_dir))} --format {fitting_format(policy)}"


def refuse_partial(policy: Policy, form: Format, run_dir: Path) -> None:
    if not (parts := left_out(policy, form)):
        return
    problem = f"--format {form} cannot carry this agent's {' and '.join(parts)}, so it would score otherwise"
    remedy = f"use `{export_command(policy, run_dir)}`"
    if form in ("prompt", "skill", "diff") and parts[0].startswith(("nearest", "examples")):
        remedy += ", or learn plain text with playbook.max_examples=0 playbook.nearest_examples=0"
    raise ConfigError(f"{problem}; {remedy}")
