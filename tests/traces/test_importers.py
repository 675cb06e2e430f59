import csv
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.core.errors import ConfigError
from clawloop.traces.importers import BROKEN, entries_in
from clawloop.traces.importers.entries import Call
from clawloop.traces.logs import Logs, read_logs
from clawloop.traces.store import Store
from clawloop.traces.turns import LiveTurn, give_feedback, record
from tests.traces.recorded.scenario import TOOLS
from tests.traces.rows import CALLED, FOUND, assistant, chat, ratings, read, recorded, user, write

RATINGS = {"It has shipped.": (1, ""), "No.": (0, "Returns are free for 30 days.")}


def check_the_recorded_conversations(turns, account):
    assert ratings(turns) == RATINGS | {'{"text": "Hi."}': (1, "")}
    assert (FOUND, assistant("It has shipped."), TOOLS, {"temperature": 0.25}) in [
        turn.exchange for turn in turns
    ]
    assert (account.conversations, account.turns, account.skipped) == (2, 4, {"a turn with no rating": 1})


def as_csv(rows, path):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        table = csv.DictWriter(file, [*dict.fromkeys(name for row in rows for name in row)])
        table.writeheader()
        table.writerows(rows)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", as_csv),
        ("a.json", lambda rows, path: path.write_text(json.dumps(rows))),
        ("a.json", lambda rows, path: path.write_text(json.dumps(rows, indent=1), encoding="utf-16")),
        ("a.json", lambda rows, path: path.write_text(json.dumps({"data": rows, "meta": {}}, indent=1))),
        (
            "a.jsonl.gz",
            lambda rows, path: path.write_bytes(
                gzip.compress("\r\n\r\n".join(map(json.dumps, rows)).encode())
            ),
        ),
    ],
)
def test_a_folder_of_observations_and_scores_in_any_file_type(name, save):
    for part, field in {"observations_v2": "type", "scores": "dataType"}.items():
        Path("export", part).mkdir(parents=True)
        save([row for row in recorded("chat-langfuse") if field in row], Path("export", part, name))
    check_the_recorded_conversations(*read_logs(Logs(Path("export")), None))


@pytest.mark.slow
def test_langsmiths_parquet_with_json_in_its_cells():
    import pyarrow.parquet

    rows, scores = ([row for row in recorded("chat-langsmith") if key in row] for key in ("run_type", "key"))
    cells = [{k: json.dumps(v) if isinstance(v, dict) else v for k, v in row.items()} for row in rows]
    columns = {name: [row.get(name) for row in cells] for name in cells[1]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "runs.parquet")
    check_the_recorded_conversations(*read_logs(Logs(Path("runs.parquet"), write(scores)), None))


def test_a_langfuse_download_whose_scores_are_not_all_numbers():
    generation = {"id": "o", "traceId": "t", "type": "GENERATION", "input": "Q", "output": '"A"'}
    scores = [
        {"name": "mood", "dataType": "CATEGORICAL", "value": 1, "stringValue": "bad"},
        {"name": "note", "dataType": "TEXT", "value": 0, "stringValue": "Too short."},
        {"name": "output", "dataType": "CORRECTION", "value": 0, "stringValue": "B"},
        {"name": "toxicity", "value": 0.9, "source": "EVAL"},
    ]
    trace = {"id": "t", "bookmarked": False, "input": "outer", "output": "outer"}
    trace["scores"] = [{"id": "s", "traceId": "t", **score} for score in scores]
    [turn], account = read([{"trace": trace, "observations": [generation]}])
    assert (turn.exchange[:2], turn.feedback) == (
        ([user("Q")], assistant("A")),
        (0, "Too short.", assistant("B")),
    )
    assert account.turns == 1
    [turn], _ = read([trace], reward_key="toxicity")
    assert (turn.exchange.reply, turn.feedback.reward) == (assistant("outer"), 0.9)


def test_langsmiths_own_session_is_a_project_and_its_stats_are_ratings():
    run = {"run_type": "llm", "session_id": "project", "feedback_stats": {"good": {"n": 2, "avg": 0.5}}}
    runs = [
        run | {"id": n, "inputs": {"messages": [user(n)]}, "outputs": {"message": assistant(n)}} for n in "ab"
    ]
    turns, account = read(runs, [{"run_id": "a", "key": "good", "correction": {"output": "B"}}])
    assert account.conversations == 2
    assert {turn.exchange.reply["content"]: turn.feedback for turn in turns} == {
        "a": (0.5, "", assistant("B")),
        "b": (0.5, "", None),
    }


