"""Choosing the next episodes: which task to play, and with which edits."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from clawloop.learn.rules.arrays import Array, positions
from clawloop.learn.rules.evidence import DAMAGE_D
from clawloop.learn.rules.explanations import explain
from clawloop.learn.rules.forecast import Forecast

WORTH_TESTING = 0.0005
"""An edit is decided once knowing the truth about it would add less than this to the expected reward."""
WORTH_AN_EPISODE = 1e-5
"""The same, for what one more episode would add."""

# The chance that an edit is in force on a task. Leaving the best ones out at times is what tells them apart.
ON_ANYWHERE, ON_IF_RELEVANT, ON_AT_MOST = 0.5, 2.0, 0.92
REPLAY_SHARE = 0.7
"""Of a step's trials, the most that try new edits on the tasks that they were written for."""
REPLAY_FROM, WRITTEN_FOR = 0.3, 0.12
"""Chances of being an edit's source: summed, for a task to be replayed; each, for an edit to be in force."""
EDITS_VARIED, TASKS_COMPARED = 5, 2
"""A trial is the best of all combinations of this many edits, on this many tasks."""
SAME_TASK_AGAIN = 0.3
"""What a further trial on one task is worth in the same step, beside the one before."""
CONTROLS_PER_EDIT = 16


class Trial(NamedTuple):
    task: int
    on_E: Array


