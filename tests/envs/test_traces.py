import json
import math
import re
from itertools import product
from pathlib import Path

import pytest

import clawloop
from benchmarks.simulated_traces import SYSTEM, TOPICS, conversations
from clawloop import TrainConfig, train
from clawloop.cli.output import summarise_run
from clawloop.measure.agreement import agreement_of
from tests.commands import read_lines
from tests.traces.recorded.scenario import CALL, TOOLS
from tests.world import scripted


def topic_in(text):
    return next(topic for topic in TOPICS if text.startswith(topic.question[:4]))


def shop(body, is_blind_judge_right=True):
    """The agent knows a policy once its prompt holds it, and the reflector learns one from a complaint."""
    first, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    if body["model"] == "task":
        return topic.right if (topic := topic_in(last)).right in first else topic.wrong
    if body["model"] == "reflector":
        return json.dumps({"edits": [{"op": "add", "text": t.right} for t in TOPICS if t.complaint in last]})
    case = json.loads(last)
    is_right = any(topic.right in case["conversation"][-1] for topic in TOPICS)
    return json.dumps({"score": int(is_right or not ("reference_answer" in case or is_blind_judge_right))})


def config_for(rows, server=None, **settings):
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    roles = ("task", "judge", "reflector")
    clients = {role: server.client(role) if server else {"model": role} for role in roles}
    settings = {"env_config": {"path": "log.jsonl"}, "output_dir": "run", "n_iterations": 0} | settings
    return TrainConfig(env_type="traces", llm_clients=clients, **settings)


def sent_to(server, role):
    return [body for body in server.bodies if body["model"] == role]


@pytest.mark.slow
def test_a_playbook_is_learned_from_logged_complaints(model_server):
    server, rows = model_server(shop), [*conversations(80, thumbs_down=0.5)]
    config = config_for(rows, server, n_iterations=3, playbook={"max_examples": 0})
    result = train(config)
    assert (result.status, result.baseline.reward, result.final.reward) == ("completed", 0, 1)

    agreement, tasks = result.judge_agreement, read_lines("run/tasks.jsonl")
    assert (agreement.mean, agreement.n, agreement.warning) == (1, 20, None)
    blind = [json.loads(body["messages"][-1]["content"]) for body in server.bodies[:20]]
    test = [task for task in tasks if task["split"] == "test"]
    assert sorted(map(str, blind)) == sorted(
        str(
            {
                "conversation": [
                    f"{m['role']}: {m['content']}" for m in [*t["input"], t["metadata"]["logged_reply"]]
                ]
            }
        )
        for t in test
    )
    said = "agrees with users 100% of the time without a reference"
    assert said in summarise_run(result)
    assert said in Path("run/report.html").read_text()
    assert json.loads(Path("run/result.json").read_text())["judge_agreement"]["mean"] == 1
    read = " ".join(body["messages"][-1]["content"] for body in sent_to(server, "reflector"))
    assert not any(task["input"][-1]["content"] in read for task in test)

    calls = len(server.bodies)
    assert train(config, resume=True).judge_agreement == agreement
    assert len(server.bodies) == calls
    Path("log.jsonl").unlink()
    assert clawloop.evaluate("run").reward == 1
    assert any(said in note for note in clawloop.compare("run", "run").notes)


@pytest.mark.slow
def test_the_reflector_reads_logged_failures_that_were_never_played(model_server):
    server = model_server(shop)
    rows, splits = conversations(200), {"val": 3, "test": 3}
    train(
        config_for(
            rows, server, n_iterations=1, episodes_per_iter=1, splits=splits, playbook={"max_examples": 0}
        )
    )
    first = sent_to(server, "reflector")[0]
    played = str([body for body in server.bodies[: server.bodies.index(first)] if body["model"] == "task"])
    failures = first["messages"][-1]["content"].split("## Failure")[1:]
    questions = [text.partition("user: ")[2].partition("\n")[0] for text in failures]
    assert sum(question not in played for question in questions) >= len(failures) - 1 >= 2
    assert all(
        topic_in(question).complaint in text for question, text in zip(questions, failures, strict=True)
    )


def test_a_judge_that_likes_everything_is_at_chance(model_server):
    server = model_server(lambda body: shop(body, is_blind_judge_right=False))
    result = train(config_for(conversations(40), server))
    assert (result.judge_agreement.mean, result.judge_agreement.on_liked) == (0.5, 1)
    assert "near chance" in summarise_run(result)
    assert "near chance" in Path("run/report.html").read_text()


