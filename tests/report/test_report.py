import asyncio
import json
import re
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from clawloop import TrainConfig, compare, events, train
from clawloop.cli.app import app
from clawloop.core.errors import ConfigError
from clawloop.launch.training import train_into
from clawloop.report import transcripts
from clawloop.report.charts import Axis
from clawloop.runs.journal import read_records
from clawloop.runs.result import Result
from tests.commands import read_lines
from tests.learn.weights import test_learner as weights
from tests.report.runs import PIXEL, RULE, USELESS, Page, page_on, page_on_pair, rewrite, small_run
from tests.world import World, scripted, world_config

MARKUP = """<script>document.title=1</script><img src=x onerror="document.title=1">'"></style>{{ 7*7 }}&lt;"""


def command(*args):
    return CliRunner().invoke(app, ["report", *args], catch_exceptions=False).stdout.strip()


def test_a_run_ends_with_its_report():
    gain = small_run().gain
    page = Page("run/report.html")
    assert page["verdict"].startswith("The agent got better")
    assert (
        f"11 held-out test tasks +0.636 95% interval {gain.low:+.3f} to {gain.high:+.3f}" in page["verdict"]
    )
    assert "Doing nothing 0.125 Baseline 0.273 Final 0.909" in page["verdict"]
    assert "desk 2.1" in page["verdict"]
    assert re.search(
        rf"r2 {RULE} better made at step 1 Fixed \d+ tasks \([pv]\d.* 1.00 in \d+ episodes with it, 0.00 in",
        page["learned"],
    )
    assert re.search(rf"add rule {USELESS} no gain The .* run both ways scored", page["rejected"])
    assert "8 rose, 1 fell and 2 kept their reward" in page["tasks"]
    assert (
        "Broken 1 task Ask t0. t0 1.000 → 0.000 Before reward 1.000 user Ask t0. assistant right on t0 "
        "feedback Good. After reward 0.000 user Ask t0. assistant wrong on t0 feedback Wrong. Fixed 8 tasks"
    ) in page["tasks"]
    assert "even 6 0.125 0.333 0.833 +0.500" in page["breakdown"]
    assert "2 TimeoutError: no reply in 30 s task t11 2 test" in page["errors"]
    assert "reflector 1 " in page["cost"]


def test_a_kept_rule_that_was_proposed_twice_is_not_listed_as_rejected():
    small_run(rules=[RULE, USELESS, RULE])
    assert "already proposed" in Path("run/edits.jsonl").read_text()
    rejected = Page("run/report.html")["rejected"]
    assert "1 edit." in rejected
    assert RULE not in rejected


def test_trials_are_averaged_and_give_pass_hat_k():
    small_run(trials=2)
    page = Page("run/report.html")
    assert "pass^2 0.273 0.909 +0.636" in page["breakdown"]
    assert "reward 1.000, the mean of 2 trials" in page["tasks"]


def test_a_run_that_kept_nothing_says_why():
    small_run(rules=[])
    page = Page("run/report.html")
    assert page["verdict"].startswith("No change was found to help")
    assert "1 the reflector proposed nothing" in page["rejected"]
    assert "tasks" not in page


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gain": {"mean": 0.1, "low": -0.1, "high": 0.3}}, "The gain is not distinguishable from zero"),
        ({"gain": {"mean": -0.2, "low": -0.3, "high": -0.1}}, "The agent got worse"),
        ({"status": "failed", "message": "no key", "gain": None, "final": None}, "The run failed: no key."),
        ({"status": "interrupted", "gain": None, "final": None, "baseline": None}, "No gain was measured"),
        ({"status": "budget_exhausted", "message": "it is spent"}, "stopped early: it is spent."),
        ({"dry_run": True}, "the scores mean nothing"),
    ],
)
def test_the_verdict_is_the_result(change, expected):
    Path("run/result.json").write_text(json.dumps(small_run().model_dump() | change))
    assert expected in page_on("run")["verdict"]


def test_a_starting_playbook_is_part_of_the_baseline():
    Path("rules.txt").write_text("Greet them.")
    small_run(playbook={"start_from": "rules.txt", "max_examples": 0})
    page = Page("run/report.html")
    assert "Greet them. The run started with it" in page["learned"]
    assert "8 rose, 1 fell" in page["tasks"]


def test_a_replaced_wording_gives_up_its_evidence():
    small_run()
    revision = {"op": "revise", "step": 2, "text": "New words."}
    rewrite("run/edits.jsonl", lambda edits: [*edits, edits[-1] | revision])
    assert "made at step 1" in page_on("run")["learned"]  # as after a rollback
    Path("run/agent.json").unlink()  # as in a run of the first release, whose playbook.json is its agent
    Path("run/playbook.json").write_text(Path("run/playbook.json").read_text().replace(RULE, "New words."))
    in_force, earlier = page_on("run")["learned"].split("Other kept edits")
    assert "revised at step 2 Fixed" in in_force
    assert f"1 add r2 {RULE} better" in earlier


