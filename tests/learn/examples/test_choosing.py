"""`nearest_examples: auto`: what a run settles on, and what that costs."""

import itertools
import zlib
from pathlib import Path

import pytest

from clawloop import load
from clawloop.agent.nearest import Layout
from clawloop.core.errors import ConfigError, RunFailed
from tests.commands import read_lines
from tests.learn.examples.desk import copier, desk, shown

pytestmark = pytest.mark.slow  # each is a whole run

TOPICS = ["refund", "parcel", "password", "warranty"]
FREE = {"hold_answers": False}


def topic_in(text):
    return next(topic for topic in TOPICS if topic in text)


def run(model, **settings):
    return desk(model, text=lambda n: f"My {TOPICS[n % 4]}, case {n}", answer=topic_in, **settings)


def knows(share):
    def model(body):
        question = body["messages"][-1]["content"]
        return topic_in(question) if zlib.crc32(question.encode()) % 100 < 100 * share else "none"

    return model


def trials(folder="run"):
    return [each for each in read_lines(f"{folder}/episodes.jsonl") if each["purpose"] == "examples"]


def test_by_default_examples_that_help_are_kept_and_val_joins_them():
    events = []
    result = run(copier, playbook=FREE, n_iterations=1, events=events)
    assert (result.baseline.reward, result.final.reward, result.nearest_examples) == (0, 1, 4)
    splits = {task["id"]: task["split"] for task in read_lines("run/tasks.jsonl")}
    assert {each.task_id for each in load("run").nearest.examples} == {
        i for i in splits if splits[i] != "test"
    }
    assert {each["split"] for each in trials()} == {"val"}
    assert len(trials()) <= 32
    assert "your rows are sent with requests" in str(next(each for each in events if "Plan" in str(each)))


@pytest.mark.parametrize(("share", "most"), [(1, 12), (0.5, 72)])
def test_examples_that_do_not_help_are_left_out_after_few_episodes(share, most):
    result = run(knows(share), rows=160)
    assert (result.nearest_examples, load("run").nearest) == (0, None)
    assert len(trials()) <= most


def test_where_neighbours_say_nothing_of_the_answer_one_layout_is_tried():
    desk(lambda body: "none", rows=200, answer=str.upper)
    assert len(trials()) == 24


def test_where_neighbours_only_repeat_the_question_every_request_gets_the_same_rows():
    def answer(text):
        return f"{text} is {zlib.crc32(text.encode())}"

    def model(body):
        return answer(body["messages"][-1]["content"]) if shown(body) else "none"

    result = desk(model, text=lambda n: f"My {TOPICS[n % 4]}, case {n}", answer=answer)
    first, second = (load("run").apply([{"role": "user", "content": topic}])[:-1] for topic in TOPICS[:2])
    assert (result.final.reward, len(first), first) == (1, 8, second)


@pytest.mark.parametrize(
    ("works", "layout"),
    [
        (lambda body: len(shown(body)) > 8, Layout(12)),
        (lambda body: len(body["messages"]) == 3 and shown(body)[0] in TOPICS, Layout(1)),
        (lambda body: "For reference" in body["messages"][0]["content"], Layout(8, in_one_turn=True)),
    ],
)
def test_the_layout_that_the_model_needs_is_found(works, layout):
    result = run(lambda body: knows(works(body))(body))
    assert (result.final.reward, load("run").nearest.layout) == (1, layout)


def test_a_model_that_beats_the_lookup_is_tried_with_more_answers():
    def answer(text):
        return topic_in(text) + str(zlib.crc32(text.encode()) % 2)

    def model(body):
        question, answers = body["messages"][-1]["content"], shown(body)
        is_able = len(answers) > 12 or (answers and zlib.crc32(question[::-1].encode()) % 4)
        return answer(question) if is_able else "none"

    desk(model, text=lambda n: f"My {TOPICS[n % 4]}, case {n}", answer=answer, rows=120)
    assert load("run").nearest.layout == Layout(16, per_answer=4)


def test_the_examples_fit_in_the_playbooks_tokens():
    run(copier, playbook={"nearest_examples": "auto", "max_tokens": 40})
    assert (load("run").nearest.k, load("run").nearest.tokens <= 40) == (2, True)


@pytest.mark.parametrize(
    "settings", [{"playbook": FREE}, {"playbook": FREE | {"max_examples": 0}, "n_iterations": 1}]
)
def test_no_row_is_sent_when_nothing_is_to_be_learned_or_examples_are_off(settings):
    sent = []
    run(lambda body: sent.extend(shown(body)) or "none", **settings)
    assert sent == []


@pytest.mark.parametrize("calls", [42, 70, 90])
def test_any_budget_leaves_enough_for_the_final_test(calls):
    result = run(copier, budget={"max_calls": calls})
    assert (result.status, result.final.n, result.usage.calls <= calls) == ("completed", 20, True)
    assert result.final.reward == (calls > 42)


def test_examples_whose_final_test_cannot_be_paid_for_are_not_kept():
    tokens = run(copier, playbook=FREE, output_dir="plain").usage.tokens
    result = run(copier, budget={"max_tokens": 9 * tokens})
    assert (result.status, result.final.n, result.usage.tokens <= 9 * tokens) == ("completed", 20, True)


@pytest.mark.parametrize("stop_at", [25, 40])
def test_a_run_that_is_cut_off_while_choosing_ends_the_same(stop_at):
    whole, calls = run(copier, budget={"max_calls": 200}, output_dir="whole"), itertools.count()

    def failing(body):
        if next(calls) >= stop_at:
            raise RunFailed("no credit")
        return copier(body)

    assert run(failing, budget={"max_calls": 200}).status == "failed"
    assert run(copier, budget={"max_calls": 200}, resume=True).final == whole.final
    assert (load("run"), len(trials())) == (load("whole"), len(trials("whole")))


@pytest.mark.parametrize("folder", ["run", None])
def test_a_run_stored_with_the_earlier_default_resumes_without_examples(folder):
    first = run(copier, playbook=FREE | {"nearest_examples": 0}, output_dir=folder)
    again = run(copier, playbook=FREE, n_iterations=1, output_dir=folder, resume=True)
    assert (again.run_dir, again.nearest_examples) == (first.run_dir, 0)
    assert "nearest_examples: 0" in Path(first.run_dir, "config.yaml").read_text()


def test_every_turn_of_a_conversation_gets_the_same_examples():
    run(copier)
    chat = [{"role": "user", "content": "My parcel"}]
    later = [*chat, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "password " * 9}]
    assert load("run").apply(later)[:9] == load("run").apply(chat)


@pytest.mark.parametrize("value", [True, -1, 2.0, "many"])
def test_other_values_are_refused(value):
    with pytest.raises((ConfigError, ValueError), match="must be auto, or a whole number"):
        run(copier, playbook={"nearest_examples": value})