@pytest.mark.parametrize(
    "span",
    [
        {
            "context": {"span_id": "0x1f", "trace_id": "0x2"},
            "attributes": {
                "gen_ai.prompt.0.role": "user",
                "gen_ai.prompt.0.content": "Q",
                "gen_ai.completion.0.role": "assistant",
                "gen_ai.completion.0.content": "A",
            },
        },
        {
            "context.span_id": "1f",
            "span_kind": "LLM",
            "attributes.llm.input_messages": [{"message.role": "user", "message.content": "Q"}],
            "attributes.llm.output_messages": json.dumps([{"message": assistant("A")}]),
        },
        {
            "span_id": "1f",
            "attributes": {
                "openinference": {"span": {"kind": "LLM"}},
                "input.value": "Q",
                "output.value": "A",
            },
        },
    ],
)
def test_spans_without_an_envelope(span):
    [turn], _ = read([span], [{"span_id": "1f", "name": "ok", "result": {"label": "correct"}}])
    assert (turn.exchange[:2], turn.feedback.reward) == (([user("Q")], assistant("A")), 1)


def test_a_served_directory_gives_the_turns_that_got_feedback(tmp_path):
    store = Store(tmp_path, 2**24)
    histories = {
        "It has shipped.": FOUND,
        "No.": [*FOUND, assistant("It has shipped."), user("Can I return it?")],
    }
    for reply, messages in histories.items():
        store.submit(
            record, LiveTurn({"messages": messages, "tools": TOOLS}, id=reply, reply=assistant(reply)), 60
        )
        store.submit(give_feedback, reply, *RATINGS[reply])
    store.submit(record, LiveTurn({"messages": [user("Q")]}, id="failed", error="timeout"), 60).result()
    turns, account = read_logs(Logs(tmp_path), None)
    store.close()
    assert (ratings(turns), account.conversations) == (RATINGS, 1)
    assert [turn.exchange.tools for turn in turns] == [TOOLS, TOOLS]


@pytest.mark.parametrize(
    ("row", "settings", "feedback"),
    [
        (chat(rating="👎", feedback="Rude."), {}, (0, "Rude.", None)),
        (chat(Thumbs_Up=False), {}, (0, "", None)),
        (chat(rating="👍🏽"), {}, (1, "", None)),
        (chat(vote=" Ｄown. "), {}, (0, "", None)),
        (chat(rating=1, feedback="Good."), {}, (1, "Good.", None)),
        (chat(feedback="bad"), {}, (0, "", None)),
        (chat(score=-1), {}, (0, "", None)),
        (chat(feedback={"value": "Thumbs up", "comment": "Good."}), {}, (1, "Good.", None)),
        (chat(metadata={"rating": "4"}), {"scale": (1, 5)}, (0.75, "", None)),
        (chat(grade=1, score=0), {"scale": (6, 1), "reward_key": "grade"}, (1, "", None)),
        (chat(review={"ok": 0, "comment": "No."}), {"reward_key": "review.ok"}, (0, "No.", None)),
        (chat(correction="B"), {}, (0, "", assistant("B"))),
        ({"prompt": "Q", "completion": "A", "label": True}, {}, (1, "", None)),
        ({"messages": [user("Q"), assistant("A") | {"rating": 1}, user("Thanks")]}, {}, (1, "", None)),
        (
            {
                "input": {"messages": [user("Q")]},
                "preferred_output": [assistant("B")],
                "non_preferred_output": [assistant("A")],
            },
            {},
            (0, "", assistant("B")),
        ),
    ],
)
def test_ratings_as_people_log_them(row, settings, feedback):
    [turn], _ = read([row], **settings)
    assert (turn.exchange[:2], turn.feedback) == (([user("Q")], assistant("A")), feedback)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([chat(rating=1), chat(rating=5)], {}, "scale: the ratings run from 1 to 5"),
        ([chat(rating=-1), chat(rating=0)], {}, "scale: the ratings run from -1 to 0"),
        ([chat(rating=1, score=0)], {}, "several ratings: 'rating' .1., 'score' .1."),
        ([chat(rating=1)], {"reward_key": "ratign"}, "did you mean 'rating'"),
        (
            [{"messages": [{"role": "x", "content": "Q"}], "reply": "A", "rating": 1}],
            {},
            "a message with an unknown role",
        ),
        ([chat()], {}, "none of its 1 turn has a rating"),
        ([{"a": 1}, [1], 7], {}, "(?s)holds no conversation.*3 × a record in no known format"),
        (
            [{"id": "c", "object": "chat.completion", "choices": [{"message": assistant("A")}]}],
            {},
            "holds no conv",
        ),
    ],
)
def test_what_cannot_be_guessed_is_refused(rows, settings, message):
    with pytest.raises(ConfigError, match=message):
        read(rows, **settings)