def test_edits_that_format_1_tried_together_share_the_credit_and_the_blame():
    small_run()
    assert "together" not in page_on("run")["learned"]

    def pooled(edits):
        dropped, kept = edits
        return [
            dropped | {"pooled": 2},
            dropped | {"text": RULE},
            kept | {"step": 2, "pooled": 3, "own_wins": 4},
        ]

    rewrite("run/edits.jsonl", pooled)
    page = page_on("run")
    assert "each show the gain of their whole group. The playbook" in page["learned"]
    assert "together with 2 other edits made at step 2" in page["learned"]
    assert f"{USELESS} no gain together with 1 other edit" in page["rejected"]
    assert page["rejected"].count("brought it back") == 1


def test_a_playbook_changed_afterwards_gets_no_credit():
    small_run()
    Path("run/agent.json").unlink()  # as in a run of the first release, whose playbook.json is its agent
    Path("run/playbook.json").write_text(Path("run/playbook.json").read_text().replace(RULE, "Mine."))
    page = page_on("run")
    assert "was changed after the run" in page["verdict"]
    assert "Mine. No edit of this run made it" in page["learned"]
    assert "tasks" not in page


def test_an_adapter_is_shown_with_its_evidence():
    result = weights.run(lambda step, has_rule: 0.9 if step else 0.1, n_iterations=2)
    page = Page("run/report.html")
    assert f"The adapter {result.weights} +" in page["learned"]
    assert f"{round(result.gain.mean * 20)} rose, 0 fell" in page["tasks"]


@pytest.mark.slow
def test_scores_on_val_leave_out_the_learners_own_draws():
    result, config = (
        Result(split="val"),
        TrainConfig(**world_config(n_iterations=2)),
    )
    with scripted(World(accuracy=1).respond):
        asyncio.run(train_into(result, config, dry_run=False, resume=False, emit=lambda event: None))
    assert any(e["split"] == "val" and e["sample"] for _, e in read_records(Path("run/episodes.jsonl")))
    page = Page("run/report.html")
    assert "flatter the gain" in page["verdict"]
    assert f"{round(result.gain.mean * 60)} rose, 0 fell" in page["tasks"]
    assert "trials" not in page["tasks"]


def test_errors_are_grouped_by_cause():
    small_run()
    errors = [f"KeyError: '{name}'" for name in "abc"] + [f"HTTP {n} for req_{n}f" for n in (429, 500, 500)]
    errors += [f"HTTP 429 for req_{n}" for n in range(3)] + [f"Odd {chr(0x4E00 + n)}" for n in range(60)]
    rewrite("run/episodes.jsonl", lambda old: old + [old[0] | {"reward": None, "error": e} for e in errors])
    text = page_on("run")["errors"]
    for row in ("4 HTTP 429 for", "3 KeyError: 'a'", "2 HTTP 500 for", "14 Other causes"):
        assert row in text


def test_a_run_that_is_still_going_is_left_as_it_is():
    pages = []

    class Listener(list):
        def append(self, event):
            if isinstance(event, events.StepFinished) or (isinstance(event, events.Scored) and not pages):
                before = {path: path.read_bytes() for path in Path("run").glob("*.*")}
                command("run", "-o", "page.html")
                pages.append(Page("page.html")["verdict"])
                assert before == {path: path.read_bytes() for path in Path("run").glob("*.*")}

    assert small_run(events=Listener()).status == "completed"
    assert [text.startswith("This run has not finished") for text in pages] == [True, True]
    assert "Baseline 0.273" in pages[0]
    assert "its first 1 step" in pages[1]


def test_a_line_that_is_being_written_is_passed_over():
    small_run()
    whole = page_on("run")["verdict"]
    for name in ("episodes", "calls", "edits", "metrics"):
        with Path(f"run/{name}.jsonl").open("a") as file:
            file.write('{"step": 2, "ta')
    assert page_on("run")["verdict"] == whole


def test_a_fault_in_the_report_does_not_fail_the_run(caplog):
    with mock.patch("clawloop.report.page.RunData", side_effect=MemoryError("no room")):
        assert small_run().status == "completed"
    assert "No report was written (MemoryError: no room)" in caplog.text
    assert command("run") == "run/report.html"


def test_a_dry_run_writes_none():
    with mock.patch("clawloop.report.page.write_report") as write:
        train(TrainConfig(**world_config(n_iterations=1)), dry_run=True, on_event=lambda event: None)
    assert not write.called


def test_text_stays_text():
    small_run("a", noise=MARKUP + "\ud83d", system_prompt=MARKUP)
    small_run("b<i>", noise=MARKUP + "\ud83d", rules=[])
    single, pair = Page("a/report.html"), page_on_pair("a", "b<i>")
    for section in ("verdict", "learned", "rejected", "tasks", "breakdown", "errors"):
        assert MARKUP in single[section]
    for section in ("settings", "tasks"):
        assert MARKUP in pair[section]
    assert not {"script", "img", "i"} & {tag for tag, _ in single.tags + pair.tags}


