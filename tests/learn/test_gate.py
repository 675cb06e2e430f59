import asyncio
import random

import pytest

from benchmarks.gate import measure
from clawloop import Task
from clawloop.config.train import GateConfig
from clawloop.learn.gate import Gate, bounds, look_counts, smallest_visible_gain


class Table:
    """Stands in for the runner. A policy here is a function from a task's number to its reward."""

    def __init__(self):
        self.played = {}

    async def rewards(self, jobs, errors_expected=False):
        keys = [(job.policy, job.task.input, job.sample, job.attempt) for job in jobs]
        for key in keys:
            if key not in self.played:
                self.played[key] = key[0](key[1])
        return [self.played[key] for key in keys]


def judge(current, candidate, tasks=60):
    table = Table()
    verdict = asyncio.run(
        Gate(table, [Task(str(n), n) for n in range(tasks)], GateConfig()).judge(current, candidate)
    )
    return verdict, sum(key[0] is candidate for key in table.played)


def solves(test):
    return lambda n: float(test(n))


def coin(chance, rng):
    return lambda n: float(rng.random() < chance)


def test_looks_and_bounds():
    assert look_counts(12, GateConfig()) == [12, 24, 36, 48, 60, 72, 84, 96]
    assert look_counts(1000, GateConfig(max_episodes=200)) == [64, 128, 192]
    assert bounds(0, 3) == pytest.approx((-0.3, 2.0))
    assert bounds(2, 3) == bounds(0, 1) == (1.7, 1.7)
    assert smallest_visible_gain(12, GateConfig()) == pytest.approx(0.387, abs=0.001)


def test_a_harmful_edit_is_dropped_after_a_few_episodes():
    verdict, episodes = judge(solves(lambda n: n % 2), solves(lambda n: False))
    assert (verdict.finding, episodes) == ("worse", 12)


def test_a_useless_edit_never_meets_all_of_val():
    verdict, episodes = judge(solves(lambda n: n % 2), solves(lambda n: n % 2))
    assert (verdict.finding, episodes) == ("no gain", 21)


def test_a_clear_gain_is_kept_after_one_pass():
    verdict, episodes = judge(solves(lambda n: n < 30), solves(lambda n: n < 39))
    assert (verdict.kept, verdict.wins, verdict.losses, episodes) == (True, 9, 0, 60)
    assert (verdict.gain, verdict.z) == pytest.approx((0.15, 3))


def test_an_edit_that_breaks_as_much_as_it_fixes_is_dropped():
    assert not judge(solves(lambda n: n < 30), solves(lambda n: n >= 30))[0].kept


def test_repeats_of_a_deterministic_agent_are_neither_evidence_nor_paid_for():
    verdict, episodes = judge(solves(lambda n: n < 10), solves(lambda n: n < 12), tasks=12)
    assert (verdict.finding, episodes) == ("unproven", 14)


def test_an_edit_cannot_win_by_erroring_on_tasks():
    verdict, _ = judge(solves(lambda n: n < 30), lambda n: 1.0 if n < 36 else None)
    assert not verdict.kept
    assert verdict.losses > 0


def test_a_task_on_which_both_error_is_left_out():
    verdict, _ = judge(lambda n: None if n < 30 else 0.0, lambda n: None if n < 30 else 1.0)
    assert (verdict.kept, verdict.episodes, verdict.gain) == (True, 30, 1)


def test_a_large_val_shows_a_gain_too_thin_for_its_first_tasks():
    verdict, _ = judge(solves(lambda n: n % 2), solves(lambda n: n % 2 or n % 40 == 38), tasks=400)
    assert verdict.kept


def test_few_noisy_tasks_are_repeated_until_a_gain_shows():
    rng = random.Random(0)
    verdicts = [judge(coin(0.4, rng), coin(0.7, rng), tasks=12)[0] for _ in range(60)]
    assert sum(verdict.kept for verdict in verdicts) >= 45
    assert max(verdict.episodes for verdict in verdicts) > 36


def test_pure_noise_is_kept_less_than_one_time_in_ten():
    rng = random.Random(0)
    assert sum(judge(coin(0.5, rng), coin(0.5, rng))[0].kept for _ in range(300)) < 30


@pytest.mark.slow
def test_error_rates_in_the_simulated_world(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)  # half the time of fifty runs, and beside the point
    figures = measure(range(50))
    assert figures["useless edits kept"] <= 1 / 10
    assert figures["harmful edits kept"] <= 1 / 50
    assert figures["mean share of the possible gain"] >= 0.9
    assert figures["intervals that cover the truth"] >= 0.9
