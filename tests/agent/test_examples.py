import json
from pathlib import Path

import pytest

from clawloop import ENV_BUILDERS, Task, TrainConfig
from clawloop.agent.examples import example_of
from tests.world import world_config

HI = {"role": "user", "content": "Hi"}


def built(env_type, **settings):
    adapter, tasks = ENV_BUILDERS[env_type](TrainConfig(**world_config(env_config=settings)), {"judge": None})
    return adapter, next(iter(tasks))


def row(question, answer, **settings):
    Path("rows.jsonl").write_text(json.dumps({"question": question, "answer": answer}))
    return built("dataset", path="rows.jsonl", **settings)


@pytest.mark.parametrize(
    ("answer", "settings", "reply"),
    [
        ("billing", {}, "billing"),
        (["Oslo", "Christiania"], {"grader": "contains"}, "Oslo"),
        ("{'city': 'Oslo'}", {"grader": "fields"}, '{"city": "Oslo"}'),
        ("(B)", {"grader": "choice"}, "(B)"),
        (12, {"grader": "number"}, "12"),
        ([1, {"é": True}], {"grader": "json"}, '[1, {"é": true}]'),
        ("b", {"grader": "regex", "pattern": r"(?i)Answer:\s*\[(\w+)\]$"}, "Answer: [b]"),
    ],
)
def test_an_example_is_asked_as_the_task_is_and_graded_right(run, scripted, answer, settings, reply):
    adapter, task = row([{"role": "system", "content": "Be kind."}, HI], answer, **settings)
    assert example_of(task) == [HI, {"role": "assistant", "content": reply}]
    assert run(adapter.run_episode(task, scripted(reply))).reward == 1


@pytest.mark.parametrize("difficulty", ["sums", "equations"])
def test_a_maths_answer_is_worked_out_or_else_boxed(run, scripted, difficulty):
    adapter, task = built("math", difficulty=difficulty)
    question, reply = (message["content"] for message in example_of(task))
    worked, boxed = f"{task.input[len('What is ') : -1]} = {task.answer}", rf"\boxed{{{task.answer}}}"
    assert (question, reply) == (task.input, worked if difficulty == "sums" else boxed)
    assert run(adapter.run_episode(task, scripted(reply))).reward == 1


def test_there_is_none_where_the_answer_is_not_the_reply():
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    tasks = [
        row("Hi", "yes|no", grader="regex")[1],
        row("Hi", None, grader="judge", rubric="Is kind.")[1],
        Task("t", image, "a cat"),
        Task("t", {"instruction": "Hi"}, "done"),
        Task("t", "Hi", {"state": 1}),
        Task("t", "Hi", "done", reply=""),
    ]
    assert [example_of(task) for task in tasks] == [None] * len(tasks)
