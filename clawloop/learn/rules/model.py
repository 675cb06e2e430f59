"""The model of all episodes: which edits work, and which tasks need them.

A task is easy, or has a cause of failure. Each edit in turn may fix a task's open cause, and another cause
may lie behind that one. An edit may also break a task. An episode is *sound* if every cause is fixed by an
edit that is on, and no edit that breaks it is on. A sound episode usually passes, and another seldom does.

A suffix gives an array's axes: E edits, H histories, K a history's episodes, S subsets of those, R kinds.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clawloop.learn.rules.memory import Beliefs, Rates

Array = NDArray[Any]

HISTORY_LENGTH = 5
"""The most episodes of a task that are explained together. The work doubles with each."""
REACHES, REACH_PRIOR = np.array([0, 0.03, 0.1, 0.3, 0.7]), np.array([0.06, 0.2, 0.34, 0.25, 0.15])
"""The share of open causes that a working edit fixes, besides those that it was written for."""
REACH_R = np.array([0, *REACHES, *REACHES])
"""An edit's kinds: a dud; each reach, on any tasks; and each reach, on tasks that are like the edit."""
DAMAGE = 0.3
"""The share of tasks that an edit breaks, if it breaks any."""
TRUST, BREAKING, RATES = 0.68, 0.06, Rates(sound=0.9, luck=0.15, hard=0.6, another=0.3)
"""What is assumed before any episode: that an edit works, that it breaks tasks, and the rates."""
LEAST_TRUST = 0.35
AIM = 1.2
"""How many of the failures that it was written for a working edit is expected to fix."""
OFF_TARGET = 0.08
"""The odds that a working edit fixes none of them."""
SWEEPS, STEP, LONGEST_STEP = 3, 0.65, 2
"""A sweep goes this share of the way, and shifts at most this much probability over up to 50 edits."""


class Histories(NamedTuple):
    """Episodes in groups of one task each. Episodes with the same edits are counted in one place."""

    on_HKE: Array
    passes_HK: Array
    fails_HK: Array
    length_H: Array
    is_latest_H: Array
    """Whether it is its task's latest history."""


class Clues(NamedTuple):
    """What is known of the edits beside the histories."""

    aim_HE: Array
    """A weight for each task whose failure the edit may have been written for, and else 0."""
    likeness_HE: Array
    """How much the task is like the edit. It averages 1."""
    round_E: Array
    promise_E: Array
    """A factor on trust, since advice gets worse as the failures that are left get rarer."""
    log_odds_E: Array
    """Further evidence that the edit works."""
    is_stalled: bool = False
    """Whether advice has stopped helping."""


class Explanation(NamedTuple):
    """The probabilities of each history's causes."""

    needs_HE: Array
    breaks_HE: Array
    open_HE: Array
    """That a cause was still open at this edit's turn."""
    another_HE: Array
    """That it needs the edit, and another cause lies behind that."""
    sound_HK: Array
    hard_H: Array
    stuck_H: Array
    """That it has a cause which no edit fixes."""