def test_scores_in_a_second_file_find_their_turns_and_the_latest_stands():
    rows = [chat("1", "a", id=1), chat("2", "b", id="x", session_id="s"), chat("3", "c", session_id="s")]
    scores = [
        {"id": "1", "rating": "up", "timestamp": "2026-01-02"},
        {"id": "1", "rating": "down", "comment": "Oops.", "timestamp": "2026-01-01"},
        {"completion_id": "x", "rating": True, "question": "2"},
        {"session_id": "s", "rating": 0},
        {"id": "gone", "rating": 1},
    ]
    turns, account = read(rows, scores)
    assert ratings(turns) == {"a": (1, ""), "b": (1, ""), "c": (0, "")}
    assert account.skips() == ["1 × a rating whose id belongs to no turn (scores.jsonl, line 5)"]


def test_rows_without_ids_are_joined_by_their_history_but_not_by_a_greeting():
    hello = [user("Hi"), assistant("Hello")]
    seconds = [[*hello, user(name), assistant(name)] for name in "ab"]
    chats = [[*seconds[0], user("More"), assistant("a2")], *seconds, hello, hello]
    turns, account = read([{"messages": messages, "rating": 1} for messages in chats])
    of = {turn.exchange.reply["content"]: turn.conversation for turn in turns}
    assert (account.conversations, of["a"] == of["a2"] != of["b"]) == (2, True)


def test_the_turns_of_one_row_are_one_conversation():
    messages = [
        user("1"),
        assistant("a") | {"rating": 0},
        user("2"),
        assistant("b"),
        user("3"),
        assistant("c"),
    ]
    turns, account = read([{"messages": messages, "rating": 1}])
    assert (ratings(turns), account.conversations) == ({"a": (0, ""), "c": (1, "")}, 1)
    assert all(set(message) == {"role", "content"} for turn in turns for message in turn.exchange.messages)


def test_all_that_is_skipped_is_named_and_counted(caplog):
    rows = [chat(rating=1, id="a"), chat(rating=1, id="a"), chat(rating="meh"), chat(reply="", rating=0)]
    rows += [
        chat([{"type": "input_audio"}], rating=1),
        {"messages": [user("Q"), 7, assistant("A")], "rating": 1},
    ]
    lines = ['{"messages": [', *map(json.dumps, rows), "[" * 5000, '{"messages": "sk-cut']
    Path("log.jsonl").write_text("\n".join(lines))
    turns, account = read_logs(Logs(Path("log.jsonl")), None)
    assert (len(turns), account.skipped[BROKEN]) == (1, 3)
    assert "3 broken lines: log.jsonl, line 1, line 8, line 9" in caplog.text
    for reason, line in {"twice": 3, "no thumb": 4, "no reply": 5, "audio": 6, "unknown role": 7}.items():
        assert any(reason in text and f"line {line})" in text for text in account.skips())


def test_secrets_are_taken_out_of_every_part():
    key = "sk-" + "a1" * 12
    row = chat(f"Use {key}", "ours-alone-77", rating=0, comment=f"Not {key}", correction="password=hunter22")
    turns, account = read_logs(Logs(write([row, chat(rating=1)])), None, ["ours-alone-77"])
    assert (account.redacted, repr(turns).count("[redacted]")) == (1, 4)


def test_a_sample_is_of_whole_conversations_whatever_the_order():
    rows = [chat(f"{n} {turn}", f"{n}", session_id=n, rating=1) for n in range(20) for turn in "ab"]
    (ours, account), (theirs, _) = read(rows, max_turns=10), read(rows[::-1], max_turns=10)
    assert ratings(ours) == ratings(theirs)
    assert (len(ratings(ours)), account.tasks, account.opinions) == (5, 10, {"liked": 40})


NAMES = [
    "chat-events",
    "adk-legacy",
    "agents-openinference",
    "langchain-langsmith",
    "chat-langfuse",
    "vercel-6",
]
RECORDS = [
    *(row for name in NAMES for row in recorded(name)[:6]),
    chat(rating=1),
    {"messages": [*FOUND, CALLED]},
]


@given(st.sampled_from(RECORDS), st.sampled_from([None, 7, "x", [], [7], {"a": []}, True]), st.randoms())
def test_a_field_of_another_type_never_raises(record, odd, dice):
    def damaged(value):
        if not (value and isinstance(value, dict | list)) or dice.random() < 0.1:
            return odd
        copy, key = value.copy(), dice.choice([*value] if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(value[key])
        return copy

    record = damaged(record)
    ids = {entry.span.id for entry in entries_in(record, None) if isinstance(entry, Call)}
    scores = [{"span_id": id, "rating": 1} for id in ids] + [{"id": "whole", "rating": 1}]
    turns, _ = read([chat("Whole?", "Yes.", id="whole"), record], scores, reward_key="rating", scale=(0, 7))
    assert "Yes." in ratings(turns)
