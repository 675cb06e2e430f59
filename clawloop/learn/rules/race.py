"""Comparing whole playbooks. For a real model, the order and wording of rules can matter most."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.task import Task
from clawloop.learn.comparison import FIRST_SAMPLE, Pair, paired
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job

FEWEST_RULES, FEWEST_EPISODES = 3, 40
SHARE, SHARE_IF_STUCK = 0.12, 0.4
"""The race's share of the budget, and its share once the reflector repeats itself."""
FAILING = 0.3
"""The share of failed practice from which another order may do much better."""
DOUBTED_RULE = 0.02
"""The lead that an entrant needs for each doubted rule, or luck would often let those in."""
LONG = 12
"""The number of rules from which a shorter playbook is worth a race."""


def reordered(playbook: Playbook, seed: int) -> list[Playbook]:
    """Return the playbook with its rules reversed, and with them shuffled."""
    rules, others = playbook.rules, [each for each in playbook.entries if not isinstance(each, Rule)]
    orders = rules[::-1], random.Random(seed).sample(rules, len(rules))
    return [Playbook(entries=(*order, *others)) for order in orders]


class Entrant(NamedTuple):
    playbook: Playbook
    name: str
    doubted: int = 0
    """How many of its rules the episodes so far speak against."""


class Result(NamedTuple):
    winner: Entrant | None
    """None if no entrant beat the learned playbook."""
    pairs: list[Pair]
    """The winner's episodes beside those of the learned playbook, if there is a winner."""
    rewards: list[float]
    """The better playbook's rewards in the final, whose tasks had no part in choosing the finalists."""


async def race(
    experience: Experience, learned: Policy, others: Sequence[Entrant], tasks: Sequence[Task], episodes: int
) -> Result:
    """Run all on the same tasks with half of the episodes, and `learned` and the best other with the rest.

    At a tie, the shorter one wins.
    """
    versions = {each.playbook.version: each for each in others if each.playbook != learned.playbook}
    if not versions:
        return Result(None, [], [])
    pairs: dict[str, list[Pair]] = {version: [] for version in versions}

    async def run(version: str, stage: Sequence[Task]) -> list[Pair]:
        policy = replace(learned, playbook=versions[version].playbook)
        jobs = [Job(task, policy, 2 * FIRST_SAMPLE, purpose="comparison") for task in stage]
        return await paired(experience.runner, learned, jobs)

    def lead(version: str) -> tuple[float, int]:
        mean, entrant = fmean([each.difference for each in pairs[version]] or [-1]), versions[version]
        return mean - DOUBTED_RULE * entrant.doubted, -entrant.playbook.tokens

    first = episodes // 2 // (len(pairs) + 1)
    second, final = (episodes - first * (len(pairs) + 1)) // 2, []
    with suppress(BudgetExhausted):
        for version in versions:
            pairs[version] += await run(version, tasks[:first])
        final = await run(best := max(pairs, key=lead), tasks[first : first + second])
        pairs[best] += final
        if lead(best) > (0, -learned.playbook.tokens):
            rewards = [each.current + each.difference for each in final]
            return Result(versions[best], pairs[best], rewards)
    return Result(None, [], [each.current for each in final])
