"""Small logs for tests."""

import gzip
import json
from pathlib import Path

from clawloop.traces.logs import Logs, read_logs
from tests.traces.recorded.scenario import CALL, SYSTEM

RECORDED = Path(__file__).parent / "recorded"


def recorded(name, folder="logs"):
    lines = gzip.decompress((RECORDED / folder / f"{name}.jsonl.gz").read_bytes()).splitlines()
    return [*map(json.loads, lines)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat(question="Q", reply="A", **fields):
    return {"messages": [user(question), assistant(reply)], **fields}


def write(rows, name="log.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


def read(rows, scores=None, max_turns=None, **settings):
    return read_logs(Logs(write(rows), scores and write(scores, "scores.jsonl"), **settings), max_turns)


def ratings(turns):
    return {turn.exchange.reply["content"]: turn.feedback[:2] for turn in turns}


CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
FOUND = [
    SYSTEM,
    user("Where is order 7?"),
    CALLED,
    {"role": "tool", "content": "shipped", "tool_call_id": "call_1"},
]
