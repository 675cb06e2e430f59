import gzip
import json
from dataclasses import asdict

import pytest

from clawloop.agent.examples import answered_chat
from clawloop.config.llm import LLMClientConfig
from clawloop.config.train import TrainConfig
from clawloop.core.errors import ConfigError, MissingFile
from clawloop.core.task import Task
from clawloop.envs.dataset import build
from clawloop.envs.dataset.config import DatasetConfig
from clawloop.envs.dataset.tasks import load_tasks
from clawloop.envs.registry import ENV_BUILDERS, spec_of
from clawloop.grading.judge import BAD_ANSWER

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def built(**env_config):
    clients = {"task": LLMClientConfig(model="m")}
    return build(TrainConfig(env_type="dataset", env_config=env_config, llm_clients=clients), {})


@pytest.fixture
def write(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    return write


@pytest.fixture
def load(write):
    return lambda rows, **config: list(built(path=write(rows), **config)[1])


def test_ids_survive_reordering_and_moving_and_tell_twins_apart(write):
    rows = [{"question": f"Q{n % 3}", "answer": n % 2, "n": n} for n in range(9)]
    first, second = (
        {task.id: task for task in built(path=path)[1]}
        for path in (write(rows), write(rows[::-1], "b.jsonl"))
    )
    assert first == second
    assert len(first) == 9
    assert all(Task(**json.loads(json.dumps(asdict(task)))) == task for task in first.values())


def test_a_template_treats_rows_as_text(load):
    row = {"Subject": "{body} \\1 ${x}", "body": None, "n": 0, "answer": "secret"}
    [task] = load([row], input_template='{subject}|{body}|{n}|{{n}}|{"a": {"b": 1}}')
    assert task.input == '{body} \\1 ${x}||0|{n}|{"a": {"b": 1}}'


@pytest.mark.parametrize("encode", [list, json.dumps])
def test_a_chat_is_sent_without_its_last_reply(write, run, scripted, encode):
    path = write([{"messages": encode([*CHAT, {"role": "assistant", "content": "Hello"}])}])
    adapter, [task] = built(path=path, input_key="messages")
    agent = scripted("hello")
    assert run(adapter.run_episode(task, agent)).reward == 1
    assert agent.sent == [CHAT]


def chat_row(reply, **more):
    return {
        "messages": [{"role": "user", "content": f"Say {reply}"}, {"role": "assistant", "content": reply}],
        **more,
    }


@pytest.mark.parametrize(
    "rated",
    [{"rating": "down"}, {"Thumbs_Up": False}, {"metadata": {"score": -1}}, {"kto_tag": False}, {"stars": 1}],
)
def test_a_badly_rated_reply_is_left_out_or_shown_to_the_judge_as_bad(load, caplog, rated):
    rows = [chat_row("Bad", **rated), chat_row("Good")]
    assert [task.answer for task in load(rows, input_key="messages")] == ["Good"]
    assert "Left out 1 row whose" in caplog.text
    bad, _ = load(rows, input_key="messages", grader="judge")
    assert (bad.answer, bad.metadata[BAD_ANSWER], answered_chat(bad)) == (None, "Bad", None)
    assert len(load(rows, input_key="messages", rating_key=False)) == 2
    assert load([rows[0] | {"answer": "Hey"}], input_key="messages")[0].answer == "Hey"


@pytest.mark.parametrize("column", ["answer", "response"])
@pytest.mark.parametrize(("ratings", "kept"), [([1, 3, 4, 5], [4, 5]), ([0, 1], [1]), ([6, 7, 10], [7, 10])])
def test_a_rating_is_read_on_the_files_own_scale(load, column, ratings, kept):
    rows = [{"question": f"Q{n}", column: n if n in kept else "No idea", "rating": n} for n in ratings]
    tasks = load(
        [row | {"question": f"Q{n}"} for n, row in enumerate(rows)], answer_key=column, grader="number"
    )
    assert [task.answer for task in tasks] == kept


def test_a_reviews_stars_do_not_rate_its_label(load):
    rows = [
        {"question": f"R{n}", "answer": "good" if n % 2 else "bad", "stars": 1 + n % 2 * 4} for n in range(8)
    ]
    assert len(load(rows)) == 8
    assert len(load(rows, rating_key="stars")) == 4
    with pytest.raises(ConfigError, match="did you mean 'stars'"):
        load(rows, rating_key="star")


def test_a_correction_is_the_answer(load):
    assert load([chat_row("Hello", correction="Bye")], input_key="messages")[0].answer == "Bye"


def test_the_judge_sees_the_rejected_answer(write, run, scripted):
    settings = DatasetConfig(
        path=write([{"question": "Q", "answer": "Yes", "rejected": "No"}]), grader="judge"
    )
    grader = settings.make_grader({"judge": (judge := scripted("1"))})
    run(grader.grade(*load_tasks(settings, grader), "Maybe", False))
    case = json.loads(judge.sent[0][1]["content"])
    assert (case["reference_answer"], case["known_bad_answer"]) == ("Yes", "No")


def test_a_column_of_decimal_commas_is_read_as_one(write, run, scripted):
    adapter, tasks = built(path=write([{"question": a, "answer": a} for a in ("1,5", "70.000")]))
    assert [
        run(adapter.run_episode(t, scripted(r))).reward for t, r in zip(tasks, ("1.5", "70000"), strict=True)
    ] == [1, 1]


def test_splits_groups_and_categories(load, write):
    def row(name):
        return [{"question": name, "answer": "Yes", "user": 7}]

    files = {"val_path": write(row("v"), "v.jsonl"), "test_path": write(row("t"), "t.jsonl")}
    tasks = load(row("q"), group_by="user", stratify_by="answer", **files)
    assert [(task.input, task.split) for task in tasks] == [("q", None), ("v", "val"), ("t", "test")]
    assert {(task.group, task.category) for task in tasks} == {("7", "yes")}


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["a.csv", "b.json/c.csv", ".d.csv", ".ipynb_checkpoints/a-checkpoint.csv"], [None, None]),
        (["train.csv", "train/more.csv", "val.csv", "dev.csv", "other.csv"], [None, None, "val", "val"]),
    ],
)
def test_a_folder_gives_every_file_of_a_split_and_no_hidden_one(tmp_path, names, splits):
    for name in names:
        (file := tmp_path / ".data" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"question,answer\n{name},yes\n")
    tasks = built(path=tmp_path / ".data")[1]
    assert {task.input: task.split for task in tasks} == dict(zip(names, splits, strict=False))


