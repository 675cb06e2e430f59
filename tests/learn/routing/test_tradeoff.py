import random

import pytest

from clawloop.agent.router import is_above
from clawloop.learn.routing.measuring import Case, choose_threshold, curve, fewest_cases, lead_over_random


def cases(count, needs_teacher):
    return [Case(n / count, float(not needs_teacher(n)), 1.0, n) for n in range(count)]


def test_the_curve_gives_the_teacher_the_highest_scores_first():
    pairs = [(1, 1), (0, 1), (1, 0), (0, 1)]
    assert curve([0.2, 0.9, 0.1, 0.5], pairs, 5) == [0.5, 0.75, 1, 1, 0.75]
    assert curve([1, 0], [(0, 1), (0, 0)], 5) == [0, 0.25, 0.5, 0.5, 0.5]


def test_the_threshold_spends_the_loss_that_is_allowed_and_no_more():
    hard_half = cases(1000, lambda n: n >= 500)
    # 11 losses give a bound of (11 + 2.33 * sqrt(12)) / 1000 = 0.0191, and 12 give 0.0204.
    assert choose_threshold(hard_half, 0.02) == pytest.approx(0.5105)
    assert choose_threshold(hard_half, 0.6) == "never"


def test_too_few_cases_prove_nothing_even_with_no_loss():
    assert choose_threshold(cases(fewest_cases(0.02) - 1, lambda n: False), 0.02) == "always"
    assert choose_threshold(cases(fewest_cases(0.02), lambda n: False), 0.02) == "never"


def test_repeats_of_a_task_count_once():
    repeats = [case._replace(cluster=case.cluster % 20) for case in cases(1000, lambda n: False)]
    assert choose_threshold(repeats, 0.02) == "always"


def test_the_true_loss_is_seldom_beyond_the_limit():
    """The teacher's lead at a score s is 1 with chance s / 2, so a threshold t loses t² / 4."""
    dice, thresholds = random.Random(0), []
    for _ in range(60):
        scores = [dice.random() for _ in range(300)]
        drawn = [Case(s, float(dice.random() > s / 2), 1.0, n) for n, s in enumerate(scores)]
        thresholds.append(choose_threshold(drawn, 0.05))
    assert sum(t**2 / 4 > 0.05 for t in thresholds) <= 3
    assert sum(not is_above(0.2, t) for t in thresholds) >= 50


def test_only_an_order_that_tells_something_leads_a_random_split():
    perfect = lead_over_random(cases(400, lambda n: n >= 200))
    assert perfect.mean == pytest.approx(0.125)
    assert perfect.low > 0.1
    blind = lead_over_random(cases(400, lambda n: n % 2))
    assert blind.low < 0 < blind.high
