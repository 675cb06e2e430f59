"""`clawloop init dataset --from`."""

import csv
import json
import random
from pathlib import Path

import pytest
import yaml

from clawloop.envs.dataset.starter import DataToSurvey, starter_for
from clawloop.launch.validation import load_config
from tests.cli.conftest import cli  # noqa: F401
from tests.commands import REPO

COLOURS = ["red", "green", "blue", "grey"]
SHADES = ["light_red", "dark_red"]


@pytest.fixture
def init(cli):  # noqa: F811
    def init(source, *options):
        cli("init", "dataset", "--from", str(source), *options)
        cli("run", "dataset.yaml", "--dry-run", "n_iterations=1", "episodes_per_iter=2")
        return load_config("dataset.yaml")

    return init


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            lambda n: {"id": n, "mail": f"Mail number {n}", "team": COLOURS[n % 2]},
            {"input_key": "mail", "answer_key": "team", "grader": "label", "labels": ["green", "red"]},
        ),
        (
            lambda n: {"text": f"Q{n}", "label": {0: "Light red.", 1: "dark-red"}.get(n, SHADES[n % 2])},
            {"labels": ["dark_red", "light_red"]},
        ),
        (lambda n: [f"Text {n}", COLOURS[n % 2]], {"input_key": "0", "answer_key": "1"}),
        (lambda n: [f"Text {n}", COLOURS[n % 2]] if n else ["text", "label"], {"input_key": "text"}),
        (
            lambda n: {"question": f"Q{n}", "answer": f"So…\n#### 1,00{n % 10}"},
            {"grader": "number", "answer_after": "####"},
        ),
        (
            lambda n: {"question": f"Q{n}", "choices": [0, 1, 2, 5], "answer": n % 4},
            {"options_key": ["choices"], "first_index": 0},
        ),
        (
            lambda n: {"question": f"Q{n}", "options": COLOURS, "answer": n % 4 + 1},
            {"grader": "choice", "first_index": 1},
        ),
        (
            lambda n: {
                "question": f"Q{n}",
                **dict(zip("ABCD", COLOURS, strict=True)),
                "answer": "ABCD"[n % 4],
            },
            {"options_key": list("ABCD"), "first_index": None},
        ),
        (lambda n: {"input": f"Q{n}\n(A) x\n(B) y", "target": "(B)"}, {"grader": "choice"}),
        (lambda n: {"text": f"T{n}", "answer": {"time": n} if n % 2 else {}}, {"grader": "fields"}),
        (
            lambda n: {"userInput": {"text": f"T{n}"}} | ({"labels": [{"slot": "a"}]} if n % 2 else {}),
            {"input_key": "userInput.text", "defaults": {"labels": []}, "grader": "json"},
        ),
        (
            lambda n: {"context": f"C{n}", "question": "Q", "answers": {"text": ["a"], "start": [1]}},
            {"input_template": "context: {context}\n\nquestion: {question}", "answer_key": "answers.text"},
        ),
        (
            lambda n: {
                "question": f"Q{n}",
                "answer": f"word{n}" if n else None,
                "split": ["train", "test"][n % 4 == 3],
            },
            {"skip_empty": True, "split_key": "split", "grader": "contains"},
        ),
        (
            lambda n: {
                "messages": [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A"}]
            },
            {"input_key": "messages", "grader": "contains", "rubric": None},
        ),
        (
            lambda n: {"image": f"http://127.0.0.1:9/{n}.png", "label": n % 2},
            {"image_key": ["image"], "grader": "label"},
        ),
        (lambda n: {"prompt": f"Write poem {n}"}, {"grader": "judge"}),
    ],
)
def test_the_config_fits_the_data_and_runs(init, row, expected):
    Path("rows.jsonl").write_text("\n".join(json.dumps(row(n)) for n in range(16)))
    settings = init("rows.jsonl").env_config
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["a\tb", "c\x85d\u2028e"]])
def test_text_from_the_file_stays_text(init, more):
    labels = sorted(["${oc.env:HOME}", "\\${x}", "no", "1e3", "null", "a: b # c", "- d", "???", "010", *more])
    with Path("${a} b.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [[f"Line {n}\nseed: 5 ${{y}}", labels[n % len(labels)]] for n in range(24)]
        csv.writer(file).writerows(
            [["Exported", "today"], [], ["no", "on: ${z}", "#"], *([*r, "x"] for r in rows)]
        )
    config = init("${a} b.csv")
    assert (config.env_config["input_key"], config.env_config["answer_key"]) == ("no", "on: ${z}")
    assert config.env_config["labels"] == labels
    assert all(f"- {label}" in config.system_prompt for label in labels)


@pytest.mark.slow
def test_a_test_file_beside_train_is_used_and_the_encoding_kept(init):
    for name in ("train", "test"):
        rows = "".join(f"{name} {n};{'да' if n % 2 else 'нет'}\n" for n in range(12))
        Path(f"{name}.csv").write_bytes(f"text;label\n{rows}".encode("cp1251"))
    settings = init("train.csv", "--encoding", "cp1251").env_config
    assert (Path(settings["test_path"]).name, settings["labels"]) == ("test.csv", ["да", "нет"])


def test_nothing_is_written_for_data_that_cannot_be_read(cli):  # noqa: F811
    assert "no such file" in cli("init", "dataset", "--from", "gone.csv", code=2).err
    assert "init dataset" in cli("init", "math", "--from", "gone.csv", code=2).err
    assert list(Path().iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "grader"), [("banking77", "label"), ("restaurants8k", "fields"), ("gsm8k", "number")]
)
def test_published_datasets(init, name, grader):
    if not (folder := REPO.parent / "shared/data" / name).is_dir():
        pytest.skip(f"{name} is outside data, and is not in ../shared/data")
    assert init(folder).env_config["grader"] == grader


def test_a_column_is_sent_if_it_says_something_of_the_answer_and_does_not_give_it_away():
    dice, rows = random.Random(0), []
    for n in range(400):
        team = dice.randrange(4)
        rows.append(
            {
                "text": f"Mail {n}",
                "channel": team % 2 if dice.random() < 0.7 else dice.randrange(2),
                "amount": round(dice.gauss(team, 1.5), 2),
                "weekday": dice.randrange(7),
                "handler": f"person{team}",
                "floor": team // 2,
                "status": team % 2 if dice.random() < 0.7 else dice.randrange(2),
                "label": COLOURS[team],
            }
        )
    Path("rows.json").write_text(json.dumps(rows))
    settings = yaml.safe_load(starter_for(DataToSurvey("rows.json"), Path()).config)["env_config"]
    assert settings["input_template"] == "channel: {channel}\namount: {amount}\n{text}"
