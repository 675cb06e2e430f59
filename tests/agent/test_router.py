from dataclasses import replace
from pathlib import Path

import pytest

from clawloop.agent.playbook import Playbook, Rule
from clawloop.agent.policy import Policy
from clawloop.agent.router import Router, Scorer
from clawloop.runs.stored import read_model, write_model

SCORER = Scorer(words={"hard": (1.0, 1.0), "难": (1.0, 1.0), "easy": (1.0, -1.0)})
ROUTER = Router(task_model="small", teacher_model="big", threshold=0.5, scorer=SCORER)
POLICY = Policy("Help.", Playbook(entries=(Rule(id="r1", text="Be brief."),)), router=ROUTER)


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("messages", "model"),
    [
        (chat("A HARD one"), "big"),
        (chat("很难的题"), "big"),
        (chat([{"type": "text", "text": "hard"}, {"type": "image_url", "image_url": {"url": "x"}}]), "big"),
        (chat("hard", "Done.", "easy easy"), "big"),
        (chat("easy", "Done.", "hard hard"), "small"),
        ([{"role": "assistant", "content": "Hello!"}, *chat("hard")], "big"),
        ([{"role": "system", "content": "hard"}, *chat("unknown words \ud800")], "small"),
        (chat(None), "small"),
        ([], "small"),
    ],
)
def test_the_opening_of_a_conversation_picks_its_model(messages, model):
    assert POLICY.model_for(messages) == model


def test_the_teacher_is_sent_nothing_that_was_learned_for_the_student():
    assert POLICY.apply(chat("hard"))[0]["content"] == "Help."
    assert "Be brief." in POLICY.apply(chat("easy"))[0]["content"]


def test_a_router_is_part_of_the_version_and_survives_as_json():
    write_model(file := Path("router.json"), ROUTER)
    stored = read_model(file, Router)
    assert stored.version == ROUTER.version != replace(ROUTER, threshold="never").version
    assert POLICY.version != POLICY.student.version == Policy("Help.", POLICY.playbook).version
    assert POLICY.student.model_for(chat("hard")) is None