def test_a_folder_gives_compressed_files_too_and_names_a_copy(tmp_path, write, caplog):
    write([{"question": "a", "answer": "A"}], "a.jsonl")
    for name in "ab":
        (tmp_path / f"{name}.jsonl.gz").write_bytes(
            gzip.compress(f'{{"question": "{name}", "answer": 1}}'.encode())
        )
    assert [task.input for task in built(path=tmp_path)[1]] == ["a", "b"]
    assert "a.jsonl.gz, as a copy of a.jsonl" in caplog.text


def test_contains_refuses_a_list_of_the_files_labels(write, run, scripted):
    rows = [{"question": str(n), "answer": label} for n, label in enumerate(["red", "blue"] * 2)]
    adapter, [task, *_] = built(path=write(rows), grader="contains")
    assert [run(adapter.run_episode(task, scripted(r))).reward for r in ("Red!", "red, blue")] == [1, 0]


def test_a_judge_with_a_rubric_needs_a_client_but_no_answer(load):
    config = {"grader": "judge", "rubric": "Be kind."}
    assert load([{"question": "Q"}], **config)[0].answer is None
    needs = spec_of(ENV_BUILDERS["dataset"]).needs(DatasetConfig(path="a.csv", **config))
    assert (needs.roles, needs.calls_per_episode) == (("judge",), 2)


@pytest.mark.parametrize(
    ("row", "config", "message"),
    [
        ({"questoin": "Q", "answer": "A"}, {}, "env_config.input_key; did you mean 'questoin'"),
        ({"question": "Q"}, {"grader": "judge"}, "no column 'answer'"),
        ({"question": "Q", "answer": " "}, {}, "'answer' is empty"),
        ({"question": "Q", "answer": []}, {"grader": "exact"}, "answer is empty"),
        ({"question": "Q", "answer": "1, 5"}, {"grader": "number"}, "'1, 5' is not a number"),
        ({"question": "Q", "answer": "("}, {"grader": "regex"}, "not a regular expression"),
        ({"question": "Q", "answer": "{'a'}"}, {"grader": "json"}, "is not JSON"),
        ({"question": [{"role": "human"}], "answer": "A"}, {}, "must be chat messages"),
        ({"question": "Q", "a": "A"}, {"answer_key": ["a", "b"]}, "no column 'b'"),
        ({"question": {"a": "A"}}, {"answer_key": "question.a"}, "holds the answer"),
        ({"user": {"text": "Q"}, "answer": "A"}, {"input_key": "user.txet"}, "did you mean 'user.text'"),
        ({"question": "Q", "answer": 1, "o": ["x", "y"]}, {"options_key": "o"}, "first_index"),
        ({"question": "Q", "answer": "C", "o": ["x", "y"]}, {"options_key": "o"}, "none of the 2 options"),
        ({"question": "Q", "answer": "A", "o": "['x' 'y']"}, {"options_key": "o"}, "2 to 26 options"),
        ({"question": "Q", "answer": "A", "i": "gone.png"}, {"image_key": "i"}, "gone.png: no such file"),
        ({"question": "Q", "answer": "A", "i": "rows.jsonl"}, {"image_key": "i"}, "is no image"),
        ({"question": "Q", "answer": "A", "s": "later"}, {"split_key": "s"}, "write train, val or test"),
        ({"question": "Q", "answer": "A"}, {"group_by": "user"}, "env_config.group_by"),
    ],
)
def test_a_bad_row_is_named(load, row, config, message):
    with pytest.raises(ConfigError, match=rf"rows\.jsonl, line 1: .*{message}"):
        load([row], **config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"input_template": "{{question}}"}, "names no column"),
        ({"input_template": "{a}", "input_key": "b"}, "keep one"),
        ({"input_template": "{a} {Answer}"}, "holds the answer column"),
        ({"rows": [{"question": "Q"}]}, "one source of rows"),
        ({"hf_subset": "main"}, "only used with hf_dataset"),
        ({"encoding": "rot13"}, "unknown encoding"),
    ],
)
def test_bad_config(config, message):
    with pytest.raises(ValueError, match=message):
        built(path="a.csv", **config)