class Subsets:
    """Exact inference for given chances of each edit's fixing or breaking each history's task.

    The likelihood is a signed sum, over subsets of the episodes, of the probability that all in the subset
    are sound. That probability is a product over edits, so no set of edits is ever enumerated.
    """

    def __init__(self, histories: Histories) -> None:
        self._histories, counts_H = histories, 2**histories.length_H
        self._owner_S = np.repeat(np.arange(len(counts_H)), counts_H)
        self._empty_H = np.cumsum(counts_H) - counts_H
        bits_S = (np.arange(counts_H.sum()) - self._empty_H[self._owner_S]).astype(np.uint8)[:, None]
        on_SE = np.packbits(histories.on_HKE, axis=1, bitorder="little")[self._owner_S, 0] & bits_S
        self._always_SE, self._ever_SE = on_SE == bits_S, on_SE > 0
        self._holds_SK = bits_S >> np.arange(histories.passes_HK.shape[1]) & 1 > 0

    def explain(self, fix_HE: Array, break_E: Array, rates: Rates) -> Explanation:
        owner_S, always_SE, (sound, luck, hard, another) = self._owner_S, self._always_SE, rates
        passes_HK, fails_HK = self._histories.passes_HK, self._histories.fails_HK
        # How much likelier each outcome is if its episode is sound. The offset avoids 0/0 below.
        ratio_HK = (sound / luck) ** passes_HK * ((1 - sound) / (1 - luck)) ** fails_HK + 1e-7
        intact_SE = 1 - break_E * self._ever_SE
        weight_S = np.where(self._holds_SK, ratio_HK[owner_S] - 1, 1).prod(1) * intact_SE.prod(1)

        # Forwards, the chance that a cause is open at each edit; backwards, that later edits fix the rest.
        fix_SE = fix_HE[owner_S]
        stays_open_SE = 1 - fix_SE + another * fix_SE * always_SE
        after_SE = hard * stays_open_SE.cumprod(1)
        before_SE = after_SE / stays_open_SE
        solved_SE = before_SE * fix_SE * always_SE * (1 - another)
        onwards_SE = solved_SE[:, ::-1].cumsum(1)[:, ::-1]
        onwards_SE[self._empty_H] += after_SE[self._empty_H, -1:]  # an empty subset is sound whatever happens
        later_SE = (onwards_SE - solved_SE) / after_SE

        weight_S /= (total_H := self._sum(weight_S * (1 - hard + onwards_SE[:, 0])))[owner_S]
        share_S, open_SE = weight_S * (1 - hard + onwards_SE[:, 0]), weight_S[:, None] * before_SE
        another_HE = fix_HE * another * self._sum(open_SE * later_SE * always_SE)
        needs_HE = fix_HE * (1 - another) * self._sum(open_SE * always_SE) + another_HE
        return Explanation(
            needs_HE=needs_HE.clip(0),
            breaks_HE=(break_E * self._sum(share_S[:, None] * ~self._ever_SE / intact_SE)).clip(0),
            open_HE=needs_HE + (1 - fix_HE) * self._sum(open_SE * later_SE),
            another_HE=another_HE,
            sound_HK=self._sum(share_S[:, None] * self._holds_SK) * ratio_HK / (ratio_HK - 1),
            hard_H=1 - (1 - hard) * self._sum(weight_S),
            stuck_H=after_SE[self._empty_H, -1] / total_H,
        )

    def _sum(self, by_subset: Array) -> Array:
        return np.add.reduceat(by_subset, self._empty_H)


