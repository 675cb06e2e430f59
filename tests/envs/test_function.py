"""`optimize` and `check`: a two-stage function, against a model that a wrong line of its prompt misleads."""

import asyncio
import datetime
import json
import threading
from itertools import count
from pathlib import Path
from unittest import mock
from urllib.request import Request, urlopen

import pytest

import clawloop
from clawloop import Outcome
from clawloop.core.errors import EpisodeError
from clawloop.launch.in_memory import checksums_in_memory
from clawloop.llm import factory
from clawloop.llm.protocol import Reply
from clawloop.runs.directory import RunDir
from clawloop.runs.export.diff import as_diff
from tests.commands import read_lines
from tests.world import scripted

WRONG, RIGHT = "Refunds always go to billing.", "Refunds go to returns."
SORTER = f"You sort support tickets into billing or returns.\n{WRONG}\nAnswer with one word."
WRITER = "You write for the help desk. In one sentence, say which team has the ticket."
ROWS = [
    {"ticket": f"{text} for order {n}.", "team": team, "email": f"private-{n}"}
    for n in range(16)
    for text, team in (("I want a refund", "returns"), ("I was charged twice", "billing"))
]
CLIENTS = {"task": {"model": "m", "api_base": "http://127.0.0.1:9/v1"}}


def respond(body):
    prompt, text = (body["messages"][n]["content"] for n in (0, -1))
    if "editing its playbook" in prompt:
        return json.dumps({"edits": [{"op": "replace", "old": WRONG, "new": RIGHT}] * ("'returns'}" in text)})
    if prompt.startswith("You write"):
        return f"Our {text} team has it."
    return "returns" if "refund" in text and WRONG not in prompt else "billing"


def post(llm, path, **body):
    request = Request(llm.base_url + path, json.dumps({"model": llm.model, **body}).encode())
    request.add_header("Authorization", f"Bearer {llm.api_key}")
    with urlopen(request) as response:
        return json.load(response)


def ask(llm, prompt="Answer.", text="Hello."):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    return post(llm, "/chat/completions", messages=messages)["choices"][0]["message"]["content"]


def helpdesk(row, llm):
    return ask(llm, WRITER, ask(llm, SORTER, row["ticket"]))


def is_right(row, output):
    return row["team"] in output


@pytest.fixture(autouse=True)
def sent():
    bodies = []
    with scripted(lambda body: bodies.append(body) or respond(body)):
        yield bodies


def optimize(program=helpdesk, rows=ROWS, metric=is_right, **config):
    defaults = {
        "llm_clients": CLIENTS,
        "output_dir": "run",
        "n_iterations": 0,
        "on_event": lambda event: None,
    }
    return clawloop.optimize(program, rows, metric, **defaults | config)


def episodes_of(program, metric=lambda row, output: 1, rows=ROWS[:4], **settings):
    """Run a test of two rows."""
    optimize(program, rows, metric, splits={"test": 2, "val": 1}, env_config=settings)
    return read_lines("run/episodes.jsonl")


@pytest.mark.slow
def test_a_number_is_enough_to_fix_the_faulty_stage_and_the_check_then_passes(sent, monkeypatch):
    def check():
        return clawloop.check(helpdesk, ROWS, is_right, min_reward=0.9, llm_clients=CLIENTS)

    result = optimize(n_iterations=1, gate={"max_episodes": 16})
    assert (result.status, result.episodes.errors, result.final.reward) == ("completed", 0, 1)
    assert as_diff(clawloop.load("run")).splitlines()[-2:] == [f"-{WRONG}", f"+{RIGHT}"]
    assert "private-" not in json.dumps(sent)
    assert Path("run/report.html").is_file()
    with pytest.raises(AssertionError, match=f"the reward, {result.baseline.reward:g}, is below the 0.9"):
        check()
    monkeypatch.setitem(globals(), "SORTER", SORTER.replace(WRONG, RIGHT))
    assert check().n == result.final.n