class Designer:
    def __init__(self, forecast: Forecast, cost_E: Array, rng: np.random.Generator) -> None:
        self.forecast, self._evidence, self._rng = forecast, forecast.evidence, rng
        net_RDE, belief_RDE = forecast.gain_RDE - cost_E, self._evidence.belief_RDE
        upside_E, downside_E = ((belief_RDE * net.clip(0)).sum((0, 1)) for net in (net_RDE, -net_RDE))
        regret_E = np.maximum(np.minimum(upside_E, downside_E), upside_E - downside_E)
        self.regret_E = np.where(forecast.on_E, np.minimum(upside_E, downside_E), regret_E)
        """What the decision on each edit is expected to lose, for want of evidence."""
        self.active_E = forecast.on_E | (self.regret_E > WORTH_TESTING)

    def practice(self, task: int) -> Trial:
        """The edits that are likely to matter to the task, and some of the other best ones."""
        forecast, relevance_E = self.forecast, self.forecast.mends_EN[:, task]
        if_best_E = (ON_ANYWHERE + ON_IF_RELEVANT * relevance_E).clip(0, ON_AT_MOST)
        chance_E = np.where(forecast.on_E, if_best_E, self.active_E * relevance_E)
        return Trial(task, self._rng.random(len(chance_E)) < chance_E)

    def trials(self, count: int, playable_N: Array) -> Iterator[Trial]:
        """Up to `count` episodes: replays for new edits, then the most informative, then controls."""
        informative = [*self._informative(count, playable_N)]
        yield from informative
        unused_N = playable_N & ~np.isin(np.arange(len(playable_N)), [trial.task for trial in informative])
        yield from islice(self._controls(unused_N), count - len(informative))

    def _informative(self, count: int, playable_N: Array) -> Iterator[Trial]:
        forecast = self.forecast
        value_E = self.active_E * self.regret_E / forecast.spread_E**2
        fresh_N = playable_N * (1 + 0.1 * self._rng.random(len(playable_N)))
        for trial in self._replays(int(count * REPLAY_SHARE), playable_N):
            fresh_N[trial.task] *= SAME_TASK_AGAIN**2
            value_E[trial.on_E & ~forecast.on_E] /= 2
            count -= 1
            yield trial

        # How far learning that an edit mends, or breaks, a task would move the estimate of its gain.
        moves_RDE = self._evidence.belief_RDE * (forecast.gain_RDE - forecast.gain_E)
        slopes, promise_EN = [], np.zeros_like(forecast.mends_EN)
        for moves_KE, chance_KEN, chance_EN, change_EN in (
            (moves_RDE.sum(1), forecast.mend_REN, forecast.mends_EN, forecast.if_mends_EN),
            (moves_RDE.sum(0), forecast.break_DEN, forecast.breaks_EN, forecast.if_breaks_EN),
        ):
            variance_EN = chance_EN * (1 - chance_EN)
            slopes.append(np.einsum("ke,ken->en", moves_KE, chance_KEN) / variance_EN)
            promise_EN += (slopes[-1] * change_EN) ** 2 * variance_EN * np.minimum(1, 4 * variance_EN + 0.2)

        played = {(task, on) for task, history in self._evidence.histories.items() for on, _ in history}
        for _ in range(count if self.active_E.any() else 0):
            options = []
            for task in np.argsort(-(value_E @ promise_EN) * fresh_N)[:TASKS_COMPARED].tolist():
                choices_CE = self._choices(task, value_E * promise_EN[:, task])
                learned_CE = self._variance_removed(task, choices_CE, *(each[:, task] for each in slopes))
                # At temperature 0 a repeat tells nothing.
                novelty_C = [0.3 if (task, positions(on_E)) in played else 1 for on_E in choices_CE]
                worth_C = learned_CE @ value_E * novelty_C * fresh_N[task]
                best = worth_C.argmax()
                options.append((worth_C[best], task, choices_CE[best], learned_CE[best]))
            worth, task, on_E, learned_E = max(options, key=lambda option: option[0])
            if worth < WORTH_AN_EPISODE:
                return
            fresh_N[task] *= SAME_TASK_AGAIN
            value_E *= (1 - learned_E / forecast.spread_E**2).clip(0.05, 1) ** 2
            played.add((task, positions(on_E)))
            yield Trial(task, on_E)

    def _replays(self, count: int, playable_N: Array) -> Iterator[Trial]:
        """With all that was written for the task, since some edits help only together."""
        evidence, source_EN = self._evidence, self._evidence.edits.source_EN
        due_N = self.active_E @ (source_EN * ~evidence.tried_EN) * playable_N
        is_safe_E = DAMAGE_D @ evidence.harm.belief_KE < 0.15
        for task in np.argsort(-due_N)[:count].tolist():
            if due_N[task] > REPLAY_FROM:
                # An edit that was dropped though it mends this task was dropped for a reason.
                allowed_E = is_safe_E & (self.active_E | (evidence.mends_EN[:, task] < 0.5))
                written_E = (source_EN[:, task] > WRITTEN_FOR) & allowed_E
                yield Trial(task, written_E | (self.practice(task).on_E & self.forecast.on_E))

    def _controls(self, playable_N: Array) -> Iterator[Trial]:
        """Tasks that have only ever failed, and only with one of the best edits, played without it.

        The model takes such a task for a hard one, and is blind to an edit that breaks a whole kind of them.
        """
        forecast, evidence = self.forecast, self._evidence
        suspect_EN, controls_E = np.zeros_like(evidence.tried_EN), np.zeros(evidence.n_edits)
        for task, history in evidence.histories.items():
            if history and history[0][1] < 0.5:
                always = [*set.intersection(*(set(on) for on, _ in history))]
                controls_E[[*{*history[0][0]}.difference(always)]] += 1
                suspect_EN[always, task] = playable_N[task] and max(reward for _, reward in history) < 0.5
        jitter_N = 1 + 0.3 * self._rng.random(evidence.n_tasks)
        while (need_N := (forecast.on_E * (CONTROLS_PER_EDIT - controls_E).clip(0)) @ suspect_EN).any():
            task = int((need_N * jitter_N).argmax())
            yield Trial(task, forecast.on_E & ~suspect_EN[:, task] & (forecast.mends_EN[:, task] > 0.5))
            controls_E += suspect_EN[:, task]
            suspect_EN[:, task] = False

    def _choices(self, task: int, promise_E: Array) -> Array:
        """Every combination of the edits that the task can tell most about, beside some of the best."""
        varied = np.argsort(-promise_E)[:EDITS_VARIED]
        varied = varied[promise_E[varied] >= 0.03 * promise_E.max()]
        choices_CE = np.tile(self.practice(task).on_E & self.forecast.on_E, (2 ** len(varied), 1))
        choices_CE[:, varied] = np.arange(len(choices_CE))[:, None] >> np.arange(len(varied)) & 1
        return choices_CE

    def _variance_removed(self, task: int, choices_CE: Array, by_mend_E: Array, by_break_E: Array) -> Array:
        """From each edit's gain, by one episode: its covariance with the reward, squared, over the noise."""
        evidence = self._evidence
        explanations = explain.__wrapped__(evidence.histories.get(task, ()), positions(choices_CE[-1]))
        first_H, second_H = explanations.first_H, explanations.second_H
        mend, harm = (
            np.append(odds[:, task], [1.0]) for odds in (evidence.mend_odds_EN, evidence.harm_odds_EN)
        )
        log_PH = evidence.episode_weight * explanations.log_likelihood(evidence.reward_P4)
        partner_H = mend[second_H] * (np.minimum(first_H, second_H) >= 0)
        chance_PH = np.exp(log_PH - log_PH.max()) * evidence.weight_P[:, None] * mend[first_H]
        chance_PH *= np.where(evidence.two_mend_P[:, None], partner_H, harm[second_H])
        chance_PH /= chance_PH.sum()

        is_on = np.hstack([choices_CE, np.zeros((len(choices_CE), 1), bool)])
        case_CH = is_on[:, first_H] + 2 * is_on[:, second_H], np.arange(len(first_H))
        roles = ~evidence.two_mend_P, evidence.two_mend_P
        one_CH, two_CH = ((evidence.reward_P4[role].T @ chance_PH[role])[case_CH] for role in roles)
        mean_C = (one_CH + two_CH).sum(1, keepdims=True)
        one_CH -= mean_C * chance_PH[roles[0]].sum(0)
        two_CH -= mean_C * chance_PH[roles[1]].sum(0)
        edits = np.unique(first_H)[1:]
        covariance_CE = np.zeros(choices_CE.shape)
        covariance_CE[:, edits] = (one_CH + 2 * two_CH) @ (first_H[:, None] == edits) * by_mend_E[edits]
        covariance_CE[:, edits] += one_CH @ (second_H[:, None] == edits) * by_break_E[edits]
        return np.asarray(covariance_CE**2 / (mean_C * (1 - mean_C)))
