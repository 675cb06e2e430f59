import asyncio
import random
from types import SimpleNamespace

import pytest

from clawloop import Task
from clawloop.agent.policy import Policy
from clawloop.core.errors import BudgetExhausted
from clawloop.learn.comparison import WIN_RATES, Pair, bayes_factor, compare, paired
from clawloop.rollout.engine import Job


def test_the_bayes_factor_of_wins_and_losses_is_as_worked_by_hand():
    expected = sum((2 * rate) ** 3 * 2 * (1 - rate) for rate in WIN_RATES) / len(WIN_RATES)
    assert bayes_factor([1, 1, 1, -1, 0, 0]) == pytest.approx(expected)
    assert bayes_factor([0, 0]) == 1


def test_the_size_of_a_loss_counts_but_not_the_scale_of_the_rewards():
    assert bayes_factor([0.1, 0.1, -1]) < 1 < bayes_factor([1, 1, -0.1])
    assert bayes_factor([10, 10, -1]) == pytest.approx(bayes_factor([1, 1, -0.1]))


def test_an_error_of_the_candidate_alone_is_a_full_loss():
    assert Pair(None, current=0.2, candidate=None).difference == -1


def test_pure_noise_seldom_reaches_clear_odds():
    dice = random.Random(0)
    factors = [bayes_factor([dice.choice((-1, 0, 1)) for _ in range(30)]) for _ in range(300)]
    assert sum(factor > 12 for factor in factors) < 300 / 12


def test_an_error_that_cannot_be_run_again_is_a_loss_and_the_paid_pairs_stay():
    async def rewards(jobs, trusted):
        if jobs[0].attempt:
            raise BudgetExhausted("no room")
        return [1, 1, 0, None]

    jobs = [Job(Task(id, ""), Policy()) for id in "ab"]
    pairs = asyncio.run(paired(SimpleNamespace(rewards=rewards), Policy(), jobs))
    assert [each.difference for each in pairs] == [-1, -1]


def pairs_compared(n_tasks, reward_of):
    old, new = Policy(), Policy(system_prompt="New.")

    async def rewards(jobs, trusted):
        return [float(reward_of(int(job.task.id), job.policy is new, job.sample)) for job in jobs]

    experience = SimpleNamespace(
        runner=SimpleNamespace(rewards=rewards), budget=SimpleNamespace(affordable=list)
    )
    tasks = [Task(str(n), "") for n in range(n_tasks)]
    comparing = compare(experience, old, new, tasks, max_episodes=1000, prior_odds=1, first_batch=8)
    return asyncio.run(comparing)[0].episodes


@pytest.mark.parametrize(("differing", "pairs"), [((), 32), ((0,), 64), ((0, 1), 128)])
def test_a_comparison_ends_once_nearly_all_pairs_tie(differing, pairs):
    assert pairs_compared(500, lambda task, is_new, _: is_new and task in differing) == pairs


@pytest.mark.parametrize(("noisy", "pairs"), [(None, 58), (5, 200)])
def test_repeats_go_on_only_if_they_differ(noisy, pairs):
    def reward_of(task, is_new, sample):
        return is_new and sample % 2 if task == noisy else task < 4 and is_new == task % 2

    assert pairs_compared(50, reward_of) == pairs
