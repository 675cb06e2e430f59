"""Proving several edits in one trial, without letting a useless or harmful one ride along."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from clawloop.agent.policy import Policy
from clawloop.core.stats import means_by, sign_flip_z
from clawloop.core.task import FULL_REWARD, Task
from clawloop.learn.gate.pairs import Arena
from clawloop.learn.gate.screen import Shortlist
from clawloop.learn.gate.trial import play_looks, verdict_on
from clawloop.learn.gate.verdict import Verdict
from clawloop.rollout.engine import Job

NEEDED_Z = (1.4, 1.7)
"""Two wins and no loss; or after a second turn, three."""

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
    needed = await _needed(arena, shortlist.team, combine)
    if len(needed) < 2:
        return None
    on_the_panel = [
        look for look in arena.looks.trial if shortlist.seen <= look.episodes <= arena.looks.panel
    ]
    pairs, z = await play_looks(arena, combine(needed), on_the_panel)
    if z < on_the_panel[-1].keep_z:
        return None
    # Any loss could be the weakest member's doing, so that one must be able to answer for twice them all.
    losses = await arena.standing_losses(pairs)
    harm = -sum(pair.difference for pair in losses) * shortlist.seen / len(pairs)
    if 2 * harm >= min(map(sum, needed.values())):
        return None
    own_wins = {position: sum(gain > 0 for gain in gains) for position, gains in needed.items()}
    return Team(own_wins, verdict_on(pairs, z))


async def _needed(arena: Arena, team: Mapping[int, list[Task]], combine: Combine) -> dict[int, list[float]]:
    """The members without which the team does worse on their own tasks, with what it loses on each."""
    whole = combine(team)
    played: dict[int, list[tuple[str, float]]] = {position: [] for position in team}
    needed: set[int] = set()
    in_doubt = list(team)
    for turn, bound in enumerate(NEEDED_Z):
        cases = [(position, task) for position in in_doubt for task in team[position]]
        without = {position: combine(other for other in team if other != position) for position in in_doubt}
        # The screen chose these tasks by its first draws, and in a team of two it played `without` there.
        jobs = [Job(task, whole, 2 * turn) for _, task in cases]
        jobs += [Job(task, without[position], 2 * turn + 1) for position, task in cases]
        rewards = await arena.runner.rewards(jobs, trusted=arena.current)
        for (position, task), full, less in zip(cases, rewards, rewards[len(cases) :], strict=False):
            if full is not None and less is not None:
                played[position].append((task.id, full - less))
        z = {position: sign_flip_z(gain for _, gain in played[position]) for position in in_doubt}
        needed |= {position for position in z if z[position] >= bound}
        in_doubt = [position for position in z if 0 < z[position] < bound]
    gains = {position: [*means_by(played[position]).values()] for position in team if position in needed}
    return {position: each for position, each in gains.items() if sum(each) >= FULL_REWARD}