def test_an_async_program_may_block_and_share_a_lock_between_runs_in_a_notebook():
    lock = asyncio.Lock()

    async def program(row, llm):
        async with lock:
            await asyncio.sleep(0)
            return ask(llm)

    async def metric(row, output):
        return Outcome(0.5, "Half.", {"length": len(output)})

    async def notebook():
        return [optimize(program, ROWS[:8], metric, output_dir=name).baseline for name in "ab"]

    for score in asyncio.run(notebook()):
        assert (score.reward, score.errors, score.metrics) == (0.5, 0, {"length": len("billing")})


def test_each_episode_gets_the_row_as_given_and_may_change_it():
    rows = [{"due": datetime.date(2026, 1, n), "total": 7.0, "chat": [], "tags": {"a"}} for n in range(1, 5)]

    def program(row, llm):
        row["chat"].append(ask(llm))
        return row.pop("due").year, row["total"].hex(), row["tags"], len(row["chat"])

    def metric(row, output):
        return output == (row["due"].year, (7.0).hex(), {"a"}, 1) and row["chat"] == []

    assert [episode["reward"] for episode in episodes_of(program, metric, rows)] == [1, 1]
    assert all(row["chat"] == [] for row in rows)


@pytest.mark.slow
def test_rows_may_be_a_data_frame_or_a_file():
    frame = pytest.importorskip("pandas").DataFrame(ROWS[:8])
    frame.to_csv("rows.csv", index=False)
    for name, rows in {"list": ROWS[:8], "frame": frame, "file": Path("rows.csv")}.items():
        assert optimize(rows=rows, output_dir=name).baseline.errors == 0
        assert RunDir(Path(name)).tasks() == RunDir(Path("list")).tasks()
    frame["due"] = pytest.importorskip("pandas").to_datetime("2026-01-02")
    dated = episodes_of(lambda row, llm: ask(llm) and row["due"].day, lambda row, day: day == 2, frame)
    assert [episode["reward"] for episode in dated] == [1, 1]


@pytest.mark.parametrize(
    ("settings", "key"),
    [({}, lambda row: row["ticket"].lower()), ({"group_by": "user"}, lambda row: row["user"])],
)
def test_repeats_and_groups_stay_in_one_split(settings, key):
    tickets = [text for row in ROWS[:12] for text in (row["ticket"], row["ticket"].upper())]
    rows = [{"id": f"t{n}", "ticket": t, "user": n % 8, "policy": WRITER} for n, t in enumerate(tickets)]
    optimize(lambda row, llm: ask(llm), rows, lambda row, output: 1, env_config=settings)
    placed = {(key(task.input), task.split) for task in RunDir(Path("run")).tasks()}
    assert len(placed) == len(dict(placed))


def test_the_base_url_also_suits_an_sdk_that_adds_its_own_version():
    def program(row, llm):
        reply = post(llm, "/v1/messages", max_tokens=9, messages=[{"role": "user", "content": "Hi"}])
        return reply["content"][0]["text"], llm.model, llm.api_key in repr(llm)

    episodes = episodes_of(program, lambda row, output: output == ("billing", "m", False))
    assert [episode["reward"] for episode in episodes] == [1, 1]


async def exits(row, llm):
    ask(llm)
    exit(3)


async def cancels_itself(row, llm):
    ask(llm)
    raise asyncio.CancelledError


def loops(row, llm):
    while True:
        ask(llm)


@pytest.mark.parametrize(
    ("program", "settings", "ending", "feedback"),
    [
        (lambda row, llm: int(ask(llm)), {}, "crash", "raised ValueError(invalid literal"),
        (lambda row, llm: ask(llm) and exit(3), {}, "crash", "SystemExit(3)"),
        (exits, {}, "crash", "SystemExit(3)"),
        (cancels_itself, {}, "crash", "CancelledError"),
        (loops, {"max_calls": 3}, "out_of_calls", "stopped after 3 model calls"),
    ],
)
def test_the_programs_own_failure_scores_0(program, settings, ending, feedback):
    for episode in episodes_of(program, **settings):
        assert (episode["reward"], episode["metrics"]) == (0, {"ending": ending})
        assert feedback in episode["feedback"]


