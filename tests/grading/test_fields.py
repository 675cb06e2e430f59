import json

import pytest

from clawloop.core.task import Task
from clawloop.grading.fields import FieldsGrader
from tests.commands import REPO, read_lines

BOOKING = {"name": "Leda", "people": "2"}
RIGHT = json.dumps(BOOKING)


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        (BOOKING, RIGHT, 1),
        (BOOKING, '{"people": 2.0, "name": " LEDA. "}', 1),
        (BOOKING, f"Here you go:\n```json\n{RIGHT}\n```\nWith no slots I would return {{}}.", 1),
        (BOOKING, f'The form is {{"name": ..., "people": ...}}, so: {RIGHT}', 1),
        (BOOKING, f'Using the form {{"name": "", "people": ""}}:\n{RIGHT}', 1),
        (BOOKING, f'<think>{{"name": "Ann"}}</think>{RIGHT}', 1),
        (BOOKING, f'{{"name": "Ann"}}\nWait, that is wrong: {RIGHT}', 1),
        (BOOKING, f"{RIGHT}\n{RIGHT}", 1),
        (BOOKING, f"[{RIGHT}]", 1),
        (BOOKING, '{"name": "Leda", "people": 2, "date": null, "time": "", "tags": [], "note": "N/A"}', 1),
        (BOOKING, '{"name": "Leda", "people": 3}', 1 / 2),
        (BOOKING, '{"name": "Leda", "people": null}', 1 / 2),
        (BOOKING, '{"name": "Leda", "people": 2, "time": "7pm"}', 2 / 3),
        (BOOKING, '{"Name": "Leda", "people": 2}', 1 / 3),
        (BOOKING, f'{{"name": "Ann"}} or {RIGHT}', 0),
        (BOOKING, f'{{"name": "Ann"}}\n{RIGHT}', 0),
        (BOOKING, "{}", 0),
        (BOOKING, RIGHT[:-1], 0),
        (BOOKING, f'{{"all": [{RIGHT}, ', 0),
        (BOOKING, str(BOOKING), 0),
        (BOOKING, "Leda, 2", 0),
        pytest.param(BOOKING, '{"a":' * 5000 + "1" + "}" * 5000, 0, id="deep"),
        (RIGHT, RIGHT, 1),
        (str(BOOKING | {"date": None}), RIGHT, 1),
        ({}, "{}", 1),
        ("{}", 'No slots: {"name": null}', 1),
        ("", "```json\n{}\n```", 1),
        ({}, '{"name": "Leda"}', 0),
        ({}, "", 0),
        ({}, '{"a": {}, oops}', 0),
        ({"a": None}, "{}", 1),
        ({"a": 0, "b": False}, "{}", 0),
        ({"a": True}, '{"a": "true"}', 1),
        ({"a": True}, '{"a": 1}', 0),
        ({"a": "007"}, '{"a": 7}', 0),
        ({"version": "3.10"}, '{"version": "3.1"}', 0),
        ({"version": "3.10"}, '{"version": 3.1}', 0),
        ({"section": "3.1"}, '{"section": "3.10"}', 0),
        ({"on": ["3.10"]}, '{"on": ["3.1"]}', 0),
        ({"total": "12.50"}, '{"total": 12.5}', 1),
        ({"at": "2026-03-01T10:00:00Z"}, '{"at": "2026-03-01T10:00:00+00:00"}', 1),
        ({"at": "2026-03-01T10:00:00Z"}, '{"at": "2026-03-01 12:00:00.000+02:00"}', 1),
        ({"at": "2026-03-01T10:00:00Z"}, '{"at": "2026-03-01T10:00:00+02:00"}', 0),
        ({"at": "2026-03-01T10:00:00Z"}, '{"at": "2026-03-01T10:00:00"}', 0),
        ({"at": "19:30"}, '{"at": "19:30:00"}', 1),
        ({"a": 1200.5}, '{"a": "1,200.50"}', 1),
        ({"a": 10**30}, json.dumps({"a": 10**30 + 1}), 0),
        ({"a": "}{"}, '{"a": "}{"}', 1),
        ({"a": "東京"}, r'{"a": "\u6771\u4eac"}', 1),
        ({"to": {"city": "Oslo", "zip": "0150"}}, '{"to": {"city": "oslo", "zip": "150"}}', 1 / 2),
        ({"tags": ["a", "b"]}, '{"tags": ["B", "a"]}', 1),
        ({"tags": ["a", "b"]}, '{"tags": ["a", "b", "c"]}', 0),
        ({"at": [1, 2]}, '{"at": [2, 1]}', 0),
        ({"items": [{"n": 1}, {"n": 2}]}, '{"items": [{"n": "2"}, {"n": 1, "x": null}]}', 1),
    ],
)
def test_each_field_earns_its_share(grade, answer, reply, reward):
    assert grade("fields", answer, reply).reward == reward


def test_feedback_and_metrics_name_the_fields(grade):
    outcome = grade(
        "fields", BOOKING | {"at": {"time": "7pm"}}, '{"name": "Leda", "people": 3, "date": "today"}'
    )
    assert outcome.feedback.startswith('Wrong: people is 3, not "2". Missing: at.time. Extra: date. Expected')
    assert outcome.metrics == {
        "all_fields_right": 0,
        "field_scores": {"name": 1, "people": 0, "at.time": 0, "date": 0},
    }


@pytest.mark.parametrize("answer", ["Leda", "[1]", 3, '{"a": ', "{1, 2}", "{'a': b'x'}", [{"a": 1}]])
def test_an_answer_must_be_an_object(answer):
    with pytest.raises(ValueError, match="not a JSON object"):
        FieldsGrader().check_answer(answer)


def test_restaurant_bookings():
    if not (file := REPO.parent / "shared/data/restaurants8k/slots.jsonl").exists():
        pytest.skip("Restaurants-8k is not in ../shared/data")
    blank = dict.fromkeys(["date", "time", "people", "first_name", "last_name"])
    for answer in (row["answer"] for row in read_lines(file)[:500]):
        task = Task("t", "", json.dumps(answer))
        replies = [answer, blank | answer, answer | {"table": "window"}, {}]
        rewards = [FieldsGrader().score(task, json.dumps(reply), False).reward for reply in replies]
        assert rewards == [1, 1, len(answer) / (len(answer) + 1), not answer]
