"""The learner's arithmetic, against numbers worked by hand and against enumeration."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawloop.core.episode import Episode
from clawloop.learn.rules.faults import faults_of
from clawloop.learn.rules.memory import Observation, Rates
from clawloop.learn.rules.model import Clues, Histories, Model, Subsets, smoothed
from clawloop.learn.rules.pruning import Checks
from clawloop.learn.rules.regression import Regression, odds_of_a_rise
from clawloop.learn.rules.rewards import Scale
from clawloop.learn.rules.schedule import round_size


def explain(episodes, fix, breaks, rates):
    """One task's episodes, each as (which edits were on, whether it passed)."""
    on, passed = (np.array([each]) for each in zip(*episodes, strict=True))
    histories = Histories(on > 0, 1.0 * passed, 1.0 - passed, np.array([len(episodes)]), np.array([True]))
    return Subsets(histories).explain(np.array([fix]), np.array(breaks), rates)


def test_a_failure_that_passes_with_an_edit_probably_needed_it():
    # Easy: 0.5 * 0.1 * 0.9 = 0.045. Fixed by it: 0.25 * 0.9 * 0.9 = 0.2025. Stuck: 0.25 * 0.9 * 0.1 = 0.0225.
    found = explain([([0], False), ([1], True)], [0.5], [0], Rates(0.9, 0.1, hard=0.5, another=0))
    assert found.needs_HE[0] == pytest.approx([0.2025 / 0.27])
    assert found.stuck_H == pytest.approx([0.0225 / 0.27])
    assert found.hard_H == pytest.approx([0.225 / 0.27])


def test_a_failure_from_before_an_edit_says_nothing_of_whether_it_works():
    found = explain([([0], False)], [0.3], [0], Rates(0.9, 0.1, hard=0.5, another=0.4))
    assert found.needs_HE[0] / found.open_HE[0] == pytest.approx([0.3])


def enumerated(episodes, fix, breaks, rates):
    """Return the probabilities of needing each edit, of being broken by each, and of being stuck."""
    total, needs, broken, stuck = 0, np.zeros(len(fix)), np.zeros(len(fix)), 0
    fates, flags = (product(values, repeat=len(fix)) for values in (("no", "more", "last"), (0, 1)))
    for is_hard, fate, breaking in product((0, 1), fates, flags):
        weight, is_open = rates.hard if is_hard else 1 - rates.hard, is_hard
        for each, chance in zip(fate, fix, strict=True):
            chances = {"no": 1 - chance, "more": chance * rates.another, "last": chance * (1 - rates.another)}
            weight *= chances[each] if is_open else each == "no"
            is_open = is_open and each != "last"
        weight *= math.prod(b if flag else 1 - b for flag, b in zip(breaking, breaks, strict=True))
        needed = np.array(fate) != "no"
        for on, passed in episodes:
            is_sound = not is_open and all(np.array(on)[needed]) and not np.dot(on, breaking)
            rate = rates.sound if is_sound else rates.luck
            weight *= rate if passed else 1 - rate
        total, stuck = total + weight, stuck + weight * is_open
        needs, broken = needs + weight * needed, broken + weight * np.array(breaking)
    return needs / total, broken / total, stuck / total


CHANCES = st.lists(st.floats(0.01, 0.9), min_size=3, max_size=3)
EPISODES = st.tuples(st.lists(st.integers(0, 1), min_size=3, max_size=3), st.booleans())


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(EPISODES, min_size=1, max_size=5), CHANCES, CHANCES, st.floats(0, 0.98))
def test_the_signed_sum_equals_enumeration(episodes, fix, breaks, another):
    rates = Rates(0.85, 0.2, hard=0.7, another=another)
    found, (needs, broken, stuck) = (each(episodes, fix, breaks, rates) for each in (explain, enumerated))
    assert found.needs_HE[0] == pytest.approx(needs, abs=1e-4)
    assert found.breaks_HE[0] == pytest.approx(broken, abs=1e-4)
    assert found.stuck_H[0] == pytest.approx(stuck, abs=1e-4)


def test_a_share_is_smoothed_towards_its_prior():
    assert smoothed(count=1, total=2, prior=0.8, weight=8) == pytest.approx(7.4 / 10)