class Model:
    """Fits the edits' kinds, the trust in the reflector and the rates in turn, starting from the last fit."""

    def __init__(self, histories: Histories, clues: Clues, last: Beliefs | None) -> None:
        self._histories, self._clues, count = histories, clues, len(clues.round_E)
        self.aim_HE = clues.aim_HE
        self.rates = last.rates if last else RATES
        self.kind_RE = np.tile(_kind_prior(np.array([TRUST]), np.zeros(len(REACH_R))), count)
        self.breaking_E = np.full(count, BREAKING)
        if last:
            known = len(last.breaking)
            self.kind_RE[:, :known], self.breaking_E[:known] = last.kinds, last.breaking
        subsets, self._fix_RHE = Subsets(histories), self._chances_of_a_fix()
        longest = LONGEST_STEP * max(1, count / 50) ** 2
        for _ in range(SWEEPS):
            fix_HE = np.einsum("re,rhe->he", self.kind_RE, self._fix_RHE).clip(1e-9)
            break_E = (DAMAGE * self.breaking_E).clip(1e-9)
            self.explanation = subsets.explain(fix_HE, break_E, self.rates)
            to_kind_RE, to_breaking_E = (
                self._kinds(fix_HE) - self.kind_RE,
                self._breaking(break_E) - self.breaking_E,
            )
            # All edits are updated at once, so those that were on together overshoot, and may all flip.
            step = min(STEP, longest / (abs(to_kind_RE).sum() / 2 + abs(to_breaking_E).sum() + 1e-9))
            self.kind_RE, self.breaking_E = (
                self.kind_RE + step * to_kind_RE,
                self.breaking_E + step * to_breaking_E,
            )
            self.rates = self._rates()

    @property
    def beliefs(self) -> Beliefs:
        return Beliefs(rates=self.rates, kinds=self.kind_RE.tolist(), breaking=self.breaking_E.tolist())

    def _chances_of_a_fix(self) -> Array:
        """Return the chance that an edit of each kind fixes each history's open cause."""
        weight_HE, by_kind = self._clues.aim_HE, []
        for likeness_HE in (np.ones(weight_HE.shape), self._clues.likeness_HE):
            aim_HE = weight_HE * likeness_HE
            aim_HE = (AIM * aim_HE / aim_HE[self._histories.is_latest_H].sum(0).clip(1e-9)).clip(0, 0.9)
            by_kind += [1 - (1 - aim_HE) / (1 + reach / (1 - reach) * likeness_HE) for reach in REACHES]
        return np.stack([np.zeros(weight_HE.shape), *by_kind])

    def _kinds(self, fix_HE: Array) -> Array:
        needs_HE, clues = self.explanation.needs_HE, self._clues
        if_fixed_HE, if_not_HE = needs_HE / fix_HE, (self.explanation.open_HE - needs_HE) / (1 - fix_HE)
        # A history's likelihood is linear in the chance of a fix.
        likelihood_RHE = (1 + (self._fix_RHE - fix_HE) * (if_fixed_HE - if_not_HE)).clip(1e-6)
        self.needs_RHE = (self._fix_RHE * if_fixed_HE / likelihood_RHE).clip(0, 1)
        """The probability that the task needs the edit, were that of each kind."""
        logs_RE = np.log(likelihood_RHE).sum(1) + np.outer(REACH_R > 0, clues.log_odds_E)
        logs_RE[1:] += np.log(1 + OFF_TARGET - (1 - self.needs_RHE[1:] * (clues.aim_HE > 0)).prod(1))
        kind_RE: Array = _kind_prior(self._trust(), self.kind_RE.sum(1)) * np.exp(logs_RE - logs_RE.max(0))
        return np.asarray(kind_RE / kind_RE.sum(0))

    def _trust(self) -> Array:
        """Return each edit's prior of working: the record of the others, above all of those near in time."""
        round_E, promise_E = np.unique(self._clues.round_E, return_inverse=True)[1], self._clues.promise_E
        near_EE = 0.5 ** abs(round_E[:, None] - round_E) - np.eye(len(round_E))
        record_E = smoothed(near_EE @ ((1 - self.kind_RE[0]) / promise_E), near_EE.sum(1), TRUST, 2)
        return np.asarray(record_E * promise_E).clip(LEAST_TRUST, 0.95)

    def _breaking(self, break_E: Array) -> Array:
        breaks_HE = self.explanation.breaks_HE
        if_broken_HE, if_not_HE = breaks_HE / break_E, ((1 - breaks_HE) / (1 - break_E)).clip(1e-6)
        likelihood_HE = DAMAGE * if_broken_HE + (1 - DAMAGE) * if_not_HE
        self.breaks_if_breaking_HE = DAMAGE * if_broken_HE / likelihood_HE
        prior = smoothed(self.breaking_E.sum(), len(break_E), BREAKING, 10)
        logs_HE = np.log(likelihood_HE / if_not_HE)
        if self._clues.is_stalled:
            # A task that it breaks looks like one that nothing fixes, so only a pass without it can clear it.
            has_passed_HK = self._histories.passes_HK > self._histories.fails_HK
            logs_HE *= np.where((has_passed_HK[..., None] & ~self._histories.on_HKE).any(1), 1, 0.1)
        odds_E = prior / (1 - prior) * np.exp(logs_HE.sum(0).clip(-30, 30))
        return np.asarray(odds_E / (1 + odds_E))

    def _rates(self) -> Rates:
        found, histories = self.explanation, self._histories
        passes_HK, runs_HK = histories.passes_HK, histories.passes_HK + histories.fails_HK
        sound, luck = (
            smoothed((share_HK * passes_HK).sum(), (share_HK * runs_HK).sum(), prior, 8)
            for share_HK, prior in ((found.sound_HK, RATES.sound), (1 - found.sound_HK, RATES.luck))
        )
        # While hardly any task passes, an edit that did not help may well have uncovered the next cause.
        least = RATES.another + (1 - RATES.another) * found.stuck_H[histories.is_latest_H].mean() ** 8
        another = smoothed(found.another_HE.sum(), found.needs_HE.sum(), least, 4)
        hard = smoothed(found.hard_H.sum(), len(found.hard_H), 0.5, 2)
        return Rates(*map(float, (sound, min(luck, 0.7 * sound), hard, min(max(another, least), 0.98))))


def _kind_prior(trust_E: Array, counts_R: Array) -> Array:
    """Return the prior of each kind, given how many of the edits are of each."""
    counts = counts_R[1:].reshape(2, -1)
    shares_R = np.outer(counts.sum(1) + 1, counts.sum(0) + 3 * REACH_PRIOR).ravel()
    return np.vstack([1 - trust_E, np.outer(shares_R / shares_R.sum(), trust_E)])


def smoothed(count: Any, total: Any, prior: Any, weight: float) -> Any:
    """Return a share, as if `weight` earlier cases had shown `prior`."""
    return (count + weight * prior) / (total + weight)
