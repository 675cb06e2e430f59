"""What a warm start teaches and when, with the mock trainer."""

import pytest

from clawloop import Task, TrainConfig, validate_config
from clawloop.agent.policy import Policy
from clawloop.config.weights import WeightsConfig
from clawloop.core.episode import Episode, Turn
from clawloop.envs.dataset.chats import EXPECTS_CALL, TOOLS_KEY, answer_of
from clawloop.learn.weights.warm_start import from_answer, from_episode, schedule
from tests.learn.weights.test_learner import run, settings_for

WARM = {"warm_start": True, "group_size": 4}
POLICY = Policy("Be kind.")
SYSTEM = {"role": "system", "content": "Be kind."}
CHAT = [{"role": ("assistant", "user")[n % 2], "content": str(n)} for n in range(5)]


def test_an_episode_teaches_every_reply_if_it_succeeded():
    episode = Episode(task_id="t", split="train", policy="other", playbook="", reward=1, messages=CHAT)
    episode.turns = [Turn([1], [2], [0.0])]
    assert [each.messages for each in from_episode(episode, POLICY)] == [[SYSTEM, *CHAT[:3]], [SYSTEM, *CHAT]]
    assert from_episode(episode.model_copy(update={"policy": POLICY.version}), POLICY) == episode.turns


def test_a_task_teaches_only_its_known_answer():
    (exchange,) = from_answer(Task("t", CHAT[1:4], "4"), POLICY)
    assert exchange.messages == [SYSTEM, *CHAT[1:]]
    assert from_answer(Task("t", "Hi", {"no": "text"}), POLICY) is None


def test_a_row_is_taught_with_its_tools_and_so_is_a_known_call():
    tools = [{"type": "function", "function": {"name": "find"}}]
    answer = {"tool": "find", "arguments": {"id": 7}}
    (said,) = from_answer(Task("t", CHAT[1:2], "No.", {TOOLS_KEY: tools}), POLICY)
    (called,) = from_answer(Task("t", CHAT[1:2], answer, {TOOLS_KEY: tools, EXPECTS_CALL: True}), POLICY)
    assert (said.tools, called.tools, answer_of(called.messages[-1])) == (tools, tools, answer)


def test_each_pass_has_every_conversation_and_the_rate_rises_and_falls():
    updates = schedule(range(100), WeightsConfig(warm_start_batch_size=3, warm_start_epochs=2), 0)
    first, second = (
        [n for each in half for n in each.demonstrations] for half in (updates[:34], updates[34:])
    )
    assert first != second
    assert sorted(first) == sorted(second) == [*range(100)]
    rates = [update.learning_rate for update in updates]
    assert (max(rates), rates.index(max(rates))) == (1.5e-3, 3)
    assert 0 < rates[-1] < rates[0] < rates[1]


@pytest.mark.parametrize(("skill", "weights"), [(1.0, "checkpoints/warm-0001"), (0.3, None)])
def test_its_adapter_is_handed_back_only_if_it_is_better(skill, weights):
    result = run(lambda step, _: skill if step else 0.3, n_iterations=0, weights=WARM)
    assert (result.status, result.iterations, result.weights) == ("completed", 0, weights)


def test_it_is_kept_if_grpo_then_does_harm():
    result = run(lambda step, _: {0: 0.3, 1: 1.0, 2: 0.5}[step], n_iterations=2, weights=WARM)
    assert (result.weights, result.final.reward) == ("checkpoints/warm-0001", 1)


def test_it_says_when_it_has_nothing_to_teach():
    result = run(lambda *_: 0, events=(events := []), n_iterations=0, weights=WARM)
    assert (result.status, result.weights) == ("completed", None)
    assert any("No warm start" in str(event) for event in events)


def test_it_needs_a_mode_that_trains_weights():
    with pytest.raises(ValueError, match="warm_start: mode harness_learning"):
        validate_config(TrainConfig(**settings_for(mode="harness_learning", weights=WARM)))
