"""A learned agent. It needs only the standard library, and Python 3.10 or later.

    from this_package import SETTINGS, apply_request, read_reply

    reply = client.chat.completions.create(**apply_request({**SETTINGS, "messages": messages}))
    answer = read_reply(reply.choices[0].message.content)

`SETTINGS` has the model and the sampling settings that the agent was measured with.
An agent with an embedder also needs numpy, and for a local one onnxruntime, tokenizers and huggingface-hub.
"""

import json
from pathlib import Path
from typing import Any

from clawloop.agent.embedder import Embedder
from clawloop.agent.files import SourceFile
from clawloop.agent.form import AnswerForm
from clawloop.agent.nearest import KnownAnswer, NearestExamples
from clawloop.agent.playbook import Example, Place, Playbook, Replacement, Rule
from clawloop.agent.policy import Policy
from clawloop.agent.quotes import Quote
from clawloop.agent.router import Router, Scorer
from clawloop.agent.traits import TraitModel

__all__ = ["SETTINGS", "apply", "apply_request", "apply_tools", "model_for", "policy", "read_reply"]


def _playbook(data: dict[str, Any]) -> Playbook:
    kinds: dict[str, Any] = {"rule": Rule, "replacement": Replacement, "example": Example}
    for entry in data["entries"]:
        if place := entry.get("place"):
            entry["place"] = Place(**place | {"marks": tuple(place["marks"])})
    return Playbook(entries=tuple(kinds[entry["kind"]](**entry) for entry in data["entries"]))


def _with_embedder(part: dict[str, Any]) -> dict[str, Any]:
    return part | {"embedder": part["embedder"] and Embedder(**part["embedder"])}


def _policy(data: dict[str, Any]) -> Policy:
    data["playbook"] = _playbook(data["playbook"])
    if nearest := data["nearest"]:
        nearest["examples"] = tuple(KnownAnswer(**each) for each in nearest["examples"])
        nearest["traits"] = nearest["traits"] and TraitModel(**nearest["traits"])
        data["nearest"] = NearestExamples(**_with_embedder(nearest))
    if router := data["router"]:
        scorer = _with_embedder(router["scorer"])
        scorer["direction"] = tuple(scorer["direction"])
        parts = {
            "teacher_playbook": _playbook(router["teacher_playbook"]),
            "scorer": Scorer(**scorer),
        }
        data["router"] = Router(**router | parts)
    if form := data["form"]:
        quotes = {name: Quote(**each) for name, each in form["quotes"].items()}
        data["form"] = AnswerForm(**form | {"quotes": quotes})
    data["files"] = tuple(SourceFile(**each) for each in data["files"])
    return Policy(**data)


policy = _policy(json.loads(Path(__file__).with_name("agent.json").read_bytes()))
SETTINGS: dict[str, Any] = policy.settings.get("task", {})
apply, apply_request, read_reply = policy.apply, policy.apply_request, policy.read_reply
apply_tools, model_for = policy.apply_tools, policy.model_for
