"""The shapes that real files have: what `init` makes of each, and what the agent is then sent."""

import csv
import json
from pathlib import Path

import pytest
import yaml

from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.starter import DataToSurvey, starter_for
from clawloop.envs.dataset.tasks import load_tasks
from tests.cli.conftest import cli  # noqa: F401
from tests.commands import write_config

TAGS = ["billing", "login", "refund"]
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(city, name="weather"):
    function = {"name": name, "arguments": json.dumps({"city": city})}
    return said("assistant", None, tool_calls=[{"id": "1", "type": "function", "function": function}])


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def write(row, name="rows.jsonl"):
    rows = [row(n) for n in range(12)]
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        if name.endswith(".jsonl"):
            file.write("\n".join(map(json.dumps, rows)))
        else:
            lines = [rows[0], *(each.values() for each in rows)] if isinstance(rows[0], dict) else rows
            csv.writer(file, delimiter="\t" if name.endswith(".tsv") else ",").writerows(lines)
    return name


def started(name):
    starter = starter_for(DataToSurvey(name), Path())
    settings = DatasetConfig(**yaml.safe_load(starter.config)["env_config"])
    return settings, list(load_tasks(settings, settings.make_grader({}))), starter.preview


ASKED = [said("user", "Q1")]
CALL = {"tool": "weather", "arguments": {"city": "C1"}}

# A row, and then of row 1: what is sent, the answer, and the grader.
SHAPES = {
    "sharegpt": (
        lambda n: {
            "conversations": shared(("human", f"Q{n}"), ("gpt", f"A{n}")),
            "system": "S",
            "category": "x",
        },
        ([said("system", "S"), *ASKED], "A1", "contains"),
    ),
    "alpaca": (
        lambda n: {"instruction": TAGS[n % 2], "output": f"A{n}"} | ({"input": f"Q{n}"} if n % 3 else {}),
        ("login\n\nQ1", "A1", "contains"),
    ),
    "chosen texts": (
        lambda n: {"prompt": f"Q{n}", "chosen": f"A{n}", "rejected": "No"},
        ("Q1", "A1", "contains"),
    ),
    "chosen chats": (
        lambda n: {
            key: [said("user", f"Q{n}"), said("assistant", f"{key} {n}")] for key in ("rejected", "chosen")
        },
        (ASKED, "chosen 1", "contains"),
    ),
    "chosen replies": (
        lambda n: {"prompt": [said("user", f"Q{n}")], "chosen": [said("assistant", f"A{n}")], "rejected": []},
        (ASKED, "A1", "contains"),
    ),
    "chosen turn": (
        lambda n: {"conversations": shared(("human", f"Q{n}")), "chosen": shared(("gpt", f"A{n}"))[0]},
        (ASKED, "A1", "contains"),
    ),
    "chosen transcripts": (
        lambda n: {key: f"\n\nHuman: Q{n}\n\nAssistant: {key} {n}" for key in ("chosen", "rejected")},
        (ASKED, "chosen 1", "contains"),
    ),
    "openai preferences": (
        lambda n: {
            "input": {"messages": [said("user", f"Q{n}")]},
            "preferred_output": [said("assistant", f"A{n}")],
            "non_preferred_output": [said("assistant", "No")],
        },
        (ASKED, "A1", "contains"),
    ),
    "tool call": (
        lambda n: {"messages": [said("user", f"Q{n}"), called(f"C{n}")], "tools": [TOOL]},
        (ASKED, CALL, "fields"),
    ),
    "sharegpt tool call": (
        lambda n: {
            "conversations": shared(
                ("human", f"Q{n}"),
                ("function_call", json.dumps({"name": "weather", "arguments": {"city": f"C{n}"}}))
                if n
                else ("gpt", "Hi"),
            ),
            "tools": json.dumps([TOOL]),
        },
        (ASKED, CALL, "contains"),
    ),
    "agieval": (
        lambda n: {"passage": None, "question": f"Q{n}", "options": ["(A)x", "(B)y"], "label": ["AB"[n % 2]]},
        ("Q1\n\nA. x\nB. y", "B", "choice"),
    ),
    "several right options": (
        lambda n: {"question": f"Q{n}", "options": ["x", "y"], "label": ["A", "B"][: 1 + n % 2]},
        ("Q1\n\nA. x\nB. y", ["A", "B"], "labels"),
    ),
    "fields": (
        lambda n: {
            "id": n,
            "text": f"Ann{n} at {n}pm",
            "name": f"Ann{n}" * (n % 2),
            "time": f"{n}pm" * (n < 3),
        },
        ("Ann1 at 1pm", {"name": "Ann1", "time": "1pm"}, "fields"),
    ),
    "tags": (
        lambda n: {"text": f"Q{n}", "tags": ", ".join(TAGS[n % 2 : n % 4 + 2 * (n == 1)])},
        ("Q1", "login, refund", "labels"),
    ),
    "a column for each tag": (
        lambda n: {"id": n, "comment_text": f"Question {n}", "toxic": n % 2, "threat": int(n % 3 == 0)},
        ("Question 1", ["toxic"], "labels"),
    ),
    "postcodes": (
        lambda n: {"address": f"Street {n}", "answer": f"{n * 2100:05}"},
        ("Street 1", "02100", "contains"),
    ),
}


