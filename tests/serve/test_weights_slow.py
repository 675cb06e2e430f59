"""A real tiny model, served and trained. The judge is scripted, and likes lower-case letters."""

import json
from pathlib import Path

import pytest
from PIL import Image

import clawloop
from clawloop.core.errors import ConfigError
from clawloop.data.values import inline_image
from clawloop.llm.local import vision
from tests.commands import read_lines
from tests.serve.live import LiveServer, config_for, sent_to, user, world
from tests.tiny_models import build_tiny_model, build_tiny_vision_model


def share_of_letters(text):
    return sum("a" <= char <= "z" for char in text) / max(1, len(text))


def judge(body):
    if body["model"] != "judge":
        return world(body)
    reply = json.loads(body["messages"][-1]["content"])["conversation"][-1].removeprefix("assistant: ")
    return json.dumps({"score": share_of_letters(reply)})


@pytest.mark.parametrize("mode", ["weight", "full"])
def test_live_weights_are_gated_served_and_rolled_back(model_server, tmp_path, mode):
    upstream = model_server(judge)
    clients = {role: upstream.client(role) for role in ("judge", "reflector")}
    clients["task"] = {"provider": "local", "model": build_tiny_model(tmp_path / "model"), "max_tokens": 6}
    clients["task"]["dtype"] = "float32"  # bfloat16's rounding can change a token between servers
    config = {"mode": mode, "llm_clients": clients, "output_dir": "live", "serve": {"port": 0}}
    config |= {"weights": {"learning_rate": 0.02}, "gate": {"max_episodes": 32}}

    def replies(**options):
        return [server.say("Probe", seed=n, **options)[1]["content"] for n in range(16)]

    server = LiveServer(config)
    try:
        before = replies(headers={"X-Session-Id": "old"})
        assert server.chat("Hi", max_completion_tokens=2).json["usage"]["completion_tokens"] <= 2
        assert server.chat("Hi", stream=True).events[-1] == "[DONE]"
        assert server.chat(user([{"type": "image_url", "image_url": {"url": "x"}}])).status == 400
        for step in range(12):
            server.complain(16, f"Q{step}")
            assert server.step()["status"] == "ok"
            server.call("/v1/admin/approve", {})
            if weights := clawloop.load("live").weights:
                break
        assert Path(weights, "adapter_model.safetensors").is_file()
        assert bool(sent_to(upstream, "reflector")) == (mode == "full")
        after = replies()
        assert after != before
        assert replies(headers={"X-Session-Id": "old"}) == before

        server.stop()
        with pytest.raises(ConfigError, match="holds weights for the local model"):
            LiveServer(config_for(upstream))
        server = LiveServer(config | {"output_dir": "next", "playbook": {"start_from": "live"}})
        assert replies() == after
        server.stop()
        server = LiveServer(config)
        assert replies() == after
        assert server.call("/v1/admin/rollback", {"version": 0}).json["status"] == "ok"
        assert replies() == before
        assert clawloop.load("live").weights is None
    finally:
        server.stop()


def test_a_vision_model_is_served_and_trained_on_the_images_that_it_was_sent(
    model_server, tmp_path, monkeypatch
):
    opened, read = [], vision._open
    monkeypatch.setattr(vision, "_open", lambda url: opened.append(url) or read(url))
    urls = [str(inline_image(Image.effect_noise((32, 32), 50 + n))) for n in range(16)]
    task = {"provider": "local", "model": build_tiny_vision_model(tmp_path / "model"), "max_tokens": 6}
    clients = {"task": task, "judge": model_server(judge).client("judge")}
    config = {"mode": "weight", "llm_clients": clients, "output_dir": "live", "serve": {"port": 0}}
    server = LiveServer(config | {"gate": {"max_episodes": 8}})
    try:
        for n, url in enumerate(urls):
            parts = [{"type": "text", "text": f"Q{n}"}, {"type": "image_url", "image_url": {"url": url}}]
            assert server.rate(server.say(user(parts))[0], 0).status == 200
        assert server.step()["status"] == "ok"
    finally:
        server.stop()
    assert opened == urls
    trained = [turn for episode in read_lines("live/episodes.jsonl") for turn in episode.get("turns", ())]
    assert trained
    assert all(len(turn["images"]) == 1 for turn in trained)
    assert read_lines("live/metrics.jsonl")[0]["gradient_norm"] > 0
