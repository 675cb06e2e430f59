"""The episodes and the candidates, as the arrays that the model reads."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from clawloop.core.stats import grouped
from clawloop.learn.rules.candidates import Candidate
from clawloop.learn.rules.memory import Observation
from clawloop.learn.rules.model import HISTORY_LENGTH, Array, Clues, Histories
from clawloop.learn.rules.pool import TaskPool
from clawloop.learn.rules.regression import Regression
from clawloop.learn.rules.rewards import Scale

HINT = 4
"""The weight of a failure that the reflector names for an edit. Small models often name the wrong ones."""

ByTask = Mapping[str, Sequence[Observation]]


def histories_of(
    by_task: ByTask, scale: Scale, n_edits: int, recorded_failures: Collection[str], weights: str | None
) -> tuple[Histories, list[str]]:
    """Return the histories, each task's latest first, and the task of each.

    A recorded failure counts as an episode with no edit, under the present `weights`.
    """
    tasks: list[str] = []
    masks, passes, fails, lengths, latest = [], [], [], [], []
    for id, runs in by_task.items():
        agents = ((each.weights, each.edits) for each in runs[::-1])
        repeats = grouped(zip(agents, scale.passes(runs)[::-1], strict=True))
        if id in recorded_failures:
            repeats.setdefault((weights, 0), []).append(0.0)
        first = len(tasks)
        for same_weights in grouped((agent[0], (agent[1], each)) for agent, each in repeats.items()).values():
            for start in range(0, len(same_weights), HISTORY_LENGTH):
                part = same_weights[start : start + HISTORY_LENGTH]
                latest.append(len(tasks) == first)
                tasks.append(id)
                lengths.append(len(part))
                for edits, outcomes in [*part, *[(0, [])] * (HISTORY_LENGTH - len(part))]:
                    # Repeats that agree say less: at temperature 0 they are one episode.
                    weight = len(outcomes) ** -0.5 if len(set(outcomes)) == 1 else 1
                    masks.append(edits)
                    passes.append(weight * sum(outcomes))
                    fails.append(weight * (len(outcomes) - sum(outcomes)))
    on_HKE = _unpacked(masks, n_edits).reshape(len(tasks), HISTORY_LENGTH, -1)
    passes_HK, fails_HK = (np.reshape(each, (-1, HISTORY_LENGTH)) for each in (passes, fails))
    return Histories(on_HKE > 0, passes_HK, fails_HK, np.array(lengths), np.array(latest)), tasks


def clues_of(
    candidates: Sequence[Candidate], by_task: ByTask, scale: Scale, pool: TaskPool, task_H: Sequence[str]
) -> Clues:
    """Return what is known of the candidates beside the histories of these tasks."""
    likeness, aim = np.zeros((2, len(pool.tasks), len(candidates)))
    for edit, candidate in enumerate(candidates):
        likeness[:, edit] = _likeness(pool, candidate.subject)
        for ids, weight in (candidate.written_for, 1), (candidate.hinted, HINT):
            aim[[pool.positions[id] for id in ids if id in pool.tasks], edit] = weight
    rows = [pool.positions[id] for id in task_H]
    round_E, promise_E = np.array([(each.round or each.step, each.promise) for each in candidates]).T
    regression = _regression([run for runs in by_task.values() for run in runs], scale, len(candidates))
    return Clues(aim[rows], likeness[rows], round_E, promise_E, regression.log_odds_E)


def _likeness(pool: TaskPool, text: str) -> Array:
    """Return how much each task of the pool is like the text. It averages 1, and is never near 0."""
    if text not in (known := pool.likeness_to_edits):
        scores = np.array(pool.likeness(text)) + 1e-9
        known[text] = 0.4 + 0.6 * (scores / scores.mean()).clip(0, 12)
    return np.asarray(known[text])


def _regression(runs: Sequence[Observation], scale: Scale, n_edits: int) -> Regression:
    tasks: dict[tuple[str, str | None], int] = {}
    task_N = np.array([tasks.setdefault((each.task_id, each.weights), len(tasks)) for each in runs], int)
    on_NE = _unpacked([each.edits for each in runs], n_edits)
    return Regression(on_NE, np.array([*map(scale.share, runs)]), task_N)


def _unpacked(masks: Sequence[int], count: int) -> Array:
    size = count // 8 + 1
    packed = np.frombuffer(b"".join(mask.to_bytes(size, "little") for mask in masks), np.uint8)
    return np.unpackbits(packed.reshape(-1, size), axis=1, count=count, bitorder="little")
