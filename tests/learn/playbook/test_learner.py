import json
import re

import pytest

import clawloop
from clawloop.agent.policy import Policy
from clawloop.config.train import PlaybookConfig
from clawloop.core.episode import Episode
from clawloop.core.errors import EpisodeError
from clawloop.core.events import EpisodeFinished, StepFinished
from clawloop.learn.playbook.examples import nearest_to, offers_from
from clawloop.learn.playbook.reflector import build_prompt
from clawloop.llm.protocol import Reply, TransientError
from tests.commands import read_lines
from tests.world import World, train_in


def with_reflector(reflect, prompts=None):
    world = World(failure_rate=0)

    def respond(body):
        if body["model"] == "task":
            return world.respond(body)
        if prompts is not None:
            prompts.append(body["messages"][-1]["content"])
        return reflect(body)

    return respond


def adds(*texts):
    return lambda body: json.dumps({"edits": [{"op": "add", "text": text} for text in texts]})


def test_the_good_edit_in_a_bad_batch_is_kept_and_no_edit_meets_one_agent_twice():
    prompts = []
    respond = with_reflector(
        adds("Useless advice.", "Follow rule 1.", "Harmful advice.", "follow rule 1"), prompts
    )
    result = train_in(respond, n_iterations=3, playbook={"max_examples": 0})
    assert [rule.text for rule in clawloop.load("run").playbook.rules] == ["Follow rule 1."]
    assert (result.edits.tried, result.edits.kept) == (5, 1)
    verdicts = [edit["verdict"] for edit in read_lines("run/edits.jsonl")]
    assert verdicts == ["rejected", "rejected", "kept", "skipped", "rejected", "rejected", *["skipped"] * 3]
    assert re.search(r"already rejected\n.*Useless advice.*\n.*Harmful advice", prompts[1])
    assert all(
        part in prompts[1] for part in ("[r1] Follow rule 1.", "## Success", "Feedback: It needed rule")
    )


def test_good_edits_share_one_trial_and_a_bad_one_does_not_ride_with_them():
    rules = [f"Follow rule {kind}." for kind in range(4)]
    twin = "When in doubt: Follow rule 0."
    respond = with_reflector(adds("Harmful advice.", *rules, twin))
    train_in(respond, n_iterations=1, playbook={"max_examples": 0})
    assert {rule.text for rule in clawloop.load("run").playbook.rules} == set(rules)
    together = [edit for edit in read_lines("run/edits.jsonl") if "pooled" in edit]
    assert len({edit["policy"] for edit in together}) < len(together)
    assert all(edit["verdict"] == "kept" and edit["own_wins"] >= 2 for edit in together)


def test_an_edit_that_breaks_more_than_it_mends_is_not_carried_by_its_team():
    def respond(body):
        if body["model"] == "reflector":
            return adds("Mend 012.", "Mend 3 and break 45.")(body)
        prompt, kind = body["messages"][0]["content"], body["messages"][-1]["content"][-1]
        solved = ("3" if "Mend 3" in prompt else "45") + ("012" if "Mend 012" in prompt else "")
        return "right" if kind in solved else "wrong"

    result = train_in(respond, n_iterations=1, playbook={"max_examples": 0})
    assert [rule.text for rule in clawloop.load("run").playbook.rules] == ["Mend 012."]
    assert result.edits.tried == 2


def test_a_tight_budget_proves_one_edit_rather_than_screen_them_all():
    respond = with_reflector(adds(*(f"Follow rule {kind}." for kind in range(6))))
    assert train_in(respond, budget={"max_calls": 290}).edits.kept >= 1


def test_while_nothing_is_kept_the_next_practice_overlaps_reflection_and_is_not_paid_twice():
    events = []
    train_in(with_reflector(adds()), events=events, n_iterations=4, episodes_per_iter=5)
    practised = 0
    by_step = []
    for event in events:
        practised += isinstance(event, EpisodeFinished) and event.episode.split == "train"
        by_step += [practised] * isinstance(event, StepFinished)
    assert by_step == [5, 15, 20, 20]


def test_rules_too_narrow_for_a_small_val_are_kept_together():
    rules = [f"Follow rule {kind}." for kind in range(6)]
    result = train_in(
        with_reflector(adds(*rules, "Useless advice.")), env_config={"tasks": 50}, playbook={"max_edits": 7}
    )
    kinds = {task["answer"] for task in read_lines("run/tasks.jsonl") if task["split"] == "val"}
    assert {rule.text for rule in clawloop.load("run").playbook.rules} == {rules[kind] for kind in kinds}
    assert any("pooled" in edit for edit in read_lines("run/edits.jsonl"))
    assert result.gain.low > 0