@pytest.mark.parametrize("name", ["rows.jsonl", pytest.param("rows.csv", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_row_is_a_task_whose_answer_is_hidden(shape, name):
    row, expected = SHAPES[shape]
    settings, tasks, preview = started(
        write(lambda n: dict.fromkeys(row(1), "") | row(n) if "csv" in name else row(n), name)
    )
    assert (tasks[1].input, tasks[1].answer, settings.grader) == expected
    assert len(tasks) == 12
    assert "12 read: 12 tasks, and none left out" in preview


@pytest.mark.parametrize(
    "row",
    [
        lambda n: [TAGS[n % 2], f"Text {n} of a message"],
        lambda n: [n % 2, f"Text {n} of a message"],
        lambda n: [TAGS[n % 2], f"Hello, this is text {n}, thanks"],
        lambda n: [TAGS[n % 2] if n else "rare", f"This is text {n} of a message"],
        lambda n: [n * 7, f"What is {n} times seven?"],
    ],
)
def test_a_tsv_with_no_header_keeps_its_first_row(row):
    _, tasks, preview = started(write(row, "rows.tsv"))
    assert [[task.answer, task.input] for task in tasks] == [list(map(str, row(n))) for n in range(12)]
    assert "line 1 to line 12" in preview


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": f"Q{n}", "completion": f"A{n}", "label": n > 2},
        lambda n: {"messages": [said("user", f"Q{n}"), said("assistant", f"A{n}")], "kto_tag": n > 2},
        lambda n: {"question": f"Q{n}", "response": f"A{n}", "stars": 5 if n > 2 else 1},
    ],
)
def test_bad_answers_are_accounted_for(row):
    _, tasks, preview = started(write(row))
    assert [task.answer for task in tasks] == [f"A{n}" for n in range(3, 12)]
    assert "12 read: 9 tasks, and 3 left out" in preview
    assert "env_type: traces" in preview


def test_a_broken_chat_is_left_out_and_counted():
    _, tasks, preview = started(
        write(
            lambda n: {
                "conversations": shared(("human" if n else "who", f"Q{n}"), ("gpt", f"A{n}"))[: 1 + (n != 1)]
            }
        )
    )
    assert [task.answer for task in tasks] == [f"A{n}" for n in range(2, 12)]
    assert "12 read: 10 tasks, and 2 left out" in preview


def test_a_stray_cell_among_numbers_is_named():
    name = write(lambda n: {"question": f"Q{n}", "answer": "#N/A" if n == 3 else n})
    assert "line 4: the answer '#N/A' is not a number" in starter_for(DataToSurvey(name), Path()).preview


@pytest.mark.slow
def test_init_shows_its_reading_and_the_other(cli):  # noqa: F811
    write(
        lambda n: {"mail": f"Mail number {n}", "urgent": "ab"[n % 2], "team": TAGS[n % 2] * (n != 5)},
        "rows.csv",
    )
    printed = " ".join(cli("init", "dataset", "--from", "rows.csv").out.split())
    assert printed.startswith("Input mail Answer team Grader label: ")
    assert "12 read: 11 tasks, and 1 left out" in printed
    assert "1 left out with no usable input or answer, such as" in printed
    assert 'Or the answer is urgent, like "a": answer_key: urgent' in printed
    assert "- billing - login user: Mail number 1 Its answer, which is not sent: login" in printed


@pytest.mark.slow
def test_a_tool_call_is_graded_with_the_tools_offered(cli, model_server):  # noqa: F811
    replies = {"Q0": called("C0"), "Q1": called("Oslo"), "Q2": called("C2", "time")}
    server = model_server(lambda body: replies.get(body["messages"][-1]["content"], json.dumps(CALL)))
    settings = {"path": write(SHAPES["tool call"][0]), "input_key": "messages"}
    config = {"env_type": "dataset", "env_config": settings, "llm_clients": {"task": server.client("task")}}
    score = json.loads(cli("eval", write_config(config), "--split", "all", "--json").out)
    assert score["reward"] == (1 + 0.5) / 12
    assert server.bodies[0]["tools"] == [{"type": "function", "function": TOOL}]