def test_the_regression_finds_effects_within_tasks_whatever_their_levels():
    on = np.array([*product((0, 1), repeat=2)] * 50)
    task = np.arange(200) // 4
    found = Regression(on, task / 100 + on @ [0.1, -0.05], task)
    assert found.effect_E == pytest.approx([0.1, -0.05], abs=1e-3)
    assert found.log_odds_E.tolist() == [8, -8]
    assert Regression(on[:3], np.array([0, 1, 1]), task[:3]).log_odds_E == pytest.approx([0, 0])


def test_the_odds_of_a_rise():
    # The pooled variance is 1/4, so z = 1 / sqrt(1/4 * (1/2 + 1/2)) = 2.
    assert odds_of_a_rise([0, 0], [1, 1]) == pytest.approx(math.exp(1.5 * 2 - 1.125))
    assert odds_of_a_rise([0, 1], [0, 1]) == pytest.approx(math.exp(-1.125))
    assert odds_of_a_rise([0, 0], [0]) == odds_of_a_rise([], [1]) == 1


@pytest.mark.parametrize(
    ("outcomes", "passes"),
    [
        ([(0, 0), (1, 0)], [0, 1]),
        ([(2, 0), (10, 0)], [0, 1]),
        ([(-1, 0), (0, 0)], [0, 1]),
        ([(0.2, 0), (0.4, 0), (0.6, 0)], [0, 0.5**2.5, 1]),
        ([(0, 3), (0, 2)], [0, 1]),
        ([(0, 1), (0, 1)], [0, 0]),
        ([(1, 1), (1, 4)], [1, 1]),
    ],
)
def test_an_episode_passes_by_its_reward_on_any_scale_or_by_having_fewer_faults(outcomes, passes):
    runs = [Observation("t", 0, reward, faults=faults) for reward, faults in outcomes]
    assert Scale(runs).passes(runs) == pytest.approx(passes)


def test_faults_are_sentences_of_feedback_and_failed_checks():
    metrics = {"fields": {"date": 0.0, "name": 1.0}, "polite": False, "retries": 0}
    fields = {"task_id": "t", "split": "train", "policy": "", "playbook": ""}
    episode = Episode(**fields, feedback="It is 3.5 times too long. No date.\n\n缺少姓名。", metrics=metrics)
    assert faults_of(episode) == [
        *("It is 3.5 times too long.", "No date.", "缺少姓名。", "fields.date: 0.0", "polite: False")
    ]


def test_of_two_edits_that_do_the_same_only_the_later_is_spare():
    def runs(id):
        checks = [Observation(id, 0b01, 1, checks=1), Observation(id, 0b10, 1, checks=0)]
        return [Observation(id, 0, 0), Observation(id, 0b11, 1), *checks]

    by_task = {id: runs(id) for id in "abcd"}
    checks = Checks(by_task, Scale(by_task["a"]), {0, 1})
    assert (checks.spare, checks.balance) == ({1}, {1: 12, 0: 0})
    assert checks.is_needed(0, is_proven=False)
    assert not checks.is_needed(1, is_proven=True)


@pytest.mark.parametrize(("horizon", "concurrency", "size"), [(30, 32, 6), (250, 32, 12), (2000, 64, 128)])
def test_rounds_grow_with_the_budget(horizon, concurrency, size):
    assert round_size(horizon, concurrency) == size


def test_the_fit_settles_where_many_edits_were_always_on_together():
    tasks, count = 60, 12
    on_HKE = np.broadcast_to(np.array([False, True, True])[None, :, None], (tasks, 3, count))
    passes_HK = np.tile([[1.0, 0, 0], [1, 1, 1], [0, 1, 1]], (tasks // 3, 1))
    histories = Histories(on_HKE, passes_HK, 1 - passes_HK, np.full(tasks, 3), np.full(tasks, True))
    edits = Clues(*np.ones((2, tasks, count)), np.zeros(count), np.ones(count), np.zeros(count))
    fits = [Model(histories, edits, None)]
    for _ in range(12):
        fits.append(Model(histories, edits, fits[-1].beliefs))
    assert abs(fits[-1].kind_RE - fits[-2].kind_RE).max() < 0.25
    assert abs(fits[-1].breaking_E - fits[-2].breaking_E).max() < 0.25