def test_no_file_is_read_until_a_task_is_needed(tmp_path):
    _, tasks = built(path=tmp_path / "gone.csv", grader="exact")
    with pytest.raises(MissingFile):
        next(tasks)


def test_splits_under_keys_and_columns_by_position(write, caplog):
    document = {name: [[f"{name} text", "label"]] for name in ("train", "validation", "test", "oos_test")}
    path = write([document], "all.json")
    for keys in ({}, {"input_key": 0, "answer_key": 1}):
        assert [(task.input, task.answer, task.split) for task in built(path=path, **keys)[1]] == [
            ("train text", "label", None),
            ("validation text", "label", "val"),
            ("test text", "label", "test"),
        ]
    assert "left out oos_test" in caplog.text


def test_a_table_without_a_header_is_read_by_position(tmp_path):
    (path := tmp_path / "rows.tsv").write_text("0\tbad, really\n1\tgood\n")
    tasks = built(path=path, input_key=1, answer_key=0)[1]
    assert [(task.input, task.answer) for task in tasks] == [("bad, really", "0"), ("good", "1")]


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_nested_fields(load, encode):
    row = {
        "userInput": encode({"text": "Q"}),
        "labels": [{"slot": "date"}],
        "a.b": "own",
        "a": {"b": "inner"},
    }
    [task] = load([row], input_template="{userInput.text} {a.b}", answer_key="labels[0].slot")
    assert (task.input, task.answer) == ("Q own", "date")


def test_absent_may_mean_empty_or_be_skipped(load, caplog):
    rows = [{"question": "Q1"}, {"question": "Q2", "labels": ["x"]}]
    config = {"answer_key": "labels", "grader": "json"}
    with pytest.raises(ConfigError, match=r"line 1: no column 'labels'.*env_config\.defaults"):
        load(rows, **config)
    assert [task.answer for task in load(rows, defaults={"labels": []}, **config)] == [[], ["x"]]
    assert [task.input for task in load(rows, skip_empty=True, **config)] == ["Q2"]
    assert "Left out 1 row" in caplog.text


@pytest.mark.parametrize("config", [{"defaults": {"lables": "x"}}, {"skip_empty": True}])
def test_a_misspelt_column_is_not_taken_for_an_empty_one(load, config):
    with pytest.raises(ConfigError, match="column 'lables'"):
        load([{"question": "Q", "labels": "x"}], answer_key="lables", **config)


@pytest.mark.parametrize(
    ("cells", "config"),
    [
        ({"o": ["red", "blue"], "answer": "(b)"}, {}),
        ({"o": ["A) red", "B) blue"], "answer": "Blue"}, {}),
        ({"o": "['red', 'blue']", "answer": "1"}, {"first_index": 0}),
        ({"o": {"text": ["red", "blue"], "label": ["1", "2"]}, "answer": "2"}, {}),
        ({"o": [{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}], "answer": "B"}, {}),
        ({"A": "red", "B": "blue", "C": "", "answer": 2}, {"options_key": list("ABC"), "first_index": 1}),
    ],
)
def test_options_are_lettered(load, cells, config):
    [task] = load([{"question": "Q"} | cells], **{"options_key": "o"} | config)
    assert (task.input, task.answer) == ("Q\n\nA. red\nB. blue", "B")


def test_a_column_may_name_the_split_and_a_marker_the_answer(load):
    rows = [{"question": name, "answer": "2 + 2\n#### 4", "set": name} for name in ("Train", "dev", "test")]
    tasks = load(rows, split_key="set", answer_after="####")
    assert [(task.answer, task.split) for task in tasks] == [("4", None), ("4", "val"), ("4", "test")]


@pytest.mark.parametrize(("grader", "reply"), [("number", "2 + 2 = 4.\nAnswer: 4"), ("exact", None)])
def test_an_example_keeps_its_worked_solution_if_the_grader_reads_past_it(load, grader, reply):
    [task] = load(
        [{"question": "Q", "answer": "2 + 2 = <<2+2=4>>4.\n#### 4"}], answer_after="####", grader=grader
    )
    assert (task.answer, task.reply) == ("4", reply)
    assert "clawloop.working" not in task.metadata


def test_running_out_of_memory_names_the_file(load, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("clawloop.data.sources.digest", exhausted)
    with pytest.raises(ConfigError, match=r"rows\.jsonl: the rows do not fit in memory; use a sample"):
        load([{"question": "Q", "answer": "A"}])
