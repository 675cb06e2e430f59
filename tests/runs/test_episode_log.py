from pathlib import Path

import pytest

from clawloop.core.episode import Episode
from clawloop.runs.episodes import EpisodeLog
from clawloop.runs.journal import Journal


@pytest.mark.parametrize(
    ("rewards", "successes"),
    [([0, 0.5, 1], [1]), ([0, 0.5], []), ([2, 10, 1], [10]), ([2, 2], []), ([-3, 0], [0])],
)
def test_full_marks_are_those_of_the_graders_own_scale(rewards, successes):
    def episode(reward, split="train"):
        return Episode(task_id=str(reward), split=split, policy="p", playbook="b", reward=reward)

    log = EpisodeLog(journal := Journal(Path("episodes.jsonl")))
    for each in [episode(100, "test"), *map(episode, rewards)]:
        log.add(each)
    journal.close()
    assert [reward for reward in rewards if log.is_success(episode(reward))] == successes
