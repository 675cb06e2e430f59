"""Restores each release's archive into the test's folder, with a model server to go on against."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401

QUEUES = {
    "billing": "Q-HERON",
    "freight": "Q-OTTER",
    "customs": "Q-MAPLE",
    "payroll": "Q-BASALT",
    "catering": "Q-LANTERN",
    "warranty": "Q-FJORD",
}


def restore(release, folder, models_url):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.gz")) as tar:
        tar.extractall(folder, filter="data")
    for file in [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors"]:
        text = file.read_text(encoding="utf-8").replace("@HERE@", str(folder)).replace("@MODELS@", models_url)
        if file.suffix == ".sql":
            with closing(sqlite3.connect(file.with_suffix(""))) as database:
                database.executescript(text)
            file.unlink()
        else:
            file.write_text(text, encoding="utf-8")


def ticket_desk(body):
    """The agent knows billing's queue and those that its rules give, and the reflector knows them all."""
    first, last = (str(body["messages"][n]["content"]) for n in (0, -1))
    if body["model"] == "reflector":
        rules = [f"Tickets of the {desk} desk go to {queue}." for desk, queue in QUEUES.items()]
        return json.dumps({"edits": [{"op": "add", "text": rule} for rule in rules[1:]]})
    if body["model"] == "judge":
        return json.dumps({"score": int("Q-NONE" not in last)})
    desk = re.search(r"from the (\w+) desk", last)[1]
    return (
        QUEUES[desk]
        if desk == "billing" or body["model"] == "teacher" or f"{desk} desk go to" in first
        else "Q-NONE"
    )


@pytest.fixture
def release():
    return "format-1"


@pytest.fixture
def models(release, tmp_path, model_server):
    """The model server that the restored configs point to."""
    server = model_server(ticket_desk)
    restore(release, tmp_path.resolve(), server.url)
    return server