def test_a_val_that_always_errors_is_not_called_perfect():
    def respond(body):
        val = {task["input"] for task in read_lines("run/tasks.jsonl") if task["split"] == "val"}
        if body["messages"][-1]["content"] in val:
            raise EpisodeError("broken row")
        return "wrong"

    result = train_in(respond, splits={"val": 4})
    assert result.status == "failed"
    assert "every val episode errored" in result.message


def test_a_narrow_rule_that_also_breaks_tasks_does_not_spoil_the_pool():
    def respond(body):
        if body["model"] == "reflector":
            return adds("Spoil it all.", *(f"Mend {n}." for n in val()[:4]))(body)
        prompt, task = body["messages"][0]["content"], body["messages"][-1]["content"].split()[1]
        was_solved = task in val()[8:]
        solved = task == val()[4] if "Spoil" in prompt else was_solved
        return "right" if solved or f"Mend {task}." in prompt else "wrong"

    def val():
        return [task["id"][1:] for task in read_lines("run/tasks.jsonl") if task["split"] == "val"]

    train_in(respond, splits={"val": 12}, n_iterations=1)
    assert [rule.text for rule in clawloop.load("run").playbook.rules] == [f"Mend {n}." for n in val()[:4]]


def test_the_reflector_sees_train_tasks_only():
    prompts = []
    train_in(with_reflector(adds("Follow rule 1."), prompts), n_iterations=4)
    train = {task["input"] for task in read_lines("run/tasks.jsonl") if task["split"] == "train"}
    shown = set(re.findall(r"Task \d+ of kind \d", "".join(prompts)))
    assert shown
    assert shown <= train


@pytest.mark.parametrize("max_examples", [0, 1])
def test_a_success_becomes_an_example_if_examples_are_allowed(max_examples):
    def respond(body):
        if body["model"] == "reflector":
            return '{"edits": []}'
        return (
            "right" if len(body["messages"]) > 1 or body["messages"][-1]["content"][-1] in "01" else "wrong"
        )

    result = train_in(respond, n_iterations=2, playbook={"max_examples": max_examples})
    examples = clawloop.load("run").playbook.examples
    train = {task["id"] for task in read_lines("run/tasks.jsonl") if task["split"] == "train"}
    assert [example.task_id in train for example in examples] == [True] * max_examples
    assert (result.final.reward == 1) == bool(max_examples)


def test_examples_are_offered_by_length_or_by_likeness_to_the_failures():
    def episode(question, reward):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Oslo"}]
        common = {"split": "train", "policy": "", "playbook": "", "finish_reason": "stop"}
        return Episode(task_id=question, reward=reward, messages=messages, **common)

    offers = offers_from([episode("I moved from Lima to Oslo last week.", 1), episode("To Oslo.", 1)])
    assert offers[0].task_id == "To Oslo."
    assert nearest_to([episode("I moved from Cairo to Seoul.", 0)], offers) == offers[1]


def test_a_reply_that_was_cut_off_changes_nothing():
    result = train_in(
        with_reflector(lambda body: Reply("Follow rule 1.", finish_reason="length")), n_iterations=2
    )
    assert (result.status, result.edits.tried) == ("completed", 0)
    assert result.final == result.baseline
    assert result.gain.model_dump() == {"mean": 0, "low": 0, "high": 0}


def test_a_prompt_too_long_for_the_reflector_is_shortened():
    def reflect(body):
        if len(body["messages"][-1]["content"]) > 800:
            raise EpisodeError("context length exceeded")
        return "Follow rule 1."

    assert train_in(with_reflector(reflect), n_iterations=1).edits.kept == 1


def test_a_reflector_that_keeps_failing_fails_the_run():
    def reflect(body):
        raise TransientError("503", retry_after=3600)

    result = train_in(with_reflector(reflect))
    assert (result.status, result.iterations) == ("failed", 0)
    assert "503" in result.message


def test_long_traces_are_shortened_to_fit_and_keep_their_ends():
    messages = [{"role": "user", "content": "START" + "x" * 9000}] * 50 + [
        {"role": "assistant", "content": "END"}
    ]
    episode = Episode(
        task_id="t", split="train", policy="", playbook="", reward=0, feedback="WHY", messages=messages
    )
    prompt = build_prompt(Policy(), [episode] * 100, [], PlaybookConfig(), room=8000)[-1]["content"]
    assert len(prompt) < 9500
    assert prompt.count("START") >= prompt.count("END") == prompt.count("WHY") >= 10
