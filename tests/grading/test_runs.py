"""The graders in whole runs: summaries, reports, hints and regrading."""

import json
import sys
from pathlib import Path

import pytest

from clawloop import Outcome
from clawloop.grading.base import verdict
from clawloop.grading.text import ContainsGrader
from tests.commands import read_lines, write_config
from tests.envs.programs import write_tasks
from tests.report.runs import Page

QUEUES = ["card_arrival", "billing", "<i>returns"]
RULE = "Billing is its own queue."


def desk(body):
    """Takes billing for card_arrival, until it has the rule."""
    if body["model"] == "reflector":
        return json.dumps({"edits": [{"op": "add", "text": RULE}]})
    queue = body["messages"][-1]["content"].split()[0]
    knows = queue != "billing" or RULE in body["messages"][0]["content"]
    return f"Label: {(queue if knows else 'card_arrival').replace('_', ' ')}"


@pytest.fixture
def configure(model_server):
    def configure(grader, respond=desk, rows=None, env_type="dataset", **env_config):
        server = model_server(respond)
        rows = rows or [{"question": f"{queue} {n}", "answer": queue} for n in range(20) for queue in QUEUES]
        config = {
            "env_type": env_type,
            "env_config": {"path": write_tasks(*rows), "grader": grader, **env_config},
            "llm_clients": {role: server.client(role) for role in ("task", "reflector")},
            "n_iterations": 1,
            "episodes_per_iter": 8,
            "output_dir": "run",
        }
        if env_type == "dataset":
            config["splits"] = {"val": 0.4, "test": 0.2}
        write_config(config)
        return server

    return configure


@pytest.mark.slow
def test_a_label_run_shows_its_confusions(configure, cli):
    server = configure("label", stratify_by="answer")
    printed = cli("run", "config.json", "--json")
    first_reflection = next(body for body in server.bodies if body["model"] == "reflector")
    assert "- expected billing, chose card_arrival: " in first_reflection["messages"][-1]["content"]
    baseline, final = (json.loads(printed.out)[agent]["labels"] for agent in ("baseline", "final"))
    assert baseline["confusions"] == [{"expected": "billing", "chosen": "card_arrival", "count": 4}]
    assert (baseline["macro_f1"], final["macro_f1"]) == pytest.approx((5 / 9, 1))
    summary = " ".join(printed.err.split())
    assert "macro F1 0.556 1.000" in summary
    assert "billing -> card_arrival 4 0" in summary

    page = Page("run/report.html")
    assert "Macro F1 0.556 1.000 +0.444" in page["metrics"]
    assert "no single label <i>returns 4 billing 4 card_arrival 4" in page["metrics"]
    assert page.tags.count(("td", {"class": "bad shade4"})) == 1

    Path("tasks.jsonl").unlink()
    assert json.loads(cli("eval", "run", "--json").out)["labels"] == final
    assert json.loads(cli("run", "run", "--resume", "--json").out)["baseline"]["labels"] == baseline


@pytest.mark.slow
def test_a_set_of_labels_is_scored_label_by_label(configure, cli):
    rows = [{"question": f"Q{n}", "answer": ["a", "b"] if n % 2 else ["a", "c"]} for n in range(20)]
    configure("auto", lambda body: "b, a", rows, stratify_by="answer")
    printed = cli("run", "config.json", "--json")
    score = json.loads(printed.out)["baseline"]
    assert score["reward"] == 0.75
    assert score["labels"]["by_label"]["b"] == {"precision": 0.5, "recall": 1, "f1": 2 / 3, "n": 2}
    assert "F1 of label baseline final c 0.000 0.000 b 0.667" in " ".join(printed.err.split())
    assert "b 2 0.500 1.000 0.667" in (metrics := Page("run/report.html")["metrics"])
    assert "Confusion" not in metrics


def test_hiding_wrong_replies_gains_nothing(configure, cli):
    def evasive(body):
        queue = body["messages"][-1]["content"].split()[0]
        return "Olisiko billing vai card_arrival" if queue == "billing" else queue

    configure("label", evasive)
    printed = cli("eval", "config.json", "--split", "all", "--json")
    score = json.loads(printed.out)
    assert (score["reward"], score["n"], score["ungraded"]) == (2 / 3, 60, 20)
    assert "(20 ungraded, counted as 0)" in printed.err


@pytest.mark.slow
def test_a_rambling_baseline_learns_and_its_gain_is_put_in_doubt(configure, cli):
    def rambling(body):
        reply = desk(body)
        is_taught = body["model"] == "reflector" or RULE in body["messages"][0]["content"]
        return reply if is_taught else f"{reply.removeprefix('Label: ')} comes to mind"

    configure("label", rambling)
    printed = cli("run", "config.json")
    hint = 'Add this to system_prompt: "End your reply with `Answer: ` and the label."'
    assert printed.err.index(hint) < printed.err.index("Iteration 1")
    assert hint in printed.out
    assert "+1.000" in printed.out
    assert "may come from plainer replies alone" in printed.out
    assert "may come from plainer replies alone" in Page("run/report.html")["verdict"]


def test_a_judge_that_is_set_reads_unclear_replies(configure, cli):
    def respond(body):
        text = body["messages"][-1]["content"]
        return json.loads(text).split()[0] if body["model"] == "judge" else f"{text.split()[0]} comes to mind"

    server = configure("label", respond)
    judge = f"llm_clients.judge={json.dumps(server.client('judge'))}"
    score = json.loads(cli("eval", "config.json", judge, "--json").out)
    assert (score["reward"], score["ungraded"], score["usage"]["calls"]) == (1, 0, 2 * score["n"])


