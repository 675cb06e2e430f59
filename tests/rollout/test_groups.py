"""Health checks, skipped groups and the warning about equal rewards, for any environment."""

import asyncio
from contextlib import closing
from pathlib import Path

import pytest

from clawloop import Outcome, Task, TrainConfig, register_env, train
from clawloop.agent.policy import Policy
from clawloop.config.budget import BudgetConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import RunFailed
from clawloop.llm.ledger import Ledger
from clawloop.rollout.engine import Job
from clawloop.rollout.runner import Runner
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal


class Rewards:
    """An engine whose tasks are their own rewards, with None for an error."""

    def __init__(self, max_concurrency):
        self.max_concurrency = max_concurrency
        self.history = ""

    async def check(self):
        self.history += "?"

    async def run(self, job):
        self.history += "."
        reward, messages = job.task.input, [{"role": "user", "content": "Hi\nthere"}]
        return Episode(
            task_id=job.task.id,
            split="train",
            policy=job.policy.version,
            playbook="",
            messages=messages,
            reward=reward,
            error="broken" if reward is None else None,
            feedback="Why not.",
        )


def play(*rounds, group_size=None, max_concurrency=1, first=0):
    events, numbers = [], iter(range(first, 10**6))
    with closing(Journal(Path("episodes.jsonl"))) as journal:
        runner = Runner(Rewards(max_concurrency), EpisodeLog(journal), Ledger(BudgetConfig()), events.append)
        for rewards in rounds:
            jobs = [Job(Task(f"t{next(numbers)}", reward), Policy()) for reward in rewards]
            asyncio.run(runner.episodes(jobs, group_size))
    return runner, "\n".join(filter(None, map(str, events)))


@pytest.mark.parametrize(
    ("group_size", "max_concurrency", "history"),
    [(None, 1, "?......"), (2, 1, "?..?..?.."), (2, 6, "?......")],
)
def test_health_is_checked_before_each_group_but_once_for_those_that_begin_together(
    group_size, max_concurrency, history
):
    runner, _ = play([0, 1] * 3, group_size=group_size, max_concurrency=max_concurrency)
    assert runner.engine.history == history


def test_only_a_group_without_any_reward_is_skipped():
    runner, said = play([None, None, None, 0, 1, 1], group_size=2)
    assert runner.skipped_groups == 1
    assert "Skipped 1 of 3 groups" in said


def test_empty_rounds_fail_the_run_only_in_a_row():
    assert play([None], [None], [1], [None], [None])[0].skipped_groups == 4
    with pytest.raises(RunFailed, match=r"3 rounds of practice in a row .* broken"):
        play([None], [None], [None], first=10)


def test_equal_rewards_are_reported_once_with_a_transcript():
    _, said = play([0, None, 0, 0, 0], [0] * 4)
    assert said.count("rewards so far are the same") == 1
    assert "all 4 rewards so far are the same, 0." in said
    assert said.endswith("task t4:\n  | user: Hi\n  | there\n  | feedback: Why not.")


def test_rewards_that_differed_even_in_an_earlier_sitting_are_not_reported():
    assert play([0] * 8 + [1])[1] == ""
    assert play([0] * 8, first=10)[1] == ""


def test_slow_episodes_are_reported_before_their_list_ends(monkeypatch):
    monkeypatch.setattr("clawloop.rollout.runner.PATIENCE", -1)
    assert "all 4 rewards" in play([1] * 8)[1]


def test_the_result_counts_skipped_groups_over_all_sittings():
    class NoPractice:
        async def run_episode(self, task, agent):
            return Outcome(1 / (task.split == "test"))

    register_env("no_practice")(lambda config, clients: (NoPractice(), list("abcdefgh")))
    clients = {"task": {"model": "m", "dry_run_role": "task"}}
    for count in (1, 2):
        config = TrainConfig(
            env_type="no_practice",
            llm_clients=clients,
            n_iterations=count,
            episodes_per_iter=2,
            output_dir="run",
        )
        result = train(config, resume=True, on_event=lambda event: None)
        assert (result.status, result.skipped_groups) == ("completed", count)
