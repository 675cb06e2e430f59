"""What was seen of an edit: its tasks' episodes with it and without it, and the faults that went away."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

from clawloop.core.stats import grouped
from clawloop.learn.comparison import MAX_NAMED, Finding, Pair, Seen, Verdict
from clawloop.learn.experience import Experience
from clawloop.learn.rules.candidates import bits
from clawloop.learn.rules.faults import faults_of
from clawloop.learn.rules.memory import Observation, PlaybookMemory

if TYPE_CHECKING:
    from clawloop.learn.rules.evidence import Evidence

Key = TypeVar("Key", bound=Hashable)
Contrast = tuple[list[Observation], list[Observation]]
"""One task's episodes with an edit, and those without."""


def verdict_on(
    edit: int, evidence: "Evidence", memory: PlaybookMemory, experience: Experience, *, kept: bool
) -> Verdict:
    """Return the verdict. A task is named only if the model points to this edit, and its episodes agree."""
    runs, others = memory.observations, bits(evidence.active - {edit})
    scored = [each for each in runs if each.reward is not None]
    # An adapter's gain is not the edit's, so only episodes of the same weights are compared.
    by_weights = _contrasts(edit, (((each.task_id, each.weights), each) for each in scored))
    contrasts = {id: contrast for (id, _), contrast in by_weights.items()}
    alone = [*_contrasts(edit, (((o.task_id, o.weights, o.edits & others), o) for o in scored)).values()]
    broken = evidence.tasks_broken_by(edit)
    fixed, broke = (
        [id for id in ids if id in contrasts and sign * _difference(contrasts[id]) > 0]
        for ids, sign in ((evidence.tasks_that_need(edit), 1), (broken, -1))
    )
    errors = 0 if kept else sum(o.is_loss and o.edits >> edit & 1 and o.task_id in broken for o in runs)
    differences = [*map(_difference, alone)]
    leads = sum(differences) > 0
    if kept:
        has_helped = len(fixed) > len(broke) and leads
        finding: Finding = "better" if has_helped and evidence.is_proven(edit) else "on trust"
    elif len(broke) + errors > len(fixed):
        finding = "worse"
    else:
        finding = "unproven" if fixed or leads else "no gain"
    episodes = sum(each.edits >> edit & 1 for each in runs)
    verdict = Verdict(
        finding=finding, episodes=episodes, wins=len(fixed), losses=len(broke), mended=fixed, broke=broke
    )
    verdict.errors = errors
    if shown := [contrasts[id] for id in (*fixed, *broke)] or alone:
        with_it, without = (
            [each.reward or 0.0 for contrast in shown for each in contrast[side]] for side in (0, 1)
        )
        faults = _faults_gone([contrasts[id] for id in fixed[:MAX_NAMED]], memory, experience)
        verdict.seen = Seen(
            tasks=len({on[0].task_id for on, _ in shown}),
            on=len(with_it),
            off=len(without),
            reward_on=fmean(with_it),
            reward_off=fmean(without),
            faults=faults,
        )
    verdict.gain = fmean(differences) if differences else None
    return verdict


def on_trust(pairs: Sequence[Pair]) -> Verdict:
    """Return the verdict on a merged rule, from the race of its playbook against the unmerged one."""
    with_it = [each.candidate for each in pairs if each.candidate is not None]
    on, off = fmean(with_it or [0]), fmean(each.current for each in pairs)
    seen = Seen(tasks=len(pairs), on=len(with_it), off=len(pairs), reward_on=on, reward_off=off)
    return Verdict(finding="on trust", episodes=len(pairs), wins=0, losses=0, seen=seen)


def _contrasts(edit: int, keyed: Iterable[tuple[Key, Observation]]) -> dict[Key, Contrast]:
    """Return the episodes of each key that has some with the edit and some without."""
    sides = grouped(((key, each.edits >> edit & 1), each) for key, each in keyed)
    return {key: (runs, sides[key, 0]) for (key, is_on), runs in sides.items() if is_on and (key, 0) in sides}


def _difference(contrast: Contrast) -> float:
    on, off = (fmean(each.reward or 0.0 for each in side) for side in contrast)
    return on - off


def _faults_gone(contrasts: Sequence[Contrast], memory: PlaybookMemory, experience: Experience) -> list[str]:
    """Return the commonest faults of the worst episodes without the edit that its best ones do not have."""
    if not experience.stores_prompts:  # a server's feedback is about its users' conversations
        return []
    gone: Counter[str] = Counter()
    for on, off in contrasts:
        best, worst = max(on, key=lambda each: each.reward or 0), min(off, key=lambda each: each.reward or 0)
        episodes = [experience.runner.log[each.key] for each in (best, worst)]
        after, before = (faults_of(each, memory.fine_if_false) for each in episodes)
        if episodes[0].is_success or set(after) <= set(before):  # else it may only have been reworded
            gone.update(fault for fault in before if fault not in after)
    return [fault for fault, _ in gone.most_common(2)]