def test_fields_from_a_csv(configure, cli):
    configure("fields", lambda body: '{"people": 2, "time": "8pm"}')
    Path("rows.csv").write_text('question,answer\na,"{""people"": ""2""}"\nb,"{""time"": ""8PM""}"\nc,{}\n')
    printed = cli("eval", "config.json", "env_config.path=rows.csv", "--split", "all", "--json")
    score = json.loads(printed.out)
    assert (score["reward"], score["metrics"]) == (1 / 3, {"all_fields_right": 0})
    assert score["fields"]["people"] == {"score": 1 / 3, "n": 3}
    assert "Field score people 0.333 time 0.333" in " ".join(printed.err.split())


def with_length(task, reply):
    return Outcome(1, metrics={"length": len(reply), "text": reply})


def test_any_metric_has_its_mean(configure, cli):
    configure(f"{__name__}:with_length", lambda body: "four")
    printed = cli("run", "config.json", "--json")
    assert json.loads(printed.out)["final"]["metrics"] == {"length": 4}
    assert "length 4.000 4.000" in " ".join(printed.err.split())
    assert "length 4.000 4.000" in Page("run/report.html")["metrics"]


def test_exact_names_a_better_grader_early_and_at_the_end(configure, cli):
    configure("exact", stratify_by="answer")
    printed, hint = cli("run", "config.json"), "8 of 12 failures would pass under grader: label."
    assert printed.err.index(hint) < printed.err.index("Iteration 1")
    assert hint in printed.out
    assert hint in Path("run/report.html").read_text(encoding="utf-8")
    assert hint in cli("eval", "config.json").out


@pytest.mark.parametrize(
    ("answer", "reply", "other"),
    [
        ("(B)", "B", "choice"),
        ("18", "So it is $18.", "number"),
        ('{"a": 1}', '{"a":1}', "fields"),
        ("Paris", "It is Paris.", "contains"),
        ("Paris", "It is not Paris.", None),
        ("{oops", "{}", None),
    ],
)
def test_exact_stays_exact(grade, answer, reply, other):
    outcome = grade("exact", answer, reply)
    assert (outcome.reward, outcome.metrics.get("passes_with")) == (0, other)


def run_with_an_older_grader(cli, monkeypatch):
    def score(self, task, reply, cut_off):
        return verdict(task.answer in reply, "The reply does not give the answer.")

    with monkeypatch.context() as patched:
        patched.setattr(ContainsGrader, "score", score)
        result = json.loads(cli("run", "config.json", "--json").out)
    Path("run/run.json").write_text('{"format": 1, "module_folders": []}')
    return result


@pytest.mark.slow
def test_a_resumed_run_regrades_its_replies(configure, cli, monkeypatch):
    server = configure("contains", stratify_by="answer")
    old = run_with_an_older_grader(cli, monkeypatch)
    before, calls = read_lines("run/episodes.jsonl"), len(server.bodies)
    Path("tasks.jsonl").unlink()

    printed = cli("run", "run", "--resume", "--json")

    new, after = json.loads(printed.out), read_lines("run/episodes.jsonl")
    assert [r[agent]["reward"] for r in (old, new) for agent in ("baseline", "final")] == [
        1 / 3,
        2 / 3,
        2 / 3,
        1,
    ]
    assert len(server.bodies) - calls == len(after) - len(before)  # only to compare on the new grades
    assert len({(e["policy"], e["task_id"], e["sample"]) for e in after}) == len(after)  # none twice
    after = after[: len(before)]
    assert "Regraded the stored replies" in printed.err
    assert [e["messages"] for e in after] == [e["messages"] for e in before]
    assert [e.get("first_reward", e["reward"]) for e in after] == [e["reward"] for e in before]
    assert "4 rose, 0 fell and 8 kept" in Page("run/report.html")["tasks"]
    assert "graded again after step 1" in Page("run/report.html")["verdict"]

    assert "Regraded" not in cli("run", "run", "n_iterations=2", "--resume").err
    assert read_lines("run/episodes.jsonl")[: len(after)] == after


AGENT = """
import http.client, json, os, sys
link = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
body = {"model": "m", "messages": [{"role": "user", "content": sys.stdin.read()}]}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
link.request("POST", "/v1/chat/completions", json.dumps(body), headers)
print(json.load(link.getresponse())["choices"][0]["message"]["content"])
"""


def configure_program(configure, grader, rows, **settings):
    Path("agent.py").write_text(AGENT)
    return configure(grader, desk, rows, "command", command=[sys.executable, "-S", "agent.py"], **settings)


def test_a_program_is_graded_by_label(configure, cli):
    configure_program(configure, "label", [{"instruction": queue, "answer": queue} for queue in QUEUES])
    labels = json.loads(cli("eval", "config.json", "--split", "all", "--json").out)["labels"]
    assert labels["confusions"] == [{"expected": "billing", "chosen": "card_arrival", "count": 1}]


@pytest.mark.slow
def test_regrading_a_program_keeps_its_failed_checks(configure, cli, monkeypatch):
    rows = [{"instruction": f"card_arrival {n}", "answer": "card_arrival"} for n in range(4)]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, [rows[0] | {"check": "false"}, rows[1]])))
    server = configure_program(configure, "contains", rows[2:], test_path="test.jsonl")
    Path("config.json").write_text(Path("config.json").read_text().replace('_iter": 8', '_iter": 1'))
    assert run_with_an_older_grader(cli, monkeypatch)["baseline"]["reward"] == 0
    calls = len(server.bodies)
    assert json.loads(cli("run", "run", "--resume", "--json").out)["baseline"]["reward"] == 0.5
    assert len(server.bodies) == calls