@pytest.mark.slow
def test_stored_images_are_embedded_up_to_a_limit_and_others_never(monkeypatch):
    def images(page):
        return [attributes["src"] for tag, attributes in page.tags if tag == "img"]

    small_run("inline", images=[PIXEL])
    small_run("remote", images=["http://127.0.0.1:9/screen.png"])
    assert images(Page("inline/report.html")) == [PIXEL] * 18
    assert images(Page("remote/report.html")) == []
    monkeypatch.setattr(transcripts, "IMAGE_CHARS", 3 * len(PIXEL))
    assert images(page_on("inline")) == [PIXEL] * 3
    shutil.rmtree("inline/images")
    assert "[image]" in page_on("inline")["tasks"]


def test_a_long_transcript_keeps_its_ends_and_its_tool_calls():
    small_run()
    call = {"function": {"name": "look", "arguments": '{"at": 1}'}}
    messages = [{"role": "user", "content": f"turn {n};" + "x" * 900} for n in range(98)]
    messages += [{"role": "tool", "content": ["odd"]}, {"role": "assistant", "tool_calls": [call]}]
    rewrite("run/episodes.jsonl", lambda old: [each | {"messages": messages} for each in old])
    text = page_on("run")["tasks"]
    for part in ("turn 19;", "60 messages left out user turn 80;", "tool odd", 'look({"at": 1})'):
        assert part in text
    assert len(text) < 18 * 1.1 * transcripts.TRANSCRIPT_CHARS


@pytest.mark.slow
def test_two_runs_are_compared_by_their_stored_tests_with_no_model():
    small_run("one/run", rules=[], seed=3)
    gain = small_run("two/run").gain
    result = compare("one/run", "two/run", page="comparison.html")
    assert (result.verdict, result.gain, result.usage.calls, result.b.errors) == ("better", gain, 0, 1)
    assert "stored scores" in result.notes[-1]
    page = Page("comparison.html")
    assert page["settings"].endswith("Key A B seed 3 0")
    assert "Worse in B 1 task Ask t0." in page["tasks"]
    assert compare("two/run", "one/run", max_drop=0.1).status == "failed"
    assert compare("one/run", "one/run").verdict == "unclear"
    small_run("fewer", tests=10, env_config={"grader": "kind"})
    assert compare("one/run", "fewer").notes[:2] == [
        "Left out 2 tasks that only one side has.",
        "A and B differ in env_config.grader, so the same reply may earn different rewards.",
    ]


@pytest.mark.slow
def test_the_line_of_runs_is_shown_even_when_the_earlier_ones_are_gone():
    small_run("may", rules=[])
    small_run("june", playbook={"start_from": "may", "max_examples": 0})
    shutil.rmtree("may")
    small_run("july", tests=14, n_iterations=0, playbook={"start_from": "june"})
    rows = "may 24 11 0.273 0.273 .* june 24 11 0.273 0.909 [+]0.636 .* july 26 13 0.923 0.923"
    assert re.search(rows, Page("july/report.html")["line"])
    Path("july/run.json").write_text("{}")  # as the first releases stored it
    assert re.search(rows, page_on("july")["line"])
    shutil.rmtree("june")
    assert "line" not in page_on("july")


def test_bad_input_is_named():
    small_run()
    for args, problem in [
        (["run", "run"], "use clawloop compare run run"),
        (["."], "not a run directory"),
        (["run", "-o", "run/episodes.jsonl"], "no HTML file"),
        (["run", "-o", "missing/page.html"], "no folder missing"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            command(*args)


@given(st.lists(st.floats(-1e12, 1e12), max_size=4), st.booleans())
def test_an_axis_holds_its_values_with_few_ticks(values, whole):
    axis = Axis.over(values, whole=whole)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.at(value) <= 100 for value in [0, *values])


@pytest.mark.slow
def test_memory_and_page_size_do_not_grow_with_episodes():
    small_run(tests=200)
    practice = next(e for _, e in read_records(Path("run/episodes.jsonl")) if e["split"] == "train")

    def peak_after_adding(count):
        rewrite("run/episodes.jsonl", lambda old: old + [practice | {"sample": n} for n in range(count)])
        tracemalloc.start()
        try:
            command("run")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.5 * peak_after_adding(500) > peak_after_adding(50_000)
    assert Path("run/report.html").stat().st_size < 100_000
    assert "196 tasks; this page holds the 20 largest changes" in Page("run/report.html")["tasks"]


def test_episodes_are_stamped_with_their_purpose_and_unstamped_ones_give_the_same_page():
    small_run(trials=2)
    splits = {}
    for row in read_lines("run/episodes.jsonl"):
        splits.setdefault(row["purpose"], set()).add(row["split"])
    assert splits.keys() == {"baseline", "practice", "trial", "comparison", "final"}
    assert {purpose for purpose, found in splits.items() if "test" in found} == {"baseline", "final"}
    stamped = page_on("run")
    rewrite("run/episodes.jsonl", lambda rows: [{k: v for k, v in r.items() if k != "purpose"} for r in rows])
    assert [page_on("run")[name] for name in ("verdict", "tasks")] == [stamped["verdict"], stamped["tasks"]]
