"""Proving several edits in one trial, without letting a useless or harmful one ride along."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.core.stats import grouped, sign_flip_z
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.gate.pairs import Arena
from clawloop.learn.gate.screen import Shortlist
from clawloop.learn.gate.trial import play_looks, verdict_on
from clawloop.learn.gate.verdict import Verdict
from clawloop.rollout.engine import Job

NEEDED_Z = 1.4
"""Two wins and no loss."""

Combine = Callable[[Iterable[int]], Policy]
"""The agent with the edits at these positions made."""


class Team(NamedTuple):
    own_wins: dict[int, int]
    """By position, the tasks that the team won with each member and not without it."""
    verdict: Verdict


async def team_trial(arena: Arena, shortlist: Shortlist, combine: Combine) -> Team | None:
    """The members to keep. None leaves them to be tried one by one."""
    if len(shortlist.team) < 2:
        return None
    needed = {
        position: gains
        for position, gains in (await _contributions(arena, shortlist.team, combine)).items()
        if sign_flip_z(gains) >= NEEDED_Z and sum(gains) >= FULL_REWARD
    }
    if len(needed) < 2:
        return None
    on_the_panel = [
        look for look in arena.looks.trial if shortlist.seen <= look.episodes <= arena.looks.panel
    ]
    pairs, z = await play_looks(arena, combine(needed), on_the_panel)
    if z < on_the_panel[-1].keep_z:
        return None
    # Any loss could be the weakest member's doing, so that one must be able to answer for twice them all.
    losses = await arena.standing([pair for pair in pairs if pair.difference < 0])
    harm = -sum(pair.difference for pair in losses) * shortlist.seen / len(pairs)
    if 2 * harm >= min(map(sum, needed.values())):
        return None
    own_wins = {position: sum(gain > 0 for gain in gains) for position, gains in needed.items()}
    return Team(own_wins, verdict_on(pairs, z))


async def _contributions(
    arena: Arena, team: Mapping[int, list[Task]], combine: Combine
) -> dict[int, list[float]]:
    """On each member's own tasks, the team against the team without it, in new episodes."""
    whole, positions, jobs = combine(team), [], []
    for position, tasks in team.items():
        without = combine(other for other in team if other != position)
        for task in tasks:
            positions.append(position)
            jobs += [Job(task, whole), Job(task, without, sample=1)]
    rewards = await arena.runner.rewards(jobs, trusted=arena.current)
    return grouped(
        (position, full - partial)
        for position, full, partial in zip(positions, rewards[::2], rewards[1::2], strict=True)
        if full is not None and partial is not None
    )
