import asyncio
import random

import pytest

from benchmarks.gate import measure
from clawloop import Task
from clawloop.config.train import GateConfig
from clawloop.learn.gate import Gate, Looks


class Table:
    """Stands in for the runner. A policy here is a function from a task's number to its reward."""

    def __init__(self):
        self.played = {}

    async def rewards(self, jobs, trusted=None):
        keys = [(job.policy, job.task.input, job.sample, job.attempt) for job in jobs]
        for key in keys:
            if key not in self.played:
                self.played[key] = key[0](key[1])
        return [self.played[key] for key in keys]

    def affords(self, jobs, and_then):
        return True


def gate_on(table, tasks=60):
    return Gate(table, [Task(str(n), n) for n in range(tasks)], GateConfig())


def judge(current, candidate, tasks=60):
    table = Table()
    verdict = asyncio.run(gate_on(table, tasks).judge(current, candidate))
    return verdict, sum(key[0] is candidate for key in table.played)


def solves(test):
    return lambda n: float(test(n))


def coin(chance, rng):
    return lambda n: float(rng.random() < chance)


def test_looks_and_bounds():
    assert [look.episodes for look in Looks(12, 384).trial] == [12, 24, 36, 48, 60, 72, 84, 96]
    assert Looks(1000, 200).trial == [
        (20, -1.73, 2.4, 0.2),
        pytest.approx((64, -0.3, 2.2, 0)),
        pytest.approx((128, 0.715, 1.965, 0)),
        (192, 1.73, 1.73, 0),
    ]
    assert Looks(5, 5).trial == [(5, 1.73, 1.73, 0)]
    assert [Looks(n, 384).screen for n in (29, 30, 60, 1000)] == [[29], [20, 30], [20, 40, 60], [20, 40, 64]]
    assert Looks(12, 384).smallest_visible_gain == pytest.approx(0.387, abs=0.001)


@pytest.mark.parametrize("candidate", [solves(lambda n: False), solves(lambda n: n % 2)])
def test_an_edit_that_mends_nothing_meets_only_some_of_the_failed_tasks(candidate):
    verdict, episodes = judge(solves(lambda n: n % 2), candidate)
    assert (verdict.finding, episodes) == ("no gain", 20)


def test_an_edit_that_breaks_far_more_than_it_mends_is_dropped_at_a_glance():
    verdict, episodes = judge(solves(lambda n: n >= 3), solves(lambda n: n < 3))
    assert (verdict.finding, episodes) == ("worse", 20)


def test_a_large_gain_is_kept_at_a_glance():
    verdict, episodes = judge(solves(lambda n: n % 2), solves(lambda n: True))
    assert (verdict.kept, verdict.wins, episodes) == (True, 10, 20)


def test_a_clear_gain_is_kept_after_one_pass():
    verdict, episodes = judge(solves(lambda n: n < 30), solves(lambda n: n < 39))
    assert (verdict.kept, verdict.wins, verdict.losses, episodes) == (True, 9, 0, 60)
    assert (verdict.gain, verdict.z) == pytest.approx((0.15, 3))


def test_a_team_holds_only_edits_that_each_mend_something_of_their_own():
    kinds = [(), (0,), (1, 2), (2,), (3,)]  # useless, good, best, a twin of the best, good
    candidates = [solves(lambda n, mended=mended: n % 5 in mended) for mended in kinds]
    shortlist = asyncio.run(gate_on(Table()).screen(solves(lambda n: False), candidates))
    assert [(position, len(tasks)) for position, tasks in shortlist.team.items()] == [(2, 8), (1, 4), (4, 4)]
    assert not shortlist.dropped


def team_of(current, candidates, combine):
    async def prove():
        gate = gate_on(Table())
        return await gate.team_trial(
            current, await gate.screen(current, candidates), lambda some: combine({*some})
        )

    return asyncio.run(prove())


@pytest.mark.parametrize(("broken", "kept"), [(1, True), (2, False)])
def test_a_team_is_not_kept_if_its_weakest_member_could_break_half_of_what_it_mends(broken, kept):
    def combine(members):
        return solves(lambda n: (broken * (1 in members) <= n < 4) or (n >= 4 and (n < 7) in members))

    team = team_of(combine(set()), [combine({0}), combine({1})], combine)
    assert (team and team.own_wins) == ({0: 13, 1: 3} if kept else None)


def test_twins_of_a_rule_that_works_half_the_time_are_seldom_kept_together():
    rng = random.Random(0)
    teams = [
        team_of(coin(0, rng), [coin(0.5, rng) for _ in range(4)], lambda members: coin(0.5, rng))
        for _ in range(100)
    ]
    assert sum(team is not None for team in teams) <= 10


def test_the_size_of_a_win_or_loss_counts():
    def shifted(change):
        return judge(lambda n: 0.5, lambda n: 0.5 + change(n))[0]

    assert shifted(lambda n: 0.5 if n % 4 == 0 else -0.01).kept
    assert not shifted(lambda n: -0.5 if n % 20 == 5 and n > 20 else 0.01).kept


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


def test_a_narrow_gain_under_noise_is_kept_unless_it_costs_as_much_elsewhere():
    rng = random.Random(0)

    def agent(on_a_sixth, elsewhere):
        return lambda n: float(rng.random() < (elsewhere if n % 6 else on_a_sixth))

    assert sum(judge(agent(0, 0.85), agent(0.85, 0.85))[0].kept for _ in range(100)) >= 95
    assert sum(judge(agent(0, 0.85), agent(0.85, 0.56))[0].kept for _ in range(100)) <= 2


def test_pure_noise_is_kept_less_than_one_time_in_ten():
    rng = random.Random(0)
    assert sum(judge(coin(0.5, rng), coin(0.5, rng))[0].kept for _ in range(300)) < 30


@pytest.mark.slow
def test_error_rates_in_the_simulated_world(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)  # half the time of these runs, and beside the point
    figures = measure(range(100))  # fifty cannot tell a coverage of 95% from one of 88%
    assert figures["useless edits kept"] <= 1 / 10
    assert figures["harmful edits kept"] <= 1 / 50
    assert figures["mean share of the possible gain"] >= 0.9
    assert figures["intervals that cover the truth"] >= 0.9
