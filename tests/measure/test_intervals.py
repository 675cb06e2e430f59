import random

import pytest

from clawloop.measure.intervals import paired_interval, sign_flip_z, t_975


def test_z_is_mcnemars_for_wins_and_losses():
    assert sign_flip_z([1] * 9 + [0] * 50) == pytest.approx(3)
    assert sign_flip_z([1] * 12 + [-1] * 4) == pytest.approx(2)
    assert sign_flip_z([0, 0]) == 0


@pytest.mark.parametrize(("degrees", "table"), [(1, 12.706), (4, 2.776), (10, 2.228), (100, 1.984)])
def test_t_matches_the_table(degrees, table):
    assert t_975(degrees) == pytest.approx(table, rel=0.003)


def test_unanimous_tasks_still_leave_doubt():
    mean, low, high = paired_interval([[1.0]] * 8)
    assert (mean, high) == (1, 1)
    assert low == pytest.approx(0.8 - 2.306 * (8 * 0.04 + 2 + 2 * 0.64) ** 0.5 / 10, abs=0.001)


def test_copies_within_a_cluster_add_no_confidence():
    values = [1.0, 0.0, 1.0, -1.0, 1.0, 0.0]
    assert paired_interval([[v] * 5 for v in values]) == pytest.approx(paired_interval([[v] for v in values]))


@pytest.mark.parametrize(("tasks", "win", "loss"), [(10, 0.9, 0), (20, 0.1, 0), (60, 0.3, 0.2)])
def test_the_interval_covers_the_truth(tasks, win, loss):
    rng = random.Random(0)
    samples = (
        [[d] for d in rng.choices([1, -1, 0], [win, loss, 1 - win - loss], k=tasks)] for _ in range(400)
    )
    covered = sum(low <= win - loss <= high for _, low, high in map(paired_interval, samples))
    assert covered / 400 >= 0.93
