"""A release's `clawloop serve` directory is served again, and goes on learning."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.commands import CLAWLOOP
from tests.released.files import fields_of, read_json

RULE = "End with a sign-off."


@contextmanager
def serving(*args):
    with subprocess.Popen([*CLAWLOOP, "serve", *args], stderr=subprocess.PIPE, text=True) as child:
        try:
            printed = ""
            while not (ready := re.search(r"^Serving.*?(http://[\d.:]+)", printed, re.MULTILINE)):
                line = child.stderr.readline()
                assert line, printed
                printed += line
            yield ready[1]
        finally:
            child.kill()


def post(url, body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    request.add_header("Authorization", f"Bearer {Path('served/serve.token').read_text().strip()}")
    with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def sign_off_world(body):
    """One new rule mends every reply, so that a step has a version to add."""
    first, last = (str(body["messages"][n]["content"]) for n in (0, -1))
    if body["model"] == "reflector":
        return json.dumps({"edits": [{"op": "add", "text": RULE}]})
    if body["model"] == "judge":
        return json.dumps({"score": int("Regards" in last)})
    return "Q-HERON. Regards." if RULE in first else "Q-HERON."


@pytest.mark.slow
def test_it_serves_steps_and_rolls_back(models, cli, monkeypatch):
    monkeypatch.delenv("CLAWLOOP_TOKEN", raising=False)
    models.respond = sign_off_world
    released, messages = read_json("served.status.json"), read_json("served.messages.json")
    question = {"role": "user", "content": "Which queue?"}

    def exported():
        return json.loads(cli("export", "served", "--format", "messages").out)

    assert exported() == messages
    with serving("serve.yaml", "serve.port=0") as url:

        def status():
            return json.loads(cli("status", "--url", url, "--json").out)

        # The database was rebuilt from a dump, so its size may differ.
        assert fields_of(released, status()) | {"stored_mb": 0} == released | {"stored_mb": 0}
        assert exported() == messages
        assert models.bodies == []

        step = post(f"{url}/v1/admin/train_step", {})
        assert (step["status"], step["step"]) == ("ok", released["steps"] + 1)
        assert step["samples"] == released["waiting_samples"]
        after = status()
        assert after["waiting_samples"] == 0
        assert after["usage"]["calls"] == released["usage"]["calls"] + len(models.bodies)

        if after["candidate"]:  # what a step keeps is the learner's choice
            assert exported() == messages
            cli("approve", "--url", url)
            assert exported() != messages
            cli("rollback", "--url", url)
        assert status()["version"] == released["version"]
        assert exported() == messages
        post(f"{url}/v1/chat/completions", {"model": "task", "messages": [question]})
        assert models.bodies[-1]["messages"] == [*messages, question]
