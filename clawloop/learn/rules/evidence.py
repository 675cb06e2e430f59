"""One Bayesian model of every episode: what each edit does to each task, and so what it does to new ones.

An edit has a reach, how readily it mends tasks like those that it is about, and a damage, the share of tasks
that it breaks. Those give each explanation of a task its prior, and the tasks' explanations give them their
likelihood. A few rounds of belief propagation settle both. docs/learning.md explains it in words.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clawloop.learn.rules.arrays import Array, softmax, standardised
from clawloop.learn.rules.explanations import (
    GRADED,
    PASS_OR_FAIL,
    TaskHistory,
    explain,
    joined,
    patterns_of,
)

# The reaches: nothing, only the task that it was written for, and four that carry over to other tasks.
MEND_ODDS_R = np.array([0, 0, 0.04, 0.2, 0.8, 4.0], np.float32)
MENDS_SOURCE_R = np.array([0, 0.9, 0.9, 0.9, 0.9, 0.9], np.float32)
DAMAGE_D = np.array([0, 0.12, 0.35], np.float32)
PRIOR_RD = np.array([[0.45], [0.07], [0.19], [0.17], [0.085], [0.035]]) * [
    [0.6, 0.35, 0.05],
    [0.85, 0.1, 0.05],
    [0.977, 0.009, 0.014],
    [0.91, 0.036, 0.054],
    [0.775, 0.09, 0.135],
    [0.775, 0.09, 0.135],
]
PRIOR_EDITS = 20
"""The prior counts as this many edits. The run's own edits then show how good its reflector is."""

# How strongly an effect is drawn to tasks that are like the edit's text, or like those that it has changed.
PULL_OF_TEXT, PULL_OF_MENDED, PULL_OF_BROKEN, PULL_OF_REPLACED = 1.0, 0.5, 0.7, 3.0
ROUNDS = 6
DAMPING = 0.75
MAX_COMPETITION = 20.0
MAX_WEIGHT = 12.0


class EditFeatures(NamedTuple):
    """What is known of the edits before any is played."""

    affinity_EN: Array
    source_EN: Array
    """The chance that this is the task that the edit was written for."""
    replaces_EE: Array
    """Whether the first edit rewrites or removes what the second added."""


@dataclass
class Effect:
    """Beliefs about mending, or about breaking. K is the reach or the damage."""

    belief_KE: Array
    prior_KEN: Array
    """The chance of this effect on each task, before the task's own episodes."""
    ratio_EN: Array
    """The likelihood ratio that those episodes give it."""

    @property
    def posterior_KEN(self) -> Array:
        chances: Array = self.prior_KEN * self.ratio_EN / self._evidence_KEN
        return chances

    @property
    def odds_EN(self) -> Array:
        """By the other tasks' episodes alone, so that no episode counts twice."""
        weights_KEN = self.belief_KE[..., None] / self._evidence_KEN
        chance = ((weights_KEN * self.prior_KEN).sum(0) / weights_KEN.sum(0)).clip(1e-6, 0.999)
        return np.asarray(chance / (1 - chance))

    @property
    def _evidence_KEN(self) -> Array:
        return np.asarray(1 + self.prior_KEN * (self.ratio_EN - 1))


