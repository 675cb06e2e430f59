"""Telling the reflector why an episode failed.

Gold calls are named, with the arguments that differ but never their values: a playbook is to hold
rules, not one customer's answers.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from clawloop.core.messages import shorten
from clawloop.envs.taubench.domain import Domain

MAX_FAILED_CALLS_SHOWN = 5
_MAX_QUOTE_CHARS = 200
_ENDINGS = {
    "max_steps": "The conversation reached max_steps before the user ended it, which scores 0.",
    "too_many_errors": "The conversation was ended for too many failed tool calls, which scores 0.",
    "agent_error": "The agent broke the rules of the conversation, which scores 0.",
}

Exchange = tuple[Any, Any]


def exchanges_in(turns: Sequence[Any]) -> list[Exchange]:
    """Return each tool call with its result. Models reuse ids, so they are paired by order."""
    calls = [call for turn in turns if turn.role != "tool" for call in turn.tool_calls or []]
    return list(zip(calls, [turn for turn in turns if turn.role == "tool"], strict=False))


def explain(domain: Domain, ending: str, grade: Any, exchanges: Sequence[Exchange]) -> str:
    """Return feedback on the parts of the reward that failed, then on the tool calls that failed."""
    failed = {part.value for part, reward in (grade.reward_breakdown or {}).items() if reward < 1}
    lines = [_ENDINGS[ending]] if ending in _ENDINGS else []
    if "DB" in failed:
        lines.append("The database did not end as the task requires.")
    if failed & {"DB", "ENV_ASSERTION", "ACTION"}:
        lines += _wrong_actions(domain, grade.action_checks or [], exchanges, reads_count="ACTION" in failed)
    if "ENV_ASSERTION" in failed:
        checks = [check.env_assertion.func_name for check in grade.env_assertions if not check.met]
        lines.append(f"These checks of the final state failed: {', '.join(checks)}.")
    if "COMMUNICATE" in failed:
        missing = [repr(check.info) for check in grade.communicate_checks if not check.met]
        lines.append(f"The user was to be told {', '.join(missing)}, and was not.")
    if "NL_ASSERTION" in failed:
        lines += [
            f"Not met, by the judge: {check.nl_assertion} ({shorten(check.justification, _MAX_QUOTE_CHARS)})"
            for check in grade.nl_assertions
            if not check.met
        ]
    errors = [
        f"{_name(call)} failed: {shorten(result.content or '', _MAX_QUOTE_CHARS)}"
        for call, result in exchanges
        if result.error
    ]
    return "\n".join([*lines, *list(dict.fromkeys(errors))[:MAX_FAILED_CALLS_SHOWN]])


def _wrong_actions(
    domain: Domain, checks: Sequence[Any], exchanges: Sequence[Exchange], reads_count: bool
) -> Iterator[str]:
    unasked = [
        call
        for call, result in exchanges
        if not result.error and not any(check.action.compare_with_tool_call(call) for check in checks)
    ]
    for action in (check.action for check in checks if not check.action_match):
        if not (reads_count or domain.writes(action)):
            continue
        attempts = [call for call in unasked if call.name == action.name]
        if not attempts:
            yield f"Expected, but not done: {_name(action)}."
            continue
        nearest = min(attempts, key=lambda call: len(_differences(action, call)))
        unasked.remove(nearest)
        yield f"{_name(action)} was expected, but with another {', '.join(_differences(action, nearest))}."
    yield from dict.fromkeys(
        f"Done, but not expected: {_name(call)}." for call in unasked if domain.writes(call)
    )


def _differences(action: Any, call: Any) -> list[str]:
    names = action.compare_args or {**action.arguments, **call.arguments}
    return [name for name in names if action.arguments.get(name) != call.arguments.get(name)]


def _name(call: Any) -> str:
    return f"{call.name} (by the user)" if call.requestor == "user" else str(call.name)
