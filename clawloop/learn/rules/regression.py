"""Each edit's mean effect within tasks. It sees the small, broad effects that the model misses."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

import numpy as np

from clawloop.learn.rules.model import Array

SPREAD = 0.12
"""The prior's standard deviation of an effect, with rewards scaled to run from 0 to 1."""
IF_WORKING, IF_DUD = np.array([0.03, 0.07, 0.14]), np.array([0, 0, -0.04, -0.08])
"""Typical effects."""
FEWEST_REPEATS, LEAST_NOISE = 4, 1e-4


class Regression:
    """A Bayesian linear regression of N episodes' rewards on which of E edits were on."""

    def __init__(self, on_NE: Array, reward_N: Array, task_N: Array) -> None:
        _, task_N, runs = np.unique(task_N, return_inverse=True, return_counts=True)
        columns = np.column_stack([on_NE, reward_N])
        np.add.at(sums := np.zeros((len(runs), columns.shape[1])), task_N, columns)
        columns = columns - (sums / runs[:, None])[task_N]
        on_NE, reward_N, repeats = columns[:, :-1], columns[:, -1], len(task_N) - len(runs)
        prior_EE = np.eye(on_NE.shape[1]) / SPREAD**2
        self.effect_E, self.covariance_EE = np.zeros(len(prior_EE)), np.linalg.inv(prior_EE)
        if repeats < FEWEST_REPEATS:
            return
        noise = max(reward_N @ reward_N / repeats, LEAST_NOISE)
        for _ in range(2):  # the second time, with the noise that the first leaves
            self.covariance_EE = np.linalg.inv(on_NE.T @ on_NE / noise + prior_EE)
            self.effect_E = self.covariance_EE @ (on_NE.T @ reward_N) / noise
            fitted = len(prior_EE) - self.covariance_EE.trace() / SPREAD**2
            noise = (((reward_N - on_NE @ self.effect_E) ** 2).sum() + 2 * noise) / (repeats - fitted + 2)

    @property
    def log_odds_E(self) -> Array:
        """How much likelier the rewards are if an edit works than if it is a dud."""
        variance_E = self.covariance_EE.diagonal()
        slope_E, precision_E = self.effect_E / variance_E, 1 / variance_E - 1 / SPREAD**2

        def log_likelihood(effects: Array) -> Array:
            logs = np.outer(effects, slope_E) - np.outer(effects**2 / 2, precision_E)
            return np.asarray(np.logaddexp.reduce(logs) - np.log(len(effects)))

        return np.asarray(log_likelihood(IF_WORKING) - log_likelihood(IF_DUD)).clip(-8, 8)


def odds_of_a_rise(before: Sequence[float], after: Sequence[float]) -> float:
    """Return how much likelier two samples are if the mean rose by 1.5 standard errors than if not."""
    if not (before and after) or not (variance := pvariance([*before, *after])):
        return 1.0
    z = (fmean(after) - fmean(before)) / math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    return math.exp(min(1.5 * z - 1.5**2 / 2, 20))
