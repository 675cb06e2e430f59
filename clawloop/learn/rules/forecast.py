"""What the evidence predicts of a set of edits, and which set is best."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from clawloop.learn.rules.arrays import Array
from clawloop.learn.rules.evidence import Evidence

LIKELY = 0.6
"""An edit that lengthens the playbook is kept only if it is this likely to carry over to other tasks."""
SOURCE_CREDIT = 0.5
"""If it does carry over, mending the task that it was written for counts for this much of another task."""
SAME_FROM, SAME_AT, SAME_AT_MOST = 0.3, 0.65, 0.9
"""Between these overlaps, two edits grow ever likelier to be one rule in other words."""


class Forecast:
    """For the agent with the edits `on_E`. Gains are those of each edit beside the others."""

    def __init__(self, evidence: Evidence, on_E: Array) -> None:
        self.evidence, self.on_E = evidence, on_E
        self.carries_over_E = evidence.mend.belief_KE[2:].sum(0)
        self.mend_REN, self.break_DEN = evidence.mend.posterior_KEN, evidence.harm.posterior_KEN
        self.mends_EN = _mean(evidence.mend.belief_KE, self.mend_REN)
        self.breaks_EN = _mean(evidence.harm.belief_KE, self.break_DEN)
        one, two = evidence.one_mends_4H, evidence.two_mend_4H
        unplayed = (evidence.weight_P * ~evidence.two_mend_P) @ evidence.reward_P4
        self.base_N = self._by_task(one[0] + two[0], unplayed[0])
        self.top_N = np.maximum(self.base_N, self._by_task(one[1] + two[3], unplayed[1]))
        self._weigh()

    def rewards(self, on_E: Array) -> Array:
        """The expected reward on each task."""
        evidence, is_on = self.evidence, np.append(on_E, False)
        case_H = is_on[evidence.explanations.first_H] + 2 * is_on[evidence.explanations.second_H]
        at = case_H * len(case_H) + np.arange(len(case_H))
        reward_H = evidence.one_mends_4H.take(at) + evidence.two_mend_4H.take(at)
        reward_N, untried_EN = self._by_task(reward_H, self.base_N), ~evidence.tried_EN[on_E]
        unmended_N = np.prod(1 - self.mends_EN[on_E] * untried_EN, 0)
        unbroken_N = np.prod(1 - (1 - evidence.scenario.broken) * self.breaks_EN[on_E] * untried_EN, 0)
        return np.asarray((reward_N + (self.top_N - reward_N).clip(0) * (1 - unmended_N)) * unbroken_N)

    def without(self, edits: Array) -> None:
        self.on_E = self.on_E & ~edits
        self._weigh()
        for cached in ("effect_EN", "spread_E", "error_E"):
            vars(self).pop(cached, None)

    @cached_property
    def effect_EN(self) -> Array:
        """The change in each task's reward that each edit is expected to make."""
        return np.asarray(self.mends_EN * self.if_mends_EN + self.breaks_EN * self.if_breaks_EN)

    @cached_property
    def spread_E(self) -> Array:
        """The standard deviation of the gain that comes from not knowing the edit's reach and damage."""
        variance_E = (self.evidence.belief_RDE * (self.gain_RDE - self.gain_E) ** 2).sum((0, 1))
        return np.asarray(np.sqrt(variance_E) + 1e-6)

    @cached_property
    def error_E(self) -> Array:
        """That, with the doubt about each task, and the luck of which tasks were played."""
        played = self.evidence.played
        square_EN = self.mends_EN * self.if_mends_EN**2 + self.breaks_EN * self.if_breaks_EN**2
        variance_E = square_EN[:, played].mean(1) - self.effect_EN[:, played].mean(1) ** 2
        return np.asarray(np.sqrt(self.spread_E**2 + variance_E.clip(0) / len(played)))

    def _weigh(self) -> None:
        evidence, on_E = self.evidence, self.on_E
        first_H, second_H = evidence.explanations.first_H, evidence.explanations.second_H
        is_on, one = np.append(on_E, False), evidence.one_mends_4H
        self.reward_N = self.rewards(on_E)

        # An edit that needs a partner is credited as far as the partner is likely to be kept.
        mender = one + 2 * evidence.two_mend_4H
        alone_H, together_H = mender[1] - mender[0], mender[3] - mender[2]
        hope_H = np.append(np.maximum(on_E, self.carries_over_E), [0.0])[second_H]
        mend_H = np.maximum(np.where(is_on[second_H], together_H, alone_H), hope_H * together_H)
        room_EN = (self.top_N - self.reward_N).clip(0) / (1 - self.mends_EN * on_E[:, None])
        self.if_mends_EN = np.where(
            evidence.tried_EN,
            evidence.by_first(mend_H) / evidence.mends_EN,
            room_EN.clip(0, self.top_N - self.base_N),
        )
        self.if_mends_EN = self._without_duplicates(self.if_mends_EN)
        break_H = np.where(is_on[first_H], one[3] - one[1], one[2] - one[0])
        self.if_breaks_EN = np.where(
            evidence.tried_EN,
            evidence.by_second(break_H) / evidence.breaks_EN,
            -(1 - evidence.scenario.broken) * self.reward_N,
        )

        counted_N = np.zeros(evidence.n_tasks)
        counted_N[evidence.played] = 1 / len(evidence.played)
        unseen_EN = 1 - evidence.is_source_EN * (1 - SOURCE_CREDIT * self.carries_over_E[:, None])
        gain_RE = np.einsum("ren,en->re", self.mend_REN, np.float32(self.if_mends_EN * unseen_EN * counted_N))
        loss_DE = np.einsum("den,en->de", self.break_DEN, np.float32(self.if_breaks_EN * counted_N))
        self.gain_RDE = gain_RE[:, None] + loss_DE
        self.gain_E = (self.gain_RDE * evidence.belief_RDE).sum((0, 1))

    def _without_duplicates(self, if_mends_EN: Array) -> Array:
        """An edit adds little where one in force already says the same, unless the task needs both."""
        evidence, on_E = self.evidence, self.on_E
        same_EE = ((evidence.overlap_EE - SAME_FROM) / (SAME_AT - SAME_FROM)).clip(0, SAME_AT_MOST)
        may_mend_EN = ~evidence.tried_EN | (self.mends_EN > 0.15)
        own_EN = np.exp(np.log1p(-same_EE * self.carries_over_E)[:, on_E] @ may_mend_EN[on_E])
        with_partner_H = 2 * (evidence.two_mend_4H[3] - evidence.two_mend_4H[2])
        with_partner_EN = np.minimum(if_mends_EN, evidence.by_first(with_partner_H) / evidence.mends_EN)
        return np.asarray(np.maximum(if_mends_EN * own_EN, with_partner_EN))

    def _by_task(self, values_H: Array, unplayed: Array) -> Array:
        evidence = self.evidence
        values_N = np.full(evidence.n_tasks, unplayed)
        values_N[evidence.played] = np.bincount(evidence.task_H, values_H)[evidence.played]
        return values_N