def test_a_turn_is_replayed_as_it_was_logged_and_keeps_its_conversations_split(model_server):
    server = model_server(lambda body: {"tool_calls": [CALL]} if body["model"] == "task" else '{"score": 1}')
    rows = [
        row | {"session_id": n // 4, "tools": TOOLS, "tool_choice": "required"}
        for n, row in enumerate(conversations(32, thumbs_down=0.5))
    ]
    for row in rows[::2]:
        row["correction"] = "Ask us. api_key=abcdef123456"
    unchecked = {"path": "log.jsonl", "judge_checks": 0}
    train(config_for(rows, server, playbook={"nearest_examples": 1}, env_config=unchecked))

    tasks = {task["input"][-1]["content"]: task for task in read_lines("run/tasks.jsonl")}
    splits = set()
    for row in rows:
        *asked, reply = row["messages"]
        task, liked = tasks[asked[-1]["content"]], reply["content"] if row["rating"] == "up" else None
        assert task["answer"] == ("Ask us. api_key=[redacted]" if "correction" in row else liked)
        splits.add((row["session_id"], task["split"]))
    assert len(splits) == 8
    for body in sent_to(server, "task"):
        assert (body["messages"][0]["content"], body["tools"]) == (SYSTEM, TOOLS)
        assert body["tool_choice"] == "required"
    assert len(sent_to(server, "task")[-1]["messages"]) == 4  # with a nearest example
    judged = str(sent_to(server, "judge"))
    assert all(text in judged for text in ("[calls find(", "as the user corrected it", "What was said of it"))
    assert "abcdef" not in judged + "".join(path.read_text() for path in Path("run").rglob("*.*"))


def test_a_dry_run_gives_its_account_before_the_plan():
    events, rows = [], [*conversations(12), {"messages": [{"role": "user", "content": "Hi"}], "rating": "up"}]
    result = train(config_for(rows), dry_run=True, on_event=events.append)
    assert str(events[0]).splitlines() == [
        "Found 13 turns (chat rows).",
        "  Ratings     12 turns rated by 'rating': 9 liked, 3 disliked; 1 comment, 0 corrections",
        "  Tasks       12, from 12 conversations, with 12 distinct prompts",
        "  Skipped     1 × a model call that failed or has no reply (log.jsonl, line 13)".replace(
            "log", str(Path.cwd() / "log")
        ),
    ]
    assert "Warning" not in summarise_run(result) + str(events)


def test_weights_can_be_trained_on_logs():
    config = config_for(conversations(12), mode="weight", n_iterations=1)
    config.llm_clients["task"].provider = "local"
    result = train(config, dry_run=True)
    assert (result.status, result.iterations, result.episodes.errors) == ("completed", 1, 0)


def test_the_budget_must_cover_the_check_of_the_judge():
    with pytest.raises(ValueError, match=r"max_calls: 49 cannot cover .* is 50"):
        train(config_for(conversations(40), budget={"max_calls": 49}), dry_run=True)


def test_one_kind_of_rating_says_nothing_of_the_judge():
    agreement = agreement_of([(True, 1.0)] * 50 + [(False, None)])
    assert (agreement.mean, agreement.n, agreement.errors) == (None, 50, 1)
    assert "cannot be told from chance" in agreement.warning


@pytest.mark.parametrize(("on_liked", "on_disliked"), [(0.9, 0.1), (0.95, 0.8)])
def test_the_interval_covers_the_true_agreement(on_liked, on_disliked):
    def outcomes(liked, n, rate):
        for hits in range(n + 1):
            checks = [(liked, float((each < hits) == liked)) for each in range(n)]
            yield checks, math.comb(n, hits) * rate**hits * (1 - rate) ** (n - hits)

    covered = 0
    for (up, p), (down, q) in product(outcomes(True, 40, on_liked), outcomes(False, 15, on_disliked)):
        found = agreement_of(up + down)
        covered += p * q * (found.low <= (on_liked + on_disliked) / 2 <= found.high)
    assert covered >= 0.94


@pytest.mark.slow
@pytest.mark.parametrize("playbook", [{}, {"max_examples": 3}])
def test_a_logged_conversation_is_an_example_only_if_examples_are_asked_for(playbook):
    shown = []

    def respond(body):
        shown.append(
            body["model"] == "task" and any(each["role"] == "assistant" for each in body["messages"])
        )
        return shop(body)

    rows = [row for row in conversations(40, thumbs_down=0.5) if len(row["messages"]) == 3]
    config = config_for(rows, n_iterations=2, playbook=playbook)
    with scripted(lambda body: '{"edits": []}' if body["model"] == "reflector" else respond(body)):
        train(config)
        train(clawloop.load_config("run", {"n_iterations": 3}), resume=True)
    assert any(shown) == bool(playbook)


def test_a_resumed_run_keeps_its_turns_although_the_log_has_grown(model_server):
    server = model_server(shop)
    before = train(config_for(conversations(12), server))
    calls, after = len(server.bodies), train(config_for(conversations(20), server), resume=True)
    assert (after.status, after.final, len(server.bodies)) == ("completed", before.final, calls)


def test_a_task_that_an_older_run_stored_keeps_its_format(model_server):
    server, form = model_server(lambda body: '{"score": 1}'), {"type": "json_object"}
    train(config_for([row | {"response_format": form} for row in conversations(12)], server))
    stored = Path("run/tasks.jsonl").read_text()
    older, count = re.subn(r'"options": ?\{("response_format": ?\{.*?\})\}', r"\1", stored)
    Path("run/tasks.jsonl").write_text(older)
    Path("log.jsonl").unlink()
    server.bodies.clear()
    clawloop.evaluate("run", split="train")
    assert (count, {body["response_format"]["type"] for body in sent_to(server, "task")}) == (
        12,
        {"json_object"},
    )
