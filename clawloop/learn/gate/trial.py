"""The trial: a paired, sequential test, and the only thing that can keep a change."""

import math
from collections.abc import Sequence
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.core.stats import means_by, sign_flip_z
from clawloop.learn.gate.looks import KEEP_Z, NET_GAIN_Z, Look
from clawloop.learn.gate.pairs import Arena, Pair
from clawloop.learn.gate.verdict import Finding, Verdict


async def trial(arena: Arena, candidate: Policy) -> Verdict:
    return verdict_on(*await play_looks(arena, candidate, arena.looks.trial))


async def play_looks(arena: Arena, candidate: Policy, at: list[Look]) -> tuple[list[Pair], float]:
    """The pairs played until a bound was crossed, and their z."""
    looks, lasting_z = arena.looks, -math.inf
    for look in at:
        pairs = await arena.pairs(arena.draws(candidate, look.episodes))
        if not pairs and look.episodes >= looks.panel:
            raise arena.all_errored()
        z = _z(pairs)
        if z <= -KEEP_Z or (z >= look.keep_z and fmean(_by_task(pairs).values()) >= look.least_gain):
            break
        decided = [pair for pair in pairs if pair.difference and not pair.job.sample]
        if look.episodes == looks.panel and looks.panel_is_most_of_val:
            lasting_z = await _lasting_z(arena, decided, look.keep_z)
        # Thin harm to many tasks does not last either, so the episodes as they fell must show a gain too.
        if lasting_z >= look.keep_z and sign_flip_z(pair.difference for pair in pairs) >= NET_GAIN_Z:
            return pairs, lasting_z
        if look is at[-1] or (z <= look.drop_z and lasting_z < KEEP_Z):
            break
        ends_first_pass = look.episodes - looks.panel < len(arena.val) <= look.episodes
        if ends_first_pass and await _come_out_the_same(arena, decided):
            break
    return pairs, z


def verdict_on(pairs: Sequence[Pair], z: float) -> Verdict:
    differences = _by_task(pairs).values()
    rewards = means_by((pair.job.task.id, pair.candidate) for pair in pairs if pair.candidate is not None)
    return Verdict(
        finding=_finding(z),
        episodes=len(pairs),
        wins=sum(difference > 0 for difference in differences),
        losses=sum(difference < 0 for difference in differences),
        gain=fmean(differences),
        z=z,
        val_reward=fmean(rewards.values()) if rewards else None,
    )


async def _lasting_z(arena: Arena, decided: list[Pair], enough: float) -> float:
    """Of the wins and losses that outlast the loser's further tries, as luck seldom does.

    The rule treats both agents alike, so this test is as fair as the plain one.
    """
    standing = await arena.standing(decided)
    if 0 < _z(standing) < enough:
        standing = await arena.standing(standing, sample=2)
    return _z(standing)


async def _come_out_the_same(arena: Arena, decided: list[Pair]) -> bool:
    """If the tasks that tell the two apart do, the agent is deterministic, and repeats would add nothing."""
    if await arena.standing(decided) != decided:
        return False
    return _by_task(await arena.pairs([pair.job._replace(sample=1) for pair in decided])) == _by_task(decided)


def _by_task(pairs: Sequence[Pair]) -> dict[str, float]:
    """Each task counts once however often it is played, so repeats cannot inflate the evidence."""
    return means_by((pair.job.task.id, pair.difference) for pair in pairs)


def _z(pairs: Sequence[Pair]) -> float:
    return sign_flip_z(_by_task(pairs).values())


def _finding(z: float) -> Finding:
    if abs(z) >= KEEP_Z:
        return "better" if z > 0 else "worse"
    return "unproven" if z > 0 else "no gain"
