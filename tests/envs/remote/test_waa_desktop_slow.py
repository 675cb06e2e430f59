"""WAA on a real desktop: Xvfb, a Tk window, and pyautogui running the statements."""

import base64
import io
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.commands import REPO, read_lines
from tests.envs.remote.harness import Script, assert_improves, learning_config, play, program, require
from tests.envs.remote.test_waa_tasks import rule, step, write_task

APP = str(Path(__file__).with_name("notes_app.py"))


@pytest.fixture(scope="module")
def desktop(tmp_path_factory):
    require(all(map(shutil.which, ["Xvfb", "xclip"])), "Xvfb and xclip: source .ci/setup/desktop.sh")
    require(all(map(find_spec, ["pyautogui", "_tkinter"])), "tkinter and .ci/requirements/desktop.txt")
    home = tmp_path_factory.mktemp("desktop")
    (home / "authority").touch()
    with program(
        "Xvfb", "-displayfd", "1", "-screen", "0", "800x600x24", "-nolisten", "tcp", "-noreset"
    ) as display:
        variables = os.environ | {"DISPLAY": f":{display}", "XAUTHORITY": str(home / "authority")}
        with program(
            sys.executable, "-m", "tests.envs.remote.waa_server", home / "disk", env=variables, cwd=REPO
        ) as url:
            settings = {"base_url": url, "tasks_path": "tasks", "max_image_side": 400, "settle_seconds": 0}
            yield SimpleNamespace(settings=settings, disk=home / "disk")


def write_notes_task(text, name="t1", button=(400, 400)):
    """Scoring first waits for the window to have handled a save."""
    config = [
        step("launch", command=[sys.executable, "-S", APP, *map(str, button)]),
        step("activate_window", window_name="notes"),
    ]
    postconfig = [step("activate_window", window_name="note.txt")]
    write_task(name, config, instruction=f"Save the note {text}", expected=rule(text), postconfig=postconfig)


def test_awkward_text_arrives_as_it_is(desktop):
    text = "it's \"so\" C:\\new\\t\n\t'); print('error')# a<b>c {0} 100% naïve 日本語\nend"
    write_notes_task(text)
    script = Script(f"TYPE(text={json.dumps(text)}, x=0.5, y=0.25)", 'KEY(key="ctrl+s")', "DONE()")
    episode = play("waa", script, **desktop.settings)
    assert episode.reward == 1, (episode.error, episode.feedback)


def test_each_mouse_action_lands_where_it_was_aimed(desktop):
    write_notes_task("")
    replies = [
        "CLICK(x=0, y=0)",
        "DOUBLE_CLICK(x=0.25, y=0.5)",
        "RIGHT_CLICK(x=300, y=250)",
        'SCROLL(direction="down", amount=2, x=0.75, y=0.75)',
        'SCROLL(direction="up", amount=1)',
        "CLICK(x=0.51, y=0.68)",
        "DONE()",
    ]
    assert play("waa", Script(*replies), **desktop.settings).reward == 1
    assert (desktop.disk / "events.txt").read_text().splitlines()[:7] == [
        "Button-1 5 5",
        "Button-1 200 300",
        "Double-Button-1 200 300",
        "Button-3 600 500",
        "Button-5 600 450",
        "Button-5 600 450",
        "Button-4 600 450",
    ]


def clerk(messages, knows_rule):
    """Finds the Save button in the scaled screenshot. Without the rule it saves before it has typed."""
    turn = sum(message["role"] == "assistant" for message in messages) + (not knows_rule)
    if turn == 0:
        return f'TYPE(text="{messages[1]["content"][0]["text"].split()[-1]}", x=0.5, y=0.25)'
    if turn > 1:
        return "DONE()"
    png = base64.b64decode(messages[-1]["content"][1]["image_url"]["url"].partition(",")[2])
    image = Image.open(io.BytesIO(png)).convert("RGB")
    assert image.size == (400, 300)
    points = ((x, y) for y in range(150, 300, 2) for x in range(0, 400, 2))
    return "CLICK(x={}, y={})".format(
        *next(point for point in points if image.getpixel(point) == (0, 255, 0))
    )


def test_a_whole_run_improves(desktop, model_server):
    for n in range(5):
        write_notes_task(f"n{n}", f"t{n}", button=(60 + 150 * n, 320 + 50 * n))
    config = learning_config(
        model_server, clerk, "waa", desktop.settings, episodes_per_iter=1, splits={"val": 3, "test": 1}
    )
    assert_improves(config)
    parts = [
        part
        for episode in read_lines("run/episodes.jsonl")
        for m in episode["messages"]
        if isinstance(m["content"], list)
        for part in m["content"]
    ]
    shown = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    assert {Path("run", url) for url in shown} == set(Path("run/images").iterdir())
    assert len(set(shown)) < len(shown)
