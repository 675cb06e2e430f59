"""Splitting a gain among the parts of the final agent, by adding them to the baseline one at a time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean

from clawloop.agent.playbook import Entry, Playbook
from clawloop.agent.policy import Policy
from clawloop.core.task import Task
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job

SOURCES = {
    "examples": "examples",
    "held_answers": "holding the answers",
    "edits": "edits",
    "rules": "rules",
    "weights": "weights",
}
"""The words for each source, in the order in which a run mostly finds them, so that episodes are reused."""
PURPOSE = "sources"
FEWEST_TASKS, MOST_TASKS = 8, 64

_SOURCE_OF_KIND = {"example": "examples", "replacement": "edits", "rule": "rules"}


def stages(start: Policy, final: Policy) -> dict[str, Policy]:
    """Return the agent after each source that differs is added. The last is `final`."""
    found, policy, added = {}, start, set[str]()
    fields = {"examples": "nearest", "held_answers": "form", "weights": "weights"}

    def entries(playbook: Playbook, are_added: bool) -> list[Entry]:
        return [each for each in playbook.entries if (_SOURCE_OF_KIND[each.kind] in added) == are_added]

    for source in SOURCES:
        added.add(source)
        kept = (*entries(start.playbook, False), *entries(final.playbook, True))
        own = {fields[source]: getattr(final, fields[source])} if source in fields else {}
        is_changed = any(getattr(policy, name) != value for name, value in own.items())
        if is_changed or _of_source(start.playbook, source) != _of_source(final.playbook, source):
            policy = found[source] = replace(policy, playbook=Playbook(entries=kept), **own)
    return found | dict.fromkeys(list(found)[-1:], final)


def _of_source(playbook: Playbook, source: str) -> list[Entry]:
    return [each for each in playbook.entries if _SOURCE_OF_KIND[each.kind] == source]


async def split_on_val(
    experience: Experience, start: Policy, added: dict[str, Policy], allowance: float
) -> tuple[dict[str, float], int] | None:
    """Return what each stage adds, and the number of val tasks. None if too few fit the budget.

    It runs at most `allowance` episodes, counting those that an earlier invocation ran for it.
    """
    agents = [start, *added.values()]
    tasks = _affordable(experience, agents, allowance)
    if len(tasks) < FEWEST_TASKS:
        return None
    jobs = [Job(task, agent, purpose=PURPOSE) for task in tasks for agent in agents]
    rewards = iter(await experience.runner.rewards(jobs, trusted=start))
    by_task = [[r for r in (next(rewards) for _ in agents) if r is not None] for _ in tasks]
    if len(whole := [each for each in by_task if len(each) == len(agents)]) < FEWEST_TASKS:
        return None
    gains = (after - before for before, after in pairwise(map(fmean, zip(*whole, strict=True))))
    return dict(zip(added, gains, strict=True)), len(whole)


def _affordable(experience: Experience, agents: Sequence[Policy], allowance: float) -> Sequence[Task]:
    def cost(task: Task) -> int:
        stored = (experience.runner.stored(Job(task, agent)) for agent in agents)
        return sum(episode is None or episode.purpose == PURPOSE for episode in stored)

    tasks = experience.shuffled_val[:MOST_TASKS]
    allowed = [
        task for task, total in zip(tasks, accumulate(map(cost, tasks)), strict=True) if total <= allowance
    ]
    jobs = experience.budget.affordable([Job(task, agent) for task in allowed for agent in agents])
    return allowed[: len(jobs) // len(agents)]
