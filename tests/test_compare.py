"""`eval --output` and `compare`, against a model that solves the tasks that its prompt names."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from clawloop import TrainConfig, compare, evaluate, train
from clawloop.core.errors import EpisodeError
from clawloop.measure.intervals import paired_interval
from clawloop.runs.directory import RunDir
from tests.commands import clawloop, write_config
from tests.report.runs import Page
from tests.world import World, scripted, train_in, world_config

MARKUP = "<script>alert(1)</script>"


def quiet(event):
    pass


def respond(body):
    """A prompt like `from 5 to 30 breaks 38` solves tasks 5 to 29, and errors from task 38 on."""
    prompt, number = (
        body["messages"][0]["content"],
        int(re.search(r"\d+", body["messages"][-1]["content"])[0]),
    )
    first, last, *breaks = map(int, re.findall(r"\d+", prompt))
    if breaks and number >= breaks[0]:
        raise EpisodeError("too long")
    return "yes" if first <= number < last else "no"


def write_rows(name="rows.jsonl", numbers=range(40), answer="yes"):
    rows = [{"question": f"Task {n} {MARKUP}", "answer": answer} for n in numbers]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def settings(prompt="from 0 to 30", task=(), **others):
    client = {"model": "m", "api_base": "http://127.0.0.1:9/v1", "input_price": 1, "output_price": 1}
    return {
        "env_type": "dataset",
        "env_config": {"path": "rows.jsonl", "grader": "exact"},
        "system_prompt": prompt,
        "llm_clients": {"task": client | dict(task)},
    } | others


def config(*args, **others):
    return TrainConfig(**settings(*args, **others))


@pytest.fixture
def calls():
    write_rows()
    seen = []
    with scripted(lambda body: seen.append(body) or respond(body)):
        yield seen


def on_all(a, b, **options):
    return compare(config(a), config(b), split="all", on_event=quiet, **options)


def save(agent, split="all", folder="saved"):
    return evaluate(agent, split=split, output=folder, on_event=quiet)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_the_gain_is_paired_and_the_flips_are_named(calls):
    result = on_all("from 0 to 20", "from 2 to 35", page="page.html")
    assert (result.a.reward, result.b.reward, result.verdict) == (0.5, 0.825, "better")
    expected = paired_interval([[-1]] * 2 + [[1]] * 15 + [[0]] * 23)
    assert result.gain.model_dump() == pytest.approx(expected._asdict())
    assert [flip.b for flip in result.flipped] == [0] * 2 + [1] * 15
    assert {flip.input for flip in result.flipped[:2]} == {f"Task {n} {MARKUP}" for n in (0, 1)}
    assert (result.a.usage.calls, result.usage.calls, len(calls)) == (40, 80, 80)
    assert result.a.usage.usd == pytest.approx(result.a.usage.tokens / 1e6)
    page = Page("page.html")
    assert "B is better than A" in page["verdict"]
    assert MARKUP in page["tasks"]
    assert MARKUP not in Path("page.html").read_text(encoding="utf-8")


def test_configs_with_other_seeds_play_the_same_tasks_also_inside_an_event_loop(calls):
    async def notebook():
        return compare(config(seed=1), config(seed=2), on_event=quiet)

    result = asyncio.run(notebook())
    asked = [body["messages"][-1]["content"] for body in calls]
    assert set(asked[:10]) == set(asked[10:])
    assert (result.a.n, result.gain.mean, result.notes) == (10, 0, [])


@pytest.mark.parametrize(
    ("b", "max_drop", "passed", "conclusive"),
    [
        ("from 0 to 10", 0.1, False, True),
        ("from 0 to 27", 0.05, False, False),
        ("from 0 to 28", 0.05, True, False),  # exactly at the limit
        ("from 0 to 30", 0.02, True, False),
        ("from 0 to 30", 0.1, True, True),
        ("from 0 to 40", 0, True, True),
    ],
)
def test_max_drop(calls, b, max_drop, passed, conclusive):
    result = on_all("from 0 to 30", b, max_drop=max_drop)
    assert (result.check.passed, result.check.conclusive) == (passed, conclusive)
    assert result.status == ("completed" if passed else "failed")


def test_the_tasks_said_to_be_needed_are_enough(calls):
    needed = on_all("from 0 to 30", "from 0 to 30", max_drop=0.02).check.tasks_needed
    assert paired_interval([[0]] * needed).low >= -0.02 > paired_interval([[0]] * (needed // 2)).low


@pytest.mark.slow
def test_a_side_cannot_win_or_pass_by_erroring(calls):
    result = on_all("from 10 to 40", "from 0 to 25 breaks 25", max_drop=0.05)
    assert (result.b.reward, result.b.n, result.b.errors, result.a.reward) == (1, 25, 15, 0.6)
    assert result.gain.low > 0
    assert (result.verdict, result.status, result.check.gain.mean) == ("unclear", "failed", -0.125)
    assert "Only B errored on 15 tasks" in result.notes[0]
    assert on_all("from 0 to 25 breaks 25", "from 10 to 40").verdict == "unclear"
    assert on_all("from 0 to 38 breaks 38", "from 0 to 38 breaks 38", max_drop=0.05).check.passed


def test_what_cannot_be_compared_is_refused_before_any_call(calls):
    write_rows("other.jsonl", range(100, 140))
    with pytest.raises(ValueError, match="no task in common"):
        compare(config(), config(env_config={"path": "other.jsonl"}))
    with pytest.raises(ValueError, match="the least that would do is 10"):
        compare(config(), config(budget={"max_calls": 9}))
    with pytest.raises(ValueError, match="0 or more"):
        compare(config(), config(), max_drop=float("nan"))
    with pytest.raises(ValueError, match=r"B: .*missing\.yaml"):
        compare(config(), "missing.yaml")
    assert calls == []


def test_a_spent_budget_gives_no_gain_and_fails_a_check(calls):
    poor = config(budget={"max_tokens": 50}, max_concurrency=1)
    result = compare(config(), poor, on_event=quiet)
    assert (result.status, result.gain) == ("budget_exhausted", None)
    assert result.usage.calls == len(calls) < 20
    assert compare(config(), poor, max_drop=1, on_event=quiet).status == "failed"


@pytest.mark.slow
def test_runs_are_compared_on_tasks_that_neither_learned_from():
    world = World(failure_rate=0, accuracy=1, repeatable=True)
    small = {"n_iterations": 1, "env_config": {"tasks": 80}}
    Path("rules.txt").write_text("Follow rule 1.\nFollow rule 2.")
    for name, seed in (("one", 1), ("two", 2)):
        train_in(world.respond, output_dir=name, seed=seed, playbook={"start_from": "rules.txt"}, **small)
    before = contents(".")
    bare = TrainConfig(**world_config(seed=3, **small))
    with scripted(world.respond):
        learned = compare(bare, "one", on_event=quiet)
        both = compare("one", "two", on_event=quiet)
        flattered = compare(bare, "one", split="all", on_event=quiet)
        heir = TrainConfig(**world_config(playbook={"start_from": "one"}, **small))
        inherited = compare(bare, heir, on_event=quiet)
        with pytest.raises(ValueError, match="is inside B"):
            compare(bare, "one", page="one/page.html")
    assert contents(".") == before
    assert learned.b.reward == json.loads(Path("one/result.json").read_text())["final"]["reward"] > 0
    tests = [{task.id for task in RunDir(Path(name)).tasks("test")} for name in ("one", "two")]
    assert both.a.n == len(tests[0] & tests[1]) < 20
    assert "in another split" in both.notes[0]
    assert flattered.notes == ["B has learned from 60 of these tasks, which flatters it."]
    assert inherited.notes == [f"Left out {20 - inherited.a.n} tasks that B has learned from."]


def test_a_saved_evaluation_is_not_paid_for_again(calls):
    first = save(config(task={"api_key": "sk-secret"}))
    again = save(config(max_concurrency=2, budget={"max_calls": 1}, task={"api_key": "sk-secret2"}))
    assert (again.reward, again.reused, again.usage.calls, len(calls)) == (first.reward, 40, 0, 40)
    before = contents("saved")
    assert not any(b"sk-secret" in content for content in before.values())

    write_rows(numbers=range(5, 60))
    result = compare("saved", config("from 0 to 40"), on_event=quiet)
    assert (result.a.usage.calls, result.usage.calls, len(calls)) == (35, 35, 75)
    assert result.notes == ["Left out 5 tasks that only one side has."]
    assert contents("saved") == before


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "from 0 to 31"},
        {"task": {"model": "other"}},
        {"task": {"api_base": "http://127.0.0.1:10/v1"}},
        {"task": {"temperature": 0.5}},
        {"task": {"extra_body": {"top_p": 0.5}}},
        {"env_config": {"path": "rows.jsonl", "grader": "contains"}},
        {"seed": 1},
    ],
)
def test_a_changed_setting_reuses_nothing_and_loses_nothing(calls, change):
    save(config())
    assert save(config(**change)).usage.calls == 40
    assert save(config()).usage.calls == 0


def test_only_changed_tasks_and_errors_are_played_again(calls):
    rows = Path("rows.jsonl").read_text()
    assert save(config("from 0 to 30 breaks 37")).errors == 3
    Path("rows.jsonl").write_text(rows.replace('"yes"', '"no"', 2))
    again = save(config("from 0 to 30 breaks 37"))
    assert (again.usage.calls, again.errors, again.reward) == (5, 3, 28 / 37)
    assert compare("saved", "saved").a.errors == 3


def test_an_edited_grader_reuses_nothing(calls):
    Path("edited_grader.py").write_text("def grade(task, reply):\n    return 1.0\n")
    agent = write_config(settings(env_config={"path": "rows.jsonl", "grader": "edited_grader:grade"}))
    save(agent)
    Path("edited_grader.py").write_text("def grade(task, reply):\n    return 1.0 / 2\n")
    assert save(agent).reused == 0


def test_a_function_grader_and_rows_from_python_are_told_apart(calls):
    def agent(reward):
        rows = [{"question": f"Task {n}", "answer": "yes"} for n in range(4)]
        return config(env_config={"rows": rows, "grader": lambda task, reply: reward})

    results = [save(agent(reward)) for reward in (1.0, 1.0, 0.5)]
    assert [(each.reward, each.reused) for each in results] == [(1, 0), (1, 4), (0.5, 0)]


def test_an_evaluation_that_was_cut_off_goes_on(calls):
    assert save(config(budget={"max_tokens": 100}, max_concurrency=1)).status == "budget_exhausted"
    Path("saved/result.json").unlink()
    with Path("saved/episodes.jsonl").open("a") as file:
        file.write('{"task_id": "torn by a kill')
    with pytest.raises(ValueError, match="did not finish"):
        compare("saved", config())
    assert (save(config()).reward, len(calls)) == (0.75, 40)


def test_the_output_never_goes_among_other_files(calls):
    with pytest.raises(ValueError, match="holds other files"):
        save(config(), folder=".")


@pytest.mark.slow
def test_the_command_exits_1_on_a_drop_and_prints_json(model_server):
    write_rows()
    file = write_config(settings(task={"api_base": model_server(respond).url}))
    worse = "system_prompt=from 0 to 27"
    done = clawloop("compare", file, file, "--set-b", worse, "--split", "all", "--max-drop", "0.05", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["a"]["reward"], result["b"]["n"]) == (1, 0.75, 40)
    assert result["gain"]["mean"] == pytest.approx(-0.075)
    assert re.search(r"too few tasks to tell.*would take about \d", done.stderr)
    assert "1.00 to 0.00  Task 27" in done.stderr
    assert "Failed" in Page("comparison.html")["verdict"]


@pytest.mark.slow
def test_folds_and_nearest_examples(calls):
    folded = config(splits={"folds": 2}, playbook={"nearest_examples": 1}, n_iterations=0, output_dir="run")
    result = compare(folded, config(), on_event=quiet)
    assert result.a.n == 40
    assert "only a run has them" in result.notes[0]

    train(folded, on_event=quiet)
    with pytest.raises(ValueError, match=r"B holds no task out, since splits\.folds"):
        compare(folded, "run", on_event=quiet)
    with pytest.raises(ValueError, match=r"no test tasks, since splits\.folds"):
        evaluate("run", on_event=quiet)

    write_rows("new.jsonl", range(40, 50))
    new = {"env_config.path": "new.jsonl"}
    calls.clear()
    result = compare(
        "run", "run", overrides_a=new | {"playbook.nearest_examples": 0}, overrides_b=new, split="all"
    )
    assert result.b.n == 10
    assert [len(body["messages"]) for body in calls] == [2] * 10 + [4] * 10


def test_errors_never_help_a_reward_over_the_bar(calls):
    def check(prompt, bar):
        return evaluate(config(prompt), split="all", min_reward=bar, on_event=quiet)

    mostly_errors = check("from 0 to 40 breaks 24", 0.9)
    assert (mostly_errors.reward, mostly_errors.errors, mostly_errors.status) == (1, 16, "failed")
    assert "16 episodes errored, so the reward could be as low as 0.6," in mostly_errors.message
    assert check("from 0 to 40 breaks 38", 0.95).status == "completed"


@pytest.mark.parametrize("b", ["from 0 to 40 breaks 24", "from 0 to 24"])
def test_errors_of_the_baseline_hide_no_drop(calls, b):
    result = on_all("from 0 to 40 breaks 24", b, max_drop=0.05)
    assert (result.gain.mean, result.check.gain.mean, result.status) == (0, -0.4, "failed")
    assert "errored episodes against B" in result.message


@pytest.mark.parametrize(("numbers", "shared"), [(range(39, 79), "1 task"), (range(15), "15 tasks")])
def test_a_check_on_few_of_the_tasks_is_refused_before_any_call(calls, numbers, shared):
    write_rows("other.jsonl", numbers)
    b = config(env_config={"path": "other.jsonl", "grader": "exact"})
    with pytest.raises(ValueError, match=f"share {shared} to check.* at least 20 of them. Left out"):
        compare(config(), b, split="all", max_drop=0.05, on_event=quiet)
    assert calls == []


def test_one_budget_bounds_both_sides(calls):
    agent = config(budget={"max_calls": 79})
    with pytest.raises(ValueError, match="the least that would do is 80"):
        compare(agent, agent, split="all", on_event=quiet)
    agent = config(task={"max_tokens": 8}, budget={"max_tokens": 1500})
    result = compare(agent, agent, split="all", on_event=quiet)
    assert (result.status, result.message[:2]) == ("budget_exhausted", "B:")
    assert 1020 < result.usage.tokens <= 1500
