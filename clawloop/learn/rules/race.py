"""Comparing whole playbooks. For a real model, the order and wording of rules can matter most."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.core.task import Task
from clawloop.learn.comparison import FIRST_SAMPLE, Pair, paired
from clawloop.learn.experience import Experience
from clawloop.rollout.engine import Job

FEWEST_RULES, FEWEST_EPISODES = 3, 48
SHARE, SHARE_WITHOUT_IDEAS = 0.12, 0.5
"""The race's share of the budget, and its share once the reflector has nothing new."""
FAILING = 0.3
"""The share of failed practice from which another order may do much better."""
LONG = 12
"""The number of rules from which a shorter playbook is worth a race."""


def reordered(playbook: Playbook, seed: int) -> list[Playbook]:
    """Return the playbook with its rules reversed, and with them shuffled."""
    rules, others = playbook.rules, [each for each in playbook.entries if not isinstance(each, Rule)]
    orders = rules[::-1], random.Random(seed).sample(rules, len(rules))
    return [Playbook(entries=(*order, *others)) for order in orders]


async def race(
    experience: Experience, learned: Policy, others: Sequence[Playbook], tasks: Sequence[Task], episodes: int
) -> tuple[Policy, list[Pair]]:
    """Return the winner, with its episodes beside those of `learned`. At a tie, the shorter one wins.

    All run the same tasks with half of the episodes. The best challenger and `learned` share the rest.
    """
    versions = {each.version: each for each in others if each.version != learned.playbook.version}
    pairs: dict[str, list[Pair]] = {version: [] for version in versions}
    if not pairs:
        return learned, []

    def lead(version: str) -> tuple[float, int]:
        return fmean([each.difference for each in pairs[version]] or [-1]), -versions[version].tokens

    first = episodes // 2 // (len(pairs) + 1)
    best, second = None, (episodes - first * (len(pairs) + 1)) // 2
    with suppress(BudgetExhausted):
        for stage in tasks[:first], tasks[first : first + second]:
            for version in [best] if best else versions:
                policy = replace(learned, playbook=versions[version])
                jobs = [Job(task, policy, 2 * FIRST_SAMPLE, purpose="comparison") for task in stage]
                pairs[version] += await paired(experience.runner, learned, jobs)
            best = best or max(pairs, key=lead)
    if best and lead(best) > (0, -learned.playbook.tokens):
        return replace(learned, playbook=versions[best]), pairs[best]
    return learned, []