@pytest.mark.slow
def test_a_time_out_scores_0_unless_the_model_was_slow():
    ended = threading.Event()
    (episode, _) = episodes_of(lambda row, llm: ask(llm) and ended.wait(), timeout=1)
    ended.set()
    assert (episode["reward"], episode["feedback"]) == (0, "The program ran for 1 s")
    with scripted(respond, delay=5):
        slow = optimize(rows=ROWS[:4], env_config={"timeout": 1}, output_dir="slow")
    assert (slow.status, slow.baseline) == ("failed", None)
    assert "for the model, the program ran for 1 s; raise env_config.timeout" in slow.message


@pytest.mark.parametrize(
    ("program", "metric", "problem"),
    [
        (
            lambda row, llm: row["tikket"],
            is_right,
            "first model call, the program raised KeyError('tikket') at line",
        ),
        (lambda row, llm: "billing", is_right, "never called the model that it was given; make its client"),
        (helpdesk, lambda row, output: row["teem"], "the metric raised KeyError('teem') at line"),
        (helpdesk, lambda row, output: (1, "Good."), "or Outcome(number, feedback)"),
    ],
)
def test_a_mistake_in_the_setup_is_an_error_and_no_reward(program, metric, problem):
    result = optimize(program, ROWS[:4], metric, on_event=(events := []).append)
    assert (result.status, result.baseline) == ("failed", None)
    assert problem in result.message
    assert result.message in str(events[-1])


@pytest.mark.parametrize("max_concurrency", [1, 32])
def test_a_program_may_answer_its_first_rows_itself(max_concurrency):
    turn = count()

    def program(row, llm):
        return "billing" if next(turn) < 7 else ask(llm)

    result = optimize(program, max_concurrency=max_concurrency)
    assert (result.status, result.baseline.n, result.episodes.errors) == ("completed", 8, 0)


def test_a_program_that_never_calls_fails_a_check_and_a_run_with_no_test():
    job = (lambda row, llm: "billing"), ROWS[:8], (lambda row, output: row["team"] == output)
    with pytest.raises(AssertionError, match="never called the model"):
        clawloop.check(*job, llm_clients=CLIENTS, min_reward=0)
    assert "never called the model" in optimize(*job, splits={"test": 0}, n_iterations=9).message


def test_a_failure_of_the_model_is_no_reward_even_if_the_program_hides_it():
    def program(row, llm):
        try:
            return ask(llm)
        except OSError:
            return "billing"

    def refuse(body):
        raise EpisodeError("too long")

    with scripted(refuse):
        assert [(each["reward"], each["error"]) for each in episodes_of(program)] == [(None, "too long")] * 2


def test_no_secret_of_the_process_is_stored(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", secret := "an-unshaped-secret")
    turn = count()

    def program(row, llm):
        if next(turn):
            ask(llm, text=secret)
        raise OSError(secret)

    assert {episode["reward"] for episode in episodes_of(program)} == {0, None}
    assert [file for file in Path("run").rglob("*.*") if secret in file.read_text()] == []


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"program": lambda row: ""}, r"program: is called as program\(row, llm\)"),
        ({"metric": lambda a, b, c: 0}, r"metric: is called as metric\(row, output\)"),
        ({"rows": 3}, "must be a list of dicts"),
        ({"rows": ["a", "b"]}, "item 1: a row must be an object"),
        ({"rows": "missing.csv"}, r"missing\.csv"),
        ({"budjet": {}}, "budjet: unknown key; did you mean 'budget'"),
        ({"env_config": {"group_by": "tem"}}, "no column 'tem' for env_config.group_by"),
    ],
)
def test_bad_input_is_refused_before_any_call(sent, arguments, problem):
    with pytest.raises(ValueError, match=problem):
        optimize(**arguments)
    assert (sent, Path("run").exists()) == ([], False)