def best_forecast(
    evidence: Evidence, cost_E: Array, fitting: Callable[[Array, Array], Array], min_errors: float
) -> Forecast:
    """Start from all likely edits, and drop the weakest until each is worth its length and all of them fit.

    `fitting` takes a set of edits and their priorities, and gives those that can be in one playbook. An edit
    that adds to the prompt must also gain `min_errors` times its standard error.
    """
    forecast = Forecast(evidence, (evidence.mend.belief_KE[2:].sum(0) > LIKELY) | (cost_E < 0))
    while True:
        bar_E = np.maximum(cost_E, min_errors * forecast.error_E) if min_errors else cost_E
        net_E = np.where(forecast.on_E, forecast.gain_E - np.where(cost_E > 0, bar_E, cost_E), np.inf)
        # Half at a time: of two edits that do the same, each looks useless until the other is gone.
        weakest = np.argsort(net_E)[: max(1, int((net_E < 0).sum()) // 2)]
        dropped_E = np.isin(np.arange(len(net_E)), weakest) & (net_E < 0)
        if not dropped_E.any():
            dropped_E = forecast.on_E & ~fitting(forecast.on_E, forecast.gain_E / abs(cost_E).clip(1e-6))
        if not dropped_E.any():
            return forecast
        forecast.without(dropped_E)


def _mean(belief_KE: Array, chance_KEN: Array) -> Array:
    return np.asarray(np.einsum("ke,ken->en", belief_KE, chance_KEN)).clip(1e-6, 1 - 1e-4)
