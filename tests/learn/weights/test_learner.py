"""The learner in the real loop, with the mock trainer and a model whose skill is scripted."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import clawloop
from clawloop.core.errors import EpisodeError
from clawloop.llm.mock import MockBackend
from clawloop.llm.protocol import Reply
from tests.commands import REPO, read_lines

TASKS = 60
RULE = "Try harder."


class Exam:
    async def run_episode(self, task, agent):
        reply = await agent.chat([{"role": "user", "content": task.input}])
        return clawloop.Outcome(float(reply.content == "right"))


def build(config, llm_clients):
    return Exam(), [str(n) for n in range(TASKS)]


def settings_for(**settings):
    return {
        "mode": "weight",
        "env_type": f"{__name__}:build",
        "llm_clients": {"task": {"provider": "local", "model": "scripted", "dtype": "float32"}},
        "n_iterations": 5,
        "episodes_per_iter": 8,
        "splits": {"val": 20, "test": 20},
        "weights": {"group_size": 4, "val_every": 2},
        "playbook": {"max_examples": 0},
        "output_dir": "run",
    } | settings


def run(skill, *, resume=False, events=None, proposes=lambda: RULE, **settings):
    """`skill(step of the adapter or 0, has the rule)` is the share of tasks solved; None is an error."""

    class Backend(MockBackend):
        def __init__(self, role, config, others):
            self.role = role

        async def complete(self, request):
            assert request.adapter is None or (self.role == "task" and request.adapter.is_dir())
            if self.role == "reflector":
                edits = [{"op": "add", "text": rule}] if (rule := proposes()) else []
                return Reply.from_message({"content": json.dumps({"edits": edits})})
            step = int(request.adapter.name[-4:]) if request.adapter else 0
            if (share := skill(step, RULE in request.messages[0]["content"])) is None:
                raise EpisodeError("no reply")
            solved = int(request.messages[-1]["content"]) < share * TASKS
            return Reply.from_message({"content": "right" if solved else "wrong"})

    with mock.patch("clawloop.llm.factory.make_backend", Backend):
        listener = ([] if events is None else events).append
        return clawloop.train(
            clawloop.TrainConfig(**settings_for(**settings)), resume=resume, on_event=listener
        )


def checkpoints(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("step-*"))


@pytest.mark.parametrize("peak", [2, 4, 5])
def test_the_best_on_val_is_returned(peak):
    result = run(lambda step, _: 1.0 if step == peak else 0.5 if step else 0.0)
    assert (result.weights, result.final.reward) == (f"checkpoints/step-000{peak}", 1.0)
    assert clawloop.load("run").weights == str(Path("run", result.weights).absolute())
    assert checkpoints() == ["step-0002", "step-0004", "step-0005"]


def test_an_adapter_that_does_not_beat_the_base_model_is_not_returned():
    events = []
    result = run(lambda step, _: 0.4 if step else 0.5, events=events)
    assert (result.weights, result.final, result.gain.mean) == (None, result.baseline, 0)
    assert clawloop.load("run").weights is None
    assert checkpoints()
    assert any("No adapter is returned" in str(event) for event in events)
    assert [edit["verdict"] for edit in read_lines("run/edits.jsonl")] == ["rejected"]


def test_the_gate_does_not_reuse_the_draw_that_chose_the_adapter():
    result = run(lambda step, _: step / 5)
    val = [row for row in read_lines("run/episodes.jsonl") if row["split"] == "val"]
    gated = {row["sample"] for row in val if row["weights"] is None}
    chosen = {row["sample"] for row in val if row["weights"] not in (None, result.weights)}
    assert gated
    assert chosen
    assert not gated & chosen


def test_each_step_runs_whole_groups_with_the_newest_weights():
    run(lambda *_: 0.5, n_iterations=2)
    train = sorted(
        (r["sample"], r["task_id"], r["weights"])
        for r in read_lines("run/episodes.jsonl")
        if r["split"] == "train"
    )
    assert [len({task for _, task, _ in train[n : n + 4]}) for n in range(0, 16, 4)] == [1] * 4
    assert [weights for *_, weights in train] == [None] * 8 + ["checkpoints/step-0001"] * 8


def test_a_checkpoint_whose_val_episodes_all_error_fails_the_run():
    result = run(lambda step, _: None if step == 2 else 0.5, splits={"val": 10, "test": 10})
    assert (result.status, result.weights) == ("failed", None)


def test_full_mode_alternates_and_keeps_both():
    result = run(lambda step, ruled: 0.5 * ruled + 0.5 * bool(step), mode="full", n_iterations=2)
    assert (result.final.reward, result.weights) == (1.0, "checkpoints/step-0004")
    assert RULE in clawloop.load("run").playbook.text
    assert ["weights" in row for row in read_lines("run/metrics.jsonl")] == [False, True, False, True]


@pytest.mark.parametrize(("alone", "kept"), [(1.0, True), (0.3, False)])
def test_a_playbook_learned_with_an_adapter_must_stand_without_it(alone, kept):
    skills = {(False, False): 0.3, (True, False): 0.0, (True, True): alone, (False, True): alone}
    rules = iter([None, RULE])
    result = run(
        lambda step, ruled: skills[bool(step), ruled],
        proposes=lambda: next(rules, None),
        mode="full",
        n_iterations=2,
    )
    verdicts = [(edit["op"], edit["verdict"] == "kept") for edit in read_lines("run/edits.jsonl")]
    assert verdicts == [("weights", False), ("add", kept)]
    assert (result.weights, bool(clawloop.load("run").playbook.rules), result.gain.mean > 0) == (
        None,
        kept,
        kept,
    )


@pytest.mark.slow
def test_a_bad_adapter_does_not_take_a_good_rule_with_it():
    for resume in (False, True):
        result = run(lambda step, ruled: ruled * (not step), resume=resume, mode="full", n_iterations=2)
        assert [rule.text for rule in clawloop.load("run").playbook.rules] == [RULE]
        assert (result.weights, result.gain.mean) == (None, 1.0)


@pytest.mark.slow
def test_more_iterations_go_on_as_if_the_run_had_not_ended():
    def skill(step, _):
        return step / 6

    whole = run(skill, output_dir="whole")
    early = run(skill, n_iterations=3)
    resumed = run(skill, resume=True)
    assert (resumed.weights, resumed.gain, resumed.edits) == (whole.weights, whole.gain, whole.edits)
    assert Path("run", early.weights).is_dir()


@pytest.mark.slow
def test_the_least_budget_that_is_accepted_still_hands_an_adapter_back():
    with pytest.raises(ValueError, match="the least that would do") as refusal:
        run(lambda *_: 0.0, budget={"max_calls": 1})
    least = int(re.findall(r"\d+", str(refusal.value))[-1])
    for calls in (least, least + 50):
        result = run(
            lambda step, _: float(bool(step)),
            n_iterations=50,
            budget={"max_calls": calls},
            output_dir=str(calls),
        )
        assert (result.status, result.final.reward) == ("budget_exhausted", 1.0)
        assert result.usage.calls <= calls


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"llm_clients": {"task": {"model": "gpt-4o-mini"}}}, "an API model"),
        ({"llm_clients": {"task": {"model": "m", "provider": "local", "temperature": 0}}}, "temperature"),
        ({"episodes_per_iter": 6}, "whole groups"),
        ({"weights": {"group_size": 1}}, "2 or more"),
    ],
)
def test_a_config_that_cannot_train_is_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        run(lambda *_: 0.0, **settings)


@pytest.mark.slow
def test_a_dry_run_takes_the_same_steps_without_torch():
    script = (
        "import sys, clawloop\n"
        "result = clawloop.train(clawloop.load_config(sys.argv[1], ['n_iterations=2']), dry_run=True)\n"
        "assert result.iterations == 2 and not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, REPO / "configs/math_full.yaml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "adapter checkpoints/step-0004" in done.stderr


@pytest.mark.slow
def test_an_adapter_that_breaks_a_limit_is_dropped_and_the_playbook_stays():
    def skill(step, ruled):
        return 0.25 * ruled + 0.75 * bool(step)

    async def run_episode(self, task, agent):
        outcome = await examine(self, task, agent)
        return clawloop.Outcome(outcome.reward, metrics={"safe": agent.policy.weights is None})

    examine = Exam.run_episode
    with mock.patch.object(Exam, "run_episode", run_episode):
        result = run(skill, mode="full", n_iterations=2, constraints={"safe": {"min": "baseline"}})
    assert (result.weights, result.constraints[0].holds, result.edits.kept) == (None, True, 1)
    assert RULE in clawloop.load("run").playbook.text


def test_no_group_or_last_comparison_runs_a_task_that_a_short_list_decides():
    with mock.patch("clawloop.learn.form.deciding.is_decided", lambda task, policy: int(task.input) % 2):
        result = run(lambda step, has_rule: step > 0, weights={"group_size": 4, "val_every": 100})
    episodes = [each for each in read_lines("run/episodes.jsonl") if each["split"] != "test"]
    assert {each["split"] for each in episodes} == {"train", "val"}
    assert {int(each["messages"][0]["content"]) % 2 for each in episodes} == {0}
    assert result.final.reward == 1