def test_a_dry_run_plans_on_the_rows_and_never_calls_the_program():
    events, called = [], []
    result = optimize(lambda row, llm: called.append(row), dry_run=True, on_event=events.append)
    assert (result.status, called, events[0].tasks) == ("completed", [], {"train": 16, "val": 8, "test": 8})


NOTEBOOK = """
PROMPTS, calls, log = {{"sort": [{prompt!r}]}}, {calls}, {log}
def program(row, llm):
    log.append("It was asked about " + row["ticket"])
    return calls, ask(llm, PROMPTS["sort"][0]){suffix}
"""


@pytest.mark.slow
def test_a_notebooks_run_resumes_unless_its_code_or_prompt_has_changed(sent):
    def run(resume=True, prompt="Name the right team.", calls=0, suffix="", log="[]"):
        cell = {"__name__": "__main__", "ask": ask}
        exec(compile(NOTEBOOK.format(**locals()), "<cell>", "exec"), cell)
        return optimize(cell["program"], ROWS[:4], resume=resume)

    first = run(resume=False)
    assert (run(calls=7, log=["One more line."]), len(sent)) == (first, 1)
    for change in ({"prompt": "Name any other team."}, {"suffix": ".upper()"}):
        with pytest.raises(ValueError, match=r"program: changed since this run began"):
            run(**change)
    with pytest.raises(ValueError, match=r"env_config\.program=module:function"):
        clawloop.evaluate("run")
    assert clawloop.evaluate("run", {"env_config.program": helpdesk}).n == 1


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("P = {'a': {'b': (TEXT,)}}\ndef program(row, llm): return P", "P"),
        ("class P: sort = TEXT\ndef program(row, llm): return P.sort", "P.sort"),
        ("def program(row, llm, *, prompts=[TEXT]): return prompts", "prompts"),
        ("def stage(): return TEXT\nSTAGES = [stage]\ndef program(row, llm): return STAGES", "STAGES"),
        ("class A:\n def run(self, row, llm): return self.ask()\n def ask(self): return TEXT", "A.ask"),
        ("class A:\n def __init__(self): self.texts = {1: T}\n def run(self): ...\nT = TEXT", "T texts"),
    ],
)
def test_a_prompt_is_seen_wherever_a_notebook_keeps_it(cell, name):
    def checksums(text):
        names = {"__name__": "__main__"}
        exec(compile(cell.replace("TEXT", repr(text)), "<cell>", "exec"), names)
        return checksums_in_memory(names.get("program") or names["A"]().run)

    first, other = checksums("Name the right team."), checksums("Name any other team.")
    assert checksums("Name the right team.") == first
    assert {key for key in first if first[key] != other[key]} == {*name.split()}


def test_a_check_that_passes_shows_no_transcript_and_one_that_scores_nothing_does():
    def said(reward):
        settings = {"llm_clients": CLIENTS, "min_reward": 0, "on_event": (events := []).append}
        clawloop.check(helpdesk, ROWS[:4], lambda row, output: reward, split="all", **settings)
        return "".join(map(str, events))

    assert ["rewards so far are the same" in said(reward) for reward in (1, 0)] == [False, True]


