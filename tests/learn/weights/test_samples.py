import pytest

from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.core.episode import Episode, Turn
from clawloop.learn.weights.learner import advantages, samples_of
from clawloop.llm.local.training.weighting import weigh
from clawloop.llm.trainer import Sample

POLICY = Policy(weights="checkpoints/step-0002")


def turn(length):
    return Turn([1], [2] * length, [-1.0] * length)


def episode(reward, policy=POLICY):
    return Episode(
        task_id="t",
        split="train",
        policy=policy.version,
        playbook=policy.playbook_version,
        weights=policy.weights,
        reward=reward,
        turns=[turn(1)],
    )


def test_advantages_as_worked_by_hand():
    assert advantages([1, 0, 0, 0], "dapo") == pytest.approx([1.4997, -0.4999, -0.4999, -0.4999], abs=1e-4)
    assert advantages([1, 0, 0, 0], "dr_grpo") == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("rewards", [[], [1.0], [0.1] * 3])
def test_equal_rewards_give_exactly_no_advantage(rewards):
    assert advantages(rewards, "grpo") == [0.0] * len(rewards)


def test_errored_and_stale_episodes_stay_out_of_the_mean():
    other_playbook = Policy(
        playbook=Playbook(entries=(Rule(id="1", text="Be brief."),)), weights=POLICY.weights
    )
    group = [episode(1), episode(None), episode(9, Policy()), episode(9, other_playbook), episode(0)]
    assert [sample.advantage for sample in samples_of(group, POLICY, "dr_grpo")] == [0.5, -0.5]


@pytest.mark.parametrize(
    ("loss", "weights"),
    [("dapo", [1 / 8] * 3), ("dr_grpo", [1 / 20] * 3), ("grpo", [1 / 12, 1 / 12, 1 / 4])],
)
def test_each_loss_has_its_divisor(loss, weights):
    samples = [Sample([turn(1), turn(5)], 1.0), Sample([turn(2)], 0.0), Sample([], -1.0)]
    assert [item.weight for item in weigh(samples, loss, max_tokens=10)] == weights