class Evidence:
    """Fitted anew from all episodes each time, so it depends on nothing but them."""

    belief_RDE: Array
    mend: Effect
    harm: Effect
    is_source_EN: Array
    """The chance that the edit mends this task because it was written for it."""
    weight_P: Array
    """The prior of each pattern, with the levels as common as they have proved to be."""

    def __init__(
        self, histories: Mapping[int, TaskHistory], edits: EditFeatures, similarity_NN: Array
    ) -> None:
        self.histories, self.edits = histories, edits
        self.n_edits, self.n_tasks = edits.source_EN.shape
        self.played = np.array(sorted(histories))
        parts = [explain(histories[task]) for task in self.played.tolist()]
        sizes = [len(part.first_H) for part in parts]
        self.explanations = joined(parts)
        self.task_H = np.repeat(self.played, sizes)
        self._starts, self._row_H = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        self._first_cell_H, self._second_cell_H = (
            (edit_H + 1) * self.n_tasks + self.task_H for edit_H in self.explanations[:2]
        )
        """Places in a flat table of edits by tasks, whose first row is for NO_EDIT."""
        self._is_pair_H = np.minimum(self.explanations.first_H, self.explanations.second_H) >= 0
        self.tried_EN = self.by_first(np.ones(len(self.task_H))) > 0
        self.is_graded, self.episode_weight = _reward_noise(histories)
        self._scenarios = GRADED if self.is_graded else PASS_OR_FAIL
        self._patterns = patterns_of(self._scenarios)
        self.two_mend_P = self._patterns.two_mend_P
        self._fit(similarity_NN)

    def by_first(self, values_H: Array) -> Array:
        """Sums by the explanations' first edit and their task."""
        return self._summed(self._first_cell_H, values_H)

    def by_second(self, values_H: Array) -> Array:
        return self._summed(self._second_cell_H, values_H)

    def _summed(self, cell_H: Array, values_H: Array) -> Array:
        sums = np.bincount(cell_H, values_H, (self.n_edits + 1) * self.n_tasks)
        return sums.reshape(-1, self.n_tasks)[1:].astype(np.float32)

    def _fit(self, similarity_NN: Array) -> None:
        patterns, shape = self._patterns, (self.n_edits, self.n_tasks)
        likelihood_SPH = self._likelihoods()
        in_level_LP = np.eye(patterns.level_P.max() + 1, dtype=np.float32)[patterns.level_P].T
        by_role = [(in_level_LP * role) @ likelihood_SPH for role in (~self.two_mend_P, self.two_mend_P)]

        self._prior_RD = PRIOR_RD
        self._share_SL = np.full((len(self._scenarios), len(in_level_LP)), 1 / len(in_level_LP))
        ratios, mended_EN, broken_EN = np.ones((2, *shape), np.float32), *np.zeros((2, *shape), np.float32)
        self.competition_EN = np.ones(shape, np.float32)
        """How much other edits' claims on a task outweigh having no mender at all."""
        for turn in range(ROUNDS + 1):
            if turn in (0, ROUNDS // 2):
                closeness = self._closeness(mended_EN, broken_EN, similarity_NN)
            carried_EN = self._update_edits(*closeness, *ratios)
            self.mend_odds_EN, self.harm_odds_EN = self.mend.odds_EN * self.competition_EN, self.harm.odds_EN
            scenario, weights = self._update_tasks(*by_role)
            if turn < ROUNDS:
                damping = DAMPING if turn else 1.0
                ratios = ratios ** (1 - damping) * self._likelihood_ratios(scenario) ** damping
                mended_EN = self.tried_EN * (self.mends_EN - carried_EN).clip(0)
                broken_EN = self.tried_EN * (self.breaks_EN - self.harm_odds_EN).clip(0)

        profile_EN = standardised(np.log(closeness[0]))
        self.overlap_EE = profile_EN @ profile_EN.T / self.n_tasks - np.eye(self.n_edits, dtype=np.float32)
        """The correlation between the tasks that two different edits are drawn to."""
        self.scenario, self.reward_P4 = self._scenarios[scenario], patterns.reward_SP4[scenario]
        share_P = self._share_SL[scenario][patterns.level_P]
        self.weight_P = share_P * patterns.prior_SP[scenario]
        self.one_mends_4H, self.two_mend_4H = (
            (self.reward_P4.T * share_P * role) @ likelihood_SPH[scenario] * weight_H
            for role, weight_H in zip((~self.two_mend_P, self.two_mend_P), weights, strict=True)
        )
        """Each explanation's rewards times its probability, where the second edit breaks and mends."""

    def _likelihoods(self) -> Array:
        """Times the patterns' priors. In place, since this is by far the largest array."""
        log_SPH = self.explanations.log_likelihood(self._patterns.reward_SP4)
        log_SPH *= self.episode_weight
        log_SPH -= np.maximum.reduceat(log_SPH.max((0, 1)), self._starts)[self._row_H]
        likelihood_SPH: Array = np.exp(log_SPH, out=log_SPH)
        likelihood_SPH += 1e-30
        likelihood_SPH *= self._patterns.prior_SP[..., None]
        return likelihood_SPH

    def _closeness(self, mended_EN: Array, broken_EN: Array, similarity_NN: Array) -> tuple[Array, Array]:
        """How many times likelier than on an average task the edit is to mend each one, and to break it."""

        def near(changed_EN: Array) -> Array:
            count = changed_EN.sum(1, keepdims=True)
            return np.asarray(standardised(changed_EN @ similarity_NN) * count / (count + 1))

        mends = PULL_OF_TEXT * self.edits.affinity_EN + PULL_OF_MENDED * near(mended_EN)
        breaks = PULL_OF_BROKEN * near(broken_EN) + PULL_OF_REPLACED * (self.edits.replaces_EE @ mended_EN)
        return self.n_tasks * softmax(mends, 1), self.n_tasks * softmax(breaks, 1)

    def _update_edits(self, to_mend_EN: Array, to_break_EN: Array, mend_EN: Array, break_EN: Array) -> Array:
        """Weigh each reach and damage by the tasks' ratios. Returns the chance of mending by reach alone."""
        odds_REN = MEND_ODDS_R[:, None, None] * to_mend_EN
        carries_REN = odds_REN / (odds_REN + self.competition_EN)
        breaks_DEN = (DAMAGE_D[:, None, None] * to_break_EN).clip(0, 0.8)
        evidence_REN = 1 + carries_REN * (mend_EN - 1)

        # Exactly one of the failures that the reflector read is the edit's source.
        source_EN, sure_R = self.edits.source_EN, MENDS_SOURCE_R[:, None, None]
        no_source_E = (1 - source_EN.sum(1)).clip(1e-6)
        as_source_REN = source_EN * (sure_R * mend_EN / evidence_REN + 1 - sure_R)
        any_source_REN = (as_source_REN.sum(2) + no_source_E)[..., None]
        by_others_REN = sure_R * source_EN / (source_EN + (any_source_REN - as_source_REN).clip(1e-9))

        log_RE = np.log(evidence_REN).sum(2) + np.log(any_source_REN[..., 0])
        log_DE = np.log1p(breaks_DEN * (break_EN - 1)).sum(2)
        belief_RDE = softmax(log_RE[:, None] + log_DE + np.log(self._prior_RD)[..., None], (0, 1))
        self.belief_RDE = belief_RDE = belief_RDE.astype(np.float32)
        self._prior_RD = (PRIOR_RD * PRIOR_EDITS + belief_RDE.sum(2)) / (PRIOR_EDITS + self.n_edits)
        self.mend = Effect(belief_RDE.sum(1), carries_REN + (1 - carries_REN) * by_others_REN, mend_EN)
        self.harm = Effect(belief_RDE.sum(0), breaks_DEN, break_EN)
        reach_REN = self.mend.belief_KE[..., None]
        self.is_source_EN = (reach_REN * (sure_R > 0) * as_source_REN / any_source_REN).sum(0)
        return np.asarray((reach_REN * carries_REN).sum(0))

    def _update_tasks(self, one_mends_SLH: Array, two_mend_SLH: Array) -> tuple[int, tuple[Array, Array]]:
        """Weigh each task's explanations. Returns the best scenario, and the explanations' weights in it."""
        mend, harm = (
            np.vstack([np.ones(self.n_tasks, np.float32), odds])
            for odds in (self.mend_odds_EN, self.harm_odds_EN)
        )
        first_mends_H = mend.take(self._first_cell_H)
        one_H = first_mends_H * harm.take(self._second_cell_H)
        two_H = first_mends_H * mend.take(self._second_cell_H) * self._is_pair_H
        likelihood_SLN = np.empty((*self._share_SL.shape, len(self.played)), np.float32)
        for at in np.ndindex(self._share_SL.shape):  # a row at a time stays in the processor's cache
            weighted_H = one_mends_SLH[at] * one_H + two_mend_SLH[at] * two_H
            likelihood_SLN[at] = np.add.reduceat(weighted_H, self._starts)
        for _ in range(3):
            joint_SLN = self._share_SL[..., None] * likelihood_SLN
            total_SN = joint_SLN.sum(1)
            counts_SL = (joint_SLN / total_SN[:, None]).sum(2) + 1
            self._share_SL = counts_SL / counts_SL.sum(1, keepdims=True)
        total_SN = np.einsum("sl,sln->sn", self._share_SL, likelihood_SLN)

        sums = self._odds_by_edit().sum(1)[:, self.played]
        prior_SN = np.array([_prior_mass(sums, self._pair_odds(n)) for n in range(len(self._scenarios))])
        fit_S = np.log(total_SN / prior_SN).sum(1) + np.log([each.prior for each in self._scenarios])
        best = int(fit_S.argmax())
        one_H, two_H = (weight_H / total_SN[best][self._row_H] for weight_H in (one_H, two_H))
        share_L = self._share_SL[best]
        chance_H, paired_H = share_L @ one_mends_SLH[best] * one_H, share_L @ two_mend_SLH[best] * two_H
        self.mends_EN = self.by_first(chance_H + 2 * paired_H).clip(1e-9, 1 - 1e-6)
        self.breaks_EN = self.by_second(chance_H).clip(1e-9, 1 - 1e-6)
        return best, (one_H, two_H)

    def _likelihood_ratios(self, scenario: int) -> Array:
        """For mending and breaking: the posterior odds over the prior odds, among the explanations."""
        own, pair_odds = self._odds_by_edit(), self._pair_odds(scenario)
        others = own.sum(1, keepdims=True) - own
        if_absent = _prior_mass(others, pair_odds).clip(1)
        if_mends, if_breaks = 1 + others[1] + pair_odds * others[0], 1 + others[0]
        by_others_EN = (if_absent + own[1] * if_breaks) / if_mends
        prior_odds = (
            self.mend_odds_EN / by_others_EN,
            self.harm_odds_EN * if_breaks / (if_absent + own[0] * if_mends),
        )
        chances = np.stack([self.mends_EN, self.breaks_EN])
        ratios = (chances / (1 - chances) / prior_odds).clip(1e-4, 1e4)
        competition_EN = np.sqrt(self.competition_EN * by_others_EN).clip(1, MAX_COMPETITION)
        self.competition_EN = np.where(self.tried_EN, competition_EN, 1).astype(np.float32)
        return np.where(self.tried_EN, ratios, 1).astype(np.float32)

    def _odds_by_edit(self) -> Array:
        mend, harm = (odds.astype(float) * self.tried_EN for odds in (self.mend_odds_EN, self.harm_odds_EN))
        return np.stack([mend, harm, mend * harm, mend * mend])

    def _pair_odds(self, scenario: int) -> float:
        chosen = self._scenarios[scenario]
        return chosen.either + chosen.halves + chosen.both


def _prior_mass(sums: Array, pair_odds: float) -> Array:
    """The odds of all of a task's explanations, from the sums over its edits of `_odds_by_edit`."""
    mend, harm, same_edit, squared = sums
    return np.asarray((1 + mend) * (1 + harm) - same_edit + pair_odds * (mend * mend - squared) / 2)


def _reward_noise(histories: Mapping[int, TaskHistory]) -> tuple[bool, float]:
    """Whether rewards are graded, and how many coin flips' worth of evidence one of them then is."""
    by_task = [np.array([reward for _, reward in history]) for history in histories.values()]
    rewards = np.concatenate(by_task)
    if np.sum((rewards > 0.05) & (rewards < 0.95)) <= 0.15 * len(rewards):
        return False, 1.0
    # The variance within tasks, starting from five repeats that varied by 0.06.
    variance = (sum(each.var() * len(each) for each in by_task) + 0.3) / (len(rewards) - len(by_task) + 5)
    return True, float(np.clip(rewards.mean() * (1 - rewards.mean()) / variance, 1, MAX_WEIGHT))