def test_advice_is_in_pythons_terms_and_the_users_words_are_their_own():
    optimize(metric=lambda row, output: Outcome(1, metrics={"--resume": 1}), on_event=(events := []).append)
    assert "--resume" in str(events[-1])
    assert "splits={'folds': 5} in place of" in str(events[-1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["replacements", "examples"])
def test_tool_descriptions_and_examples_are_learned(kind):
    def program(row, llm):
        tools = [{"type": "function", "function": {"name": "route", "description": WRONG}}]
        reply = post(
            llm, "/chat/completions", messages=[{"role": "user", "content": row["ticket"]}], tools=tools
        )
        return reply["choices"][0]["message"]["content"]

    async def complete(request):
        if "editing its playbook" in request.messages[0]["content"]:
            edits = [{"op": "replace", "old": WRONG, "new": RIGHT}] * (kind == "replacements")
            return Reply.from_message({"content": json.dumps({"edits": edits})}, finish_reason="stop")
        is_taught = len(request.messages) > 1 if kind == "examples" else RIGHT in json.dumps(request.tools)
        is_refund = is_taught and "refund" in request.messages[-1]["content"]
        return Reply.from_message({"content": "returns" if is_refund else "billing"}, finish_reason="stop")

    with mock.patch.object(factory.make_backend, "complete", staticmethod(complete)):
        result = optimize(program, n_iterations=3, gate={"max_episodes": 16})
    assert result.baseline.reward < result.final.reward == 1
    assert getattr(clawloop.load("run").playbook, kind)


@pytest.mark.slow
def test_a_client_that_is_kept_between_episodes_stops_the_run():
    openai, clients = pytest.importorskip("openai"), []

    def program(row, llm):
        clients.append(openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0))
        reply = clients[0].chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        return reply.choices[0].message.content

    result = optimize(program, max_concurrency=1)
    assert (result.status, result.baseline, result.episodes.total) == ("failed", None, 1)
    assert "kept the client of an earlier episode" in result.message


@pytest.mark.slow
def test_a_data_frames_cells_are_pythons_own_also_by_split():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": range(6), "ok": True, "gap": pandas.array([None] * 6, dtype="Int64")})
    frame["due"] = pandas.to_datetime("2026-01-02")

    def program(row, llm):
        return ask(llm) and (row.pop("due").day, json.dumps(row))

    def metric(row, output):
        return output == (2, f'{{"n": {row["n"]}, "ok": true, "gap": null}}')

    assert optimize(program, {"train": frame[:4], "test": frame[4:]}, metric).baseline.reward == 1


def test_rows_of_objects_come_from_a_generator_and_keep_their_ids_and_their_own_objects():
    class Order:
        def __init__(self, number):
            self.number = number

    def program(row, llm):
        seen.append(row["order"].number)
        return ask(llm)

    seen, rows = [], ({"kind": n // 2, "order": Order(n)} for n in range(6))
    optimize(program, rows, lambda row, output: 1, splits={"test": 2, "val": 2})
    assert len(set(seen)) == 2
    assert "0x" not in Path("run/tasks.jsonl").read_text()


def test_next_months_rows_keep_their_splits_though_they_have_a_new_and_longer_column():
    optimize(rows=ROWS[:20], output_dir="may")
    rows = [
        row | {"notes": f"A long note on what the team did about ticket {n}."} for n, row in enumerate(ROWS)
    ]
    optimize(rows=rows, output_dir="june", playbook={"start_from": "may"})
    may, june = ({t.input["ticket"]: t.split for t in RunDir(Path(name)).tasks()} for name in ("may", "june"))
    assert may.items() <= june.items()


def streams(row, llm):
    yield ask(llm)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"program": streams}, "^program: is a generator"),
        ({"rows": []}, "^rows: there are no rows"),
        ({"rows": ["text"]}, "^rows: item 1: a row must be"),
        ({"criteria": {}}, "pass env_config={'criteria'"),
        ({"model": "m"}, "pass llm_clients="),
    ],
)
def test_a_mistake_is_named_as_the_argument_that_it_is(arguments, problem):
    with pytest.raises(ValueError, match=problem):
        optimize(**arguments)


def test_a_cell_that_is_run_twice_is_told_to_resume_in_python():
    optimize(rows=ROWS[:4])
    with pytest.raises(ValueError, match="add resume=True"):
        optimize(rows=ROWS[:4])


def test_a_check_may_be_of_limits_alone():
    def check(**limit):
        constraints = {"output_tokens": limit}
        return clawloop.check(helpdesk, ROWS[:4], is_right, llm_clients=CLIENTS, constraints=constraints)

    assert check(max=100).constraints[0].holds
    with pytest.raises(AssertionError, match="output_tokens at most 1 is broken"):
        check(max=1)
    with pytest.raises(
        ValueError, match=r"no baseline on these tasks .* constraints={'output_tokens': None}"
    ):
        check(max="baseline")
