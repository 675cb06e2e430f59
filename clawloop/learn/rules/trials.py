"""What each edit is worth, and the episodes that would best settle those in doubt. N is the axis of tasks."""

from collections.abc import Iterator

import numpy as np

from clawloop.learn.rules.model import DAMAGE, REACH_R, Array, Model, smoothed

PROVEN = 0.85
"""From this probability that an edit works, it is no longer kept on trust."""
DUD_HARM = 0.05
"""The share of successes that a dud is expected to cost. So small a harm is too dear to measure."""
BENEFIT_OF_DOUBT = 0.015
"""An edit stays active until its value is this far below nothing, so that its cause is not found again."""
STALENESS = 0.72
"""The factor on a trial's worth for each earlier one on its task."""


class Stakes:
    def __init__(self, model: Model, latest_N: Array, cost_E: Array, may_harm_E: Array) -> None:
        found, breaking_E = model.explanation, model.breaking_E
        self.needs_NE, self.breaks_NE = found.needs_HE[latest_N], found.breaks_HE[latest_N]
        self.stuck_N, self.works_E = found.stuck_H[latest_N], 1 - model.kind_RE[0]
        passing = 1 - self.stuck_N.mean()
        # The share of tasks that need an edit, leaving out those that it was written for.
        is_other_NE, expected_RE = (
            model.aim_HE[latest_N] == 0,
            np.outer(REACH_R, found.open_HE[latest_N].mean(0)),
        )
        needing_RE = (model.needs_RHE[:, latest_N] * is_other_NE).sum(1)
        value_RE = smoothed(needing_RE, is_other_NE.sum(0), expected_RE, 10) - cost_E
        value_RE[0] -= DUD_HARM * passing * may_harm_E
        # B is whether it breaks tasks. That also hides later gains, so it counts where little passes yet.
        value_BRE = np.stack([value_RE, value_RE - DAMAGE * max(passing, 0.8)])
        chance_BRE = np.stack([1 - breaking_E, breaking_E])[:, None] * model.kind_RE
        gain_E, loss_E = ((chance_BRE * (sign * value_BRE).clip(0)).sum((0, 1)) for sign in (1, -1))
        self.value_E = gain_E - loss_E
        self.is_active_E = (self.value_E > -BENEFIT_OF_DOUBT) & ((self.works_E > 0.1) | (self.value_E > 0))
        self._regret_E = np.minimum(gain_E, loss_E)

        # The share of the doubt about keeping an edit that the truth about one task would remove.
        is_good_BRE = value_BRE > 0
        good_E = (chance_BRE * is_good_BRE).sum((0, 1))
        surprise_BRE = chance_BRE * (is_good_BRE - good_E) / np.sqrt(good_E * (1 - good_E) + 1e-9)
        needs_RNE, breaks_NE = model.needs_RHE[:, latest_N], model.breaks_if_breaking_HE[latest_N]
        by_need_NE = _explained(
            np.einsum("re,rne->ne", surprise_BRE.sum(0), needs_RNE),
            np.einsum("re,rne->ne", model.kind_RE, needs_RNE),
        )
        by_break_NE = _explained(surprise_BRE[1].sum(0) * breaks_NE, breaking_E * breaks_NE)
        # A task that fails for another cause as well shows nothing.
        stuck_N1 = self.stuck_N[:, None]
        is_hidden_NE = (stuck_N1 > 0.5) * found.another_HE[latest_N] / self.needs_NE.clip(1e-9)
        self._tells_NE = by_need_NE * (1 - 0.7 * is_hidden_NE.clip(0, 1)) + by_break_NE * (1 - stuck_N1 / 2)
        self._is_suspect_NE = by_break_NE > by_need_NE

    def is_proven(self, edit: int) -> bool:
        return bool(self.works_E[edit] > PROVEN)

    def rule_out(self, edits: list[int]) -> None:
        self.value_E[edits], self._regret_E[edits], self.is_active_E[edits] = -1, 0, False
        self.works_E[edits] = self.needs_NE[:, edits] = 0

    def trials(self, runs_N: Array, least: float, rng: np.random.Generator) -> Iterator[tuple[int, Array]]:
        """Yield tasks, each with the edits to have on, for as long as one should save `least` regret."""
        tells_NE, regret_E = self._tells_NE * (STALENESS**runs_N)[:, None], self._regret_E.copy()
        while (worth_N := tells_NE @ regret_E).max() > least:
            task = int(worth_N.argmax())
            yield task, self._halved(task, tells_NE[task] * regret_E, rng)
            regret_E *= 1 - 0.6 * tells_NE[task]
            tells_NE[task] = 0

    def _halved(self, task: int, stake_E: Array, rng: np.random.Generator) -> Array:
        """Return the task's best edits, with those at stake switched until a pass is as likely as not."""
        needs_E, breaks_E = self.needs_NE[task], self.breaks_NE[task]
        matters_E, is_at_stake_E = np.maximum(needs_E, breaks_E).clip(1e-9), stake_E > 0.25 * stake_E.max()
        on_E: Array = np.where(is_at_stake_E | (matters_E > 0.5), needs_E > breaks_E, self.is_active_E)
        if self.stuck_N[task] > 0.5:  # it fails as it is, so only leaving out a suspect can tell anything
            on_E &= ~(is_at_stake_E & self._is_suspect_NE[task])
        room, order_E = 0.5 - self.stuck_N[task], stake_E / matters_E * rng.uniform(0.5, 1, len(on_E))
        for edit in sorted(np.flatnonzero(is_at_stake_E), key=lambda edit: -order_E[edit]):
            if room > (0.1 if matters_E[edit] > 0.5 else 0.4 * matters_E[edit]):
                on_E[edit], room = not on_E[edit], room - matters_E[edit]
        return on_E


def _explained(covariance: Array, chance: Array) -> Array:
    """Return the share of a standardised quantity's variance that an event of this chance explains."""
    chance = chance.clip(1e-6, 1 - 1e-3)
    return np.asarray(covariance**2 / (chance * (1 - chance))).clip(0, 1)
