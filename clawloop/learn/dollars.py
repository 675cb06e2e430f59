"""A plan's calls in dollars: a range, with the assumptions at each end."""

from typing import NamedTuple

from clawloop.config.llm import LLMClientConfig
from clawloop.learn.plan import Plan
from clawloop.learn.rules.reflector import REFLECTION_TOKENS
from clawloop.llm.prices import usd_for
from clawloop.llm.sizing import TEMPLATE_TOKENS

REPLY_TOKENS = 100
REASONING_TOKENS = 8000
"""The mean reply of a model that reasons at length."""
PLAYBOOK_SHARE = 0.25
"""Of `playbook.max_tokens`, in the mean prompt: a playbook starts empty and seldom fills its room."""
TURN_TOKENS = 1000
"""What each turn of a long conversation may add to the later prompts, with tools and their results."""
IMAGE_TOKENS = 3000


class Scenario(NamedTuple):
    calls: float
    reflections: float
    """Of those calls."""
    prompt: int
    reply: int
    cached: int = 0


def dollar_estimate(plan: Plan) -> str | None:
    """Return the plan's line on dollars, or None if a model has no known price or all are free."""
    config, needs, (fewest, most) = plan.config, plan.needs, plan.call_range
    reflections = min(plan.rounds * config.n_iterations * plan.estimate.calls_per_step, plan.expected_calls)
    own, playbook = plan.tokens_per_call + plan.example_tokens, config.playbook.max_tokens * bool(reflections)
    prompt, shortest = round(own + playbook * PLAYBOOK_SHARE), int(plan.tokens_per_call / 2)
    longest = 2 * (own + playbook) + TEMPLATE_TOKENS + TURN_TOKENS * (needs.calls_per_episode - 1)
    longest = round(longest + IMAGE_TOKENS * needs.images * needs.calls_per_episode)
    scenarios = (
        Scenario(fewest, 0, shortest, 1, cached=shortest),
        Scenario(plan.expected_calls, reflections, prompt, REPLY_TOKENS),
        Scenario(most, reflections * most / (plan.expected_calls or 1), longest, REASONING_TOKENS),
    )
    low, likely, high = (_usd(plan, scenario) for scenario in scenarios)
    if low is None or not likely or high is None:
        return None
    cap = config.budget.max_usd
    least, typical, top = (_in_words(min(usd, cap or usd)) for usd in (low, likely, high))
    return (
        f"The calls cost from {least} to {top}: about {typical}, if a call has {prompt:,} tokens in and "
        f"{REPLY_TOKENS} out. The top is for {longest:,} in, and reasoning of {REASONING_TOKENS:,} out."
    ) + (f" budget.max_usd stops it at ${cap:,g}." if cap else "")


def _usd(plan: Plan, scenario: Scenario) -> float | None:
    """An episode's calls are shared evenly among the roles that take part in it."""
    config, prompt = plan.config, scenario.prompt
    players = config.clients_for(plan.needs.roles)
    share = max(0, scenario.calls - scenario.reflections - plan.labels) / len(players)
    calls = dict.fromkeys(players, share)
    if config.teacher:
        part = (plan.teacher_calls - plan.labels) / (plan.expected_calls or 1)
        taught = min(share, scenario.calls * part / len(players))
        calls |= {"task": share - taught, "teacher": taught + plan.labels}
        players["teacher"] = config.teacher
    parts = [
        (calls[role], usd_for(client, prompt, _at_most(scenario.reply, client), scenario.cached))
        for role, client in players.items()
    ]
    if scenario.reflections:
        reflector = config.clients_for(["reflector"])["reflector"]
        edits = _at_most(max(scenario.reply, REFLECTION_TOKENS), reflector)
        parts.append((scenario.reflections, usd_for(reflector, config.playbook.trace_tokens + prompt, edits)))
    if any(usd is None for _, usd in parts):
        return None
    return sum(count * (usd or 0.0) for count, usd in parts)


def _at_most(tokens: int, client: LLMClientConfig) -> int:
    return min(tokens, client.max_tokens or tokens)


def _in_words(usd: float) -> str:
    return f"${usd:,.{2 if usd >= 0.1 else 4}f}"
