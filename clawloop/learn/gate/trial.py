"""The trial: a paired, sequential test, and the only thing that can keep a change."""

import math
from collections.abc import Sequence
from statistics import fmean

from clawloop.agent.policy import Policy
from clawloop.core.stats import means_by, sign_flip_z
from clawloop.learn.gate.looks import CLOSE_CALL_Z, KEEP_Z, Look, Looks
from clawloop.learn.gate.pairs import Arena, Pair
from clawloop.learn.gate.screen import Shortlist
from clawloop.learn.gate.verdict import Finding, Verdict


async def trial(arena: Arena, looks: Looks, candidate: Policy) -> Verdict:
    return _verdict(*await _play(arena, looks, candidate, looks.trial))


async def team_trial(arena: Arena, looks: Looks, candidate: Policy, shortlist: Shortlist) -> Verdict | None:
    """Several edits as one, if they win on the panel and lose too little to hide a member that does harm."""
    some = [look for look in looks.trial if shortlist.seen <= look.episodes <= looks.panel]
    pairs, z = await _play(arena, looks, candidate, some)
    if z < some[-1].keep_z:
        return None
    losses = await arena.standing([pair for pair in pairs if pair.difference < 0])
    return _verdict(pairs, z) if 2 * len(losses) < min(shortlist.team.values()) else None


async def _play(arena: Arena, looks: Looks, candidate: Policy, at: list[Look]) -> tuple[list[Pair], float]:
    """The pairs played until a bound was crossed, and their z."""
    standing_z = -math.inf
    for look in at:
        pairs = await arena.pairs(arena.draws(candidate, look.episodes))
        if not pairs and look.episodes >= looks.panel:
            raise arena.runner.failure("every val episode errored")
        z = _z(pairs)
        if z >= look.keep_z or z <= -KEEP_Z:
            break
        decided = [pair for pair in pairs if pair.difference and not pair.job.sample]
        if look.episodes == looks.panel and looks.panel_is_most_of_val:
            # Luck seldom stands twice. Second tries treat both agents alike, so this test is as fair.
            standing_z = _z(await arena.standing(decided))
        if z >= CLOSE_CALL_Z and standing_z >= look.keep_z:
            return pairs, standing_z
        if look is at[-1] or (z <= look.drop_z and standing_z < KEEP_Z):
            break
        ends_first_pass = look.episodes - looks.panel < len(arena.val) <= look.episodes
        if ends_first_pass and await _come_out_the_same(arena, decided):
            break
    return pairs, z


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


def _verdict(pairs: Sequence[Pair], z: float) -> Verdict:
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


def _finding(z: float) -> Finding:
    if abs(z) >= KEEP_Z:
        return "better" if z > 0 else "worse"
    return "unproven" if z > 0 else "no gain"
